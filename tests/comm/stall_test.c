/* Waits that can never end, and waits that only look so. */
#include <pthread.h>
#include <signal.h>
#include <string.h>
#include <sys/mman.h>

#include "tests/support/trial.h"

#define OVER_EAGER 129 /* doubles */
/* Longer than it takes to find a cycle, or a peer that has finalized. */
#define LONG_WAIT_MS 2500

static double data[OVER_EAGER];

static vb_status send_to(vb_comm *comm, int peer, size_t count)
{
    return vb_send(comm, data, count, VB_F64, peer, 0, NULL, NULL);
}

static vb_status receive_from(vb_comm *comm, int peer)
{
    return vb_recv(comm, data, OVER_EAGER, VB_F64, peer, 0, NULL, NULL);
}

/* ---- A peer that has finalized ---- */

JOB(stall, a_receive_from_a_rank_in_vb_finalize_fails, .ranks = 2, .networks = ON_EACH)
{
    if (rank == 1) {
        MUST(send_to(comm, 0, 1));
        return;
    }
    MUST_FAIL(VB_ERR_MISMATCH, vb_recv(comm, data, 1, VB_F64, 1, 7, NULL, NULL), "recv", "rank 1",
              "vb_finalize without sending");
    MUST_FAIL(VB_ERR_MISMATCH, send_to(comm, 1, OVER_EAGER), "vb_finalize without receiving");
    MUST(receive_from(comm, 1));
}

/* Rank 1 finalizes before rank 0 has stalled, and rank 2 long after. */
JOB(stall, a_finalized_subgroup_fails_only_the_requests_for_it, .ranks = 3, .networks = ON_EACH)
{
    vb_comm *subgroup;
    vb_work *works[4];
    MUST(vb_split(comm, 0, 0, &subgroup));
    for (int i = 0; i < 4 && rank == 0; i++)
        MUST(i < 2 ? vb_recv(subgroup, data, 1, VB_F64, 1 + i % 2, 0, NULL, &works[i])
                   : vb_send(subgroup, data, OVER_EAGER, VB_F64, 1 + i % 2, 0, NULL, &works[i]));
    for (int i = 0; i < 4 && rank == 0; i++)
        MUST_FAIL(VB_ERR_MISMATCH, vb_wait(works[i]), i % 2 ? "rank 2 (" : "rank 1 (", "finalize");
    if (rank == 2)
        sleep_ms(500);
    MUST(vb_finalize(subgroup));
    MUST(vb_barrier(comm, NULL, NULL));
}

/* Many of the messages are still with their sender when it says that it has finalized. */
JOB(stall, messages_sent_before_vb_finalize_still_arrive, .ranks = 2, .networks = ON_EACH)
{
    enum { COUNT = 256 };
    vb_work *last;
    if (rank == 0)
        MUST(vb_recv(comm, data, 128, VB_F64, 1, COUNT - 1, NULL, &last));
    else
        sleep_ms(400);
    for (int tag = 0; tag < COUNT && rank == 1; tag++)
        MUST(vb_send(comm, data, 128, VB_F64, 0, tag, NULL, NULL));
    if (rank == 0)
        MUST(vb_wait(last));
}

JOB(stall, a_receive_from_any_source_fails_once_all_have_finalized, .ranks = 4)
{
    if (rank == 2) {
        sleep_ms(700);
        MUST(send_to(comm, 0, 1));
    } else if (rank == 0) {
        MUST(receive_from(comm, VB_ANY_SOURCE));
        MUST_FAIL(VB_ERR_MISMATCH, receive_from(comm, VB_ANY_SOURCE), "all have called");
    }
}

JOB(stall, vb_finalize_ends_a_receive_that_has_no_source_left, .ranks = 2)
{
    vb_comm *subgroup;
    vb_work *work;
    MUST(vb_split(comm, 0, 0, &subgroup));
    if (rank == 0)
        MUST(vb_recv(subgroup, data, 1, VB_F64, VB_ANY_SOURCE, 0, NULL, &work));
    MUST(vb_finalize(subgroup));
    if (rank == 0)
        MUST_FAIL(VB_ERR_MISMATCH, vb_wait(work), "all have called");
}

JOB(stall, a_collective_on_a_finalized_subgroup_is_a_mismatch, .ranks = 3, .ends_in_failure = true)
{
    vb_comm *subgroup;
    MUST(vb_split(comm, 0, 0, &subgroup));
    MUST(vb_barrier(subgroup, NULL, NULL));
    if (rank != 1)
        MUST_FAIL(VB_ERR_MISMATCH, vb_barrier(subgroup, NULL, NULL), "number 2:", "rank 1 (",
                  "called vb_finalize");
    MUST(vb_finalize(subgroup));
    MUST_GIVE(VB_ERR_MISMATCH, vb_barrier(comm, NULL, NULL));
}

