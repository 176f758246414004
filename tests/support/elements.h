/* Elements of every type, and their reduction written plainly: the reference for the library's. */
#pragma once

#include <stdbool.h>

#include "base/names.h"
#include "verbena.h"

/* An element's bits, in the low end. */
typedef uint64_t element;

bool type_is_float(vb_dtype dtype);
bool type_takes(vb_dtype dtype, vb_op op);

element element_load(vb_dtype dtype, const void *array, size_t index);
void element_store(vb_dtype dtype, void *array, size_t index, element value);
/* Floats round to nearest, ties to even. */
element element_from(vb_dtype dtype, double value);
double element_value(vb_dtype dtype, element value);

/* The left fold of the ranks' values. Only VB_PREMUL_SUM reads the factors. */
element element_reduce(vb_dtype dtype, vb_op op, const element *values, const double *factors,
                       int ranks);

/* The next of a seeded sequence of random numbers; any state will do. */
static inline uint64_t random_next(uint64_t *state)
{
    uint64_t bits = *state += 0x9e3779b97f4a7c15U;
    bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9U;
    bits = (bits ^ bits >> 27) * 0x94d049bb133111ebU;
    return bits ^ bits >> 31;
}

static inline size_t random_below(uint64_t *state, size_t limit)
{
    return limit ? random_next(state) % limit : 0;
}

/* A value on which a reduction of up to 9 ranks is exact in the type that accumulates, so that any
 * order gives the same bits. Sums of half types still need their one rounding. */
element element_exact(vb_dtype dtype, vb_op op, uint64_t *random);
/* For floats, a value on which the order of a reduction shows in its bits. */
element element_inexact(vb_dtype dtype, vb_op op, uint64_t *random);
