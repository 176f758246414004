/* Send and receive. */
#include <string.h>

#include "tests/support/steady.h"
#include "tests/support/trial.h"

#define EAGER_BYTES 1024
#define EAGER_MESSAGES 256

static const size_t lengths[] = {1, 48, EAGER_BYTES, EAGER_BYTES + 1, 20000, 700001};
#define LENGTHS ((int)(sizeof lengths / sizeof *lengths))
#define LONGEST 700001

static struct buffer message(vb_comm *comm, int number, size_t bytes)
{
    struct buffer buffer = buffer_create(comm, number % MEMORY_KINDS, bytes, number % 5);
    memset(buffer.data, number, bytes);
    return buffer;
}

static void check_bytes(const char *data, size_t bytes, int expected)
{
    for (size_t i = 0; i < bytes; i++)
        CHECK_EQ(data[i], (char)expected);
}

static void receive(vb_comm *comm, int peer, int64_t tag, int number, size_t bytes)
{
    struct buffer buffer = buffer_create(comm, number / 2 % MEMORY_KINDS, bytes + 9, 0);
    vb_received received;
    vb_opts opts = VB_OPTS_INIT;
    opts.received = &received;
    MUST(vb_recv(comm, buffer.data, buffer.bytes, VB_U8, peer, tag, &opts, NULL));
    CHECK_EQ(received.source, peer);
    CHECK_EQ(received.count, bytes);
    check_bytes(buffer.data, bytes, number);
    check_bytes(buffer.data + bytes, 9, BUFFER_FILL);
    buffer_destroy(&buffer);
}

/* Each rank sends to the next, which with one rank is itself. The tags differ only far apart. */
JOB(messages, keep_order_within_a_tag_and_none_across, .ranks = 1, .up_to = 2, .networks = ON_EACH)
{
    static const int64_t tags[] = {0, INT64_C(1) << 32, INT64_MIN, -1, INT64_MAX};
    enum { TAGS = 5, COUNT = TAGS * LENGTHS };
    int peer = (rank + 1) % size;
    struct buffer buffers[COUNT];
    vb_work *works[COUNT];
    for (int i = 0; i < COUNT; i++) {
        buffers[i] = message(comm, i, lengths[i % LENGTHS]);
        MUST(vb_send(comm, buffers[i].data, buffers[i].bytes, VB_U8, peer, tags[i % TAGS], NULL,
                     &works[i]));
    }
    for (int tag = TAGS - 1; tag >= 0; tag--)
        for (int i = tag; i < COUNT; i += TAGS)
            receive(comm, peer, tags[tag], i, lengths[i % LENGTHS]);
    for (int i = 0; i < COUNT; i++) {
        MUST(vb_wait(works[i]));
        buffer_destroy(&buffers[i]);
    }
}

JOB(messages, fill_posted_receives_in_order, .ranks = 1, .up_to = 2, .networks = ON_EACH)
{
    int peer = (rank + 1) % size;
    struct buffer buffers[LENGTHS];
    vb_received received[LENGTHS];
    vb_work *works[LENGTHS];
    for (int i = 0; i < LENGTHS; i++) {
        vb_opts opts = VB_OPTS_INIT;
        opts.received = &received[i];
        buffers[i] = message(comm, 100 + i, LONGEST);
        MUST(vb_recv(comm, buffers[i].data, LONGEST, VB_U8, i % 2 ? peer : VB_ANY_SOURCE, 7, &opts,
                     &works[i]));
    }
    job_meet();
    for (int i = 0; i < LENGTHS; i++) {
        struct buffer buffer = message(comm, i, lengths[LENGTHS - 1 - i]);
        MUST(vb_send(comm, buffer.data, buffer.bytes, VB_U8, peer, 7, NULL, NULL));
        buffer_destroy(&buffer);
    }
    for (int i = 0; i < LENGTHS; i++) {
        MUST(vb_wait(works[i]));
        CHECK_EQ(received[i].source, peer);
        CHECK_EQ(received[i].count, lengths[LENGTHS - 1 - i]);
        check_bytes(buffers[i].data, received[i].count, i);
        buffer_destroy(&buffers[i]);
    }
}

