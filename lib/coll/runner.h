/* Runs one collective's steps over any transport, by the rules in sched/step.h. Steps become tasks
 * a few rounds early, so that their receives are posted while earlier ones run. */
#pragma once

#include "coll/view.h"
#include "engine/timing.h"
#include "transport/transport.h"

/* Scratch that a group keeps, so that a small collective allocates none. */
#define RUN_SMALL_SCRATCH (8 * KIB)

/* One end of a step's message. */
struct message {
    int peer;
    struct channel *channel; /* NULL until the link is up */
    struct request request;
    uint64_t posted; /* in ticks, if the operation is recorded */
};

struct task {
    struct list node;
    enum step_kind kind;
    int inputs;
    size_t count, round;
    unsigned message_mask; /* bit i: from[i] is a peer's message */
    unsigned partial_mask;
    bool finishes, streams;
    bool premultiplies; /* a send of raw input, which must be scaled first */
    bool packs;         /* some extent must be packed */
    void *copy;         /* scratch that a send goes from, in place of its slice */
    struct extent to, from[REDUCE_INPUTS_MAX];
    struct message messages[REDUCE_INPUTS_MAX]; /* by input; a send has the first */
};

struct run {
    const struct operation *operation; /* NULL between collectives */
    struct timing *timing;             /* its Work's, or NULL if that is not recorded */
    struct step_sink sink;
    size_t next_round;
    struct list tasks;     /* that have not run, in order */
    struct list *unposted; /* the first of them whose receives are not posted */
    size_t task_count, posted_bytes;
    struct list sends; /* in flight, in order */
    struct list spares;
    size_t tasks_made;
    bool streams; /* the operation outgrows the cache */
    bool premultiplies;
    char *scratch, *small_scratch;
    struct view in, out;
    struct plan plan;
};

void run_init(struct run *run);
vb_status run_create(vb_comm *comm);
void run_free(struct run *run);

/* The shared part of the plan is set. */
void run_start(struct run *run, const struct operation *operation);
/* Whether anything happened. It clears `operation` at the end. */
bool run_advance(struct run *run);
/* For express.c. The task is a spare; if it has started, its messages are with the transports. */
void run_queue_step(struct run *run, const struct step *step, struct task *task, bool started);
void run_finish(struct run *run);
/* For a deadline's error; -1 if there is none. */
int run_awaited_peer(const struct run *run);

/* Under VB_PREMUL_SUM each rank scales its own input, which then travels as a partial sum. */
static inline bool run_is_partial(const struct run *run, const struct slice *slice)
{
    return slice->form == FORM_PARTIAL ||
           (unlikely(run->premultiplies) && slice->form == FORM_RAW && slice->place == PLACE_PEER);
}

static inline size_t run_slice_bytes(const struct run *run, const struct slice *slice, size_t count)
{
    return count * (run_is_partial(run, slice) ? run->plan.partial_size : run->plan.element_size);
}

static inline void run_describe_reduction(const struct run *run, size_t count, int inputs,
                                          struct reduction *reduction)
{
    reduction->count = count;
    reduction->inputs = inputs;
    reduction->dtype = run->operation->call.dtype;
    reduction->op = run->operation->call.op;
    reduction->ranks = run->plan.layout->size;
    reduction->factor = run->operation->factor;
}

/* task.c: what a task does with the data. On failure they end the generation. */
bool task_prepare_send(struct run *run, struct task *task);
void task_combine(struct run *run, struct task *task);
