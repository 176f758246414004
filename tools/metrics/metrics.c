/* verbena metrics: copies the pages of this host's ranks, and prints or serves them. */
#include <stdlib.h>
#include <string.h>

#include "base/heap.h"
#include "bootstrap/addresses.h"
#include "tools/command.h"
#include "tools/flag_table.h"
#include "tools/metrics/exposition.h"
#include "tools/metrics/server.h"
#include "tools/processes.h"

#define DEFAULT_HOST "127.0.0.1"
#define DEFAULT_PORT "29490"

enum { FLAG_SERVE = FLAG_LONG_ONLY, FLAG_LISTEN };

struct request {
    const char *wanted; /* a process or a job; NULL: all */
    bool serves;
    struct address address;
};

struct ranks {
    const char *job; /* NULL: any */
    struct metrics_page *pages;
    size_t count, capacity;
    bool incomplete; /* memory ran out */
};

/* A process that has just been forked holds its parent's page for a moment. */
static bool is_known(const struct ranks *ranks, const struct metrics_page *page)
{
    for (size_t i = 0; i < ranks->count; i++)
        if (ranks->pages[i].member.id == page->member.id)
            return true;
    return false;
}

static bool make_room(struct ranks *ranks)
{
    if (ranks->count < ranks->capacity)
        return true;
    size_t capacity = 2 * ranks->capacity + 8;
    struct metrics_page *pages = heap_resize(ranks->pages, capacity, sizeof *pages);
    if (!pages)
        return false;
    ranks->pages = pages;
    ranks->capacity = capacity;
    return true;
}

static void try_descriptor(void *context, pid_t pid, const char *path)
{
    struct ranks *ranks = context;
    struct metrics_page page;
    if (!metrics_page_read(path, &page) || !page.member.size || is_known(ranks, &page) ||
        (ranks->job && strcmp(ranks->job, page.member.job) != 0))
        return;
    if (make_room(ranks))
        ranks->pages[ranks->count++] = page;
    else
        ranks->incomplete = true;
}

static int compare_ranks(const void *one, const void *other)
{
    const struct member_identity *a = &((const struct metrics_page *)one)->member;
    const struct member_identity *b = &((const struct metrics_page *)other)->member;
    return COMPARE(a->run, b->run) ?: COMPARE(a->rank, b->rank);
}

/* A number is a process's id if that leads to a rank, and otherwise a job's name. */
static vb_status find_ranks(const char *wanted, struct ranks *ranks)
{
    struct descriptor_search search = {
        .of_any_user = true, .found = try_descriptor, .context = ranks};
    int64_t pid;
    if (wanted && span_to_integer(span_of(wanted), 1, INT32_MAX, &pid)) {
        search.ancestor = (pid_t)pid;
        TRY(processes_search(&search));
    }
    if (!ranks->count) {
        search.ancestor = 0;
        ranks->job = wanted;
        TRY(processes_search(&search));
    }
    if (ranks->count)
        qsort(ranks->pages, ranks->count, sizeof *ranks->pages, compare_ranks);
    return ranks->incomplete ? FAIL(VB_ERR_NOMEM, "memory ran out") : VB_OK;
}

/* A server outlasts the jobs that it reports on, so for it no rank is no error. */
static vb_status scrape(void *context, FILE *stream)
{
    const struct request *request = context;
    struct ranks ranks = {0};
    vb_status status = find_ranks(request->wanted, &ranks);
    if (status == VB_OK && !ranks.count && request->wanted && !request->serves)
        status = FAIL(VB_ERR_INVALID, "no rank on this host belongs to a process or job %s",
                      request->wanted);
    if (status == VB_OK)
        exposition_write(stream, ranks.pages, ranks.count);
    free(ranks.pages);
    return status;
}

static vb_status parse_address(const char *text, struct address *address)
{
    struct span whole = span_of(text), host = span_of(DEFAULT_HOST), port = whole;
    const char *colon = strrchr(text, ':');
    if (colon) {
        host = span_between(whole.start, colon);
        port = span_between(colon + 1, span_end(whole));
    }
    struct endpoint endpoint;
    int64_t number;
    if (!endpoint_parse_host(host, &endpoint) || !span_to_integer(port, 0, UINT16_MAX, &number))
        return FAIL(VB_ERR_INVALID,
                    "\"%s\" is neither PORT nor HOST:PORT; 0.0.0.0:PORT is on all interfaces",
                    text);
    endpoint.port = (int)number;
    struct address found[RESOLVED_MAX];
    if (!addresses_resolve(&endpoint, found))
        return VB_ERR_INVALID;
    *address = found[0];
    return VB_OK;
}

static vb_status take_flag(void *options, const struct flag_row *row, const char *text)
{
    struct request *request = options;
    if (row->code == FLAG_SERVE && request->serves)
        return VB_OK;
    request->serves = true;
    return parse_address(row->code == FLAG_LISTEN ? text : DEFAULT_PORT, &request->address);
}

int metrics_main(int argc, char **argv)
{
    static const struct flag_row rows[] = {
        {FLAG_SERVE, "serve", NULL,
         "serve them at http://" DEFAULT_HOST ":" DEFAULT_PORT "/metrics, until killed"},
        {FLAG_LISTEN, "listen", "[HOST:]PORT", "serve them there; port 0 takes a free one"},
    };
    static const struct flag_table table = {
        .rows = rows,
        .count = COUNT_OF(rows),
        .operand = "[PID | JOB]",
        .about = "Prints the live metrics of this host's ranks in Prometheus's text format: this\n"
                 "user's, or as root everybody's. PID is a rank's or a launcher's, and JOB is a\n"
                 "VERBENA_JOB_ID.",
        .apply = take_flag,
        .surplus_hint = "give one process or job",
    };
    struct request request = {0};
    int exit_status;
    if (!flag_table_parse(&table, argc, argv, &request, &request.wanted, &exit_status))
        return exit_status;
    /* `--serve 9000` looks as if it chose a port. */
    if (request.serves && request.wanted)
        command_complain("showing only the ranks of the process or job %s; a port goes after "
                         "--listen",
                         request.wanted);
    return command_conclude(request.serves ? server_run(&request.address, scrape, &request)
                                           : scrape(&request, stdout));
}