JOB(messages, come_from_any_source, .ranks = 5, .networks = ON_EACH)
{
    for (int i = 0; i < LENGTHS && rank != 0; i++) {
        struct buffer buffer = message(comm, rank * 10 + i, lengths[i]);
        MUST(vb_send(comm, buffer.data, buffer.bytes, VB_U8, 0, 3, NULL, NULL));
        buffer_destroy(&buffer);
    }

    static char data[LONGEST];
    int seen[JOB_RANKS_MAX] = {0};
    vb_received received;
    vb_opts opts = VB_OPTS_INIT;
    opts.received = &received;
    for (int i = 0; i < LENGTHS * (size - 1) && rank == 0; i++) {
        MUST(vb_recv(comm, data, sizeof data, VB_U8, VB_ANY_SOURCE, 3, &opts, NULL));
        CHECK(received.source > 0 && received.source < size && seen[received.source] < LENGTHS);
        int index = seen[received.source]++;
        CHECK_EQ(received.count, lengths[index]);
        check_bytes(data, received.count, received.source * 10 + index);
    }
}

JOB(messages, one_that_does_not_fit_fails_only_its_receive, .ranks = 1, .up_to = 2,
    .networks = ON_EACH)
{
    int peer = (rank + 1) % size;
    for (int i = 0; i < 2 * LENGTHS; i++) {
        bool other_type = i >= LENGTHS;
        struct buffer sent = message(comm, i, lengths[i % LENGTHS]);
        struct buffer room = buffer_create(comm, MEMORY_POOL, sent.bytes - !other_type, 0);
        vb_work *dropped, *kept;
        MUST(vb_send(comm, sent.data, sent.bytes, VB_U8, peer, 1, NULL, &dropped));
        MUST(vb_send(comm, sent.data, sent.bytes, VB_U8, peer, 1, NULL, &kept));
        MUST_FAIL(
            VB_ERR_MISMATCH,
            vb_recv(comm, room.data, room.bytes, other_type ? VB_I8 : VB_U8, peer, 1, NULL, NULL),
            "recv", "rank");
        receive(comm, peer, 1, i, sent.bytes);
        MUST(vb_wait(dropped));
        MUST(vb_wait(kept));
        buffer_destroy(&sent);
        buffer_destroy(&room);
    }
    MUST(vb_barrier(comm, NULL, NULL));
}

JOB(messages, a_cancelled_receive_leaves_its_message_to_the_next, .ranks = 2, .networks = ON_EACH)
{
    char bytes[2] = {7, 7};
    vb_work *named, *any, *next;
    MUST(vb_recv(comm, &bytes[0], 1, VB_U8, 1 - rank, 0, NULL, &named));
    MUST(vb_recv(comm, &bytes[0], 1, VB_U8, VB_ANY_SOURCE, 0, NULL, &any));
    MUST(vb_recv(comm, &bytes[1], 1, VB_U8, 1 - rank, 0, NULL, &next));
    MUST(vb_cancel(named, "no longer wanted"));
    MUST(vb_cancel(named, "again"));
    MUST(vb_cancel(any, NULL));
    MUST_FAIL(VB_ERR_MISMATCH, vb_wait(named), "cancelled: no longer wanted");
    MUST_FAIL(VB_ERR_MISMATCH, vb_wait(any), "cancelled");
    MUST(vb_barrier(comm, NULL, NULL));
    MUST(vb_send(comm, &(char){9}, 1, VB_U8, 1 - rank, 0, NULL, NULL));
    MUST(vb_wait_for(next, INT64_MAX));
    MUST(vb_cancel(next, NULL));
    MUST(vb_wait(next));
    CHECK(bytes[0] == 7 && bytes[1] == 9);
}

JOB(messages, only_a_receive_can_be_cancelled, .ranks = 2)
{
    static char bytes[EAGER_BYTES + 1];
    vb_work *works[2];
    MUST_FAIL(VB_ERR_INVALID, vb_cancel(NULL, NULL), "NULL");
    if (rank == 1) {
        MUST(vb_recv(comm, NULL, 0, VB_U8, 0, 1, NULL, NULL));
        MUST(vb_recv(comm, bytes, sizeof bytes, VB_U8, 0, 0, NULL, NULL));
        MUST(vb_barrier(comm, NULL, NULL));
        return;
    }
    MUST(vb_send(comm, bytes, sizeof bytes, VB_U8, 1, 0, NULL, &works[0]));
    MUST(vb_barrier(comm, NULL, &works[1]));
    for (int i = 0; i < 2; i++)
        MUST_GIVE(VB_PENDING, vb_cancel(works[i], NULL));
    MUST(vb_send(comm, NULL, 0, VB_U8, 1, 1, NULL, NULL));
    MUST(vb_wait_all(works, 2));
}

