/* The summary as tables. */
#pragma once

#include "tools/stats/summary.h"

/* On stdout. It sorts the summary's rows. */
void summary_print(const struct summary *summary);
