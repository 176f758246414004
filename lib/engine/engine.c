#include "engine/engine.h"

#include <errno.h>
#include <sched.h>

#include "base/clock.h"
#include "base/thread.h"
#include "session/communicator.h"

/* Reading the clock costs as much as several passes. */
#define PASSES_PER_LOOK 64
/* The background thread takes its time from the application's, unless it has a core of its own.
 * Over TCP it does not spin at all, since each poll is a system call. */
#define BACKGROUND_SPIN_MAX (20 * MICROSECOND)

/* What a driver is there for. */
struct wait_context {
    const size_t *remaining; /* NULL for the background thread */
    int64_t until;
    vb_work *untimed;
    bool pauses; /* it returns when nothing moves */
    bool lasts;
};

static struct session *session_of(struct engine *engine)
{
    return container_of(engine, struct session, engine);
}

static bool has_tasks(const struct engine *engine)
{
    return !list_empty(&engine->busy_groups) || !list_empty(&engine->callbacks);
}

static bool background_may_drive(const struct engine *engine)
{
    return has_tasks(engine) && !engine->callers && !engine->stopping;
}

static bool wait_is_over(const struct engine *engine, const struct wait_context *wait)
{
    return wait->remaining ? *wait->remaining == 0 : !background_may_drive(engine);
}

void engine_nudge(struct engine *engine)
{
    if (engine->asleep) {
        engine->asleep = false;
        loop_wake(&engine->loop);
    } else if (!engine->driven && background_may_drive(engine)) {
        signal_raise(&engine->background_wanted);
    }
}

void engine_halt(struct engine *engine)
{
    struct executor *executor = session_of(engine)->executor;
    if (executor)
        executor->ops->drain(executor);
    links_stop(&session_of(engine)->links);
    for (struct transport **transport = engine->transports; !engine->halted && *transport;
         transport++)
        (*transport)->ops->halt(*transport);
    engine->halted = true;
}

void engine_forget_transports(struct engine *engine)
{
    engine->transports[0] = NULL;
}

/* Buffers go back to their owners only after the links are fenced. */
static bool wind_down(struct engine *engine)
{
    struct session *session = session_of(engine);
    if (session->control.state != CONTROL_FAILED || list_empty(&engine->busy_groups))
        return false;
    engine_halt(engine);
    list_for_each (work, &engine->pending, vb_work, pending_node)
        work_end(work, session->control.status);
    list_for_each (comm, &engine->busy_groups, vb_comm, busy_node)
        list_remove(&comm->busy_node);
    return true;
}

/* Starts what can be started, and then looks for news unless the wait is done. Whether anything
 * happened. */
static inline bool pass(struct engine *engine, const struct wait_context *wait)
{
    bool moved = false;
    if (session_sound(session_of(engine))) {
        list_for_each (comm, &engine->busy_groups, vb_comm, busy_node)
            moved |= group_advance(comm);
        moved |= engine_flush(engine);
        moved |= exec_poll(session_of(engine)->executor);
        if (!wait_is_over(engine, wait))
            moved |= engine_poll(engine);
    }
    if (!session_sound(session_of(engine)))
        moved = wind_down(engine);
    if (unlikely(!list_empty(&engine->callbacks))) {
        work_run_callbacks(session_of(engine));
        moved = true;
    }
    return moved;
}

static void arm(struct engine *engine, bool armed)
{
    for (struct transport **transport = engine->transports; !engine->halted && *transport;
         transport++)
        (*transport)->ops->arm(*transport, armed);
}

static void sleep_until_news(struct engine *engine, const struct wait_context *wait)
{
    arm(engine, true);
    if (!pass(engine, wait) && !wait_is_over(engine, wait)) {
        session_of(engine)->counters.sleeps++;
        engine->asleep = true;
        int64_t until = MIN(wait->until, engine->next_alarm);
        loop_run(&engine->loop, until, &session_of(engine)->lock);
        engine->asleep = false;
    }
    arm(engine, false);
}

static void sound_alarms(struct engine *engine, int64_t now)
{
    engine->next_alarm = NEVER;
    list_for_each (work, &engine->pending, vb_work, pending_node) {
        if (!session_sound(session_of(engine)))
            return;
        if (work->alarm <= now)
            diagnosis_sound_alarm(work, now);
        engine->next_alarm = MIN(engine->next_alarm, work->alarm);
    }
}

static void start_clock(struct wait_context *wait, int64_t now)
{
    if (wait->untimed && wait->untimed->unfinished)
        diagnosis_start_clock(wait->untimed, now);
    wait->untimed = NULL;
}

static int64_t spin_time(struct engine *engine, const struct wait_context *wait)
{
    const struct settings *settings = &session_of(engine)->settings;
    int64_t spin = settings->spin_us * MICROSECOND;
    if (wait->pauses)
        return 0;
    if (wait->remaining || settings->progress_cpu >= 0)
        return spin;
    return session_of(engine)->transports[TRANSPORT_TCP] ? 0 : MIN(spin, BACKGROUND_SPIN_MAX);
}

