/* What the tests' reports share. */
#pragma once

#include <jansson.h>
#include <stdio.h>

#include "base/error.h"

/* Shows progress through a pipe, and ends a test whose output is lost. */
static inline vb_status table_flush(void)
{
    if (fflush(stdout) != 0 || ferror(stdout))
        return FAIL(VB_ERR_SYSTEM, "cannot write the table: %m");
    return VB_OK;
}

/* A threshold of 0 is none. */
static inline json_t *json_threshold(double value)
{
    return value > 0 ? json_real(value) : json_null();
}

static inline vb_status json_print(const json_t *document)
{
    if (json_dumpf(document, stdout, JSON_INDENT(2) | JSON_REAL_PRECISION(6)) != 0 ||
        putchar('\n') == EOF || fflush(stdout) != 0)
        return FAIL(VB_ERR_SYSTEM, "cannot write the JSON: %m");
    return VB_OK;
}
