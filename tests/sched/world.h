/* The checker's state. checker.c runs steps, and buffers.c knows what the buffers must hold. */
#pragma once

#include <setjmp.h>

#include "tests/sched/checker.h"
#include "tests/sched/symbols.h"

struct rank {
    struct plan plan;
    struct memory *inputs, *outputs; /* by block */
    struct memory scratch;
    uint64_t *heard_of; /* in a barrier: a bit for each rank known to have entered */
    int hops;
    size_t elements_sent, messages;

    struct step_sink sink;
    struct step *steps; /* of the current round */
    size_t step_count, step_capacity, next_step, next_round;

    struct message **sends; /* which may still hold something */
    size_t send_count, send_capacity;
    bool is_queued;
};

struct world {
    const struct scenario *scenario;
    int size;
    struct rank *ranks;
    struct outcome outcome;
    jmp_buf on_fault;

    struct allocation *allocations;
    uint32_t *channel_of; /* by receiver and sender; 0 for none yet */
    struct channel *channels;
    size_t channel_capacity;
    int *queue; /* of ranks that may be able to go on */
    size_t queue_head, queue_tail;
};

/* Where a slice lies. */
struct range {
    struct memory *memory; /* NULL if it is empty */
    size_t start, end, width;
};

_Noreturn void fail(struct world *world, enum fault fault, const struct rank *rank,
                    const char *format, ...) PRINTF_LIKE(4);
/* Zeroed, and freed with the world. */
void *world_allocate(struct world *world, size_t count, size_t size);

bool plan_reduces(const struct plan *plan);
void buffers_create(struct world *world, struct rank *rank);
void buffers_destroy(struct rank *rank);
struct range buffers_locate(struct world *world, struct rank *rank, struct slice slice,
                            size_t count);
void buffers_verify(struct world *world, const struct rank *rank);
