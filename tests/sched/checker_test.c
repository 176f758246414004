/* The checker catches algorithms that are broken on purpose. */
#include <criterion/criterion.h>
#include <stdlib.h>

#include "sched/yield.h"
#include "tests/sched/checker.h"
#include "tests/sched/layouts.h"

/* What is done to an algorithm that is right. */
struct damage {
    vb_algo algo;
    enum collective collective;
    int size;
    size_t count;
    bool deterministic;
    void (*plan)(struct plan *plan);
    void (*step)(const struct plan *plan, struct step *step);
};

static void expect_fault(enum fault fault, struct damage damage)
{
    struct layout *layout = layout_regular(damage.size, damage.size);
    struct scenario scenario = {.algo = damage.algo,
                                .plan = {.collective = damage.collective,
                                         .layout = layout,
                                         .count = damage.count,
                                         .element_size = 4,
                                         .partial_size = 4,
                                         .chunk_bytes = 4 * KIB,
                                         .deterministic = damage.deterministic},
                                .in_place = EVERY_RANK};

    struct outcome outcome = check(&scenario);
    cr_assert_eq(outcome.fault, FAULT_NONE, "%s", outcome.text);
    scenario.tamper_plan = damage.plan;
    scenario.tamper_step = damage.step;
    outcome = check(&scenario);
    cr_assert_eq(outcome.fault, fault, "fault %d: %s", outcome.fault, outcome.text);
    free(layout);
}

static void expect_ring_fault(enum fault fault, void (*plan)(struct plan *),
                              void (*step)(const struct plan *, struct step *))
{
    expect_fault(fault, (struct damage){VB_ALGO_RING, COLLECTIVE_ALLREDUCE, 5, 20000, .plan = plan,
                                        .step = step});
}

static void swap_without_a_copy(const struct plan *plan, size_t round, struct step_sink *sink)
{
    struct piece all = {.count = plan->count};
    yield_send(sink, input(plan, all), 1 - plan->rank);
    yield_fold_of_all(sink, plan, all, 0, last_use(output(plan, all)));
}

static void use_swap(struct plan *plan)
{
    plan->rounds = 1;
    plan->yield_round = swap_without_a_copy;
}

Test(checker, catches_a_swap_in_place_that_is_one_element_too_long_to_be_buffered)
{
    struct damage damage = {VB_ALGO_LOCAL, COLLECTIVE_ALLREDUCE, 2, 256, .plan = use_swap};
    expect_fault(FAULT_NONE, damage);
    damage.count++;
    expect_fault(FAULT_DEADLOCK, damage);
}

#define BURST_PIECE 512 /* elements; too long to be buffered */

static void send_all_then_receive(const struct plan *plan, size_t round, struct step_sink *sink)
{
    size_t pieces = plan->rounds / 2;
    int peer = 1 - plan->rank;
    struct piece piece = {.offset = round % pieces * BURST_PIECE, .count = BURST_PIECE};

    piece.block = round < pieces ? plan->rank : peer;
    if (round < pieces)
        yield_send(sink, output(plan, piece), peer);
    else
        yield_recv(sink, peer, last_use(output(plan, piece)));
}

static void use_burst(struct plan *plan)
{
    plan->rounds = 2 * plan->count / BURST_PIECE;
    plan->yield_round = send_all_then_receive;
}

Test(checker, catches_sends_that_run_one_round_past_the_window)
{
    struct damage damage = {VB_ALGO_RING, COLLECTIVE_ALLGATHER, 2, STEP_SEND_WINDOW * BURST_PIECE,
                            .plan = use_burst};
    expect_fault(FAULT_NONE, damage);
    damage.count += BURST_PIECE;
    expect_fault(FAULT_DEADLOCK, damage);
}

static void use_one_slot(struct plan *plan)
{
    plan->slot_bytes = 0;
}

Test(checker, catches_a_ring_that_reuses_a_slot_too_soon)
{
    expect_ring_fault(FAULT_DEADLOCK, use_one_slot, NULL);
}

static void claim_less_scratch(struct plan *plan)
{
    plan->scratch_bytes -= plan->slot_bytes;
}

static void write_the_input(const struct plan *plan, struct step *step)
{
    if (step->kind == STEP_RECV)
        step->to.place = PLACE_INPUT;
}

static void write_one_further(const struct plan *plan, struct step *step)
{
    if (step->kind == STEP_RECV)
        step->to.offset++;
}

