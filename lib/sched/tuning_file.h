/* The file that VERBENA_TUNING_FILE names. docs/tuning.md gives its format. */
#pragma once

#include <stdio.h>

#include "config/settings.h"
#include "sched/tuning.h"

/* A release reads every version up to its own. */
#define TUNING_VERSION 1
#define TUNING_FILE_BYTES_MAX (256 * KIB)
/* Of each of a link's figures: ten seconds, or 100 bytes a second. */
#define TUNING_COST_MAX INT64_C(10000000000)

/* An error names the file, the line and the fix. */
vb_status tuning_load(const char *path, struct tuning *tuning);
/* Loads the file that the settings name, if any, and puts its digest among them. */
vb_status tuning_load_named(struct settings *settings, struct tuning *tuning);
/* Writes what tuning_load reads. The caller checks the stream for errors. */
void tuning_print(const struct tuning *tuning, FILE *stream);
/* The same for files that differ only in spelling, comments and order. */
uint64_t tuning_digest(const struct tuning *tuning);
