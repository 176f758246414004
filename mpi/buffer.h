/* One side of a collective, as the program describes it. */
#pragma once

#include "datatypes.h"

/* An array of counts or displacements: of int, or in a large-count call of MPI_Count or MPI_Aint.
 */
struct integers {
    const void *values;
    size_t width;
};
#define INTEGERS(array) ((struct integers){(array), sizeof *(array)})

static inline MPI_Count integer_at(struct integers array, int index)
{
    return array.width == sizeof(int) ? ((const int *)array.values)[index]
                                      : ((const MPI_Count *)array.values)[index];
}

/* Blocks of `count` elements that lie end to end, or else of those counts and displacements. */
struct buffer {
    char *base;
    MPI_Datatype type;
    int blocks;
    MPI_Count count;
    struct integers counts, displacements;

    struct layout layout;
    size_t bytes; /* of all blocks, packed */
};

static inline MPI_Count block_count(const struct buffer *buffer, int block)
{
    return buffer->counts.values ? integer_at(buffer->counts, block) : buffer->count;
}

static inline size_t block_bytes(const struct buffer *buffer, int block)
{
    return block_count(buffer, block) * buffer->layout.size;
}

/* The base may be MPI_BOTTOM, which C would not let anything be added to. */
static inline char *block_address(const struct buffer *buffer, int block)
{
    MPI_Count elements =
        buffer->counts.values ? integer_at(buffer->displacements, block) : block * buffer->count;
    return (char *)((uintptr_t)buffer->base + elements * buffer->layout.extent);
}
