/* An operation, as the caller gave it. */
#pragma once

#include "engine/call.h"
#include "engine/registrations.h"
#include "mem/memory_kind.h"

/* Blocks lie end to end from `base`, or each at its own entry of `list`. */
struct buffer {
    char *base;
    void *const *list;
    const size_t *counts; /* NULL: each block has the call's count */
    size_t blocks;        /* 0 where this rank has no such buffer */
};

struct operation {
    struct call call;
    struct buffer in, out;
    const size_t *counts; /* by rank, in an uneven form other than alltoall */
    enum memory_kind in_memory, out_memory;
    bool in_place;
    bool narrows;          /* fp32 that travels as bf16 */
    bool output_is_shared; /* runner_output_is_private is already known to be false */
    uint8_t asked_algo;
    uint8_t element_size;
    double factor;
    int64_t timeout_ms;
    const char *name;
    vb_received *received;
    struct gpu_event *ready; /* on the caller's stream, until the Work takes it over; or NULL */
    struct registrations *registrations; /* of ordinary memory; its Work takes them over */
};

/* Of a buffer that is no list. */
static inline size_t operation_buffer_bytes(const struct operation *operation,
                                            const struct buffer *buffer)
{
    size_t count = buffer->counts ? 0 : buffer->blocks * operation->call.count;
    for (size_t block = 0; buffer->counts && block < buffer->blocks; block++)
        count += buffer->counts[block];
    return count * operation->element_size;
}

static inline bool operation_uses_gpu(const struct operation *operation)
{
    return unlikely(operation->in_memory | operation->out_memory);
}

/* An allreduce in place of one value of the library's own, by which the ranks agree on it. */
static inline struct operation operation_agree_on(void *value, size_t bytes, vb_dtype dtype,
                                                  vb_op op)
{
    struct buffer buffer = {.base = value, .blocks = 1};
    return (struct operation){
        .call = {.kind = COLLECTIVE_ALLREDUCE, .count = 1, .dtype = dtype, .op = op},
        .in = buffer,
        .out = buffer,
        .in_place = true,
        .element_size = bytes,
    };
}
