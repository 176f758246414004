/* Checks the results of the uneven collectives. Blocks have odd lengths that differ from rank to
 * rank and from size to size, and now and then one is empty. It times nothing. */
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "base/heap.h"
#include "perf/flag.h"
#include "perf/output.h"
#include "perf/perf.h"
#include "tools/command.h"
#include "tools/flag_table.h"

#define RANKS_MAX 2048
#define SIZE_FACTOR 4
#define BLOCKS_PER_EMPTY_ONE 8
#define ANY (-1) /* in place of a rank, where a block is the same for all */

struct uneven_options {
    int ranks;
    size_t last_bytes;
};

/* One call. Each buffer has room for `count` elements. */
struct trial {
    vb_comm *comm;
    int rank, ranks, root;
    size_t count;
    uint32_t *in, *out;
    size_t *in_counts, *out_counts;
    uint64_t wrong;
};

static uint64_t block_seed(const struct trial *trial, int from, int to)
{
    return hash_mix(hash_mix(trial->count, from), to);
}

static size_t block_length(const struct trial *trial, int from, int to)
{
    uint64_t draw = block_seed(trial, from, to);
    size_t most = trial->count / trial->ranks;
    return draw % BLOCKS_PER_EMPTY_ONE ? most - draw / BLOCKS_PER_EMPTY_ONE % (most / 2 + 1) : 0;
}

static uint32_t element(uint64_t seed, size_t index)
{
    return (uint32_t)hash_mix(seed, index);
}

/* These give the block's length. */
static size_t fill_block(const struct trial *trial, uint32_t *block, int from, int to,
                         uint32_t factor)
{
    uint64_t seed = block_seed(trial, from, to);
    size_t length = block_length(trial, from, to);
    for (size_t i = 0; i < length; i++)
        block[i] = factor * element(seed, i);
    return length;
}

static size_t check_block(struct trial *trial, const uint32_t *block, int from, int to,
                          uint32_t factor)
{
    uint64_t seed = block_seed(trial, from, to);
    size_t length = block_length(trial, from, to);
    for (size_t i = 0; i < length; i++)
        trial->wrong += block[i] != factor * element(seed, i);
    return length;
}

/* A block for each rank. */
static void fill_input(struct trial *trial, int from, uint32_t factor)
{
    uint32_t *block = trial->in;
    for (int to = 0; to < trial->ranks; block += trial->in_counts[to++])
        trial->in_counts[to] = fill_block(trial, block, from, to, factor);
}

static void count_output(struct trial *trial, int to)
{
    for (int from = 0; from < trial->ranks; from++)
        trial->out_counts[from] = block_length(trial, from, to);
}

static void check_output(struct trial *trial, int to)
{
    const uint32_t *block = trial->out;
    for (int from = 0; from < trial->ranks; from++)
        block += check_block(trial, block, from, to, 1);
}

static vb_status try_allgatherv(struct trial *trial)
{
    fill_block(trial, trial->in, trial->rank, ANY, 1);
    count_output(trial, ANY);
    TRY(vb_allgatherv(trial->comm, trial->in, trial->out, trial->out_counts, VB_U32, NULL, NULL));
    check_output(trial, ANY);
    return VB_OK;
}

/* Rank r gives r + 1 times the pattern. */
static vb_status try_reduce_scatterv(struct trial *trial)
{
    fill_input(trial, ANY, trial->rank + 1);
    TRY(vb_reduce_scatterv(trial->comm, trial->in, trial->out, trial->in_counts, VB_U32, VB_SUM,
                           NULL, NULL));
    check_block(trial, trial->out, ANY, trial->rank, trial->ranks * (trial->ranks + 1) / 2);
    return VB_OK;
}

static vb_status try_gatherv(struct trial *trial)
{
    fill_block(trial, trial->in, trial->rank, trial->root, 1);
    count_output(trial, trial->root);
    TRY(vb_gatherv(trial->comm, trial->in, trial->out, trial->out_counts, VB_U32, trial->root, NULL,
                   NULL));
    if (trial->rank == trial->root)
        check_output(trial, trial->root);
    return VB_OK;
}

static vb_status try_scatterv(struct trial *trial)
{
    fill_input(trial, trial->root, trial->rank == trial->root);
    TRY(vb_scatterv(trial->comm, trial->in, trial->out, trial->in_counts, VB_U32, trial->root, NULL,
                    NULL));
    check_block(trial, trial->out, trial->root, trial->rank, 1);
    return VB_OK;
}

