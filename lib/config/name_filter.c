#include "config/name_filter.h"

#include <string.h>

#include "config/span.h"

#define ANY_PORT (-1)

struct filter {
    bool excludes, exact;
    struct span list;
};

struct pattern {
    struct span name;
    int64_t port;
};

static struct filter filter_read(const char *text)
{
    struct filter filter = {.list = span_of(text)};
    while (filter.list.length) {
        if (*filter.list.start == '^' && !filter.excludes)
            filter.excludes = true;
        else if (*filter.list.start == '=' && !filter.exact)
            filter.exact = true;
        else
            break;
        filter.list = span_between(filter.list.start + 1, span_end(filter.list));
    }
    return filter;
}

static bool pattern_read(struct span item, struct pattern *pattern)
{
    struct span port;
    *pattern = (struct pattern){item, ANY_PORT};
    if (span_split(item, ':', &pattern->name, &port) &&
        !span_to_integer(port, 0, UINT8_MAX, &pattern->port))
        return false;
    return pattern->name.length &&
           strcspn(pattern->name.start, "^=*?;/\"' \t\r\n") >= (size_t)pattern->name.length;
}

static bool pattern_matches(const struct pattern *pattern, bool exact, const char *name, int port)
{
    if (pattern->port != ANY_PORT && port != ANY_PORT && pattern->port != port)
        return false;
    return exact ? span_equals(pattern->name, name)
                 : strncasecmp(name, pattern->name.start, pattern->name.length) == 0;
}

bool name_filter_allows(const char *text, const char *name, int port)
{
    struct filter filter = filter_read(text);
    if (!filter.list.length)
        return true;
    struct pattern pattern;
    for (struct span item; span_next_item(&filter.list, &item);)
        if (pattern_read(item, &pattern) && pattern_matches(&pattern, filter.exact, name, port))
            return !filter.excludes;
    return filter.excludes;
}

bool name_filter_excludes(const char *text)
{
    return filter_read(text).excludes;
}

bool name_filter_is_valid(const char *text)
{
    struct filter filter = filter_read(text);
    struct pattern pattern;
    int patterns = 0;
    for (struct span item; span_next_item(&filter.list, &item); patterns++)
        if (!pattern_read(item, &pattern))
            return false;
    return patterns || !span_of(text).length;
}
