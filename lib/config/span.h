/* A span is a string view: part of a text, read in place, with no terminator. */
#pragma once

#include "base/text.h"

struct span {
    const char *start;
    int length;
};

/* Both drop the white space at each end. */
struct span span_of(const char *text);
struct span span_between(const char *start, const char *end);
/* An environment variable's value, likewise; empty if it is not set. */
struct span span_of_variable(const char *name);

static inline const char *span_end(struct span span)
{
    return span.start + span.length;
}

/* Takes the next part off a list, passing over empty ones; false at the end. */
bool span_next_part(struct span *list, char separator, struct span *part);
/* The same for a comma list. */
bool span_next_item(struct span *list, struct span *item);
/* At the first separator; false, with the outputs untouched, if there is none. */
bool span_split(struct span span, char separator, struct span *before, struct span *after);
/* On the heap, with a terminator; NULL if memory runs out. */
char *span_copy(struct span span);
/* In any letter case. */
bool span_equals(struct span span, const char *word);
/* Decimal, or hexadecimal after 0x. False unless the whole span is a number within the bounds. */
bool span_to_integer(struct span span, int64_t min, int64_t max, int64_t *value);

/* Both use a decimal point, whatever the application's locale. */
bool span_to_real(struct span span, double *value);
struct short_text real_spell(double value);

/* For use within one expression, in a message: as printable_copy, with "..." if it is too long. */
struct line_text {
    char text[208];
};
struct line_text span_show(struct span span);

/* How many letters must be added, dropped or changed, in any letter case. */
size_t edit_distance(const char *typed, const char *known);
