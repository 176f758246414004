#include "config/document.h"

#include <jansson.h>
#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "base/heap.h"
#include "config/file.h"

static vb_status add_node(struct document *document, const ProtobufCMessageDescriptor *type,
                          struct node **result)
{
    size_t fields = type ? type->n_fields : 0;
    struct node *node = heap_calloc(1, sizeof *node + fields * sizeof(struct node *));
    if (!node)
        return VB_ERR_NOMEM;
    node->type = type;
    node->older = document->newest;
    *result = document->newest = node;
    return VB_OK;
}

static vb_status read_source(struct document *document)
{
    const char *data = document->source->data;
    size_t bytes = document->source->bytes, mark = strlen(BYTE_ORDER_MARK);
    if (bytes > DOCUMENT_BYTES_MAX)
        return FAIL(VB_ERR_INVALID, "it is longer than a config may be, %s",
                    text_bytes(DOCUMENT_BYTES_MAX).text);
    if (!bytes)
        return VB_OK;
    if (document->source->encoding == VB_ENCODING_BINARY)
        return document_read_binary(document, (const uint8_t *)data, bytes);

    if (memchr(data, '\0', bytes))
        return FAIL(
            VB_ERR_INVALID,
            "it is not plain text; save it as UTF-8, or with the ending .pb if it is binary");
    if (bytes >= mark && memcmp(data, BYTE_ORDER_MARK, mark) == 0) {
        data += mark;
        bytes -= mark;
    }
    if (!span_between(data, data + bytes).length)
        return VB_OK;
    return document->source->encoding == VB_ENCODING_JSON
               ? document_read_json(document, data, bytes)
               : document_read_text(document, data, bytes);
}

vb_status document_read(struct document *document, const struct source *source,
                        const ProtobufCMessageDescriptor *type)
{
    *document = (struct document){.source = source};
    TRY(add_node(document, type, &document->root));
    vb_status status = read_source(document);
    if (status == VB_OK)
        return VB_OK;
    return document->line ? FAIL_WITHIN(status, "%s:%d", source->name, document->line)
                          : FAIL_WITHIN(status, "%s", source->name);
}

void document_free(struct document *document)
{
    while (document->newest) {
        struct node *node = document->newest;
        document->newest = node->older;
        free(node->text);
        free(node);
    }
    free(document->ignored.fields);
}

bool node_is_set(const struct node *node)
{
    return node->type || node->integer || node->real != 0 ||
           (node->text && span_of(node->text).length);
}

const struct node *node_find(const struct node *message, const char *path)
{
    const struct node *node = message;
    while (node && *path) {
        struct span name = {path, (int)strcspn(path, ".")};
        const struct node *inner = NULL;
        for (unsigned i = 0; node->type && i < node->type->n_fields; i++)
            if (span_equals(name, node->type->fields[i].name))
                inner = node->fields[i];
        node = inner;
        path += name.length + (path[name.length] == '.');
    }
    return node && node_is_set(node) ? node : NULL;
}

/* NOLINTNEXTLINE(misc-no-recursion): no message of ours holds itself */
struct line_text node_path(const struct node *node)
{
    if (!node->parent)
        return (struct line_text){""};
    struct line_text path = node_path(node->parent);
    text_append(path.text, sizeof path.text, "%s%s", path.text[0] ? "." : "", node->field->name);
    return path;
}

struct place document_place(const struct document *document, const struct node *node)
{
    struct place place;
    text_copy(place.text, sizeof place.text, document->source->name);
    if (node->line)
        text_append(place.text, sizeof place.text, ":%d", node->line);
    text_append(place.text, sizeof place.text, ": %s", node_path(node).text);
    return place;
}

vb_status document_open_field(struct document *document, struct node *message,
                              const ProtobufCFieldDescriptor *field, struct node **node)
{
    struct node **slot = &message->fields[field - message->type->fields];
    if (!*slot || field->label == PROTOBUF_C_LABEL_REPEATED) {
        struct node *earlier = *slot;
        TRY(add_node(document, field->type == PROTOBUF_C_TYPE_MESSAGE ? field->descriptor : NULL,
                     slot));
        (*slot)->field = field;
        (*slot)->parent = message;
        (*slot)->earlier = earlier;
    }
    (*slot)->line = document->line;
    *node = *slot;
    return VB_OK;
}

