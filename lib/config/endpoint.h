/* Where a store is: a comma list of host:port, with an IPv6 address as [address]:port. */
#pragma once

#include "base/socket.h"
#include "config/span.h"

#define HOST_NAME_CAPACITY 256
#define ENDPOINTS_MAX 16

struct endpoint {
    char host[HOST_NAME_CAPACITY]; /* without brackets */
    int port;
};

/* Gives how many it read: 0 if the list is malformed, empty or too long. */
size_t endpoints_parse(const char *list, struct endpoint endpoints[ENDPOINTS_MAX]);
/* The same, but keeps only the first, which saves 4 KiB of stack. */
size_t endpoints_parse_first(const char *list, struct endpoint *first);
/* A name or an address with no port. An IPv6 address may have brackets. */
bool endpoint_parse_host(struct span text, struct endpoint *endpoint);
void endpoint_format(const struct endpoint *endpoint, char *text, size_t capacity);

/* FIRST-LAST, or FIRST:LAST as iptables has it. */
bool port_range_parse(const char *text, struct port_range *range);