/* The receiver makes no call, and the two have exchanged nothing before. */
JOB(messages, small_sends_end_without_their_receive, .ranks = 2, .networks = ON_EACH)
{
    char data[EAGER_BYTES];
    for (int i = 0; i < EAGER_MESSAGES && rank == 0; i++) {
        memset(data, i, sizeof data);
        MUST(vb_send(comm, data, sizeof data, VB_U8, 1, i, NULL, NULL));
    }
    job_meet();
    MUST(vb_barrier(comm, NULL, NULL));
    for (int i = EAGER_MESSAGES - 1; i >= 0 && rank == 1; i--)
        receive(comm, 0, i, i, sizeof data);
}

JOB(messages, unexpected_ones_wait_at_the_sender, .ranks = 2, .networks = ON_EACH)
{
    enum { SMALL = 8 * EAGER_MESSAGES, COUNT = SMALL + 100 };
    static vb_work *works[COUNT];
    struct buffer buffer = message(comm, 9, 1 << 20);
    MUST(vb_barrier(comm, NULL, NULL));
    size_t scratch = counters_of(comm).scratch_bytes;

    for (int i = 0; i < COUNT && rank == 0; i++)
        MUST(vb_send(comm, buffer.data, i < SMALL ? EAGER_BYTES : buffer.bytes, VB_U8, 1, i, NULL,
                     &works[i]));
    /* The last message overtakes the others, and collectives are not held up. */
    if (rank == 1)
        receive(comm, 0, COUNT - 1, 9, buffer.bytes);
    trial_pass(comm, (struct trial){.form = FORM_ALLREDUCE, .count = 10, .dtype = VB_I32});
    for (int i = 2 * EAGER_MESSAGES; i < COUNT - 1 && rank == 0; i++)
        MUST_GIVE(VB_PENDING, vb_test(works[i]));
    CHECK(counters_of(comm).scratch_bytes - scratch < 50 * buffer.bytes);
    job_meet();

    for (int i = 0; i < COUNT - 1 && rank == 1; i++)
        MUST(vb_recv(comm, buffer.data, buffer.bytes, VB_U8, 0, i, NULL, NULL));
    for (int i = 0; i < COUNT && rank == 0; i++)
        MUST(vb_wait(works[i]));
    buffer_destroy(&buffer);
}

JOB(messages, a_long_stream_keeps_its_order, .ranks = 2, .networks = ON_EACH)
{
    for (int32_t i = 0; i < 20 * EAGER_MESSAGES; i++) {
        int32_t value = rank == 0 ? i : -1;
        if (rank == 0)
            MUST(vb_send(comm, &value, 1, VB_I32, 1, 0, NULL, NULL));
        else
            MUST(vb_recv(comm, &value, 1, VB_I32, 0, 0, NULL, NULL));
        CHECK_EQ(value, i);
    }
}

JOB(messages, pass_a_collective_that_waits, .ranks = 2, .networks = ON_EACH)
{
    vb_work *barrier;
    int32_t value = rank == 0 ? 42 : 0;
    if (rank == 1)
        MUST(vb_recv(comm, &value, 1, VB_I32, 0, 0, NULL, NULL));
    MUST(vb_barrier(comm, NULL, &barrier));
    if (rank == 0)
        MUST(vb_send(comm, &value, 1, VB_I32, 1, 0, NULL, NULL));
    MUST(vb_wait(barrier));
    CHECK_EQ(value, 42);
}

JOB(messages, outlive_a_sender_that_is_finalizing, .ranks = 2, .networks = ON_EACH)
{
    if (rank == 0) {
        MUST(vb_send(comm, "\5\5\5", 3, VB_U8, 1, 0, NULL, NULL));
    } else {
        sleep_ms(100);
        receive(comm, 0, 0, 5, 3);
    }
}

