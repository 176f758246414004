/* verbena perf on GPU memory. */
#include "tests/gpu_tools/simulated.h"

#define SHORT "-b 96K -e 96K -n 1 -w 2"

static double sent_by(const json_t *report, const char *path)
{
    return number_at(json_object_get(report, "path_bytes"), path);
}

Test(perf, every_operation_is_exact_in_both_kinds_of_memory)
{
    static const char *const tests[] = {"allreduce", "reduce",   "reduce_scatter", "broadcast",
                                        "allgather", "gather",   "scatter",        "alltoall",
                                        "sendrecv",  "alltoallv"};
    for (size_t i = 0; i < COUNT_OF(tests); i++) {
        const char *memory = i % 2 ? "' Device-Malloc'" : "device";
        json_t *report = output_as_json(
            run_script(0, SIMULATED "verbena perf %s --np 3 -m 2 --memory %s --json " SHORT,
                       tests[i], memory));
        cr_expect_eq(number_at(report, "wrong"), 0, "%s", tests[i]);
        cr_expect_gt(sent_by(report, "mapped") + sent_by(report, "staged"), 0, "%s", tests[i]);
        /* There are two GPUs. */
        for (int rank = 0; rank < 3; rank++)
            cr_expect_eq(number_at(json_array_get(json_object_get(report, "ranks"), rank), "gpu"),
                         rank % 2);
        json_decref(report);
    }
}

Test(perf, takes_what_nccl_tests_says_of_gpus)
{
    /* The hypercube's messages are eager in the first round, and not in the second. */
    struct shell *shell =
        run_script(0, SIMULATED "NCCL_TESTS_DEVICE=1 VERBENA_EAGER_BYTES=32K verbena run -n 4 "
                                "verbena perf hypercube --memory device-malloc -R 1 -u 1 " SHORT);
    expect_output(shell, " device 1 via shm\n", 4);
    expect_output(shell, "values : 0 OK", 1);
    shell = run_script(0, SIMULATED "verbena run -n 2 verbena perf barrier -g 3 --memory device | "
                                    "grep -o 'device [01]' | tr -cd 01");
    cr_expect_str_eq(shell->output, "010101");
}

Test(perf, reports_the_path)
{
    const char *command = "verbena perf allreduce --np 2 " SHORT;
    /* In place and out of place, each rank sends the size once. */
    struct shell *shell = run_script(0, SIMULATED "%s --memory device", command);
    expect_output(shell, "# Sent from GPUs       : mapped 384 KiB\n", 1);
    expect_output(shell, " device 1 via shm\n", 1);

    json_t *report = output_as_json(
        run_script(0, SIMULATED "VERBENA_GPU_MAPPED=0 %s --memory device --json", command));
    const json_t *row = json_array_get(json_object_get(report, "results"), 0);
    cr_expect(sent_by(report, "staged") == 384 * KIB && sent_by(report, "mapped") == 0);
    cr_expect_eq(sent_by(json_object_get(row, "in_place"), "staged"), 192 * KIB);
    json_decref(report);
}

Test(perf, host_memory_leaves_the_driver_alone)
{
    /* Loading it with this setting would end the process. */
    struct shell *shell =
        run_script(0, SIMULATED "CUDA_SIM_SEED=x verbena perf allreduce --np 2 " SHORT);
    expect_output(shell, "GPU", 0);
    run_script(2, SIMULATED "CUDA_SIM_SEED=x verbena perf allreduce --memory device " SHORT);
}

Test(perf, says_why_it_has_no_gpu_memory)
{
    struct shell *shell =
        run_script(1, SIMULATED "CUDA_VISIBLE_DEVICES= verbena perf allreduce --memory device");
    expect_output(shell, "--memory device: the NVIDIA driver finds no GPU; check CUDA_VISIBLE", 1);
    shell = run_script(1, SIMULATED
                       "CUDA_SIM_MEMORY=16M verbena perf allreduce --memory device-malloc");
    expect_output(shell, "cannot allocate 32 MiB on the GPU", 1);
    shell = run_script(1, SIMULATED "CUDA_SIM_DRIVER_VERSION=11080 verbena perf gpu");
    expect_output(shell, "update the driver", 1);
    shell = run_script(1, SIMULATED "verbena perf gpu --gpu 2");
    expect_output(shell, "there is no GPU 2", 1);
}

Test(perf, gpu_counts_the_bytes_that_each_test_moves)
{
    static const struct {
        const char *name;
        int passes;
    } tests[] = {{"copy", 2},      {"sum_float", 3}, {"sum_bfloat16", 3},
                 {"to_device", 1}, {"to_host", 1},   {"both_ways", 1}};
    json_t *report = output_as_json(run_script(
        0, SIMULATED "CUDA_SIM_CHECK_LEAKS=1 verbena perf gpu --gpu 1 -s 10001 -n 2 --json"));
    for (size_t i = 0; i < COUNT_OF(tests); i++) {
        const json_t *result = json_object_get(json_object_get(report, "results"), tests[i].name);
        cr_expect(is_near(number_at(result, "bandwidth") * number_at(result, "time_us") * 1000,
                          10004.0 * tests[i].passes),
                  "%s", tests[i].name);
    }
    json_decref(report);
    expect_output(run_script(1, SIMULATED "CUDA_SIM_REFUSE_PTX=1 verbena perf gpu -s 1K"),
                  "the kernels do not run on GPU 0", 1);
}