/* Rank 0 only sends. The root stalls on the late rank 2, and so rank 0 is asked about the call. */
JOB(stall, a_rank_may_finalize_once_its_part_is_done, .ranks = 3)
{
    vb_comm *subgroup;
    MUST(vb_split(comm, 0, 0, &subgroup));
    if (rank == 2)
        sleep_ms(LONG_WAIT_MS);
    MUST(vb_gather(subgroup, &data[3], data, 1, VB_F64, 1, NULL, NULL));
    MUST(vb_finalize(subgroup));
}

/* ---- Cycles ---- */

JOB(stall, a_cycle_may_pass_through_vb_finalize, .ranks = 2, .ends_in_failure = true)
{
    vb_comm *subgroup;
    vb_work *work;
    MUST(vb_split(comm, 0, 0, &subgroup));
    MUST(vb_recv(subgroup, data, 1, VB_F64, !rank, 0, NULL, &work));
    MUST(vb_finalize(subgroup));
    MUST_FAIL(VB_ERR_MISMATCH, vb_wait(work), "cycle", "from rank 0", "from rank 1");
}

JOB(stall, a_timeout_shows_a_wait_in_another_group, .ranks = 2, .ends_in_failure = true)
{
    vb_comm *subgroup;
    MUST(vb_split(comm, 0, 0, &subgroup));
    vb_opts opts = VB_OPTS_INIT;
    opts.timeout_ms = LONG_WAIT_MS;
    MUST_FAIL(VB_ERR_TIMEOUT, vb_barrier(rank ? subgroup : comm, &opts, NULL),
              "it waits in another group for barrier");
    MUST(vb_finalize(subgroup));
}

JOB(stall, ranks_that_all_send_first_see_the_cycle, .ranks = 1, .up_to = 2,
    .networks = ON_SHM | ON_TCP, .ends_in_failure = true)
{
    MUST_FAIL(VB_ERR_MISMATCH, send_to(comm, (rank + 1) % size, OVER_EAGER), "cycle",
              "waits for send (count 129, float64, to rank 0", "1024 bytes (VERBENA_EAGER_BYTES)");
}

JOB(stall, a_cycle_names_the_limit_that_is_set, .ranks = 2, .settings = "VERBENA_EAGER_BYTES=0",
    .ends_in_failure = true)
{
    MUST_FAIL(VB_ERR_MISMATCH, send_to(comm, !rank, 1), "cycle", "over 0 bytes");
}

JOB(stall, a_cycle_may_pass_through_waits_for_arrays, .ranks = 2, .ends_in_failure = true)
{
    vb_work *works[2] = {0};
    size_t index;
    MUST(vb_recv(comm, data, 1, VB_F64, !rank, 0, NULL, &works[1]));
    MUST_FAIL(VB_ERR_MISMATCH, rank ? vb_wait_all(works, 2) : vb_wait_any(works, 2, &index),
              "cycle", "from rank 0", "from rank 1");
}

JOB(stall, a_long_cycle_is_shown_in_part, .ranks = 7, .ends_in_failure = true)
{
    /* The last rank waits for the cycle, and is no part of it. */
    MUST_FAIL(VB_ERR_MISMATCH, send_to(comm, (rank + 1) % (size - 1), OVER_EAGER), "cycle",
              "and 2 more");
}

JOB(stall, too_many_small_sends_make_a_cycle, .ranks = 2, .ends_in_failure = true)
{
    vb_status status;
    while ((status = send_to(comm, !rank, 1)) == VB_OK)
        continue;
    MUST_FAIL(VB_ERR_MISMATCH, status, "cycle", "256 messages");
}

JOB(stall, ranks_that_all_receive_first_see_the_cycle, .ranks = 3, .ends_in_failure = true)
{
    vb_work *work;
    MUST(vb_recv(comm, data, 1, VB_F64, (rank + 1) % size, 0, NULL, &work));
    MUST_FAIL(VB_ERR_MISMATCH, vb_wait(work), "cycle", "from rank 0", "from rank 1", "from rank 2");
}

