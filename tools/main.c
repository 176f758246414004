/* The `verbena` command: it hands its arguments to a subcommand. */
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "perf/perf.h"
#include "tools/command.h"
#include "verbena.h"

static const struct subcommand {
    const char *name;
    int (*main)(int argc, char **argv);
    const char *summary;
} subcommands[] = {
    {"run", run_main, "start and watch this node's ranks"},
    {"perf", perf_main, "benchmark and check the collectives"},
    {"info", info_main, "show devices, topology, limits, and RDMA problems"},
    {"config", config_main, "show every setting with its value, origin and meaning"},
    {"stats", stats_main, "sum up step statistics, and name the straggler"},
    {"mem", mem_main, "sum up a memory dump, or draw it"},
    {"status", status_main, "show what each rank of a running job is doing"},
    {"metrics", metrics_main, "print or serve this host's ranks' metrics for Prometheus"},
};

static void print_usage(FILE *stream)
{
    fputs("usage: verbena COMMAND [ARG...]\n"
          "       verbena --help | --version\n\n",
          stream);
    for (size_t i = 0; i < COUNT_OF(subcommands); i++)
        fprintf(stream, "  %-9s%s\n", subcommands[i].name, subcommands[i].summary);
    fputs("\n`verbena COMMAND --help` describes a command.\n", stream);
}

static int dispatch(int argc, char **argv)
{
    if (argc < 1) {
        print_usage(stderr);
        return EXIT_USAGE;
    }
    if (!strcmp(argv[0], "--help") || !strcmp(argv[0], "-h")) {
        print_usage(stdout);
        return EXIT_SUCCESS;
    }
    if (!strcmp(argv[0], "--version")) {
        puts("verbena " VB_VERSION);
        return EXIT_SUCCESS;
    }
    for (size_t i = 0; i < COUNT_OF(subcommands); i++)
        if (!strcmp(argv[0], subcommands[i].name))
            return subcommands[i].main(argc, argv);
    command_complain("\"%s\" is not a command; see `verbena --help`", argv[0]);
    return EXIT_USAGE;
}

/* Otherwise a socket or a shared page could get the number of a closed stream, and be written to.
 * Writes to the stand-in still fail. */
static void occupy_closed_streams(void)
{
    for (int fd = STDIN_FILENO; fd <= STDERR_FILENO; fd++)
        if (fcntl(fd, F_GETFD) < 0)
            open("/dev/null", O_RDONLY);
}

int main(int argc, char **argv)
{
    occupy_closed_streams();
    int status;
    if (!perf_run_as_link(argc, argv, &status))
        status = dispatch(argc - 1, argv + 1);
    if (fflush(stdout) == 0 && !ferror(stdout))
        return status;
    command_complain("cannot write the output: %m");
    return status ? status : EXIT_FAILURE;
}
