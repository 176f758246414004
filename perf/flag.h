/* The values of flags. An error says what the flag takes, and the caller names the flag. */
#pragma once

#include "base/util.h"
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