/* Rank 1's credits queue behind its own messages, so rank 0 runs out before they come. */
JOB(messages, a_small_send_ends_on_a_credit_that_comes_late, .ranks = 2, .networks = ON_EACH)
{
    static char data[EAGER_BYTES];
    for (int round = 0; round < 3; round++) {
        for (int32_t i = 0; rank == 0 && i < EAGER_MESSAGES; i++)
            MUST(vb_send(comm, &i, 1, VB_I32, 1, 1, NULL, NULL));
        MUST(vb_barrier(comm, NULL, NULL));
        for (int i = 0; rank == 1 && round == 0 && i < EAGER_MESSAGES; i++)
            MUST(vb_send(comm, data, sizeof data, VB_U8, 0, 2, NULL, NULL));
        for (int32_t i = 0, got; rank == 1 && i < EAGER_MESSAGES; i++) {
            MUST(vb_recv(comm, &got, 1, VB_I32, 0, 1, NULL, NULL));
            CHECK_EQ(got, i);
        }
    }
}

JOB(messages, thousands_of_small_ones_match_in_reverse, .ranks = 2, .networks = ON_EACH)
{
    enum { COUNT = 4000 };
    static int32_t values[2][COUNT];
    static vb_work *works[2][COUNT];
    for (int to = 0; to < 2; to++) {
        for (int i = 0; rank == 0 && i < COUNT; i++) {
            values[to][i] = i;
            MUST(vb_send(comm, &values[to][i], 1, VB_I32, to, i / 2, NULL, &works[to][i]));
        }
    }
    for (int i = COUNT - 1; i >= 0; i--) {
        int32_t got;
        MUST(vb_recv(comm, &got, 1, VB_I32, 0, i / 2, NULL, NULL));
        CHECK_EQ(got, i ^ 1);
    }
    for (int i = 0; rank == 0 && i < 2 * COUNT; i++)
        MUST(vb_wait(works[i % 2][i / 2]));
}

/* Every third receive takes any source, and must still get its turn. */
JOB(messages, thousands_of_receives_with_one_tag_fill_in_order, .ranks = 2, .networks = ON_EACH)
{
    enum { COUNT = 6000 };
    static int32_t values[COUNT];
    static vb_work *works[COUNT];
    for (int i = 0; rank == 0 && i < COUNT; i++)
        MUST(vb_recv(comm, &values[i], 1, VB_I32, i % 3 ? 1 : VB_ANY_SOURCE, 0, NULL, &works[i]));
    job_meet();
    for (int32_t i = 0; i < COUNT; i++) {
        MUST(rank == 0 ? vb_wait(works[i]) : vb_send(comm, &i, 1, VB_I32, 0, 0, NULL, NULL));
        CHECK(rank == 1 || values[i] == i);
    }
}

/* ---- VERBENA_EAGER_BYTES ---- */

JOB(messages, all_may_send_first_up_to_a_raised_limit, .ranks = 1, .up_to = 2, .networks = ON_EACH,
    .settings = "VERBENA_EAGER_BYTES=1M")
{
    static const size_t sizes[] = {0, 1024, 1025, 2048, 2049, LONGEST, 1 << 20};
    enum { SIZES = sizeof sizes / sizeof *sizes };
    int peer = (rank + 1) % size;
    for (int i = 0; i < SIZES; i++) {
        struct buffer buffer = message(comm, i, sizes[i]);
        MUST(vb_send(comm, buffer.data, buffer.bytes, VB_U8, peer, i, NULL, NULL));
        memset(buffer.data, -1, buffer.bytes);
        buffer_destroy(&buffer);
    }
    job_meet();
    for (int i = SIZES - 1; i >= 0; i--)
        receive(comm, peer, i, i, sizes[i]);
}

