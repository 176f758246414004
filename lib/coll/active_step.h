/* A step of sched/step.h while it is being run: with real addresses, channels and requests. */
#pragma once

#include "coll/view.h"
#include "exec/store_choice.h"
#include "transport/transport.h"

/* This rank's end of a step's message. */
struct step_message {
    int peer;                /* a rank of the group */
    struct channel *channel; /* NULL until the link is up */
    struct request request;
    uint64_t posted; /* in ticks, if the operation is recorded */
};

/* How far the executor has got with a step that needs several tasks: see step_tasks.c. */
struct staging {
    enum { STAGE_PACK, STAGE_COMPUTE, STAGE_UNPACK, STAGE_DONE } stage;
    int input;         /* that is being packed */
    size_t bytes_done; /* of the extent that is being packed or unpacked */
    struct memory_ref inputs[REDUCE_INPUTS_MAX], output; /* scratch, or NULL */
};

struct active_step {
    struct list node;
    enum step_kind kind;
    int inputs;
    size_t count, round;
    unsigned message_mask; /* bit i: from[i] is a peer's message */
    unsigned partial_mask;
    bool finishes;      /* it writes a final result, and no partial one */
    bool non_temporal;  /* its stores bypass the cache */
    bool premultiplies; /* a send of raw input, which must be scaled first */
    bool staged;  /* it goes through scratch: to be scaled, or since an extent needs packing */
    bool started; /* a staged one's first task has been submitted */
    struct store_choice *stores; /* overrules `non_temporal`; or NULL */
    struct extent to, from[REDUCE_INPUTS_MAX];
    struct step_message messages[REDUCE_INPUTS_MAX]; /* by input; a send has the first */
    struct segment *segment; /* that its first message has claimed, or NULL */
    struct exec_task task;
    struct staging staging;
};

static inline struct active_step *step_at(struct list *node)
{
    return container_of(node, struct active_step, node);
}
