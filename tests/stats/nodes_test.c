/* What a step's nodes say, at each trace level. */
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/clock.h"
#include "tests/stats/reading.h"

#define SOFTWARE "VERBENA_TRACE_LEVEL=software"
#define FLOATS 65536
#define DELAY_MS 30

SUITE_IN_SCRATCH(nodes);

static float plain[4 * FLOATS], other[4 * FLOATS];

static const Tensorflow__TensorDescription *output_of(const Node *node)
{
    CHECK_EQ(node->n_output, 1);
    return node->output[0]->tensor_description;
}

static void check_times(const Node *node, int64_t earliest, int64_t latest)
{
    /* The clock of rank 0, as another rank estimates it, may be off by half a round trip. */
    CHECK(node->scheduled_nanos > earliest - SECOND &&
          node->scheduled_nanos <= node->all_start_nanos);
    CHECK(0 <= node->op_start_rel_nanos && node->op_start_rel_nanos <= node->op_end_rel_nanos);
    CHECK(node->op_end_rel_nanos > 0 && node->op_end_rel_nanos <= latest - earliest);
    CHECK(node->all_start_nanos + node->all_end_rel_nanos < latest + SECOND);
    CHECK_EQ(node->all_start_micros, node->all_start_nanos / 1000);
    CHECK_EQ(node->scheduled_micros, node->scheduled_nanos / 1000);
    CHECK_EQ(node->all_start_micros + node->all_end_rel_micros,
             (node->all_start_nanos + node->all_end_rel_nanos) / 1000);
}

JOB(nodes, give_times_tensor_algorithm_and_memory, .ranks = 3, .networks = ON_SHM | ON_TCP,
    .settings = SOFTWARE " VERBENA_ALGO=ring")
{
    float *pooled;
    void *spare;
    MUST(vb_alloc(comm, FLOATS * sizeof(float), (void **)&pooled));
    MUST(vb_alloc(comm, 1024, &spare));
    MUST(vb_free(comm, spare));
    memset(pooled, 0, FLOATS * sizeof(float));
    MUST(vb_barrier(comm, NULL, NULL));

    int64_t before = clock_read(CLOCK_REALTIME);
    MUST(vb_step_begin(comm, 7));
    allreduce_named(comm, pooled + 16, FLOATS - 16, "layer");
    for (int i = 0; i < 3; i++) /* the later ones go the short way */
        MUST(vb_allreduce(comm, plain, other, 1, VB_I64, VB_MAX, NULL, NULL));
    MUST(vb_step_end(comm));
    MUST(vb_barrier(comm, NULL, NULL));
    int64_t after = clock_read(CLOCK_REALTIME);

    const Tensorflow__DeviceStepStats *step = last_step(comm);
    CHECK_EQ(strtoull(step->device + strlen("/member:"), NULL, 16), own_id(comm));
    CHECK_EQ(attribute(header_of(step), "step"), 7);
    CHECK_EQ(attribute(header_of(step), "rank"), rank);
    CHECK_EQ(step->n_node_stats, 4);
    for (size_t i = 0; i < 4; i++) {
        check_times(step->node_stats[i], before, after);
        CHECK_EQ(attribute(step->node_stats[i]->timeline_label, "sequence"), i + 2);
    }

    const Node *large = step->node_stats[0], *small = step->node_stats[3];
    CHECK_SAYS(large->timeline_label, large->node_name, "layer_", " = allreduce(step=7, ",
               "ranks=3, bytes=262080", "algorithm=ring, op=sum)");
    const Tensorflow__AllocationDescription *chunk = output_of(large)->allocation_description;
    CHECK_EQ(output_of(large)->dtype, TENSORFLOW__DATA_TYPE__DT_FLOAT);
    CHECK_EQ(output_of(large)->shape->dim[0]->size, FLOATS - 16);
    CHECK_SAYS(chunk->allocator_name, "verbena_pool");
    CHECK(chunk->ptr == (uintptr_t)(pooled + 16) && chunk->allocation_id > 0);
    CHECK_EQ(chunk->requested_bytes, 262080);
    CHECK_EQ(chunk->allocated_bytes, 262144);
    CHECK_EQ(large->memory[0]->allocator_bytes_in_use, 262144);
    CHECK_EQ(large->memory[0]->peak_bytes, 262144 + 1024);

    CHECK_SAYS(small->timeline_label, "allreduce_", "bytes=8", "op=max");
    CHECK_EQ(output_of(small)->dtype, TENSORFLOW__DATA_TYPE__DT_INT64);
    CHECK_SAYS(output_of(small)->allocation_description->allocator_name, "host");
    CHECK_THAT(access("out", F_OK) != 0, "a trace level alone made a folder");
}

