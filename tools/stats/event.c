#include "tools/stats/event.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>

#include "base/printable.h"
#include "base/text.h"

bool attribute_next(const char **list, struct attribute *attribute)
{
    const char *name = *list, *equals = strchr(name, '=');
    if (!equals)
        return false;
    text_copy(attribute->name, MIN(sizeof attribute->name, (size_t)(equals - name) + 1), name);
    /* The job's name comes last, and may hold anything. */
    const char *value = equals + 1, *comma = strstr(value, ", ");
    bool last = !comma || strcmp(attribute->name, "job") == 0;
    size_t length = last ? strlen(value) : (size_t)(comma - value);
    *list = last ? "" : comma + 2;
    length -= last && length && value[length - 1] == ')';
    text_copy(attribute->value, MIN(sizeof attribute->value, length + 1), value);
    return true;
}

bool attribute_number(const struct attribute *attribute, const char *name, int base,
                      uint64_t *number)
{
    if (strcmp(attribute->name, name) != 0)
        return false;
    *number = strtoull(attribute->value, NULL, base);
    return true;
}

/* See STATS_ESCAPED_CHARACTERS. */
static void unescape(char *text)
{
    char *end = text;
    for (const char *at = text; *at; at++) {
        bool is_escape =
            at[0] == '%' && isxdigit((unsigned char)at[1]) && isxdigit((unsigned char)at[2]);
        *end++ = is_escape ? (char)strtol((char[]){at[1], at[2], '\0'}, NULL, 16) : *at;
        at += is_escape ? 2 : 0;
    }
    *end = '\0';
}

static void read_attributes(struct event *event)
{
    struct attribute attribute;
    for (const char *list = event->attributes; attribute_next(&list, &attribute);) {
        event->in_step |= attribute_number(&attribute, "step", 10, &event->step);
        event->failed |= strcmp(attribute.name, "failed") == 0;
        event->on_device |=
            strcmp(attribute.name, "memory") == 0 && strcmp(attribute.value, "device") == 0;
        if (strcmp(attribute.name, "group_name") == 0) {
            unescape(attribute.value);
            printable_copy(event->group_name, sizeof event->group_name, attribute.value);
        }
        attribute_number(&attribute, "group", 16, &event->group);
        attribute_number(&attribute, "sequence", 10, &event->sequence);
        attribute_number(&attribute, "bytes", 10, &event->bytes);
        attribute_number(&attribute, "ranks", 10, &event->ranks);
        attribute_number(&attribute, "batch", 10, &event->batch);
    }
}

bool event_read(const Tensorflow__NodeExecStats *node, struct event *event)
{
    const char *name = node->node_name, *label = node->timeline_label, *serial = strrchr(name, '_');
    size_t length = strlen(name);
    if (node->thread_id == THREAD_HEADER || node->thread_id >= THREAD_COUNT || !serial ||
        strncmp(label, name, length) != 0 || strncmp(label + length, " = ", 3) != 0)
        return false;
    const char *type = label + length + 3, *bracket = strchr(type, '(');
    if (!bracket)
        return false;

    *event = (struct event){.thread = node->thread_id, .attributes = bracket + 1};
    text_copy(event->type, MIN(sizeof event->type, (size_t)(bracket - type) + 1), type);
    text_copy(event->name, MIN(sizeof event->name, (size_t)(serial - name) + 1), name);
    if (strcmp(event->name, event->type) == 0)
        event->name[0] = '\0';
    printable_copy(event->type, sizeof event->type, event->type);
    printable_copy(event->name, sizeof event->name, event->name);
    read_attributes(event);

    event->start = time_bounded(node->all_start_nanos);
    event->called = MIN(time_bounded(node->scheduled_nanos), event->start);
    event->end = event->start + time_bounded(node->op_end_rel_nanos);
    event->arrival = MIN(event->start + time_bounded(node->op_start_rel_nanos), event->end);
    event->pools = MIN(node->n_memory, EVENT_POOLS);
    for (size_t pool = 0; pool < event->pools; pool++) {
        event->pool_in_use[pool] = node->memory[pool]->allocator_bytes_in_use;
        event->pool_peak[pool] = node->memory[pool]->peak_bytes;
    }
    return true;
}