static void drive(struct engine *engine, struct wait_context *wait)
{
    int64_t spin = spin_time(engine, wait), idle_since = NEVER;
    engine->driven = true;
    for (unsigned passes = 1;; passes++) {
        bool moved = pass(engine, wait);
        if (wait_is_over(engine, wait))
            break;
        lock_share(&session_of(engine)->lock);
        if (moved)
            idle_since = NEVER;
        if (passes % PASSES_PER_LOOK &&
            (moved || (spin && !engine->oversubscribed && idle_since == NEVER))) {
            if (!moved)
                cpu_relax();
            continue;
        }

        int64_t now = clock_now();
        start_clock(wait, now);
        if (now >= engine->next_alarm)
            sound_alarms(engine, now);
        if (!wait->lasts)
            membership_note_wait(&session_of(engine)->membership, true);
        wait->lasts = true;
        if (now >= wait->until)
            break;
        if (moved)
            continue;
        if (wait->pauses)
            break;
        idle_since = MIN(idle_since, now);
        if (now - idle_since >= spin)
            sleep_until_news(engine, wait);
        else if (wait->remaining && engine->oversubscribed)
            sched_yield();
    }
    if (unlikely(wait->lasts))
        membership_note_wait(&session_of(engine)->membership, false);
    engine->driven = false;
}

void engine_wait(struct engine *engine, const size_t *remaining, int64_t until, vb_work *untimed)
{
    struct wait_context wait = {remaining, until, untimed};
    engine->callers++;
    while (unlikely(engine->driven) && *remaining && clock_now() < until) {
        start_clock(&wait, clock_now());
        engine_nudge(engine);
        signal_wait(&engine->changed, &session_of(engine)->lock, until);
    }
    /* Work may end as it is submitted, and leave a letter to be sent. */
    if (!engine->driven && (*remaining || untimed))
        drive(engine, &wait);
    else if (untimed)
        engine_nudge(engine);
    engine->callers--;

    if (unlikely(engine->callers))
        signal_raise(&engine->changed);
    else if (unlikely(has_tasks(engine)))
        engine_nudge(engine);
}

void engine_drain(struct engine *engine)
{
    engine->callers++;
    while (engine->driven || has_tasks(engine)) {
        if (engine->driven) {
            engine_nudge(engine);
            signal_wait(&engine->changed, &session_of(engine)->lock, NEVER);
        } else {
            drive(engine, &(struct wait_context){&(size_t){0}, NEVER});
            signal_raise(&engine->changed);
        }
    }
    engine->callers--;
}

/* ---- The background thread ---- */

static int64_t end_of_pause(struct engine *engine)
{
    const struct settings *settings = &session_of(engine)->settings;
    if (!engine->driven && background_may_drive(engine))
        return clock_now() + settings->poll_active_us * MICROSECOND;
    return settings->poll_inactive_ms ? clock_after_ms(settings->poll_inactive_ms) : NEVER;
}

static void *run_in_background(void *argument)
{
    struct engine *engine = argument;
    struct lock *lock = &session_of(engine)->lock;
    bool pauses = session_of(engine)->settings.poll_active_us;
    lock_acquire(lock);
    while (!engine->stopping) {
        if (!engine->driven && background_may_drive(engine)) {
            drive(engine, &(struct wait_context){.until = NEVER, .pauses = pauses});
            signal_raise(&engine->changed);
            if (!pauses)
                continue;
        }
        if (!engine->stopping)
            signal_wait(&engine->background_wanted, lock, end_of_pause(engine));
    }
    lock_release(lock);
    return NULL;
}

static vb_status place_background(struct engine *engine, int cpu)
{
    cpu_set_t *cpus = CPU_ALLOC(cpu + 1);
    if (!cpus)
        return FAIL(VB_ERR_NOMEM, "the heap has no room for a CPU set");
    size_t bytes = CPU_ALLOC_SIZE(cpu + 1);
    CPU_ZERO_S(bytes, cpus);
    CPU_SET_S(cpu, bytes, cpus);
    int error = pthread_setaffinity_np(engine->background, bytes, cpus);
    CPU_FREE(cpus);
    errno = error;
    return error ? FAIL(VB_ERR_INVALID, "VERBENA_PROGRESS_CPU: cannot run on CPU %d: %m", cpu)
                 : VB_OK;
}

void engine_init(struct engine *engine)
{
    *engine = (struct engine){.next_alarm = NEVER, .loop = {-1, -1}};
    list_init(&engine->busy_groups);
    list_init(&engine->pending);
    list_init(&engine->callbacks);
    list_init(&engine->spares);
}

vb_status engine_start(struct engine *engine, unsigned transports)
{
    struct session *session = session_of(engine);
    struct transport **next = engine->transports;
    for_each_bit (kind, transports)
        *next++ = session->transports[kind];
    *next = NULL;
    engine->halted = false;
    engine->oversubscribed = roster_oversubscribed(&session->roster, session->roster.rank);
    if (engine->background_started)
        return VB_OK;

    TRY(thread_start(&engine->background, "vb-progress", run_in_background, engine));
    engine->background_started = true;
    int cpu = session->settings.progress_cpu;
    return cpu < 0 ? VB_OK : place_background(engine, cpu);
}

void engine_stop(struct engine *engine)
{
    if (!engine->background_started)
        return;
    engine->stopping = true;
    engine_nudge(engine);
    signal_raise(&engine->background_wanted);
    lock_release(&session_of(engine)->lock);
    pthread_join(engine->background, NULL);
    lock_acquire(&session_of(engine)->lock);
}