JOB(nodes, count_the_bytes_of_every_kind, .ranks = 3, .settings = SOFTWARE)
{
    size_t counts[] = {1, 2, 4}, own[] = {counts[rank], counts[rank], counts[rank]};
    MUST(vb_step_begin(comm, 0));
    MUST(vb_reduce(comm, plain, other, 5, VB_F32, VB_SUM, 1, NULL, NULL));
    MUST(vb_broadcast(comm, plain, 5, VB_I16, 2, NULL, NULL));
    MUST(vb_gather(comm, plain, other, 5, VB_F32, 0, NULL, NULL));
    MUST(vb_reduce_scatter(comm, plain, other, 5, VB_F64, VB_SUM, NULL, NULL));
    MUST(vb_allgatherv(comm, plain, other, counts, VB_F32, NULL, NULL));
    MUST(vb_alltoallv(comm, plain, own, other, counts, VB_U8, NULL, NULL));
    MUST(vb_allreduce_list(comm, (const void *[]){plain, plain + 8}, (void *[]){other, other + 8},
                           counts, 2, VB_F32, VB_SUM, NULL, NULL));
    MUST(vb_barrier(comm, NULL, NULL));
    MUST(vb_send(comm, plain, 3, VB_F32, (rank + 1) % size, -9, NULL, NULL));
    MUST(vb_recv(comm, other, 100, VB_F32, VB_ANY_SOURCE, -9, NULL, NULL));
    MUST(vb_step_end(comm));

    const struct {
        const char *type;
        int64_t bytes;
    } expected[] = {{"= reduce(", 20},    {"= broadcast(", 10},
                    {"= gather(", 60},    {"= reduce_scatter(", 120},
                    {"= allgather(", 28}, {"= alltoall(", 3 * counts[rank]},
                    {"= allreduce(", 12}, {"= barrier(", 0},
                    {"= send(", 12},      {"= recv(", 12}};
    const Tensorflow__DeviceStepStats *step = last_step(comm);
    Node **nodes = step->node_stats;
    CHECK_EQ(step->n_node_stats, COUNT_OF(expected));
    for (size_t i = 0; i < COUNT_OF(expected); i++) {
        CHECK_SAYS(nodes[i]->timeline_label, expected[i].type);
        CHECK_EQ(attribute(nodes[i]->timeline_label, "bytes"), expected[i].bytes);
    }
    CHECK_EQ(attribute(nodes[0]->timeline_label, "root"), 1);
    CHECK_EQ(nodes[0]->n_output, rank == 1);
    CHECK_EQ(nodes[0]->n_referenced_tensor, rank != 1);
    CHECK_EQ(attribute(nodes[9]->timeline_label, "peer"), (rank + size - 1) % size);
    CHECK_EQ(attribute(nodes[9]->timeline_label, "tag"), -9);
    CHECK_EQ(output_of(nodes[9])->shape->dim[0]->size, 3);
}