/* There are more messages than credits, and each element shows its place. */
JOB(messages, ranks_may_differ_in_the_limit, .ranks = 2, .networks = ON_EACH,
    .settings = "0:VERBENA_EAGER_BYTES=4k 1:VERBENA_EAGER_BYTES=0")
{
    enum { COUNT = 2 * EAGER_MESSAGES, MOST = 1100 };
    static vb_work *works[COUNT];
    static int32_t sent[COUNT + MOST], got[MOST];
    for (int i = 0; i < COUNT + MOST; i++)
        sent[i] = i;
    for (int i = 0; i < COUNT; i++)
        MUST(vb_send(comm, &sent[i], 1 + i * 37 % MOST, VB_I32, !rank, i, NULL, &works[i]));
    MUST_GIVE(rank == 0 ? VB_OK : VB_PENDING, vb_test(works[20]));
    job_meet();
    for (int n = 0; n < COUNT; n++) {
        int i = n * 5 % COUNT;
        MUST(vb_recv(comm, got, MOST, VB_I32, !rank, i, NULL, NULL));
        CHECK(memcmp(got, &sent[i], (1 + i * 37 % MOST) * sizeof *got) == 0);
    }
    MUST(vb_wait_all(works, COUNT));
}

JOB(messages, a_long_eager_one_outlives_its_sender, .ranks = 2, .networks = ON_EACH,
    .settings = "VERBENA_EAGER_BYTES=1M")
{
    struct buffer buffer = message(comm, 5, LONGEST);
    if (rank == 0) {
        MUST(vb_send(comm, buffer.data, LONGEST, VB_U8, 1, 0, NULL, NULL));
    } else {
        sleep_ms(100);
        receive(comm, 0, 0, 5, LONGEST);
    }
    buffer_destroy(&buffer);
}

/* ---- vb_sendrecv ---- */

JOB(messages, sendrecv_shifts_a_ring_at_any_size, .ranks = 1, .up_to = 3,
    .networks = ON_SHM | ON_TCP)
{
    int left = (rank + size - 1) % size;
    vb_received received;
    vb_opts opts = VB_OPTS_INIT;
    opts.received = &received;
    for (int i = 0; i < LENGTHS; i++) {
        struct buffer in = message(comm, rank + i, lengths[i]), out = message(comm, 99, LONGEST);
        MUST(vb_sendrecv(comm, in.data, in.bytes, VB_U8, (rank + 1) % size, rank, out.data,
                         out.bytes, VB_U8, i % 2 ? left : VB_ANY_SOURCE, left, &opts));
        CHECK_EQ(received.source, left);
        CHECK_EQ(received.count, lengths[i]);
        check_bytes(out.data, lengths[i], left + i);
        buffer_destroy(&in);
        buffer_destroy(&out);
    }
}

JOB(messages, sendrecv_leaves_out_a_half_with_no_peer, .ranks = 1, .up_to = 3)
{
    int32_t edge = rank, halo = -7;
    vb_received received = {0, 9};
    vb_opts opts = VB_OPTS_INIT;
    opts.received = &received;
    MUST(vb_sendrecv(comm, &edge, 1, VB_I32, rank + 1 < size ? rank + 1 : VB_NO_PEER, 0, &halo, 1,
                     VB_I32, rank ? rank - 1 : VB_NO_PEER, 0, &opts));
    CHECK_EQ(halo, rank ? rank - 1 : -7);
    CHECK_EQ(received.source, rank ? rank - 1 : VB_NO_PEER);
    CHECK_EQ(received.count, rank > 0);
}

JOB(messages, a_refused_sendrecv_sends_nothing, .ranks = 2)
{
    int32_t values[3] = {1, 2, 3};
    int peer = !rank;
    MUST_FAIL(VB_ERR_INVALID,
              vb_sendrecv(comm, values, 1, VB_I32, peer, 0, values + 2, 1, VB_I32, 2, 0, NULL),
              "sendrecv: recv", "peer 2");
    MUST_FAIL(VB_ERR_INVALID,
              vb_sendrecv(comm, values, 2, VB_I32, peer, 0, values + 1, 2, VB_I32, peer, 0, NULL),
              "overlap");
    MUST_FAIL(VB_ERR_INVALID,
              vb_sendrecv(NULL, NULL, 0, VB_I32, VB_NO_PEER, 0, NULL, 0, VB_I32, 0, 0, NULL),
              "NULL");
    MUST_FAIL(VB_ERR_MISMATCH,
              vb_sendrecv(comm, values, 2, VB_I32, peer, 1, values + 2, 1, VB_I32, peer, 1, NULL),
              "does not fit");
    MUST(vb_sendrecv(comm, values + 1, 1, VB_I32, peer, 0, values, 1, VB_I32, peer, 0, NULL));
    CHECK_EQ(values[0], 2);
}
