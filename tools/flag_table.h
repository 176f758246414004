/* A subcommand's flags as one table, from which come its parser and its help. */
#pragma once

#include <limits.h>

#include "base/util.h"
#include "verbena.h"

/* Codes from here on have no letter. */
#define FLAG_LONG_ONLY (UCHAR_MAX + 1)

/* A row without help is not listed. It is another name for the first row of its code, or else,
 * without a value, a flag that is known only to be refused by name. */
struct flag_row {
    int code;
    const char *name;
    const char *value; /* as help shows it; NULL: it takes none */
    const char *help;
    const char *why_refused; /* of another program's flag; `value` is then the one that is taken */
};

struct flag_table {
    const struct flag_row *rows;
    size_t count;
    const char *operand; /* the one that may be given, as help shows it, or NULL */
    const char *about;
    /* An error says what is wrong, and the parser names the flag. */
    vb_status (*apply)(void *options, const struct flag_row *row, const char *text);
    const char *surplus_hint; /* for an argument too many, or NULL */
    /* The operand is a program: it and all that follows stay in argv, from optind on. Long names
     * may then have one dash, as mpirun's -np does, and underscores, as torchrun's do. */
    bool runs_program;
};

/* Whether to go on; if not, it has printed the help or a complaint, and set the exit status. */
bool flag_table_parse(const struct flag_table *table, int argc, char **argv, void *options,
                      const char **operand, int *exit_status);
