/* An operation takes its place in the caller's stream. */
#include "tests/gpu/helpers.h"

#define COUNT (64 * KIB)
#define HELD_MS 50

static void check_is_held(vb_work *work)
{
    MUST_GIVE(VB_PENDING, vb_wait_for(work, HELD_MS));
}

GPU_JOB(streams, an_operation_waits_for_its_input, .ranks = 2, .networks = ON_SHM | ON_TCP)
{
    int32_t *buffer = vector_in_pool(comm, COUNT, 0), *input = vector_outside_pool(COUNT, rank + 1);
    sum_ranks(comm, buffer, COUNT);
    for (int index = 0; index < DEVICE_STREAMS; index++) {
        struct gate gate;
        vb_work *work;
        vb_opts opts = on_stream(device_stream(index));
        vector_fill(buffer, COUNT, -1000);
        gate_close(&gate, opts.stream);
        device_copy_async(buffer, input, COUNT * sizeof *input, opts.stream);
        MUST(
            vb_allreduce(comm, buffer, buffer, COUNT, VB_I32, VB_SUM, index ? &opts : NULL, &work));
        check_is_held(work);
        gate_open(&gate);
        MUST(vb_wait(work));
        vector_check(buffer, COUNT, 3, 2);
    }
    device_free(input);
}

GPU_JOB(streams, later_work_and_other_streams_hold_nothing_up, .ranks = 2)
{
    settle_paths(comm);
    int32_t *buffer = vector_in_pool(comm, COUNT, 0);
    sum_ranks(comm, buffer, COUNT);
    vector_fill(buffer, COUNT, rank);
    struct gate gate;
    vb_work *work;
    vb_opts opts = on_stream(device_stream(2));
    MUST(vb_allreduce(comm, buffer, buffer, COUNT, VB_I32, VB_SUM, &opts, &work));
    gate_close(&gate, opts.stream);
    MUST(vb_wait(work));
    opts.stream = device_stream(3);
    MUST(vb_allreduce(comm, buffer, buffer, COUNT, VB_I32, VB_SUM, &opts, NULL));
    gate_open(&gate);
    vector_check(buffer, COUNT, 2, 4);
}

GPU_JOB(streams, a_held_group_holds_up_no_other, .ranks = 2)
{
    vb_comm *other;
    MUST(vb_split(comm, 0, rank, &other));
    settle_paths(comm);
    int32_t *held = vector_in_pool(comm, COUNT, rank), *free_to_go = vector_in_pool(comm, COUNT, 0);
    sum_ranks(other, free_to_go, COUNT);
    struct gate gate;
    vb_work *work;
    vb_opts opts = on_stream(device_stream(2));
    gate_close(&gate, opts.stream);
    MUST(vb_allreduce(comm, held, held, COUNT, VB_I32, VB_SUM, &opts, &work));
    sum_ranks(other, free_to_go, COUNT);
    gate_open(&gate);
    MUST(vb_wait(work));
    vector_check(held, COUNT, 1, 2);
    MUST(vb_finalize(other));
}

/* The first send and the first receive are on the GPU and held; the second of each is on the host.
 */
GPU_JOB(streams, messages_of_a_tag_keep_their_order, .ranks = 2, .networks = ON_SHM | ON_TCP)
{
    int32_t *device = vector_in_pool(comm, COUNT, 0);
    sum_ranks(comm, device, COUNT);
    for (size_t count = 1; count <= COUNT; count *= 256) {
        struct gate gate;
        vb_work *first, *second;
        vb_opts opts = on_stream(device_stream(2));
        int32_t host = rank ? 0 : 8, other_tag = host;
        vector_fill(device, count, rank ? 0 : 7);
        gate_close(&gate, opts.stream);
        if (rank == 0) {
            MUST(vb_send(comm, device, count, VB_I32, 1, 5, &opts, &first));
            MUST(vb_send(comm, &host, 1, VB_I32, 1, 5, NULL, &second));
            MUST(vb_send(comm, &other_tag, 1, VB_I32, 1, 6, NULL, NULL));
        } else {
            MUST(vb_recv(comm, device, count, VB_I32, VB_ANY_SOURCE, 5, &opts, &first));
            MUST(vb_recv(comm, &host, 1, VB_I32, 0, 5, NULL, &second));
            MUST(vb_recv(comm, &other_tag, 1, VB_I32, 0, 6, NULL, NULL));
        }
        check_is_held(second);
        gate_open(&gate);
        MUST(vb_wait(first));
        MUST(vb_wait(second));
        vector_check(device, count, 7, 1);
        CHECK(host == 8 && other_tag == 8);
    }
}

