#include "tests/simulator/world.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/log.h"

#define EVENTS_MAX 20000000

struct world world;

struct allocation {
    struct allocation *next;
    max_align_t data[];
};
static struct allocation *allocations;

void *world_allocate(size_t bytes)
{
    struct allocation *allocation = calloc(1, sizeof *allocation + bytes);
    if (!allocation)
        abort();
    allocation->next = allocations;
    allocations = allocation;
    return allocation->data;
}

int64_t draw(int64_t bound)
{
    world.dice++;
    return bound > 0 ? (int64_t)(hash_mix(hash_mix(hash_mix(0, world.dice), 0), 0) % bound) : 0;
}

bool one_in(int64_t chances)
{
    return draw(chances) == 0;
}

int64_t draw_delay(int64_t longest)
{
    return draw(longest >> draw(10));
}

void after(int64_t delay, struct timer *timer)
{
    timers_set(&world.timers, timer, world.now + delay);
}

/* ---- The history ---- */

static void tell_list(const struct process *process, const char *format, va_list arguments)
{
    if (!world.shows_history)
        return;
    printf("%10.4f  ", (double)world.now / SECOND);
    if (process)
        printf("p%-2d on h%d  ", process->number, process->host->number);
    else
        printf("=========  ");
    vprintf(format, arguments);
    putchar('\n');
}

void tell(const struct process *process, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    tell_list(process, format, arguments);
    va_end(arguments);
}

void log_line(enum log_level level, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    tell_list(world.running, format, arguments);
    va_end(arguments);
}

void log_configure(enum log_level level, int rank)
{
}

void log_use_file(const char *name)
{
}

bool log_can_write(const char *name)
{
    return false;
}

void fail_run(const char *format, ...)
{
    if (world.outcome != UNDER_WAY)
        return;
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(world.finding, sizeof world.finding, format, arguments);
    va_end(arguments);
    world.outcome = BROKEN;
    tell(NULL, "BROKEN: %s", world.finding);
}

/* ---- A run ---- */

static void choose_job(void)
{
    static const int64_t heartbeat_timeouts_ms[] = {2000, 4000, 4000, 12000};
    struct settings *settings = &world.settings;
    world.host_count = 1 + (int)draw(HOSTS_MAX - 1);
    for (int i = 0; i < HOSTS_MAX; i++)
        world.hosts[i].number = i;
    int ranks = world.host_count + (int)draw(3);
    settings->elastic = !one_in(8);
    settings->world_size = ranks;
    if (settings->elastic) {
        settings->world_size = settings->max_ranks = ranks + draw(3) - (ranks > 1 && one_in(4));
        settings->min_ranks = one_in(2) ? 1 : 1 + draw(MIN(settings->max_ranks, ranks));
        settings->rdzv_backend = one_in(2) ? BACKEND_ETCD : BACKEND_C10D;
    }
    world.has_launchers = !one_in(3);
    settings->rank = -1;
    settings->max_restarts = one_in(6) ? draw(4) : -1;
    world.prepare_max = one_in(4) ? 40 * SECOND : 300 * MILLISECOND;
    settings->heartbeat_timeout_ms = heartbeat_timeouts_ms[draw(COUNT_OF(heartbeat_timeouts_ms))];
    settings->timeout_ms = settings->finalize_timeout_ms = 30000;
    settings->join_timeout_ms = 200000;
    settings->last_call_ms = one_in(2) ? 1 : 2000;
    text_copy(settings->job_id, sizeof settings->job_id, "job");
    text_copy(settings->token, sizeof settings->token, one_in(2) ? "secret" : "");
    for (int i = 0, count = world.host_count > 1 && one_in(4) ? 2 : 1; i < count; i++) {
        struct address endpoint = host_address(&world.hosts[i], ENDPOINT_PORT);
        text_append(settings->endpoints, sizeof settings->endpoints, "%s%s", i ? "," : "",
                    address_text(&endpoint).text);
    }
    tell(
        NULL,
        "%d processes on %d hosts; bounds %d:%d%s; heartbeat timeout %d ms; %s token; endpoints %s",
        ranks, world.host_count, (int)settings->min_ranks, (int)settings->max_ranks,
        settings_use_etcd(settings) ? " on etcd" : "", (int)settings->heartbeat_timeout_ms,
        settings->token[0] ? "a" : "no", settings->endpoints);
    tell(NULL, "max_restarts %d; a rank takes up to %d ms to get ready",
         (int)settings->max_restarts, (int)(world.prepare_max / MILLISECOND));
    for (int i = 0; i < ranks; i++)
        slot_add(&world.hosts[i < world.host_count ? i : draw(world.host_count)], SOUND,
                 settings->elastic, draw_delay(SECOND));
}

void world_run(uint64_t seed, bool shows_history, bool shows_messages)
{
    world = (struct world){.dice = hash_mix(0, seed),
                           .now = SECOND,
                           .shows_history = shows_history,
                           .shows_messages = shows_messages,
                           .latency_max = MILLISECOND};
    network_start();
    etcd_start();
    promises_start();
    choose_job();
    plan_start();
    for (int events = 0; world.outcome == UNDER_WAY; events++) {
        struct timer *next = world.timers.first;
        timers_remove(&world.timers, next);
        world.now = next->due;
        next->expired(next, world.now);
        if (events == EVENTS_MAX)
            fail_run("livelock: the run takes more than %d events", EVENTS_MAX);
    }

    world.shows_history = false;
    for_each_living(process) process_kill(process);
    promises_start();
    while (allocations) {
        struct allocation *next = allocations->next;
        free(allocations);
        allocations = next;
    }
}
