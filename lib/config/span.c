#include "config/span.h"

#include <ctype.h>
#include <errno.h>
#include <locale.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/heap.h"
#include "base/printable.h"

#define NAME_LETTERS_MAX 64

struct span span_between(const char *start, const char *end)
{
    while (start < end && isspace((unsigned char)*start))
        start++;
    while (start < end && isspace((unsigned char)end[-1]))
        end--;
    return (struct span){start, (int)MIN(end - start, INT32_MAX)};
}

struct span span_of(const char *text)
{
    return span_between(text, text + strlen(text));
}

struct span span_of_variable(const char *name)
{
    return span_of(getenv(name) ?: "");
}

bool span_split(struct span span, char separator, struct span *before, struct span *after)
{
    const char *found = memchr(span.start, separator, span.length);
    if (!found)
        return false;
    *before = span_between(span.start, found);
    *after = span_between(found + 1, span_end(span));
    return true;
}

bool span_next_part(struct span *list, char separator, struct span *part)
{
    while (list->length) {
        if (!span_split(*list, separator, part, list)) {
            *part = span_between(list->start, span_end(*list));
            *list = (struct span){span_end(*list), 0};
        }
        if (part->length)
            return true;
    }
    return false;
}

bool span_next_item(struct span *list, struct span *item)
{
    return span_next_part(list, ',', item);
}

char *span_copy(struct span span)
{
    char *copy = heap_calloc(span.length + 1, 1);
    return copy ? memcpy(copy, span.start, span.length) : NULL;
}

bool span_equals(struct span span, const char *word)
{
    return strlen(word) == (size_t)span.length && strncasecmp(span.start, word, span.length) == 0;
}

bool span_to_integer(struct span span, int64_t min, int64_t max, int64_t *value)
{
    char digits[32], *end;
    if (!span.length || span.length >= (int)sizeof digits)
        return false;
    snprintf(digits, sizeof digits, "%.*s", span.length, span.start);
    errno = 0;
    int64_t number = strtoll(digits, &end, strncasecmp(digits, "0x", 2) == 0 ? 16 : 10);
    if (errno || *end || number < min || number > max)
        return false;
    *value = number;
    return true;
}

/* glibc allocates nothing for this one, so it cannot fail and needs no release. */
static locale_t plain_locale(void)
{
    return newlocale(LC_ALL_MASK, "C", NULL);
}

bool span_to_real(struct span span, double *value)
{
    char digits[512], *end;
    if (!span.length || span.length >= (int)sizeof digits)
        return false;
    snprintf(digits, sizeof digits, "%.*s", span.length, span.start);
    double number = strtod_l(digits, &end, plain_locale());
    if (end != digits + span.length)
        return false;
    *value = number;
    return true;
}

struct short_text real_spell(double value)
{
    struct short_text spelling;
    locale_t before = uselocale(plain_locale());
    snprintf(spelling.text, sizeof spelling.text, "%.15g", value);
    uselocale(before);
    return spelling;
}

struct line_text span_show(struct span span)
{
    struct line_text shown = {""};
    int kept = MIN(span.length, (int)(sizeof shown.text - sizeof "..."));
    for (int i = 0; i < kept; i++)
        shown.text[i] = (char)(span.start[i] ?: '?');
    printable_copy(shown.text, sizeof shown.text, shown.text);
    text_append(shown.text, sizeof shown.text, "%s", kept < span.length ? "..." : "");
    return shown;
}

/* Levenshtein's, a row at a time. */
size_t edit_distance(const char *typed, const char *known)
{
    size_t row[NAME_LETTERS_MAX + 1], length = strnlen(known, NAME_LETTERS_MAX);
    for (size_t j = 0; j <= length; j++)
        row[j] = j;
    for (; *typed; typed++) {
        size_t diagonal = row[0]++;
        for (size_t j = 1; j <= length; j++) {
            size_t replaced = diagonal + (strncasecmp(typed, &known[j - 1], 1) != 0);
            diagonal = row[j];
            row[j] = MIN(replaced, MIN(row[j], row[j - 1]) + 1);
        }
    }
    return row[length];
}