Test(checker, catches_writes_out_of_range)
{
    expect_ring_fault(FAULT_OUT_OF_RANGE, claim_less_scratch, NULL);
    expect_ring_fault(FAULT_OUT_OF_RANGE, NULL, write_the_input);
    expect_fault(FAULT_OUT_OF_RANGE, (struct damage){VB_ALGO_TREE, COLLECTIVE_BROADCAST, 2, 10,
                                                     .step = write_one_further});
}

static void send_less(const struct plan *plan, struct step *step)
{
    step->count -= step->kind == STEP_SEND && plan->rank == 3;
}

static void expect_partials(const struct plan *plan, struct step *step)
{
    if (step->kind == STEP_REDUCE)
        step->from[0].form = FORM_PARTIAL;
}

static void stop_early(struct plan *plan)
{
    plan->rounds--;
}

Test(checker, catches_messages_that_do_not_match)
{
    expect_ring_fault(FAULT_MISMATCH, NULL, send_less);
    expect_ring_fault(FAULT_MISMATCH, NULL, expect_partials);
    expect_ring_fault(FAULT_MISMATCH, stop_early, NULL);
}

static void send_the_next_slot(const struct plan *plan, struct step *step)
{
    if (step->kind == STEP_SEND && step->from[0].place == PLACE_SCRATCH)
        step->from[0].offset = (step->from[0].offset + plan->slot_bytes) % plan->scratch_bytes;
}

Test(checker, catches_a_read_of_unset_scratch)
{
    expect_ring_fault(FAULT_UNSET, NULL, send_the_next_slot);
}

static void drop_an_input(const struct plan *plan, struct step *step)
{
    step->inputs -= step->kind == STEP_REDUCE && plan->rank == 2;
}

static void add_an_input_twice(const struct plan *plan, struct step *step)
{
    if (step->kind == STEP_REDUCE && plan->rank == 2)
        step->from[step->inputs++] = step->from[1];
}

static void swap_blocks(const struct plan *plan, struct step *step)
{
    if (step->kind == STEP_RECV)
        step->to.index = 3 - step->to.index;
}

Test(checker, catches_wrong_results)
{
    expect_ring_fault(FAULT_RESULT, NULL, drop_an_input);
    expect_ring_fault(FAULT_RESULT, NULL, add_an_input_twice);
    expect_fault(FAULT_RESULT,
                 (struct damage){VB_ALGO_DIRECT, COLLECTIVE_GATHER, 3, 10, .step = swap_blocks});
}

static void swap_operands_on_rank_0(const struct plan *plan, struct step *step)
{
    if (step->kind == STEP_REDUCE && plan->rank == 0) {
        struct slice first = step->from[0];
        step->from[0] = step->from[1];
        step->from[1] = first;
    }
}

Test(checker, catches_wrong_folds)
{
    expect_fault(FAULT_FOLD, (struct damage){VB_ALGO_DOUBLING, COLLECTIVE_ALLREDUCE, 4, 10,
                                             .step = swap_operands_on_rank_0});
    expect_fault(FAULT_FOLD, (struct damage){VB_ALGO_DIRECT, COLLECTIVE_REDUCE, 4, 10, true,
                                             .step = swap_operands_on_rank_0});
}

static void always_last_use(const struct plan *plan, struct step *step)
{
    step->last_use = true;
}

static void never_last_use(const struct plan *plan, struct step *step)
{
    step->last_use = false;
}

Test(checker, catches_a_wrong_or_missing_last_use)
{
    expect_ring_fault(FAULT_LAST_USE, NULL, always_last_use);
    expect_ring_fault(FAULT_LAST_USE, NULL, never_last_use);
}

static void tell_one_neighbour(const struct plan *plan, size_t round, struct step_sink *sink)
{
    yield_send(sink, nothing(), (plan->rank + 1) % 3);
    yield_recv(sink, (plan->rank + 2) % 3, nothing());
}

static void use_one_neighbour(struct plan *plan)
{
    plan->yield_round = tell_one_neighbour;
}

Test(checker, catches_a_barrier_that_does_not_hear_from_all)
{
    expect_fault(FAULT_RESULT, (struct damage){VB_ALGO_DOUBLING, COLLECTIVE_BARRIER, 3,
                                               .plan = use_one_neighbour});
}
