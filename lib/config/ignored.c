#include "config/ignored.h"

#include <string.h>

#include "base/error.h"
#include "base/heap.h"
#include "base/log.h"

bool ignored_wants(const struct ignored_list *list, const struct ignored_field *field)
{
    if (list->count == IGNORED_MAX)
        return false;
    for (size_t i = 0; i < list->count; i++)
        if (!strcmp(list->fields[i].path.text, field->path.text) &&
            list->fields[i].message == field->message)
            return false;
    return true;
}

vb_status ignored_add(struct ignored_list *list, const struct ignored_field *field)
{
    if (!ignored_wants(list, field))
        return VB_OK;
    struct ignored_field *fields = heap_resize(list->fields, list->count + 1, sizeof *fields);
    if (!fields)
        return VB_ERR_NOMEM;
    fields[list->count++] = *field;
    list->fields = fields;
    return VB_OK;
}

vb_status ignored_add_all(struct ignored_list *list, const struct ignored_list *more)
{
    for (size_t i = 0; i < more->count; i++)
        TRY(ignored_add(list, &more->fields[i]));
    return VB_OK;
}

/* With no underscores, so that both spellings of a name compare alike. */
static struct short_text letters_of(struct span name)
{
    struct short_text letters = {""};
    size_t count = 0;
    for (int i = 0; i < name.length && count + 1 < sizeof letters.text; i++)
        if (name.start[i] != '_')
            letters.text[count++] = name.start[i];
    return letters;
}

static size_t distance_to(const char *letters, const ProtobufCFieldDescriptor *field)
{
    return edit_distance(letters, letters_of(span_of(field->name)).text);
}

/* NOLINTNEXTLINE(misc-no-recursion): no message of ours holds itself */
static struct line_text find_further_in(const ProtobufCMessageDescriptor *type, const char *letters)
{
    struct line_text path = {""};
    for (unsigned i = 0; i < type->n_fields && !path.text[0]; i++) {
        const ProtobufCFieldDescriptor *field = &type->fields[i];
        if (distance_to(letters, field) == 0) {
            text_copy(path.text, sizeof path.text, field->name);
        } else if (field->type == PROTOBUF_C_TYPE_MESSAGE) {
            struct line_text rest = find_further_in(field->descriptor, letters);
            if (rest.text[0])
                text_append(path.text, sizeof path.text, "%s.%s", field->name, rest.text);
        }
    }
    return path;
}

struct line_text ignored_suggest(const ProtobufCMessageDescriptor *type, struct span name)
{
    struct short_text letters = letters_of(name);
    struct line_text meant = find_further_in(type, letters.text);
    /* rpc_options is a real TensorFlow field, though only two letters from gpu_options. */
    if (meant.text[0] || span_equals(span_of(letters.text), "rpcoptions"))
        return meant;
    size_t length = strlen(letters.text);
    size_t best = length < 5 ? 2 : length < 16 ? 3 : 4; /* one more than a typo */
    for (unsigned i = 0; i < type->n_fields; i++) {
        size_t distance = distance_to(letters.text, &type->fields[i]);
        if (distance < best) {
            best = distance;
            text_copy(meant.text, sizeof meant.text, type->fields[i].name);
        }
    }
    return meant;
}

void ignored_warn(const struct ignored_list *list)
{
    for (size_t i = 0; i < list->count; i++) {
        const struct ignored_field *field = &list->fields[i];
        if (field->meant.text[0])
            log_warn("%s: %s is not a field, and is ignored; did you mean %s?", field->source.text,
                     field->path.text, field->meant.text);
    }
}
