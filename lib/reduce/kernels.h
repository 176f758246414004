/* Every kernel, written once. A set's file defines VECTOR_BYTES and the primitives that portable.h
 * describes, includes this, and fills its table with KERNEL_SET. */
#pragma once

#include "reduce/fold.h"
#include "reduce/set.h"

#define SPAN(name, direct, unroll, ...)                                                            \
    static void name(const struct reduction *reduction, char *out, size_t from, size_t bytes,      \
                     bool stream)                                                                  \
    {                                                                                              \
        fold_span(&(const struct rule){__VA_ARGS__}, direct, unroll, reduction, out, from, bytes,  \
                  stream);                                                                         \
    }

/* The arguments after the name are a struct rule. */
#define KERNEL(name, ...)                                                                          \
    SPAN(name##_span, false, 1, __VA_ARGS__)                                                       \
    static void name(const struct reduction *reduction)                                            \
    {                                                                                              \
        const struct rule rule = {__VA_ARGS__};                                                    \
        fold(reduction, name##_span, rule.size, rule.widen);                                       \
    }

/* Specialized loops, several times the code, for the reductions that training uses most. */
#define HOT_KERNEL(name, ...)                                                                      \
    SPAN(name##_span, false, 2, __VA_ARGS__)                                                       \
    SPAN(name##_direct_span, true, UNROLL_MAX, __VA_ARGS__)                                        \
    static void name(const struct reduction *reduction)                                            \
    {                                                                                              \
        fold_hot(&(const struct rule){__VA_ARGS__}, reduction, name##_span, name##_direct_span);   \
    }

#define PLAIN(name, size, combine) KERNEL(name, size, same, same, combine, same, same)

/* Wider elements take the same spans as bytes. */
#define BITWISE_AS(name, size)                                                                     \
    static void name##_##size(const struct reduction *reduction)                                   \
    {                                                                                              \
        fold(reduction, name##_1_span, size, false);                                               \
    }

#define BITWISE(name, combine)                                                                     \
    PLAIN(name##_1, 1, combine)                                                                    \
    BITWISE_AS(name, 2)                                                                            \
    BITWISE_AS(name, 4)                                                                            \
    BITWISE_AS(name, 8)                                                                            \
    KERNEL(bool_##name, 1, same, truth, combine, same, same)

BITWISE(all, bits_and)
BITWISE(any, bits_or)
BITWISE(odd, bits_xor)

#define WRAPPING(type, size, SUM_KERNEL)                                                           \
    SUM_KERNEL(type##_sum, size, same, same, type##_add, same, same)                               \
    PLAIN(type##_prod, size, type##_multiply)

WRAPPING(u8, 1, KERNEL)
WRAPPING(u16, 2, KERNEL)
WRAPPING(u32, 4, HOT_KERNEL)
WRAPPING(u64, 8, HOT_KERNEL)

#define INTEGER(type, size, wrapping)                                                              \
    KERNEL(type##_avg, size, same, same, wrapping##_add, type##_divide, same)                      \
    PLAIN(type##_least, size, type##_min)                                                          \
    PLAIN(type##_greatest, size, type##_max)

INTEGER(i8, 1, u8)
INTEGER(u8, 1, u8)
INTEGER(i16, 2, u16)
INTEGER(i32, 4, u32)
INTEGER(u32, 4, u32)
INTEGER(i64, 8, u64)
INTEGER(u64, 8, u64)

/* `sums` is the type that accumulates, and `keys` the one that compares. */
#define FLOAT(type, size, sums, keys, widen, AVG_KERNEL)                                           \
    HOT_KERNEL(type##_sum, size, same, same, sums##_add, same, sums##_canonical, widen)            \
    AVG_KERNEL(type##_avg, size, same, same, sums##_add, sums##_divide, sums##_canonical, widen)   \
    KERNEL(type##_premul_sum, size, sums##_scale, same, sums##_add, same, sums##_canonical, widen) \
    KERNEL(type##_prod, size, same, same, sums##_multiply, same, sums##_canonical, widen)          \
    KERNEL(type##_least, size, same, type##_min_key, keys##_min, same, type##_of_key)              \
    KERNEL(type##_greatest, size, same, type##_max_key, keys##_max, same, type##_of_key)

FLOAT(f16, 2, f32, i16, WIDEN_F16, KERNEL)
FLOAT(bf16, 2, f32, i16, WIDEN_BF16, HOT_KERNEL)
FLOAT(f32, 4, f32, i32, WIDEN_NONE, HOT_KERNEL)
FLOAT(f64, 8, f64, i64, WIDEN_NONE, KERNEL)

#define INTEGER_ROW(type, size, wrapping)                                                          \
    {                                                                                              \
        [VB_SUM] = wrapping##_sum, [VB_AVG] = type##_avg, [VB_PROD] = wrapping##_prod,             \
        [VB_MIN] = type##_least, [VB_MAX] = type##_greatest, [VB_BAND] = all_##size,               \
        [VB_BOR] = any_##size, [VB_BXOR] = odd_##size,                                             \
    }

#define FLOAT_ROW(type)                                                                            \
    {                                                                                              \
        [VB_SUM] = type##_sum, [VB_AVG] = type##_avg, [VB_PROD] = type##_prod,                     \
        [VB_MIN] = type##_least, [VB_MAX] = type##_greatest, [VB_PREMUL_SUM] = type##_premul_sum,  \
    }

#define BOOL_ROW                                                                                   \
    {                                                                                              \
        [VB_SUM] = bool_any, [VB_PROD] = bool_all, [VB_MIN] = bool_all, [VB_MAX] = bool_any,       \
        [VB_BAND] = bool_all, [VB_BOR] = bool_any, [VB_BXOR] = bool_odd,                           \
    }

#define KERNEL_SET(set_name)                                                                       \
    {                                                                                              \
        .name = (set_name), .stream_copy = stream_copy,                                            \
        .run = {                                                                                   \
            [VB_I8] = INTEGER_ROW(i8, 1, u8),    [VB_U8] = INTEGER_ROW(u8, 1, u8),                 \
            [VB_I16] = INTEGER_ROW(i16, 2, u16), [VB_I32] = INTEGER_ROW(i32, 4, u32),              \
            [VB_U32] = INTEGER_ROW(u32, 4, u32), [VB_I64] = INTEGER_ROW(i64, 8, u64),              \
            [VB_U64] = INTEGER_ROW(u64, 8, u64), [VB_F16] = FLOAT_ROW(f16),                        \
            [VB_BF16] = FLOAT_ROW(bf16),         [VB_F32] = FLOAT_ROW(f32),                        \
            [VB_F64] = FLOAT_ROW(f64),           [VB_BOOL] = BOOL_ROW,                             \
        },                                                                                         \
    }
