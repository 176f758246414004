#include "coll/schedule_cache.h"

#include <stdlib.h>

#include "base/heap.h"

#define CACHED_STEPS_MAX 32

struct builder {
    struct step_sink sink;
    struct runner *runner;
    struct cached_schedule *schedule;
    bool complete; /* no link or memory was missing */
};

static struct operand make_operand(struct builder *builder, const struct slice *slice, size_t count)
{
    struct runner *runner = builder->runner;
    struct operand operand = {.bytes = runner_slice_bytes(runner, slice, count),
                              .offset = slice->offset,
                              .place = slice->place};
    if (slice->place == PLACE_PEER) {
        operand.channel = runner_channel(runner, slice->index);
        builder->complete &= operand.channel != NULL;
    } else if (slice->place != PLACE_SCRATCH) {
        operand.offset =
            (slice->index * runner->plan.count + slice->offset) * runner->plan.element_size;
    }
    return operand;
}

static bool make_room(struct cached_schedule *schedule)
{
    if (schedule->length < schedule->capacity)
        return true;
    size_t capacity = MAX(2, 2 * schedule->capacity);
    struct cached_step *steps = heap_resize(schedule->steps, capacity, sizeof *steps);
    if (steps) {
        schedule->steps = steps;
        schedule->capacity = capacity;
    }
    return steps != NULL;
}

static void add_step(struct step_sink *sink, const struct step *step)
{
    struct builder *builder = container_of(sink, struct builder, sink);
    struct cached_schedule *schedule = builder->schedule;
    schedule->usable &= schedule->length < CACHED_STEPS_MAX;
    if (!schedule->usable || !(builder->complete &= make_room(schedule)))
        return;

    struct cached_step *cached = &schedule->steps[schedule->length++];
    *cached = (struct cached_step){.to = make_operand(builder, &step->to, step->count),
                                   .reduction.finish = step->to.form == FORM_FINAL,
                                   .step = *step};
    cached->to.request = offsetof(struct active_step, messages[0].request);
    runner_describe_reduction(builder->runner, step->count, step->inputs, &cached->reduction);
    cached->kind = step->kind == STEP_REDUCE && !cached->to.bytes ? STEP_COPY : step->kind;
    int inputs = MIN(step->inputs, REDUCE_INPUTS_MAX), first_slice = inputs;
    for (int i = 0; i < inputs; i++) {
        struct operand *from = step->from[i].place == PLACE_PEER ? &cached->from[cached->messages++]
                                                                 : &cached->from[--first_slice];
        *from = make_operand(builder, &step->from[i], step->count);
        from->input = i;
        from->request = offsetof(struct active_step, messages[i].request);
        cached->reduction.partial_mask |= (unsigned)(step->from[i].form == FORM_PARTIAL) << i;
    }
}

/* Takes out the oldest schedule of the next bucket that has any, which is as good as a random one.
 * If the oldest of the whole cache went, a program that cycles through one call more than fits
 * would miss every time. */
static struct cached_schedule *evict(struct schedule_cache *cache)
{
    struct cached_schedule **link;
    do {
        cache->hand = (cache->hand + 1) % SCHEDULE_BUCKETS;
        link = &cache->buckets[cache->hand];
    } while (!*link);
    while ((*link)->next)
        link = &(*link)->next;
    struct cached_schedule *oldest = *link;
    *link = NULL;
    cache->count--;
    return oldest;
}

static void insert(struct schedule_cache *cache, struct cached_schedule *schedule)
{
    struct cached_schedule **bucket = &cache->buckets[schedule_bucket(schedule->key)];
    schedule->next = *bucket;
    *bucket = schedule;
    cache->count++;
}

static void free_schedule(struct cached_schedule *schedule)
{
    free(schedule->steps);
    free(schedule);
}

struct cached_schedule *schedule_cache_build(struct schedule_cache *cache, struct planner *planner,
                                             struct runner *runner,
                                             const struct operation *operation)
{
    struct cached_schedule *schedule =
        cache->count < CACHED_SCHEDULES ? heap_calloc(1, sizeof *schedule) : evict(cache);
    if (!schedule)
        return NULL;
    struct plan *plan = &runner->plan;
    struct operation resolved = *operation;
    planner_resolve(planner, &resolved);
    runner_start(runner, &resolved);

    schedule->key = schedule_key(operation);
    schedule->call = resolved.call;
    schedule->usable = !resolved.narrows && plan->scratch_bytes <= RUNNER_SMALL_SCRATCH;
    schedule->length = 0;
    struct builder builder = {{add_step}, runner, schedule, true};
    for (size_t round = 0; schedule->usable && round < plan->rounds; round++)
        plan->yield_round(plan, round, &builder.sink);
    runner_finish(runner);
    schedule->end = schedule->length ? &schedule->steps[schedule->length] : schedule->steps;

    if (!builder.complete || !engine_is_healthy(runner->engine)) {
        free_schedule(schedule);
        return NULL;
    }
    insert(cache, schedule);
    return schedule;
}

void schedule_cache_free(struct schedule_cache *cache)
{
    while (cache->count)
        free_schedule(evict(cache));
}
