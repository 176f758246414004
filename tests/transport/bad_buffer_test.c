/* When the kernel refuses a buffer, all ranks blame the rank that gave it, and not its peer. */
#include <string.h>
#include <sys/mman.h>

#include "base/util.h"
#include "tests/support/job.h"

#define CULPRIT 1
#define BAD_JOB .ranks = 3, .networks = ON_TCP, .ends_in_failure = true
#define UNMAPPED (-1)

/* From `good` bytes on, it has that protection. */
static char *make_buffer(size_t bytes, size_t good, int protection)
{
    char *buffer = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    CHECK(buffer != MAP_FAILED);
    if (good < bytes && protection == UNMAPPED)
        CHECK(munmap(buffer + good, bytes - good) == 0);
    else if (good < bytes)
        CHECK(mprotect(buffer + good, bytes - good, protection) == 0);
    return buffer;
}

struct mistake {
    bool sends;
    size_t bytes, good;
    int protection;
    const char *words;
};

static vb_status transfer(vb_comm *comm, bool sends, void *buffer, size_t bytes)
{
    int peer = !vb_rank(comm);
    return sends ? vb_send(comm, buffer, bytes, VB_U8, peer, 0, NULL, NULL)
                 : vb_recv(comm, buffer, bytes, VB_U8, peer, 0, NULL, NULL);
}

static void make_mistake(vb_comm *comm, int rank, struct mistake mistake)
{
    bool sends = mistake.sends == (rank == CULPRIT);
    vb_status status = VB_OK;
    if (rank < 2) {
        /* A good transfer first, so that the library maps nothing new into the gap. */
        char *good = make_buffer(mistake.bytes, mistake.bytes, 0);
        MUST(transfer(comm, sends, good, mistake.bytes));
    }
    MUST(vb_barrier(comm, NULL, NULL));
    job_meet();
    if (rank < 2) {
        size_t good = rank == CULPRIT ? mistake.good : mistake.bytes;
        status = transfer(comm, sends, make_buffer(mistake.bytes, good, mistake.protection),
                          mistake.bytes);
    }
    if (rank != CULPRIT && status == VB_OK)
        status = vb_barrier(comm, NULL, NULL);
    CHECK_EQ(status, rank == CULPRIT ? VB_ERR_SYSTEM : VB_ERR_PEER);
    CHECK_SAYS(vb_last_error(), "rank 1", mistake.words);
    CHECK(!strstr(vb_last_error(), "was lost"));
}

JOB(bad_buffer, send_from_unmapped_memory, BAD_JOB)
{
    make_mistake(comm, rank,
                 (struct mistake){true, 2 * MIB, 0, UNMAPPED, "send buffer is not all mapped"});
}

JOB(bad_buffer, eager_send_past_the_end, BAD_JOB)
{
    make_mistake(
        comm, rank,
        (struct mistake){true, 128 * KIB, 64 * KIB, UNMAPPED, "send buffer is not all mapped"});
}

JOB(bad_buffer, send_from_unreadable_memory, BAD_JOB)
{
    make_mistake(comm, rank,
                 (struct mistake){true, 2 * MIB, MIB, PROT_NONE, "send buffer is not readable"});
}

JOB(bad_buffer, receive_into_unmapped_memory, BAD_JOB)
{
    make_mistake(comm, rank,
                 (struct mistake){false, 2 * MIB, 0, UNMAPPED, "receive buffer is not all mapped"});
}

JOB(bad_buffer, receive_past_the_end, BAD_JOB)
{
    make_mistake(comm, rank,
                 (struct mistake){false, 2 * MIB, 2 * MIB - 64 * KIB, UNMAPPED,
                                  "receive buffer is not all mapped"});
}

JOB(bad_buffer, receive_into_read_only_memory, BAD_JOB)
{
    make_mistake(
        comm, rank,
        (struct mistake){false, 2 * MIB, 0, PROT_READ, "receive buffer is not all writable"});
}

static void make_mistake_on_stripes(vb_comm *comm, int rank, struct mistake mistake)
{
    char *good = make_buffer(mistake.bytes, mistake.bytes, 0);
    for (int i = 0; i < 5; i++) { /* which makes the stripes */
        if (rank < 2)
            MUST(transfer(comm, mistake.sends == (rank == CULPRIT), good, mistake.bytes));
        sleep_ms(10);
    }
    make_mistake(comm, rank, mistake);
}

JOB(bad_buffer, striped_send_past_the_end, BAD_JOB, .settings = "VERBENA_TCP_STRIPES=4")
{
    make_mistake_on_stripes(comm, rank,
                            (struct mistake){true, 2 * MIB, 2 * MIB - 16 * KIB, UNMAPPED,
                                             "send buffer is not all mapped"});
}

JOB(bad_buffer, striped_receive_into_read_only_memory, BAD_JOB, .settings = "VERBENA_TCP_STRIPES=4")
{
    make_mistake_on_stripes(
        comm, rank,
        (struct mistake){false, 2 * MIB, 0, PROT_READ, "receive buffer is not all writable"});
}

JOB(bad_buffer, allgather_into_read_only_memory, .ranks = 2, .networks = ON_TCP,
    .ends_in_failure = true)
{
    /* In place, so the library has no copy of its own to make into the other rank's block. */
    char *all = make_buffer(2 * MIB, rank ? 2 * MIB : MIB, PROT_READ);
    vb_status status = vb_allgather(comm, all + rank * MIB, all, MIB, VB_U8, NULL, NULL);
    if (rank && status == VB_OK)
        status = vb_barrier(comm, NULL, NULL);
    CHECK_EQ(status, rank ? VB_ERR_PEER : VB_ERR_SYSTEM);
    CHECK_SAYS(vb_last_error(), "rank 0", "receive buffer is not all writable");
}
