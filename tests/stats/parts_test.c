/* The recorder's parts, in states that a job does not reach on demand. */
#include <stdlib.h>
#include <string.h>

#include "stats/record_queue.h"
#include "stats/writer.h"
#include "tests/perf/command.h"
#include "tests/stats/reading.h"

SUITE_IN_SCRATCH(parts);

Test(parts, a_ring_that_nobody_reads_drops_records_and_keeps_room_for_steps)
{
    static struct record_queue queue;
    sem_t wakeup;
    sem_init(&wakeup, 0, 0);
    cr_assert_eq(record_queue_create(&queue, &wakeup), VB_OK);
    size_t taken = 0;
    for (int i = 0; i < 2 * QUEUE_RECORDS; i++)
        if (record_queue_claim(&queue, false) && ++taken)
            record_queue_publish(&queue);
    cr_expect(taken > QUEUE_RECORDS / 2 && taken < QUEUE_RECORDS);
    cr_expect_eq(queue.dropped, 2 * QUEUE_RECORDS - taken);
    cr_expect_eq(sem_trywait(&wakeup), 0);
    cr_expect_not_null(record_queue_claim(&queue, true));
    cr_expect_null(record_queue_claim(&queue, false));
    record_queue_pop(&queue);
    cr_expect_not_null(record_queue_claim(&queue, false));
    record_queue_free(&queue);
}

Test(parts, the_sampler_adds_up_the_changes_of_the_ports_counters)
{
    run_script(0,
               "for port in a b c; do mkdir -p $port/counters $port/hw_counters && "
               "echo 7 >$port/counters/port_xmit_data && echo 3 >$port/counters/port_rcv_errors && "
               "echo 1 >$port/hw_counters/out_of_buffer; done");
    struct counter_sampler sampler = {0};
    cr_assert_eq(sampler_open(&sampler, "./{a,b}"), VB_OK);
    /* One of a's is reset, and c is no rail. */
    run_script(0, "echo 57 | tee ?/counters/port_xmit_data && "
                  "echo 0 >a/hw_counters/out_of_buffer && echo 3 >b/hw_counters/out_of_buffer");
    char text[512];
    sampler_read(&sampler, &(vb_counters){.doorbells = 5}, text, sizeof text);
    cr_expect(strstr(text, "doorbells=5,"), "%s", text);
    cr_expect(strstr(text, "sleeps=0, nic.out_of_buffer=2, nic.port_xmit_data=100"), "%s", text);
    sampler_read(&sampler, &(vb_counters){.doorbells = 6}, text, sizeof text);
    cr_expect(strstr(text, "doorbells=1,") && !strstr(text, "nic."), "%s", text);
    sampler_close(&sampler);
}

static struct stats_writer writer;

static void open_writer(int64_t clock_offset)
{
    static const struct settings settings;
    cr_assert_eq(stats_writer_open(&writer, &settings, 1, 1U << THREAD_OPERATIONS, ""), VB_OK);
    tick_scale_update(&writer.scale);
    stats_writer_take(
        &writer,
        &(struct record){RECORD_PLACE, .place = {.ranks = 1, .clock_offset = clock_offset}});
}

static void take_step(struct step_mark step, int operations)
{
    uint64_t now = writer.scale.latest.ticks;
    struct record operation = {RECORD_OPERATION, now, step,
                               .operation = {now, now, now, "allreduce", .has_output = true}};
    memset(operation.operation.name, 'x', RECORD_NAME_MAX - 1);
    stats_writer_take(&writer, &(struct record){RECORD_BEGIN, now, step});
    while (operations--)
        stats_writer_take(&writer, &operation);
    stats_writer_take(&writer, &(struct record){RECORD_END, now, step});
}

static Tensorflow__StepStats *close_writer(void)
{
    void *data;
    size_t bytes;
    cr_assert_eq(stats_writer_last_step(&writer, VB_STATS_STEP_STATS, &data, &bytes), VB_OK);
    cr_expect_lt(bytes, 17 * MIB);
    Tensorflow__StepStats *step = tensorflow__step_stats__unpack(NULL, bytes, data);
    cr_assert_not_null(step);
    free(data);
    stats_writer_close(&writer);
    return step;
}

Test(parts, times_are_on_rank_0s_clock)
{
    open_writer(3600 * SECOND);
    take_step((struct step_mark){1, true}, 1);
    Tensorflow__StepStats *step = close_writer();
    cr_expect_eq(step->dev_stats[0]->node_stats[0]->all_start_nanos,
                 writer.scale.latest.real + 3600 * SECOND);
    tensorflow__step_stats__free_unpacked(step, NULL);
}

Test(parts, memory_is_bounded_without_steps_and_within_one)
{
    open_writer(0);
    take_step((struct step_mark){0}, 5000);
    cr_expect_leq(writer.current.capacity, 512 * KIB);
    take_step((struct step_mark){1, true}, 60000);
    cr_expect_lt(writer.last.capacity, 17 * MIB);

    Tensorflow__StepStats *step = close_writer();
    int64_t dropped = attribute(header_of(step->dev_stats[0]), "dropped");
    cr_expect_gt(dropped, 0);
    cr_expect_eq(step->dev_stats[0]->n_node_stats + dropped, 60000);
    tensorflow__step_stats__free_unpacked(step, NULL);
}
