/* One-sided transfers, in queues and messages that are shorter than they are. */
#include "perf/raw_context.h"
#include "perf/windows/window.h"
#include "tests/strict/strict.h"

#define PIECE ((size_t)5001)
#define PIECES 6
#define HALF (PIECES * PIECE)

static struct window *open_window(struct raw_context *raw, int rank, const struct window_spec *spec)
{
    struct endpoint_info *infos = job_shared();
    struct window *window;
    struct link *link;
    while (!(link = links_get(&raw->links, !rank))) {
        CHECK_THAT(raw->fault == VB_OK, "%s", raw->fault_text.text);
        signal_wait(&(struct signal){0}, &raw->lock, clock_after_ms(1));
    }
    MUST(verbs_windows.open(link, spec, &window, &infos[rank]));
    job_meet();
    MUST(window->ops->connect(window, &infos[!rank]));
    job_meet();
    return window;
}

static void await(struct window *window, uint64_t finished, uint64_t announced)
{
    while (window->finished < finished || window->announced < announced) {
        MUST(window->ops->advance(window));
        sleep_ms(1);
    }
}

/* Each rank's second half gets the other's first. An empty transfer comes before the rest. */
static void copy(struct raw_context *raw, int rank, enum transfer_kind kind, char *memory)
{
    bool reads = kind == TRANSFER_READ;
    for (size_t i = 0; i < 2 * HALF; i++)
        memory[i] = (char)(i < HALF ? i % 101 + rank : 0);
    lock_acquire(&raw->lock);
    struct window *window =
        open_window(raw, rank, &(struct window_spec){memory, 2 * HALF, 16, reads, !reads, !reads});
    CHECK_EQ(window->depth, rank ? 4 : 8);

    window->ops->start(window, &(struct transfer){kind, 0, HALF, 0});
    for (size_t i = 0; i < PIECES; i++) {
        await(window, i + 2 - MIN(i + 2, window->depth), 0);
        bool announces = !reads && i == PIECES - 1;
        window->ops->start(window, &(struct transfer){announces ? TRANSFER_ANNOUNCED_WRITE : kind,
                                                      i * PIECE, HALF + i * PIECE, PIECE});
    }
    await(window, 1 + PIECES, !reads);
    for (size_t i = 0; i < HALF; i++)
        CHECK_EQ(memory[HALF + i], i % 101 + !rank);
    job_meet();
    window->ops->close(window);
    lock_release(&raw->lock);
}

JOB(windows, read_and_write_within_the_limits, .ranks = 2, ON_STRICT)
{
    static const struct profile profiles[] = {
        {.lid = 1, .gids = {{"fe80::1"}}, .max_qp_wr = 8, .max_reads = 4, .max_inline = 64},
        {.lid = 2, .gids = {{"fe80::2"}}, .max_qp_wr = 4, .max_reads = 1, .max_msg_sz = 2048},
    };
    struct raw_context raw;
    void *memory;
    comm = strict_join(rank, profiles[rank]);
    MUST(raw_context_open(&raw, NULL));
    MUST(raw_context_connect(&raw, comm));
    MUST(vb_pool_alloc(raw.context.pool, 2 * HALF, &memory));
    job_meet();
    copy(&raw, rank, TRANSFER_READ, memory);
    copy(&raw, rank, TRANSFER_WRITE, memory);
    MUST(vb_pool_free(raw.context.pool, memory));
    raw_context_close(&raw);
    strict_leave(comm);
}