static void time_out_behind_stream(vb_comm *comm, int rank, bool sends)
{
    int32_t *device = vector_in_pool(comm, COUNT, 0);
    sum_ranks(comm, device, COUNT);
    if (rank == 1) {
        MUST_FAIL(VB_ERR_TIMEOUT, vb_recv(comm, device, COUNT, VB_I32, 0, 0, NULL, NULL), "rank 0",
                  "CUDA stream is still busy");
        return;
    }
    struct gate gate;
    vb_opts opts = on_stream(device_stream(2));
    opts.timeout_ms = 300;
    gate_close(&gate, opts.stream);
    MUST_FAIL(VB_ERR_TIMEOUT,
              sends ? vb_send(comm, device, COUNT, VB_I32, 1, 0, &opts, NULL)
                    : vb_allreduce(comm, device, device, COUNT, VB_I32, VB_SUM, &opts, NULL),
              "CUDA stream is still busy");
    gate_open(&gate);
}

GPU_JOB(streams, a_collectives_timeout_names_the_stream, .ranks = 2, .ends_in_failure = true)
{
    time_out_behind_stream(comm, rank, false);
}

GPU_JOB(streams, a_sends_timeout_names_the_stream, .ranks = 2, .ends_in_failure = true)
{
    time_out_behind_stream(comm, rank, true);
}

static void outlast_first_probe(void *unused)
{
    sleep_ms(1600);
}

/* Each rank waits for the other, and would seem stuck if its held receive did not count. */
GPU_JOB(streams, a_held_receive_makes_no_cycle, .ranks = 2)
{
    int32_t *sent = vector_in_pool(comm, COUNT, 0), *received = vector_in_pool(comm, COUNT, 0);
    sum_ranks(comm, sent, COUNT);
    vb_work *receive;
    vb_opts opts = on_stream(device_stream(2));
    CU(cuLaunchHostFunc, opts.stream, outlast_first_probe, NULL);
    MUST(vb_recv(comm, received, COUNT, VB_I32, !rank, 0, &opts, &receive));
    MUST(vb_send(comm, sent, COUNT, VB_I32, !rank, 0, NULL, NULL));
    MUST(vb_wait(receive));
    vector_check(received, COUNT, 1, 2);
    CHECK_EQ(count_warnings("cycle"), 0);
}

GPU_JOB(streams, a_long_wait_sleeps, .ranks = 1)
{
    int32_t *device = vector_in_pool(comm, COUNT, 0);
    struct gate gate;
    vb_work *work;
    gate_close(&gate, NULL);
    MUST(vb_allreduce(comm, device, device, COUNT, VB_I32, VB_SUM, NULL, &work));
    while (counters_of(comm).sleeps < 10)
        check_is_held(work);
    gate_open(&gate);
    MUST(vb_wait(work));
}

GPU_JOB(streams, the_options_of_the_first_release_mean_the_default_stream, .ranks = 1)
{
    int32_t *device = vector_in_pool(comm, COUNT, 0);
    struct gate gate;
    vb_work *work;
    vb_opts opts = on_stream((void *)0xbad);
    opts.size = offsetof(vb_opts, stream);
    gate_close(&gate, NULL);
    MUST(vb_allreduce(comm, device, device, COUNT, VB_I32, VB_SUM, &opts, &work));
    check_is_held(work);
    gate_open(&gate);
    MUST(vb_wait(work));
}

GPU_JOB(streams, a_peers_timeout_names_the_stream, .ranks = 2, .ends_in_failure = true)
{
    int32_t *device = vector_in_pool(comm, COUNT, 0);
    sum_ranks(comm, device, COUNT);
    struct gate gate;
    vb_opts opts = on_stream(device_stream(2));
    opts.timeout_ms = rank == 1 ? 2000 : 0;
    if (rank == 0)
        gate_close(&gate, opts.stream);
    job_meet();
    MUST_FAIL(VB_ERR_TIMEOUT,
              vb_allreduce(comm, device, device, COUNT, VB_I32, VB_SUM, &opts, NULL), "rank 0",
              "waits for its CUDA stream");
    if (rank == 0)
        gate_open(&gate);
}

GPU_JOB(streams, a_receive_is_cancelled_while_its_stream_is_busy, .ranks = 2)
{
    int32_t *buffer = vector_in_pool(comm, COUNT, 0), number = 0;
    struct gate gate;
    vb_work *held, *behind;
    vb_opts opts = on_stream(device_stream(2));
    gate_close(&gate, opts.stream);
    MUST(vb_recv(comm, buffer, COUNT, VB_I32, 1 - rank, 0, &opts, &held));
    MUST(vb_recv(comm, &number, 1, VB_I32, 1 - rank, 0, NULL, &behind));
    MUST(vb_send(comm, &(int32_t){7}, 1, VB_I32, 1 - rank, 0, NULL, NULL));
    check_is_held(behind);
    MUST(vb_cancel(held, NULL));
    MUST_FAIL(VB_ERR_MISMATCH, vb_wait(held), "cancelled");
    MUST(vb_wait(behind));
    gate_open(&gate);
    CHECK(number == 7);
}