JOB(stall, a_cycle_may_pass_through_a_collective, .ranks = 3, .ends_in_failure = true)
{
    MUST_FAIL(VB_ERR_MISMATCH,
              rank == 1 ? send_to(comm, 2, OVER_EAGER) : vb_barrier(comm, NULL, NULL), "cycle",
              "waits for send", "waits for barrier");
}

/* ---- No cycle ---- */

JOB(stall, a_chain_that_ends_in_a_slow_rank_is_no_cycle, .ranks = 4)
{
    vb_work *barrier;
    if (rank == 2)
        sleep_ms(LONG_WAIT_MS);
    /* Rank 3 waits in the barrier for rank 2 alone, since the others have started it. */
    MUST(vb_barrier(comm, NULL, &barrier));
    if (rank == 3)
        MUST(vb_wait(barrier));
    if (rank == 0 || rank == 1)
        MUST(send_to(comm, rank == 0 ? 1 : 3, OVER_EAGER));
    if (rank == 1 || rank == 3)
        MUST(receive_from(comm, rank == 1 ? 0 : 1));
    if (rank != 3)
        MUST(vb_wait(barrier));
    CHECK(!strstr(job_stderr(), "cycle"));
}

/* Ranks 0 and 1 wait for each other, but rank 2 can end rank 0's wait too. */
JOB(stall, a_wait_for_any_of_several_is_no_part_of_a_cycle, .ranks = 3)
{
    vb_work *works[2];
    size_t index;
    if (rank == 0) {
        for (int i = 0; i < 2; i++)
            MUST(vb_recv(comm, &data[i], 1, VB_F64, 1 + i, 0, NULL, &works[i]));
        MUST(vb_wait_any(works, 2, &index));
        CHECK_EQ(index, 1);
        MUST(vb_send(comm, &data[2], 1, VB_F64, 1, 0, NULL, NULL));
        MUST(vb_wait_all(works, 2));
        return;
    }
    if (rank == 1)
        MUST(receive_from(comm, 0));
    else
        sleep_ms(LONG_WAIT_MS);
    MUST(send_to(comm, 0, 1));
}

/* Rank 1 waits in the subgroup just as rank 0's probe comes, but that wait ends by itself. */
JOB(stall, a_wait_for_a_finalized_subgroup_is_no_part_of_a_cycle, .ranks = 2)
{
    for (int late = 0; late < 2; late++) {
        vb_comm *subgroup;
        MUST(vb_split(comm, 0, 0, &subgroup));
        if (rank == late) {
            sleep_ms(1000);
            MUST_FAIL(VB_ERR_MISMATCH, receive_from(subgroup, !rank), "vb_finalize");
        }
        MUST(vb_finalize(subgroup));
        MUST(rank == late ? send_to(comm, !rank, 1) : receive_from(comm, !rank));
    }
}

static void *send_late(void *comm)
{
    sleep_ms(LONG_WAIT_MS);
    MUST(vb_send(comm, &(double){0}, 1, VB_F64, 1, 0, NULL, NULL));
    return NULL;
}

static pthread_t late_sender;

static void start_late_sender(vb_status status, void *comm)
{
    CHECK(pthread_create(&late_sender, NULL, send_late, comm) == 0);
}

/* Such a thread inherits the name of the library's thread that ran the callback. */
JOB(stall, a_thread_that_a_callback_started_counts_too, .ranks = 2)
{
    vb_work *work;
    if (rank == 1)
        job_meet();
    MUST(vb_barrier(comm, NULL, &work));
    if (rank == 0) {
        MUST(vb_on_done(work, start_late_sender, comm));
        job_meet();
    }
    while (vb_test(work) == VB_PENDING)
        sleep_ms(1);
    MUST(vb_wait(work));
    MUST(receive_from(comm, !rank));
    if (rank == 1)
        MUST(send_to(comm, 0, 1));
    else
        pthread_join(late_sender, NULL);
}

static void *receive_late(void *comm)
{
    double received[OVER_EAGER];
    while (!*(_Atomic bool *)job_shared())
        sleep_ms(10);
    MUST(vb_recv(comm, received, OVER_EAGER, VB_F64, !vb_rank(comm), 0, NULL, NULL));
    return NULL;
}

static void *await_warning(void *unused)
{
    while (!*(_Atomic bool *)job_shared()) {
        if (strstr(job_stderr(), "in a cycle"))
            *(_Atomic bool *)job_shared() = true;
        sleep_ms(10);
    }
    return NULL;
}

