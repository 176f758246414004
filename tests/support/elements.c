#include "tests/support/elements.h"

#include <math.h>
#include <string.h>

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "an element is copied from its low end");

bool type_is_float(vb_dtype dtype)
{
    return dtype == VB_F16 || dtype == VB_BF16 || dtype == VB_F32 || dtype == VB_F64;
}

static bool type_is_signed(vb_dtype dtype)
{
    return dtype == VB_I8 || dtype == VB_I16 || dtype == VB_I32 || dtype == VB_I64;
}

bool type_takes(vb_dtype dtype, vb_op op)
{
    if (op == VB_BAND || op == VB_BOR || op == VB_BXOR)
        return !type_is_float(dtype);
    if (op == VB_PREMUL_SUM)
        return type_is_float(dtype);
    return op != VB_AVG || dtype != VB_BOOL;
}

/* With a constant size, the copy is one instruction. */
static void copy_element(void *to, const void *from, size_t width)
{
    if (width == 1)
        memcpy(to, from, 1);
    else if (width == 2)
        memcpy(to, from, 2);
    else if (width == 4)
        memcpy(to, from, 4);
    else
        memcpy(to, from, 8);
}

element element_load(vb_dtype dtype, const void *array, size_t index)
{
    element value = 0;
    size_t width = vb_dtype_size(dtype);
    copy_element(&value, (const char *)array + index * width, width);
    return value;
}

void element_store(vb_dtype dtype, void *array, size_t index, element value)
{
    size_t width = vb_dtype_size(dtype);
    copy_element((char *)array + index * width, &value, width);
}

/* ldexp, for exponents of normal doubles, at a fraction of its cost. */
static double scaled(double value, int exponent)
{
    union {
        uint64_t bits;
        double value;
    } power = {(uint64_t)(exponent + 1023) << 52};
    return value * power.value;
}

static element truncated(vb_dtype dtype, uint64_t bits)
{
    return bits & UINT64_MAX >> (64 - 8 * vb_dtype_size(dtype));
}

static int64_t sign_extended(vb_dtype dtype, element value)
{
    size_t unused = 64 - 8 * vb_dtype_size(dtype);
    return (int64_t)(value << unused) >> unused;
}

/* A half type has a sign bit, `fraction` bits of fraction, and the exponent between them. */
static element half_from(int fraction, double value)
{
    int bias = (1 << (14 - fraction)) - 1;
    element infinity = (element)(2 * bias + 1) << fraction, sign = signbit(value) ? 0x8000 : 0;
    if (isnan(value))
        return infinity | 1 << (fraction - 1);
    if (isinf(value))
        return sign | infinity;
    int exponent = fabs(value) < scaled(1, 1 - bias) ? 1 - bias : ilogb(value);
    element bits = ((element)(exponent + bias - 1) << fraction) +
                   (element)rint(scaled(fabs(value), fraction - exponent));
    return sign | (bits < infinity ? bits : infinity);
}

static double half_value(int fraction, element bits)
{
    int bias = (1 << (14 - fraction)) - 1, exponent = (int)(bits & 0x7fff) >> fraction;
    int digits = (int)bits & ((1 << fraction) - 1);
    double magnitude = exponent == 2 * bias + 1 ? (digits ? NAN : INFINITY)
                       : exponent == 0
                           ? scaled(digits, 1 - bias - fraction)
                           : scaled(digits + (1 << fraction), exponent - bias - fraction);
    return bits & 0x8000 ? -magnitude : magnitude;
}

element element_from(vb_dtype dtype, double value)
{
    switch (dtype) {
    case VB_F16:
        return half_from(10, value);
    case VB_BF16:
        return half_from(7, value);
    case VB_F32:
        return element_load(dtype, (float[2]){(float)value}, 0);
    case VB_F64:
        return element_load(dtype, &value, 0);
    default:
        return truncated(dtype, (uint64_t)(int64_t)value);
    }
}

double element_value(vb_dtype dtype, element value)
{
    union {
        element bits;
        float f32;
        double f64;
    } as = {value};
    switch (dtype) {
    case VB_F16:
        return half_value(10, value);
    case VB_BF16:
        return half_value(7, value);
    case VB_F32:
        return as.f32;
    case VB_F64:
        return as.f64;
    default:
        return type_is_signed(dtype) ? (double)sign_extended(dtype, value) : (double)value;
    }
}