vb_status document_ignore(struct document *document, const struct node *message, struct span name)
{
    if (document->ignored.count == IGNORED_MAX)
        return VB_OK;
    struct ignored_field field = {document->source->message, .path = node_path(message)};
    text_append(field.path.text, sizeof field.path.text, "%s%s", message->parent ? "." : "",
                span_show(name).text);
    if (!ignored_wants(&document->ignored, &field))
        return VB_OK;
    field.source = span_show(span_of(document->source->name));
    if (document->source->encoding != VB_ENCODING_BINARY)
        field.meant = ignored_suggest(message->type, name);
    return ignored_add(&document->ignored, &field);
}

vb_status document_check_depth(int depth)
{
    if (depth > DOCUMENT_DEPTH_MAX)
        return FAIL(VB_ERR_INVALID, "it is nested more than %d deep, which is the limit",
                    DOCUMENT_DEPTH_MAX);
    return VB_OK;
}

bool node_take_real(struct node *node, double value)
{
    if (node->field->type != PROTOBUF_C_TYPE_FLOAT && node->field->type != PROTOBUF_C_TYPE_DOUBLE)
        return false;
    node->real = node->field->type == PROTOBUF_C_TYPE_FLOAT ? (float)value : value;
    return true;
}

bool node_take_integer(struct node *node, int64_t value)
{
    switch (node->field->type) {
    case PROTOBUF_C_TYPE_BOOL:
        if (value != 0 && value != 1)
            return false;
        break;
    case PROTOBUF_C_TYPE_INT32:
    case PROTOBUF_C_TYPE_ENUM:
        if (value < INT32_MIN || value > INT32_MAX)
            return false;
        break;
    case PROTOBUF_C_TYPE_INT64:
        break;
    default:
        return node_take_real(node, (double)value);
    }
    node->integer = value;
    return true;
}

bool node_take_name(struct node *node, struct span name)
{
    if (node->field->type == PROTOBUF_C_TYPE_BOOL) {
        node->integer = span_equals(name, "true") || span_equals(name, "t");
        return node->integer || span_equals(name, "false") || span_equals(name, "f");
    }
    if (node->field->type != PROTOBUF_C_TYPE_ENUM)
        return false;
    const ProtobufCEnumDescriptor *type = node->field->descriptor;
    for (unsigned i = 0; i < type->n_values; i++)
        if (span_equals(name, type->values[i].name))
            return node_take_integer(node, type->values[i].value);
    return false;
}

static bool is_utf8(struct span text)
{
    json_t *string = json_stringn(text.start, text.length);
    json_decref(string);
    return string != NULL;
}

vb_status node_take_text(struct node *node, const char *text, size_t bytes)
{
    struct span value = {text, (int)bytes};
    if (memchr(text, '\0', bytes) || !is_utf8(value))
        return FAIL(VB_ERR_INVALID, "%s is \"%s\", but must be UTF-8 text with no zero byte",
                    node_path(node).text, span_show(value).text);
    char *copy = span_copy(value);
    if (!copy)
        return VB_ERR_NOMEM;
    free(node->text);
    node->text = copy;
    return VB_OK;
}

static struct line_text describe_type(const ProtobufCFieldDescriptor *field)
{
    switch (field->type) {
    case PROTOBUF_C_TYPE_BOOL:
        return (struct line_text){"true or false"};
    case PROTOBUF_C_TYPE_INT32:
        return (struct line_text){"an integer of at most 32 bits"};
    case PROTOBUF_C_TYPE_INT64:
        return (struct line_text){"an integer of at most 64 bits"};
    case PROTOBUF_C_TYPE_STRING:
        return (struct line_text){"text in quotes"};
    case PROTOBUF_C_TYPE_MESSAGE:
        return (struct line_text){"a message, in { }"};
    case PROTOBUF_C_TYPE_ENUM: {
        const ProtobufCEnumDescriptor *type = field->descriptor;
        struct line_text names = {"one of"};
        for (unsigned i = 0; i < type->n_values; i++)
            text_append(names.text, sizeof names.text, "%s %s", i ? "," : "", type->values[i].name);
        return names;
    }
    default:
        return (struct line_text){"a number"};
    }
}

vb_status node_refuse(const struct node *node, struct span value)
{
    return FAIL(VB_ERR_INVALID, "%s is %s, but must be %s", node_path(node).text,
                span_show(value).text, describe_type(node->field).text);
}