static vb_status try_alltoallv(struct trial *trial)
{
    fill_input(trial, trial->rank, 1);
    count_output(trial, trial->rank);
    TRY(vb_alltoallv(trial->comm, trial->in, trial->in_counts, trial->out, trial->out_counts,
                     VB_U32, NULL, NULL));
    check_output(trial, trial->rank);
    return VB_OK;
}

static const struct form {
    const char *name;
    vb_status (*run)(struct trial *trial);
} forms[] = {
    {"allgatherv", try_allgatherv}, {"reduce_scatterv", try_reduce_scatterv},
    {"gatherv", try_gatherv},       {"scatterv", try_scatterv},
    {"alltoallv", try_alltoallv},
};

static vb_status sweep_form(struct trial *trial, const struct form *form, size_t last_count,
                            uint64_t *all_wrong)
{
    trial->wrong = 0;
    for (trial->count = trial->ranks;; trial->count = MIN(SIZE_FACTOR * trial->count, last_count)) {
        trial->root = (trial->root + 1) % trial->ranks;
        memset(trial->out, 0, trial->count * sizeof *trial->out);
        TRY(form->run(trial));
        if (trial->count == last_count)
            break;
    }
    TRY(vb_allreduce(trial->comm, &trial->wrong, &trial->wrong, 1, VB_U64, VB_SUM, NULL, NULL));
    *all_wrong += trial->wrong;
    if (trial->rank == 0)
        printf("%-16s%12zu%12zu%10" PRIu64 "\n", form->name, trial->ranks * sizeof *trial->out,
               last_count * sizeof *trial->out, trial->wrong);
    return table_flush();
}

static vb_status sweep_forms(struct trial *trial, size_t last_bytes, uint64_t *wrong)
{
    size_t last_count = MAX(last_bytes / sizeof *trial->out, (size_t)trial->ranks);
    trial->in_counts = heap_calloc(trial->ranks, sizeof(size_t));
    trial->out_counts = heap_calloc(trial->ranks, sizeof(size_t));
    if (!trial->in_counts || !trial->out_counts)
        return VB_ERR_NOMEM;
    TRY(vb_alloc(trial->comm, last_count * sizeof *trial->in, (void **)&trial->in));
    TRY(vb_alloc(trial->comm, last_count * sizeof *trial->out, (void **)&trial->out));
    if (trial->rank == 0)
        printf("# %-14s%12s%12s%10s\n", "form", "from (B)", "to (B)", "#wrong");
    for (const struct form *form = forms; form < forms + COUNT_OF(forms); form++)
        TRY(sweep_form(trial, form, last_count, wrong));
    TRY(vb_free(trial->comm, trial->in));
    return vb_free(trial->comm, trial->out);
}

/* ---- The command ---- */

enum { FLAG_NP = FLAG_LONG_ONLY };

static vb_status apply(void *context, const struct flag_row *row, const char *text)
{
    struct uneven_options *options = context;
    return row->code == FLAG_NP ? flag_integer(text, 0, RANKS_MAX, &options->ranks)
                                : flag_size(text, &options->last_bytes);
}

int uneven_main(const struct perf_test *test, int argc, char **argv)
{
    static const struct flag_row rows[] = {
        {FLAG_NP, "np", "N", "start N ranks here; with 0, be one of a launcher's (0)"},
        {'e', "maxbytes", "SIZE", "the last size of the buffer that holds all blocks (32M)"},
    };
    static const struct flag_table table = {
        rows, COUNT_OF(rows), NULL,
        "Checks the results of the collectives with uneven blocks, over a range of sizes.", apply};
    struct uneven_options options = {.last_bytes = 32 * MIB};
    int exit_status;
    if (!flag_table_parse(&table, argc, argv, &options, NULL, &exit_status))
        return exit_status;
    if (options.ranks)
        return perf_launch(test, options.ranks, argc, argv);

    struct trial trial = {0};
    vb_status joined = vb_init(NULL, &trial.comm);
    if (joined != VB_OK)
        return command_conclude(joined);
    trial.rank = vb_rank(trial.comm);
    trial.ranks = vb_size(trial.comm);
    uint64_t wrong = 0;
    exit_status = sweep_forms(&trial, options.last_bytes, &wrong) == VB_OK
                      ? perf_outcome(wrong, false)
                      : perf_fail(trial.comm);
    free(trial.in_counts);
    free(trial.out_counts);
    return perf_leave(trial.comm, exit_status);
}
