/* The helpers that algorithms are written with. Some name data, and the yield_* ones emit a step
 * on it:
 *
 *     yield_recv(sink, previous, output(plan, piece));
 *     yield_send(sink, output(plan, piece), next);
 *
 * Zeroing a whole struct step would slow a small operation, so only the needed fields are set.
 */
#pragma once

#include "sched/cut.h"

struct data {
    struct slice slice;
    size_t count;
    bool last_use;
};

static inline struct data input(const struct plan *plan, struct piece piece)
{
    enum form form = plan_is(plan, REDUCTIONS) ? FORM_RAW : FORM_FINAL;
    int block = plan_is(plan, INPUT_IN_BLOCKS) ? piece.block : 0;
    return (struct data){{PLACE_INPUT, form, block, piece.offset}, piece.count};
}

static inline struct data output(const struct plan *plan, struct piece piece)
{
    int block = plan_is(plan, OUTPUT_IN_BLOCKS) ? piece.block : 0;
    return (struct data){{PLACE_OUTPUT, FORM_FINAL, block, piece.offset}, piece.count};
}

/* Scratch is a row of slots, each of which holds any one piece. */
static inline struct data scratch(const struct plan *plan, size_t slot, enum form form,
                                  size_t count)
{
    return (struct data){{PLACE_SCRATCH, form, 0, slot * plan->slot_bytes}, count};
}

static inline struct data partial(const struct plan *plan, size_t slot, struct piece piece)
{
    return scratch(plan, slot, FORM_PARTIAL, piece.count);
}

/* The next message from a peer, as an operand of a reduction. */
static inline struct data message(int peer, enum form form)
{
    return (struct data){{PLACE_PEER, form, peer, 0}};
}

/* A rank's input to a reduction: this rank's own, or a message. */
static inline struct data contribution(const struct plan *plan, int rank, struct piece piece)
{
    return rank == plan->rank ? input(plan, piece) : message(rank, FORM_RAW);
}

/* An empty message, for synchronization alone. */
static inline struct data nothing(void)
{
    return (struct data){{PLACE_SCRATCH, FORM_FINAL, 0, 0}};
}

/* Marks a destination that this operation does not read again. */
static inline struct data last_use_if(bool unread, struct data data)
{
    data.last_use = unread;
    return data;
}

static inline struct data last_use(struct data data)
{
    return last_use_if(true, data);
}

/* Whether a send lets go of its data without waiting for the receiver to take it. */
static inline bool is_buffered(const struct plan *plan, size_t count)
{
    return count * plan_width(plan) <= STEP_BUFFERED_BYTES;
}

/* Completes a step whose operands are in place, and hands it over. */
static inline void yield_step(struct step_sink *sink, struct step *step, enum step_kind kind,
                              struct data to, uint64_t check)
{
    step->kind = kind;
    step->count = to.count;
    step->check = check;
    step->last_use = to.last_use;
    step->to = to.slice;
    sink->take(sink, step);
}

static inline void yield_move(struct step_sink *sink, enum step_kind kind, struct data from,
                              struct data to, uint64_t check)
{
    struct step step;
    step.inputs = 1;
    step.from[0] = from.slice;
    yield_step(sink, &step, kind, to, check);
}

static inline void yield_checked_send(struct step_sink *sink, struct data from, int peer,
                                      uint64_t check)
{
    struct data to = message(peer, from.slice.form);
    to.count = from.count;
    yield_move(sink, STEP_SEND, from, to, check);
}

static inline void yield_checked_recv(struct step_sink *sink, int peer, struct data to,
                                      uint64_t check)
{
    yield_move(sink, STEP_RECV, message(peer, to.slice.form), to, check);
}

static inline void yield_send(struct step_sink *sink, struct data from, int peer)
{
    yield_checked_send(sink, from, peer, 0);
}

static inline void yield_recv(struct step_sink *sink, int peer, struct data to)
{
    yield_checked_recv(sink, peer, to, 0);
}

static inline void yield_copy(struct step_sink *sink, struct data from, struct data to)
{
    if (to.count > 0)
        yield_move(sink, STEP_COPY, from, to, 0);
}

/* Copies data to a slot, and returns the copy. */
static inline struct data yield_stash(struct step_sink *sink, const struct plan *plan,
                                      struct data from, size_t slot)
{
    struct data copy = scratch(plan, slot, from.slice.form, from.count);
    yield_copy(sink, from, copy);
    return copy;
}

/* Moves a piece that stays on this rank from input to output, unless it is there already. */
static inline void yield_keep(struct step_sink *sink, const struct plan *plan, struct piece piece)
{
    if (!plan->in_place)
        yield_copy(sink, input(plan, piece), last_use(output(plan, piece)));
}

static inline void yield_reduce(struct step_sink *sink, struct data left, struct data right,
                                struct data to)
{
    struct step step;
    step.inputs = 2;
    step.from[0] = left.slice;
    step.from[1] = right.slice;
    yield_step(sink, &step, STEP_REDUCE, to, 0);
}

/* A left fold of any number of operands. Past what one step takes, the fold so far goes to `spill`,
 * and leads the next step. */
struct fold {
    struct step_sink *sink;
    struct data spill;
    struct step step;
};

static inline void fold_begin(struct fold *fold, struct step_sink *sink, struct data spill)
{
    fold->sink = sink;
    fold->spill = spill;
    fold->step.inputs = 0;
}

static inline void fold_end(struct fold *fold, struct data to)
{
    yield_step(fold->sink, &fold->step, STEP_REDUCE, to, 0);
}

static inline void fold_add(struct fold *fold, struct data operand)
{
    if (unlikely(fold->step.inputs == REDUCE_INPUTS_MAX)) {
        fold_end(fold, fold->spill);
        fold->step.from[0] = fold->spill.slice;
        fold->step.inputs = 1;
    }
    fold->step.from[fold->step.inputs++] = operand.slice;
}

/* The left fold of every rank's input, in rank order. */
static inline void yield_fold_of_all(struct step_sink *sink, const struct plan *plan,
                                     struct piece piece, size_t spill_slot, struct data to)
{
    struct fold fold;
    fold_begin(&fold, sink, partial(plan, spill_slot, piece));
    for (int rank = 0; rank < plan->layout->size; rank++)
        fold_add(&fold, contribution(plan, rank, piece));
    fold_end(&fold, to);
}

/* Sends to every other rank. Each starts with the one after itself, so that no rank is swamped. */
static inline void yield_send_to_all(struct step_sink *sink, const struct plan *plan,
                                     struct data from)
{
    for (int peer = plan->rank + 1; peer < plan->layout->size; peer++)
        yield_send(sink, from, peer);
    for (int peer = 0; peer < plan->rank; peer++)
        yield_send(sink, from, peer);
}
