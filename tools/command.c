#include "tools/command.h"

#include <limits.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>

#include "base/printable.h"
#include "base/text.h"
#include "config/span.h"

#define SECONDS_MAX 86400

void command_complain(const char *format, ...)
{
    char text[ERROR_TEXT_MAX];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    char shown[sizeof text + 1] = "";
    for (char *rest = text, *line; (line = strsep(&rest, "\n"));) {
        printable_copy(line, sizeof text, line);
        text_append(shown, sizeof shown, "%s\n", line);
    }
    /* In one write, so that the ranks' output does not split it. */
    fprintf(stderr, "verbena: %s", shown);
}

int command_misuse(const char *subcommand, const char *format, ...)
{
    char text[ERROR_TEXT_MAX];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    command_complain("%s; see `verbena %s --help`", text, subcommand);
    return EXIT_USAGE;
}

int command_conclude(vb_status status)
{
    if (status == VB_OK)
        return EXIT_SUCCESS;
    command_complain("%s", vb_last_error());
    return EXIT_FAILURE;
}

vb_status command_config_alone(vb_config **config)
{
    vb_config *made;
    TRY(vb_config_create(&made));
    vb_status status = vb_config_set(made, "RANK", "0");
    if (status == VB_OK)
        status = vb_config_set(made, "WORLD_SIZE", "1");
    if (status == VB_OK)
        *config = made;
    else
        vb_config_destroy(made);
    return status;
}

vb_status command_parse_seconds(const char *text, int64_t *milliseconds)
{
    double seconds;
    if (!span_to_real(span_of(text), &seconds) || !(seconds >= 0 && seconds <= SECONDS_MAX))
        return FAIL(VB_ERR_INVALID, "\"%s\" is not a number of seconds from 0 to %d", text,
                    SECONDS_MAX);
    *milliseconds = (int64_t)(seconds * 1000);
    return VB_OK;
}

void command_raise_descriptor_limit(void)
{
    struct rlimit limit;
    getrlimit(RLIMIT_NOFILE, &limit);
    limit.rlim_cur = limit.rlim_max;
    setrlimit(RLIMIT_NOFILE, &limit);
}

/* Where a launcher gives only the rank, that serves as well if each
 * host has a run of ranks. */
int64_t command_local_rank(void)
{
    static const char *const variables[] = {"LOCAL_RANK",      "OMPI_COMM_WORLD_LOCAL_RANK",
                                            "MPI_LOCALRANKID", "RANK",
                                            "SLURM_LOCALID",   "PMI_RANK"};
    int64_t rank;
    for (size_t i = 0; i < COUNT_OF(variables); i++)
        if (span_to_integer(span_of(getenv(variables[i]) ?: ""), 0, INT_MAX, &rank))
            return rank;
    return 0;
}