/* The late rank sleeps only once the other's call has begun, so the wait is never shorter. */
JOB(nodes, tell_the_queue_from_the_wait, .ranks = 2, .settings = SOFTWARE)
{
    vb_work *works[3];
    MUST(vb_step_begin(comm, 1));
    if (rank == 1) {
        job_meet();
        sleep_ms(DELAY_MS);
    }
    for (int i = 0; i < 2; i++)
        MUST(vb_allreduce(comm, plain, plain, FLOATS, VB_F32, VB_SUM, NULL, &works[i]));
    MUST(rank == 0 ? vb_recv(comm, other, FLOATS, VB_F32, 1, 0, NULL, &works[2])
                   : vb_send(comm, other, FLOATS, VB_F32, 0, 0, NULL, &works[2]));
    if (rank == 0) {
        MUST_GIVE(VB_PENDING, vb_wait_for(works[0], 1));
        job_meet();
    }
    for (int i = 0; i < 3; i++)
        MUST(vb_wait(works[i]));
    MUST(vb_step_end(comm));

    const Tensorflow__DeviceStepStats *step = last_step(comm);
    CHECK_EQ(step->n_node_stats, 3);
    for (size_t i = 0; rank == 0 && i < 3; i++) {
        const Node *node = step->node_stats[i];
        bool second = strstr(node->timeline_label, "sequence=2");
        int64_t held =
            second ? node->all_start_nanos - node->scheduled_nanos : node->op_start_rel_nanos;
        CHECK_THAT(held >= (DELAY_MS - 1) * MILLISECOND, "%s was held for %lld ns",
                   node->timeline_label, (long long)held);
    }
}

JOB(nodes, show_each_operation_of_a_batch, .ranks = 2,
    .settings = SOFTWARE " VERBENA_MAX_BATCH_SIZE=8 VERBENA_BATCH_TIMEOUT_US=1000000")
{
    vb_work *works[8];
    MUST(vb_step_begin(comm, 1));
    for (int i = 0; i < 8; i++)
        MUST(vb_allreduce(comm, plain + i, other + i, 1, VB_F32, VB_SUM, NULL, &works[i]));
    for (int i = 0; i < 8; i++)
        MUST(vb_wait(works[i]));
    MUST(vb_step_end(comm));

    const Tensorflow__DeviceStepStats *step = last_step(comm);
    CHECK(sum_nodes(step, "= allreduce(", "batch") > 8);
    CHECK_EQ(sum_nodes(step, "algorithm=auto", NULL), 0);
    for (int i = 0; i < 8; i++)
        CHECK_EQ(attribute(step->node_stats[i]->timeline_label, "sequence"), i + 1);
}

JOB(nodes, show_failures, .ranks = 2, .settings = SOFTWARE, .ends_in_failure = true)
{
    MUST(vb_step_begin(comm, 1));
    MUST_GIVE(VB_ERR_MISMATCH,
              vb_allreduce(comm, plain, plain, 1 + rank, VB_F32, VB_SUM, NULL, NULL));
    MUST_GIVE(VB_ERR_MISMATCH, vb_barrier(comm, NULL, NULL));
    MUST(vb_step_end(comm));
    CHECK_EQ(sum_nodes(last_step(comm), "failed=VB_ERR_MISMATCH)", NULL), 2);
}

JOB(nodes, outlive_their_subgroup, .ranks = 2, .settings = SOFTWARE)
{
    vb_comm *alone;
    MUST(vb_step_begin(comm, 1));
    MUST(vb_split(comm, rank, 0, &alone));
    allreduce_named(alone, plain, 2, NULL);
    MUST(vb_finalize(alone));
    MUST(vb_step_end(comm));
    CHECK_EQ(sum_nodes(last_step(comm), "= vb_split(", "ranks"), 2);
    CHECK_EQ(sum_nodes(last_step(comm), "= allreduce(", "ranks"), 1);
}

JOB(nodes, keep_names_as_valid_text, .ranks = 1, .settings = SOFTWARE)
{
    char cut[80] = "";
    memset(cut, 'x', 62);
    memcpy(cut + 62, "\xc3\xa9", 3);
    MUST(vb_step_begin(comm, 1));
    allreduce_named(comm, plain, 1, "a\n\x1b\xff \xc3\xa9");
    allreduce_named(comm, plain, 1, cut);
    MUST(vb_step_end(comm));
    Node **nodes = last_step(comm)->node_stats;
    CHECK_SAYS(nodes[0]->node_name, "a??? \xc3\xa9_1");
    CHECK_SAYS(nodes[1]->node_name, "xxx?_2");
}

