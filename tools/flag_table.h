/* A test's flags as one table, from which come its parser and its help. */
#pragma once

#include <limits.h>

#include "base/util.h"
#include "verbena.h"

/* Codes from here on have no letter. */
#define FLAG_LONG_ONLY (UCHAR_MAX + 1)

struct flag_row {
    int code;
    const char *name;
    const char *value; /* NULL: it takes none */
    const char *help;  /* NULL: it is known only to be refused by name */
};

struct flag_table {
    const struct flag_row *rows;
    size_t count;
    const char *operand; /* the one that may be given, as help shows it, or NULL */
    const char *about;
    /* An error says what is wrong, and the parser names the flag. */
    vb_status (*apply)(void *options, const struct flag_row *row, const char *text);
};

/* Whether to go on; if not, it has printed the help or a complaint, and set the exit status. */
bool flag_table_parse(const struct flag_table *table, int argc, char **argv, void *options,
                      const char **operand, int *exit_status);
