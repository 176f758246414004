/* The benchmark must notice a library that is wrong. These run it on faulty allreduces. */
#include <criterion/criterion.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "base/error.h"
#include "perf/collectives/operations.h"
#include "perf/perf.h"

static vb_status flip_last_bit(const struct call *call, vb_work **works)
{
    TRY(swept_operations[COLLECTIVE_ALLREDUCE].start(call, works));
    ((char *)call->out)[call->count * vb_dtype_size(call->dtype) - 1] ^= 1;
    return VB_OK;
}

static vb_status do_nothing(const struct call *call, vb_work **works)
{
    return VB_OK;
}

static vb_status write_the_input(const struct call *call, vb_work **works)
{
    TRY(swept_operations[COLLECTIVE_ALLREDUCE].start(call, works));
    if (call->in != call->out)
        ((char *)call->in)[0] ^= 1;
    return VB_OK;
}

static vb_status refuse(const struct call *call, vb_work **works)
{
    return FAIL(VB_ERR_SYSTEM, "the cable is out");
}

static void expect_failure(vb_status (*start)(const struct call *, vb_work **), const char *text)
{
    struct swept_operation faulty = swept_operations[COLLECTIVE_ALLREDUCE];
    faulty.start = start;
    char *argv[] = {"perf faulty", "-b8K", "-e8K", "-n1", "-w0", NULL};
    int capture = memfd_create("output", 0), real_stderr = dup(STDERR_FILENO);
    dup2(capture, STDOUT_FILENO);
    dup2(capture, STDERR_FILENO);
    int status = sweep_main(&(struct perf_test){"faulty", .subject = &faulty}, 5, argv);
    dup2(real_stderr, STDERR_FILENO);

    char output[4096] = "";
    cr_assert_gt(pread(capture, output, sizeof output - 1, 0), 0);
    cr_expect_eq(status, 1);
    cr_expect_not_null(strstr(output, text), "no \"%s\" in:\n%s", text, output);
}

Test(fault, one_wrong_bit_fails_the_run)
{
    expect_failure(flip_last_bit, "values : 2 FAILED");
}

Test(fault, an_output_that_is_never_written_fails_the_run)
{
    expect_failure(do_nothing, "values : 2048 FAILED");
}

Test(fault, a_changed_input_fails_the_run)
{
    expect_failure(write_the_input, "values : 1 FAILED");
}

Test(fault, an_error_fails_the_run)
{
    expect_failure(refuse, "rank 0: the cable is out");
}
