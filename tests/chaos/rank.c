/* A rank under scripts/chaos. It checks every result, and appends a line to JOURNAL for each round:
 *
 *     incarnation generation members size pid start end
 *
 * An incarnation is the random id that the job gets each time that it starts anew.
 *
 * A round has two collectives. A dropped rank may finish one from what the others had sent before
 * they gave up on it, but two only if all of them still answer.
 *
 * usage: chaos-rank JOURNAL END      all ranks finish once the file END exists */
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/error.h"
#include "membership/liveness.h"

#define RANKS_MAX 64
#define COUNT_BITS 16
#define PAUSE_US 4000

static vb_comm *comm;
static struct liveness_page *page;
static int journal;
static const char *end_path;
static uint64_t *buffers[2]; /* in the pool, and on the heap */
static uint64_t ids[RANKS_MAX];

static void check(vb_status status)
{
    if (status != VB_OK) {
        fprintf(stderr, "pid %d exits: %s\n", getpid(), vb_last_error());
        exit(EXIT_FAILURE);
    }
}

static void expect(bool right, const char *what, uint64_t round)
{
    if (right)
        return;
    dprintf(journal, "wrong %s at pid %d, in round %" PRIu64 " of generation %" PRId64 "\n", what,
            getpid(), round, vb_generation(comm));
    exit(EXIT_FAILURE);
}

/* No other member, round or generation has the same. */
static uint64_t share_of(int rank, uint64_t round)
{
    return hash_mix(hash_mix(ids[rank], vb_generation(comm)), round);
}

static vb_status check_allreduce(uint64_t round)
{
    uint64_t dice = hash_mix(vb_generation(comm), round), sum = 0;
    uint64_t own = share_of(vb_rank(comm), round), *values = buffers[own & 1];
    size_t count = 1 + (dice >> 8) % ((size_t)1 << dice % (COUNT_BITS + 1));
    for (size_t i = 0; i < count; i++)
        values[i] = own * (2 * i + 1);
    vb_work *work = NULL;
    TRY(vb_allreduce(comm, values, values, count, VB_U64, VB_SUM, NULL, dice >> 63 ? &work : NULL));
    if (work)
        TRY(vb_wait(work));
    for (int rank = 0; rank < vb_size(comm); rank++)
        sum += share_of(rank, round);
    for (size_t i = 0; i < count; i++)
        expect(values[i] == sum * (2 * i + 1), "allreduce", round);
    return VB_OK;
}

static vb_status check_allgather(uint64_t round, bool *finish)
{
    uint64_t own[2] = {share_of(vb_rank(comm), round), access(end_path, F_OK) == 0};
    uint64_t all[RANKS_MAX][2];
    TRY(vb_allgather(comm, own, all, 2, VB_U64, NULL, NULL));
    for (int rank = 0; rank < vb_size(comm); rank++) {
        expect(all[rank][0] == share_of(rank, round) && all[rank][1] <= 1, "allgather", round);
        *finish |= all[rank][1];
    }
    return VB_OK;
}

static vb_status run_generation(bool *finish)
{
    uint64_t members = 0;
    expect(vb_size(comm) <= RANKS_MAX, "size", 0);
    for (int rank = 0; rank < vb_size(comm); rank++) {
        vb_member member = {.size = sizeof member};
        check(vb_get_member(comm, rank, &member));
        ids[rank] = member.id;
        members = hash_mix(members, member.id);
    }
    int64_t generation = vb_generation(comm);
    for (uint64_t round = 0; vb_generation(comm) == generation; round++) {
        int64_t start = clock_now();
        TRY(check_allreduce(round));
        TRY(check_allgather(round, finish));
        dprintf(journal, "%" PRIu64 " %" PRId64 " %" PRIu64 " %d %d %" PRId64 " %" PRId64 "\n",
                (uint64_t)page->job, generation, members, vb_size(comm), getpid(), start,
                clock_now());
        if (*finish)
            break;
        usleep(PAUSE_US);
        TRY(vb_admit(comm, NULL));
    }
    return VB_OK;
}

int main(int argc, char **argv)
{
    static uint64_t heap[1 << COUNT_BITS];
    const char *path = getenv("VERBENA_VITALS");
    if (argc != 3 || !path || (journal = open(argv[1], O_WRONLY | O_APPEND)) < 0) {
        fprintf(stderr, "chaos-rank is for scripts/chaos to run\n");
        return 2;
    }
    end_path = argv[2];
    void *pooled;
    check(liveness_open(path, &page, NULL));
    check(vb_init(NULL, &comm));
    check(vb_alloc(comm, sizeof heap, &pooled));
    buffers[0] = pooled;
    buffers[1] = heap;

    for (bool finish = false; !finish;) {
        if (run_generation(&finish) == VB_OK)
            continue;
        fprintf(stderr, "pid %d re-forms: %s\n", getpid(), vb_last_error());
        check(vb_reform(comm));
    }
    check(vb_free(comm, pooled));
    check(vb_finalize(comm));
    return EXIT_SUCCESS;
}
