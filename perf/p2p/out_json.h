/* The file of --out_json, with the keys of perftest's own, since its parsers read it. */
#pragma once

#include "perf/p2p/report.h"

/* As in perftest, each row takes the place of the one before. */
vb_status out_json_write(const struct p2p_report *report, const struct p2p_row *row);
