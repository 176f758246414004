/* NCCL's syntax for choosing devices and interfaces: a comma list of prefixes, each with an
 * optional :port. A leading ^ excludes the list, and a leading = asks for whole names. Case is
 * ignored. */
#pragma once

#include "base/util.h"

/* The port is -1 for an interface. An empty filter allows everything. */
bool name_filter_allows(const char *filter, const char *name, int port);

/* Whether it lists what to leave out. */
bool name_filter_excludes(const char *filter);
bool name_filter_is_valid(const char *filter);