/* Every way in which a payload travels: the fast path, the engine, eager and rendezvous. */
static const Tensorflow__DeviceStepStats *busy_step(vb_comm *comm, int rank)
{
    void *chunk;
    vb_work *send;
    small_step(comm, 0, 2);
    MUST(vb_step_begin(comm, 1));
    MUST(vb_alloc(comm, 1000, &chunk));
    allreduce_named(comm, plain, 2, NULL);
    MUST(vb_allgather(comm, plain, other, FLOATS, VB_F32, NULL, NULL));
    for (size_t count = 4; count <= FLOATS; count *= FLOATS / 4) {
        MUST(vb_send(comm, plain, count, VB_F32, 1 - rank, 0, NULL, &send));
        MUST(vb_recv(comm, other, count, VB_F32, 1 - rank, 0, NULL, NULL));
        MUST(vb_wait(send));
    }
    MUST(vb_free(comm, chunk));
    MUST(vb_step_end(comm));
    return last_step(comm);
}

static void check_transfers(const Tensorflow__DeviceStepStats *step, int rank)
{
    const int64_t payload = 8 + 16 + 2 * sizeof(float) * FLOATS;
    bool tcp = job_network() == ON_TCP;
    CHECK_EQ(sum_nodes(step, "= transfer_out(", "bytes"), payload);
    CHECK_EQ(sum_nodes(step, "= transfer_in(", "bytes"), payload);
    CHECK_EQ(sum_nodes(step, tcp ? "transport=tcp" : "transport=shm", "bytes"), 2 * payload);
    CHECK_EQ(sum_nodes(step, rank ? "peer=0, transport" : "peer=1, transport", "bytes"),
             2 * payload);
    CHECK_EQ(sum_nodes(step, "= counters(", NULL), 1);
    int64_t counted = sum_nodes(step, "= counters(", tcp ? "tcp_bytes" : "shm_bytes");
    CHECK(counted >= payload && counted < payload + 1024); /* with the messages' headers */
}

JOB(nodes, software_has_only_operations, .ranks = 2, .settings = SOFTWARE)
{
    const Tensorflow__DeviceStepStats *step = busy_step(comm, rank);
    CHECK_EQ(step->n_node_stats, 6);
    CHECK_EQ(sum_nodes(step, "group=", NULL), 6);
}

JOB(nodes, hardware_has_transfers_and_counters, .ranks = 2, .networks = ON_SHM | ON_TCP,
    .settings = "VERBENA_TRACE_LEVEL=HARDWARE_TRACE VERBENA_ALGO=direct")
{
    const Tensorflow__DeviceStepStats *step = busy_step(comm, rank);
    check_transfers(step, rank);
    CHECK_EQ(step->n_node_stats, sum_nodes(step, "= transfer_", NULL) + 1);
}

JOB(nodes, full_has_both_and_allocations, .ranks = 2,
    .settings = "VERBENA_TRACE_LEVEL=full VERBENA_ALGO=direct")
{
    const Tensorflow__DeviceStepStats *step = busy_step(comm, rank);
    check_transfers(step, rank);
    CHECK_EQ(sum_nodes(step, "group=", NULL), 6);
    const Node *first = step->node_stats[0], *last = step->node_stats[step->n_node_stats - 2];
    CHECK_SAYS(first->timeline_label, "= alloc(step=1, bytes=1024)");
    CHECK_EQ(first->memory[0]->allocation_records[0]->alloc_bytes, 1024);
    CHECK_EQ(last->memory[0]->allocation_records[0]->alloc_bytes, -1024);
    CHECK_EQ(last->memory[0]->allocator_bytes_in_use, 0);
}
