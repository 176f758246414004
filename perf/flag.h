/* The values of flags. An error says what the flag takes, and the caller names the flag. */
#pragma once

#include "base/util.h"
#include "tools/flag_table.h"
#include "verbena.h"

#define FLAG_ITERATIONS_MAX 100000000

vb_status flag_integer(const char *text, int least, int most, int *value);
vb_status flag_positive(const char *text, double *value);
/* As a setting's: 512, 64K or 1.5MiB, say. All units are powers of 1024. */
vb_status flag_size(const char *text, size_t *bytes);
/* The same, from 1 to 1G. */
vb_status flag_message_size(const char *text, size_t *bytes);
/* Whether -b and -e are in order. The error names both. */
vb_status flag_check_sizes(size_t first, size_t last);
/* The index of a name. The list ends in NULL. */
vb_status flag_choice(const char *text, const char *const *names, int *index);

/* Rows for another program's flags that are known only to be refused by name. The second has no
 * letter, and the third takes the one value that changes nothing here. */
#define REFUSED(letter, name, why)                                                                 \
    {                                                                                              \
        (letter), (name), .why_refused = (why)                                                     \
    }
#define REFUSED_LONG(name, why) REFUSED(2 * FLAG_LONG_ONLY + __COUNTER__, name, why)
#define ONLY(letter, name, value, why)                                                             \
    {                                                                                              \
        (letter), (name), (value), .why_refused = (why)                                            \
    }
/* For such a row. */
vb_status flag_refuse(const char *program, const struct flag_row *row, const char *text);