/* One operation in double, rounded to float, gives what the operation in float would. */
static double accumulated(vb_dtype dtype, double value)
{
    return dtype == VB_F64 ? value : (float)value;
}

static double combine_floats(vb_op op, double left, double right)
{
    if (op == VB_PROD)
        return left * right;
    if (op != VB_MIN && op != VB_MAX)
        return left + right;
    if (isnan(left) || isnan(right))
        return NAN;
    bool left_is_less = left < right || (left == right && signbit(left));
    return left_is_less == (op == VB_MIN) ? left : right;
}

static element reduce_floats(vb_dtype dtype, vb_op op, const element *values, const double *factors,
                             int ranks)
{
    double result = 0;
    for (int rank = 0; rank < ranks; rank++) {
        double value = element_value(dtype, values[rank]);
        if (op == VB_PREMUL_SUM)
            value = accumulated(dtype, value * accumulated(dtype, factors[rank]));
        result = rank == 0 ? value : accumulated(dtype, combine_floats(op, result, value));
    }
    return element_from(dtype, op == VB_AVG ? accumulated(dtype, result / ranks) : result);
}

static element combine_integers(vb_dtype dtype, vb_op op, element left, element right)
{
    bool left_is_less = type_is_signed(dtype)
                            ? sign_extended(dtype, left) < sign_extended(dtype, right)
                            : left < right;
    switch (op) {
    case VB_PROD:
        return left * right;
    case VB_MIN:
        return left_is_less ? left : right;
    case VB_MAX:
        return left_is_less ? right : left;
    case VB_BAND:
        return left & right;
    case VB_BOR:
        return left | right;
    case VB_BXOR:
        return left ^ right;
    default:
        return dtype == VB_BOOL ? left | right : left + right;
    }
}

element element_reduce(vb_dtype dtype, vb_op op, const element *values, const double *factors,
                       int ranks)
{
    if (type_is_float(dtype))
        return reduce_floats(dtype, op, values, factors, ranks);
    element result = 0;
    for (int rank = 0; rank < ranks; rank++) {
        element value = dtype == VB_BOOL ? values[rank] != 0 : values[rank];
        result = rank == 0 ? value : truncated(dtype, combine_integers(dtype, op, result, value));
    }
    if (op != VB_AVG)
        return result;
    return type_is_signed(dtype) ? truncated(dtype, sign_extended(dtype, result) / ranks)
                                 : result / ranks;
}

/* Biased, so that the result over many ranks is not nearly always the same. */
static element random_integer(vb_dtype dtype, vb_op op, uint64_t *random)
{
    uint64_t bits = random_next(random), sparse = random_next(random);
    sparse &= random_next(random) & bits;
    if (dtype == VB_BOOL) {
        bool needs_all = op == VB_PROD || op == VB_MIN || op == VB_BAND;
        return (sparse & 1) != needs_all ? 1 + (bits >> 8) % 255 : 0;
    }
    return truncated(dtype, op == VB_PROD   ? bits | 1
                            : op == VB_BAND ? ~sparse
                            : op == VB_BOR  ? sparse
                                            : bits);
}

element element_exact(vb_dtype dtype, vb_op op, uint64_t *random)
{
    if (!type_is_float(dtype))
        return random_integer(dtype, op, random);
    static const double factors[] = {0.5, 0.75, 1, 1.5, 2, 3};
    size_t limit = dtype == VB_BF16 ? 256 : dtype == VB_F16 ? 2048 : 32768;
    double magnitude =
        op == VB_PROD ? factors[random_below(random, 6)] : (double)random_below(random, limit);
    return element_from(dtype, random_below(random, 2) ? magnitude : -magnitude);
}

element element_inexact(vb_dtype dtype, vb_op op, uint64_t *random)
{
    if (!type_is_float(dtype))
        return random_integer(dtype, op, random);
    double digits = 1 + scaled((double)(random_next(random) >> 12), -52);
    int exponent =
        op == VB_PROD ? -(int)random_below(random, 2) : 8 - (int)random_below(random, 22);
    return element_from(dtype, scaled(random_below(random, 2) ? digits : -digits, exponent));
}
