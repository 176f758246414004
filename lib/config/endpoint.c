#include "config/endpoint.h"

#include <ctype.h>
#include <stdio.h>
#include <string.h>

bool endpoint_parse_host(struct span text, struct endpoint *endpoint)
{
    if (text.length >= 2 && text.start[0] == '[' && span_end(text)[-1] == ']')
        text = span_between(text.start + 1, span_end(text) - 1);
    if (!text.length || text.length >= HOST_NAME_CAPACITY)
        return false;
    int colons = 0;
    for (int i = 0; i < text.length; i++) {
        if (!isalnum((unsigned char)text.start[i]) && !strchr("-._:%", text.start[i]))
            return false;
        colons += text.start[i] == ':';
    }
    if (colons == 1) /* host:port; an IPv6 address has two or more */
        return false;
    snprintf(endpoint->host, sizeof endpoint->host, "%.*s", text.length, text.start);
    return true;
}

static bool parse_endpoint(struct span text, struct endpoint *endpoint)
{
    const char *colon = memrchr(text.start, ':', text.length);
    int64_t port;
    if (!colon || !span_to_integer(span_between(colon + 1, span_end(text)), 1, UINT16_MAX, &port) ||
        !endpoint_parse_host(span_between(text.start, colon), endpoint))
        return false;
    endpoint->port = (int)port;
    /* Without brackets, fd00::1:80 could be an address alone. */
    return text.start[0] == '[' || !strchr(endpoint->host, ':');
}

/* Keeps the first `capacity` endpoints, and only checks the rest. */
static size_t parse_list(const char *list, struct endpoint *endpoints, size_t capacity)
{
    size_t count = 0;
    struct endpoint dropped;
    for (struct span rest = span_of(list), item; span_next_item(&rest, &item); count++)
        if (count == ENDPOINTS_MAX ||
            !parse_endpoint(item, count < capacity ? &endpoints[count] : &dropped))
            return 0;
    return count;
}

size_t endpoints_parse(const char *list, struct endpoint endpoints[ENDPOINTS_MAX])
{
    return parse_list(list, endpoints, ENDPOINTS_MAX);
}

size_t endpoints_parse_first(const char *list, struct endpoint *first)
{
    return parse_list(list, first, 1);
}

void endpoint_format(const struct endpoint *endpoint, char *text, size_t capacity)
{
    snprintf(text, capacity, strchr(endpoint->host, ':') ? "[%s]:%d" : "%s:%d", endpoint->host,
             endpoint->port);
}

bool port_range_parse(const char *text, struct port_range *range)
{
    struct span whole = span_of(text), before, after;
    int64_t first, last;
    if (!(span_split(whole, '-', &before, &after) || span_split(whole, ':', &before, &after)) ||
        !span_to_integer(before, 1, UINT16_MAX, &first) ||
        !span_to_integer(after, first, UINT16_MAX, &last))
        return false;
    *range = (struct port_range){first, last};
    return true;
}
