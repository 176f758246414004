/* Runs every rank's steps symbolically, in one process, under the strictest reading of step.h: each
 * send holds its slice for as long as the rules allow. A step that can run stays able to, so one
 * order of execution stands for all. */
#pragma once

#include "sched/sched.h"

enum ranks_with { NO_RANK, EVERY_RANK, SOME_RANKS };

struct scenario {
    vb_algo algo;
    struct plan plan; /* the shared part */
    /* An uneven alltoall's: rank a sends sent[a * size + b] to rank b, which expects
     * expected[a * size + b]. */
    const size_t *sent, *expected;
    enum ranks_with in_place, private_output;
    uint64_t seed; /* picks SOME_RANKS */

    /* To break an algorithm: these change each prepared plan, and each step. */
    void (*tamper_plan)(struct plan *plan);
    void (*tamper_step)(const struct plan *plan, struct step *step);
};

enum fault {
    FAULT_NONE,
    FAULT_DEADLOCK,
    FAULT_MISMATCH,     /* between the ends of a message */
    FAULT_MALFORMED,    /* a step that the engine need not accept */
    FAULT_OUT_OF_RANGE, /* outside a buffer, or a write to the input */
    FAULT_UNSET,        /* a read of what was never written, or is of another form */
    FAULT_LAST_USE,     /* claimed wrongly, or missed */
    FAULT_RESULT,       /* a contribution is missing, doubled or misplaced */
    FAULT_FOLD,         /* ranks differ in it, or it is not the left fold where it must be */
};

struct outcome {
    enum fault fault;
    char text[512]; /* the fault and the scenario */

    /* Over all ranks. */
    size_t elements_sent, elements_between_hosts, messages;
    size_t staging_copies; /* to or from scratch */
    size_t rounds, empty_rounds;
    size_t links; /* ordered pairs with a message */
    size_t shortest_message_bytes;

    /* The most on any one rank. */
    size_t most_elements_sent, most_scratch_bytes, most_steps_in_round;
    int longest_path, claimed_path;
};

struct outcome check(const struct scenario *scenario);
