/* The summary as one JSON document, on stdout. */
#pragma once

#include "tools/stats/summary.h"

vb_status summary_print_json(const struct summary *summary);
