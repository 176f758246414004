/* The two forms of `verbena status`. The text is drawn from the JSON. */
#pragma once

#include <jansson.h>

#include "tools/status/survey.h"

/* Every string is printable. NULL if memory ran out. */
json_t *status_describe(const struct job_view *job);
void status_print(const json_t *job);
