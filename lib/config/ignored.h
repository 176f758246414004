/* The fields of config files that Verbena does not know. */
#pragma once

#include <protobuf-c/protobuf-c.h>

#include "config/span.h"
#include "verbena.h"

#define IGNORED_MAX 200

struct ignored_field {
    vb_config_message message;
    struct line_text source, path;
    struct line_text meant; /* the known field that it may be a typo for, or empty */
};

/* Each field once, and only the first IGNORED_MAX. */
struct ignored_list {
    struct ignored_field *fields;
    size_t count;
};

bool ignored_wants(const struct ignored_list *list, const struct ignored_field *field);
vb_status ignored_add(struct ignored_list *list, const struct ignored_field *field);
vb_status ignored_add_all(struct ignored_list *list, const struct ignored_list *more);
/* A field of the message whose name is close, or the path to one of that name further in. */
struct line_text ignored_suggest(const ProtobufCMessageDescriptor *type, struct span name);
/* Warns of those that look like typos. */
void ignored_warn(const struct ignored_list *list);
