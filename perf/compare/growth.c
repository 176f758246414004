/* How the cost of calls grows with what else is pending. `scripts/costs growth` runs it on 2 ranks.
 * Each line is the ratio of two times, as the median of turns that take both. */
#include "perf/compare/program.h"

#define TURNS 7
#define MESSAGES 60000
#define RANGES 100000
#define SUBGROUPS 3000
#define IDLE_SUBGROUPS 1000

static vb_comm *world, *subgroups[SUBGROUPS];
static vb_work *works[MESSAGES];
static int32_t values[MESSAGES];
static int peer;

static int64_t start_together(void)
{
    must(vb_barrier(world, NULL, NULL));
    return clock_now();
}

static double time_since(int64_t start)
{
    return (double)(start_together() - start);
}

/* Rank 0 posts all its receives, and then rank 1 sends to the last tag first. */
static double time_receives(int count, bool one_tag)
{
    int64_t start = start_together();
    for (int i = 0; i < count && peer == 1; i++)
        must(vb_recv(world, &values[i], 1, VB_I32, peer, one_tag ? 0 : i, NULL, &works[i]));
    start_together();
    for (int i = count - 1; i >= 0; i--)
        must(peer == 1 ? vb_wait(works[i])
                       : vb_send(world, &i, 1, VB_I32, peer, one_tag ? 0 : i, NULL, NULL));
    return time_since(start);
}

static double time_one_tag(int count)
{
    return time_receives(count, true);
}

static double time_many_tags(int count)
{
    return time_receives(count, false);
}

static double time_ranges(int count)
{
    static char memory[RANGES][64];
    int64_t start = start_together();
    for (int i = 0; i < count; i++)
        must(vb_register(world, memory[(int64_t)i * 7919 % count], sizeof *memory));
    for (int i = 0; i < count; i++)
        must(vb_deregister(world, memory[i]));
    return time_since(start);
}

static void make_subgroups(int count)
{
    for (int i = 0; i < count; i++)
        must(vb_subgroup(world, (int[]){0, 1}, 2, i, &subgroups[i]));
}

static double time_subgroups(int count)
{
    int64_t start = start_together();
    make_subgroups(count);
    for (int i = 0; i < count; i++)
        must(vb_barrier(subgroups[i], NULL, NULL));
    for (int i = 0; i < count; i++)
        must(vb_finalize(subgroups[i]));
    return time_since(start);
}

/* Beside that many subgroups, each with a pending receive. */
static double time_tiny_allreduces(int count)
{
    float sum = 0;
    make_subgroups(count);
    for (int i = 0; i < count; i++)
        must(vb_recv(subgroups[i], &values[i], 1, VB_I32, peer, 0, NULL, &works[i]));
    int64_t start = start_together();
    for (int i = 0; i < 100000; i++)
        must(vb_allreduce(world, &sum, &sum, 1, VB_F32, VB_SUM, NULL, NULL));
    double time = time_since(start);
    for (int i = 0; i < count; i++) {
        must(vb_send(subgroups[i], &i, 1, VB_I32, peer, 0, NULL, NULL));
        must(vb_wait(works[i]));
        must(vb_finalize(subgroups[i]));
    }
    return time;
}

static double time_asynchronous_allreduces(int polls)
{
    void *buffer;
    must(vb_alloc(world, MIB, &buffer));
    memset(buffer, 0, MIB);
    int64_t start = start_together();
    for (int i = 0; i < 200; i++) {
        vb_work *work;
        must(vb_allreduce(world, buffer, buffer, MIB / sizeof(float), VB_F32, VB_SUM, NULL, &work));
        while (polls && vb_test(work) == VB_PENDING)
            continue;
        must(vb_wait(work));
    }
    double time = time_since(start);
    must(vb_free(world, buffer));
    return time;
}

static void compare(const char *what, double (*time)(int), int base, int other)
{
    double ratios[TURNS];
    time(other);
    for (int turn = 0; turn < TURNS; turn++) {
        double base_time = time(base);
        ratios[turn] = time(other) / base_time;
    }
    if (peer == 1)
        printf("%-72s %5.2f\n", what, median(ratios, TURNS));
}

int main(void)
{
    must(vb_init(NULL, &world));
    if (vb_size(world) != 2)
        errx(EXIT_FAILURE, "this takes 2 ranks");
    peer = !vb_rank(world);
    compare("a 1 MiB allreduce, polled with vb_test, over one with vb_wait",
            time_asynchronous_allreduces, false, true);
    compare("a tiny allreduce beside 1,000 subgroups with a receive each, over none",
            time_tiny_allreduces, 0, IDLE_SUBGROUPS);
    compare("60,000 receives with one tag, over 6,000", time_one_tag, MESSAGES / 10, MESSAGES);
    compare("60,000 receives with a tag each, over 6,000", time_many_tags, MESSAGES / 10, MESSAGES);
    compare("100,000 registered ranges, over 10,000", time_ranges, RANGES / 10, RANGES);
    compare("3,000 live subgroups, over 300", time_subgroups, SUBGROUPS / 10, SUBGROUPS);
    must(vb_finalize(world));
    return 0;
}
