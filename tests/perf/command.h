/* The real command, for tests that read its output. */
#pragma once

#include <jansson.h>
#include <math.h>

#include "base/util.h"
#include "tests/tools/shell.h"

/* Runs a script and checks its status. What it gives holds until the next call. */
struct shell *run_script(int status, const char *format, ...) PRINTF_LIKE(2);
json_t *output_as_json(const struct shell *shell);
double number_at(const json_t *object, const char *key);

/* Within what the six digits of a JSON report allow. */
static inline bool is_near(double a, double b)
{
    return fabs(a - b) <= 1e-4 * b;
}
