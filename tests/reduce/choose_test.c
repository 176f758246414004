#include <criterion/criterion.h>
#include <criterion/redirect.h>
#include <limits.h>
#include <pthread.h>
#include <string.h>
#include <unistd.h>

#include "base/text.h"
#include "reduce/set.h"

static void expect_error(vb_status status, vb_status expected, const char *words)
{
    cr_expect_eq(status, expected);
    cr_expect(strstr(vb_last_error(), words), "\"%s\" lacks \"%s\"", vb_last_error(), words);
}

Test(types, have_sizes)
{
    static const size_t sizes[DTYPE_COUNT] = {1, 1, 2, 4, 4, 8, 8, 2, 2, 4, 8, 1};
    for (int dtype = 0; dtype < DTYPE_COUNT; dtype++)
        cr_expect_eq(vb_dtype_size(dtype), sizes[dtype], "%s", dtype_names[dtype]);
    cr_expect_eq(vb_dtype_size(DTYPE_COUNT), 0);
    cr_expect_eq(vb_dtype_size(-1), 0);
    cr_expect_eq(reduce_partial_size(VB_BF16, VB_SUM), 4);
    cr_expect_eq(reduce_partial_size(VB_F16, VB_PROD), 4);
    cr_expect_eq(reduce_partial_size(VB_BF16, VB_MAX), 2);
    cr_expect_eq(reduce_partial_size(VB_I16, VB_AVG), 2);
}

Test(types, take_only_their_operations)
{
    for (int dtype = 0; dtype < DTYPE_COUNT; dtype++) {
        bool is_float = dtype >= VB_F16 && dtype <= VB_F64;
        for (int op = 0; op < OP_COUNT; op++) {
            bool refused = is_float ? op == VB_BAND || op == VB_BOR || op == VB_BXOR
                                    : op == VB_PREMUL_SUM || (op == VB_AVG && dtype == VB_BOOL);
            cr_expect_eq(reduce_check(dtype, op), refused ? VB_ERR_INVALID : VB_OK, "%s of %s",
                         op_names[op], dtype_names[dtype]);
        }
    }
    expect_error(reduce_check(VB_F32, VB_BXOR), VB_ERR_INVALID, "bxor is not defined on float32");
    expect_error(reduce_check(-1, VB_SUM), VB_ERR_INVALID, "-1 is not a vb_dtype");
    expect_error(reduce_check(VB_F32, OP_COUNT), VB_ERR_INVALID, "9 is not a vb_op");
}

Test(choose, takes_a_name_in_any_case_and_lists_them_for_a_wrong_one)
{
    const struct reduce_kernels *kernels = NULL;
    expect_error(reduce_choose("mmx", &kernels), VB_ERR_INVALID, "portable");
    cr_expect_null(kernels);
    cr_assert_eq(reduce_choose("Portable", &kernels), VB_OK);
    cr_expect_str_eq(reduce_name(kernels), "portable");
}

static void *choose_best(void *unused)
{
    const struct reduce_kernels *kernels = NULL;
    return reduce_choose("", &kernels) == VB_OK ? (void *)kernels : NULL;
}

Test(choose, gives_racing_threads_the_best_set)
{
    pthread_t threads[4];
    for (size_t i = 0; i < COUNT_OF(threads); i++)
        cr_assert_eq(pthread_create(&threads[i], NULL, choose_best, NULL), 0);

    static const char *const worst_first[] = {"portable", "neon", "avx2", "avx512"};
    const struct reduce_kernels *best = NULL;
    for (size_t i = 0; i < COUNT_OF(worst_first); i++)
        cr_assert_neq(reduce_choose(worst_first[i], &best), VB_ERR_SYSTEM);
    cr_assert_not_null(best);
    for (size_t i = 0; i < COUNT_OF(threads); i++) {
        void *chosen;
        pthread_join(threads[i], &chosen);
        cr_expect_eq(chosen, best);
    }
}

static bool never(void)
{
    return false;
}

Test(choose, refuses_a_set_that_the_cpu_lacks)
{
    struct reduce_kernels absent = {.name = "absent"};
    struct reduce_candidate candidates[] = {{&absent, never}, {&reduce_portable}};
    const struct reduce_kernels *kernels;
    expect_error(reduce_choose_among(candidates, 2, "absent", &kernels), VB_ERR_INVALID,
                 "choose from portable");
    cr_assert_eq(reduce_choose_among(candidates, 2, "", &kernels), VB_OK);
    cr_expect_eq(kernels, &reduce_portable);
}

Test(choose, passes_over_a_faulty_set_with_one_warning, .init = cr_redirect_stderr)
{
    struct reduce_kernels faulty = reduce_portable;
    faulty.name = "faulty";
    faulty.run[VB_I32][VB_MIN] = faulty.run[VB_U32][VB_MIN];
    struct reduce_candidate candidates[] = {{&faulty}, {&reduce_portable}};
    const struct reduce_kernels *kernels;
    for (int round = 0; round < 2; round++) {
        expect_error(reduce_choose_among(candidates, 2, "faulty", &kernels), VB_ERR_SYSTEM,
                     "min of int32");
        cr_assert_eq(reduce_choose_among(candidates, 2, "", &kernels), VB_OK);
        cr_expect_eq(kernels, &reduce_portable);
    }
    fflush(stderr);
    char expected[256] = "";
    gethostname(expected, HOST_NAME_MAX);
    text_append(expected, sizeof expected,
                " verbena: warning: the faulty reduction kernels differ from the portable ones in "
                "the min of int32; using slower ones\n");
    cr_expect_stderr_eq_str(expected);
}