JOB(stall, with_other_threads_a_cycle_is_only_a_warning, .ranks = 2)
{
    pthread_t receiver, watcher;
    CHECK(pthread_create(&receiver, NULL, receive_late, comm) == 0);
    CHECK(pthread_create(&watcher, NULL, await_warning, NULL) == 0);
    MUST(send_to(comm, !rank, OVER_EAGER));
    pthread_join(receiver, NULL);
    pthread_join(watcher, NULL);
}

/* ---- A slow copy ---- */

#define SLOW_BYTES (1 << 20)
static char *slow_buffer;

/* Both are plain system calls, and so are safe in a handler. */
static void sleep_and_unprotect(int signal)
{
    sleep_ms(10000);                                           /* NOLINT(bugprone-signal-handler) */
    mprotect(slow_buffer, SLOW_BYTES, PROT_READ | PROT_WRITE); /* NOLINT(bugprone-signal-handler) */
}

/* The first write to the output takes 10 s, as if it had been swapped out. Rank 0, which has the
 * coordinator, meets that in a small reduction under the engine's lock, and rank 2 in a large one.
 */
JOB(stall, nobody_is_lost_during_a_copy_of_ten_seconds, .ranks = 4,
    .settings = "VERBENA_HEARTBEAT_TIMEOUT_MS=2000 VERBENA_CHUNK_BYTES=1M")
{
    vb_comm *pair;
    size_t count = rank < 2 ? 8 : SLOW_BYTES;
    char *ones;
    MUST(vb_split(comm, rank / 2, 0, &pair));
    MUST(vb_alloc(comm, count, (void **)&ones));
    memset(ones, 1, count);
    slow_buffer = mmap(NULL, SLOW_BYTES, rank % 2 ? PROT_READ | PROT_WRITE : PROT_NONE,
                       MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    CHECK(slow_buffer != MAP_FAILED);
    signal(SIGSEGV, sleep_and_unprotect);

    int64_t start = now_ms();
    MUST(vb_allreduce(pair, ones, slow_buffer, count, VB_I8, VB_SUM, NULL, NULL));
    MUST(vb_barrier(comm, NULL, NULL));
    CHECK(rank % 2 || now_ms() - start >= 10000);
    for (size_t i = 0; i < count; i++)
        CHECK_EQ(slow_buffer[i], 2);
    munmap(slow_buffer, SLOW_BYTES);
    MUST(vb_finalize(pair));
}

/* ---- Deadlines that move ---- */

JOB(stall, a_receive_gets_a_longer_and_then_a_shorter_timeout, .ranks = 2, .ends_in_failure = true)
{
    vb_opts opts = VB_OPTS_INIT;
    vb_work *work;
    opts.timeout_ms = rank == 0 ? 1000 : 0;
    MUST(vb_barrier(comm, NULL, NULL));
    MUST(vb_recv(comm, data, 1, VB_F64, 1 - rank, 0, &opts, &work));
    if (rank == 0) {
        MUST_FAIL(VB_ERR_INVALID, vb_set_timeout(work, 0), "must be positive");
        MUST(vb_set_timeout(work, INT64_MAX));
        MUST_GIVE(VB_PENDING, vb_wait_for(work, 1200));
        MUST(vb_set_timeout(work, 50));
    }
    while (vb_test(work) == VB_PENDING)
        sleep_ms(10);
    MUST(vb_set_timeout(work, 1));
    MUST_FAIL(VB_ERR_TIMEOUT, vb_wait(work), "waited 50 ms");
}

/* The queue takes longer than the timeout, and the last call is never answered. */
JOB(stall, only_a_queue_that_stands_still_times_out, .ranks = 2, .ends_in_failure = true)
{
    enum { ANSWERED = 25, PAUSE_MS = 100, TIMEOUT_MS = 2000 };
    vb_work *works[ANSWERED + 1];
    MUST(vb_barrier(comm, NULL, NULL));
    if (rank == 1)
        MUST(vb_recv(comm, data, 1, VB_F64, 0, 0, NULL, &works[ANSWERED]));
    for (int i = 0; i <= ANSWERED && rank == 0; i++) {
        MUST(vb_barrier(comm, NULL, &works[i]));
        MUST(vb_set_timeout(works[i], TIMEOUT_MS));
    }
    for (int i = 0; i < ANSWERED; i++) {
        sleep_ms(rank * PAUSE_MS);
        MUST(rank == 0 ? vb_wait(works[i]) : vb_barrier(comm, NULL, NULL));
    }
    MUST_FAIL(VB_ERR_TIMEOUT, vb_wait_for(works[ANSWERED], 100 * TIMEOUT_MS), "waited 2000 ms");
    vb_work_release(works[ANSWERED]);
}
