/* What the tests' reports share. */
#pragma once

#include <jansson.h>
#include <stdio.h>

#include "base/error.h"

/* The caller complains of it, so the command need not do so again at its end. */
static inline vb_status fail_to_write(const char *what)
{
    clearerr(stdout);
    return FAIL(VB_ERR_SYSTEM, "cannot write the %s: %m", what);
}

/* Shows progress through a pipe, and ends a test whose output is lost. */
static inline vb_status table_flush(void)
{
    return fflush(stdout) != 0 || ferror(stdout) ? fail_to_write("table") : VB_OK;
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
        return fail_to_write("JSON");
    return VB_OK;
}
