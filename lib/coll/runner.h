/* Runs one collective's steps over any transport, by the rules in sched/step.h.
 *
 *     algorithm --> queued --+--> sending ----+--> spare
 *                            +--> executing --+
 *
 * The runner asks for a round with plan.yield_round, such as sched/ring.c's, which hands each step
 * to the runner's `sink`.
 *
 * Steps are queued a few rounds early, so that their receives are posted while earlier ones run.
 * They start in order. A step that is sending or executing holds its slices, and a later one that
 * needs them waits.
 *
 * runner_setup.c starts a collective, step_queue.c queues its steps, and runner.c advances them. */
#pragma once

#include "coll/active_step.h"
#include "engine/diagnosis.h"

/* Scratch that a group keeps, so that a small collective allocates none. */
#define RUNNER_SMALL_SCRATCH (8 * KIB)

struct runner {
    struct engine *engine;
    struct group *group;
    struct channel **channels; /* by rank; NULL until first use */
    size_t cache_bytes;        /* this rank's share of the CPU's cache */
    size_t cpu_chunk_bytes, cpu_window_bytes;
    bool group_has_gpu; /* the same on all ranks at each collective: see gpu_agreement.h */

    const struct operation *operation;   /* NULL between collectives */
    struct registrations *registrations; /* its operation's */
    struct timing *timing;               /* its Work's, or NULL if that is not recorded */
    struct step_sink sink;
    size_t next_round;
    struct list queued, sending, executing, spares; /* steps; all but the spares are in order */
    struct list *unposted;            /* the first queued step whose receives are not posted */
    struct active_step *delayed_send; /* the first of `sending` that is not posted, or NULL */
    size_t queued_count, executing_count, steps_made;
    size_t posted_bytes, posted_bytes_max, steps_ahead;
    bool outgrows_cache;
    struct store_choice copy_stores, reduce_stores; /* for what peers on this host read next */
    bool premultiplies;
    enum memory_kind memory; /* MEMORY_DEVICE if either buffer is */
    size_t depth;            /* how many steps may be on its executor */
    struct memory_ref scratch;
    char *small_scratch;
    struct view in, out;
    struct plan plan;

    /* Before the steps of a list that is partly in place: the buffers left to copy. */
    size_t buffers_to_copy;
    struct exec_task list_copy;

    struct diagnosis diagnosis;
};

/* The runner is zeroed. runner_free is safe after a failure. */
vb_status runner_init(struct runner *runner, struct engine *engine, struct group *group,
                      const struct plan *base, size_t cache_bytes);
/* Tells the peers that the group is gone. No collective is pending. */
void runner_close_channels(struct runner *runner);
void runner_free(struct runner *runner);

/* For a resolved operation. */
void runner_start(struct runner *runner, const struct operation *operation);
/* Keeps the times of this Work, if it is recorded. Its call is the latest in the history. */
void runner_record_times(struct runner *runner, vb_work *work);
/* Whether anything happened. It clears `operation` at the end. */
bool runner_advance(struct runner *runner);
void runner_finish(struct runner *runner);
/* The rank with which the next message is, or -1. */
int runner_awaited_peer(const struct runner *runner);

/* Whether ranks on this host would need a copy to read it. */
bool runner_output_is_private(const struct runner *runner, const struct operation *operation);

/* For the fast path, which has posted the step's messages in the first spare's requests. */
void runner_adopt_step(struct runner *runner, const struct step *step);

/* The first use opens the channel, and has the link thread make the link if there is none. It gives
 * NULL until that is done, and after a fault. */
static inline struct channel *runner_channel(struct runner *runner, int rank)
{
    struct channel **channel = &runner->channels[rank];
    if (unlikely(!*channel))
        *channel =
            engine_open_channel(runner->engine, runner->group->members[rank], runner->group->id);
    return *channel;
}

/* Such a step counts in `staged_bytes`. */
static inline bool step_copies_scratch(const struct step *step)
{
    return step->kind == STEP_COPY &&
           (step->to.place == PLACE_SCRATCH || step->from[0].place == PLACE_SCRATCH);
}

/* Under VB_PREMUL_SUM each rank scales its own input, which then travels as a partial sum. */
static inline bool runner_is_partial(const struct runner *runner, const struct slice *slice)
{
    return slice->form == FORM_PARTIAL || (unlikely(runner->premultiplies) &&
                                           slice->form == FORM_RAW && slice->place == PLACE_PEER);
}

static inline size_t runner_slice_bytes(const struct runner *runner, const struct slice *slice,
                                        size_t count)
{
    const struct plan *plan = &runner->plan;
    return count * (runner_is_partial(runner, slice) ? plan->partial_size : plan->element_size);
}

static inline void runner_describe_reduction(const struct runner *runner, size_t count, int inputs,
                                             struct reduction *reduction)
{
    reduction->count = count;
    reduction->inputs = inputs;
    reduction->dtype = runner->operation->call.dtype;
    reduction->op = runner->operation->call.op;
    reduction->ranks = runner->group->size;
    reduction->factor = runner->operation->factor;
}
