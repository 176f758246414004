/* An application that polls with vb_test, or makes one small collective after another, drives the
 * engine itself. This thread would only compete with it for the lock and the core, so it stands
 * by: it looks in now and then, and takes over once the calls have stopped. It looks less often as
 * they go on, so the delay at their end stays a small part of their time. */
#include "engine/background.h"

#include <errno.h>
#include <sched.h>

#include "base/thread.h"

#define STANDBY_MIN (50 * MICROSECOND)
#define STANDBY_MAX (2 * MILLISECOND)

static bool may_drive(const struct engine *engine)
{
    return !engine->driven && engine_wants_background(engine);
}

static void drive(struct engine *engine, bool polls)
{
    engine_drive(engine, &(struct wait_context){.until = NEVER, .polls = polls});
    signal_raise(&engine->changed);
}

static void pause_until(struct engine *engine, int64_t time)
{
    if (!engine->stopping)
        signal_wait(&engine->background_wanted, &engine->lock, time);
}

/* The fast path does not advance pending receives, and vb_test runs no callback. So each look does
 * both once. */
static void stand_by(struct engine *engine, int64_t duration)
{
    engine->callers_poll = false;
    if (may_drive(engine) && (list_empty(&engine->busy) || !list_empty(&engine->callbacks)))
        drive(engine, true);
    engine->standing_by = true;
    pause_until(engine, clock_now() + duration);
    engine->standing_by = false;
}

static void *run(void *argument)
{
    struct engine *engine = argument;
    const struct settings *settings = engine->settings;
    int64_t standby = 0;
    lock_acquire(&engine->lock);
    while (!engine->stopping) {
        if (engine->callers_poll && engine_has_tasks(engine)) {
            standby = MIN(MAX(2 * standby, STANDBY_MIN), STANDBY_MAX);
            stand_by(engine, standby);
            continue;
        }
        standby = 0;
        if (!may_drive(engine)) {
            pause_until(engine, settings->poll_inactive_ms
                                    ? clock_after_ms(settings->poll_inactive_ms)
                                    : NEVER);
            continue;
        }
        drive(engine, settings->poll_active_us);
        if (settings->poll_active_us && may_drive(engine))
            pause_until(engine, clock_now() + settings->poll_active_us * MICROSECOND);
    }
    lock_release(&engine->lock);
    return NULL;
}

static vb_status bind_to_cpu(pthread_t thread, int cpu)
{
    cpu_set_t *cpus = CPU_ALLOC(cpu + 1);
    if (!cpus)
        return FAIL(VB_ERR_NOMEM, "the heap has no room for a CPU set");
    size_t bytes = CPU_ALLOC_SIZE(cpu + 1);
    CPU_ZERO_S(bytes, cpus);
    CPU_SET_S(cpu, bytes, cpus);
    int error = pthread_setaffinity_np(thread, bytes, cpus);
    CPU_FREE(cpus);
    errno = error;
    return error ? FAIL(VB_ERR_INVALID, "VERBENA_PROGRESS_CPU: cannot run on CPU %d: %m", cpu)
                 : VB_OK;
}

vb_status background_start(struct background *background, struct engine *engine)
{
    if (background->started)
        return VB_OK;
    TRY(thread_start(&background->thread, "vb-progress", run, engine));
    background->started = true;
    int cpu = (int)engine->settings->progress_cpu;
    return cpu < 0 ? VB_OK : bind_to_cpu(background->thread, cpu);
}

void background_stop(struct background *background, struct engine *engine)
{
    if (!background->started)
        return;
    engine->stopping = true;
    engine_nudge(engine);
    signal_raise(&engine->background_wanted);
    lock_release(&engine->lock);
    pthread_join(background->thread, NULL);
    lock_acquire(&engine->lock);
    background->started = false;
}
