/* What the subcommands share. Each takes its own name as argv[0], and returns the exit status. */
#pragma once

#include "base/error.h"
#include "base/util.h"
#include "config/settings.h"
#include "verbena.h"

#define EXIT_USAGE 2

int run_main(int argc, char **argv);
int info_main(int argc, char **argv);
int config_main(int argc, char **argv);
int stats_main(int argc, char **argv);
int mem_main(int argc, char **argv);
int status_main(int argc, char **argv);
int metrics_main(int argc, char **argv);

/* On stderr, after "verbena: ", with each line made printable. */
void command_complain(const char *format, ...) PRINTF_LIKE(1);
/* Complains, points to the subcommand's --help, and returns EXIT_USAGE. */
int command_misuse(const char *subcommand, const char *format, ...) PRINTF_LIKE(2);
/* The exit status for an outcome. It complains of a failure, with the last error. */
int command_conclude(vb_status status);

/* A config for a group of one, whatever place in a job the environment names. */
vb_status command_config_alone(vb_config **config);

/* A flag's value in seconds, which may have a fraction. */
vb_status command_parse_seconds(const char *text, int64_t *milliseconds);

/* As far as it goes, for a subcommand that holds a descriptor for each rank of a job. */
void command_raise_descriptor_limit(void);

/* As the launcher gives it, for what must come before vb_init; 0 without one. */
int64_t command_local_rank(void);
