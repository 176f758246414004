/* Named groups, the last steps, JSON and the limit on the folder, from real jobs. */
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "tests/perf/command.h"
#include "tests/stats/reading.h"

#define AWKWARD_NAME "tp, bytes=1) = f(%41\n\xc3\xa9"
#define SHOWN_NAME "tp, bytes=1) = f(%41?\xc3\xa9"
#define ELASTIC " VERBENA_MIN_REPLICAS=2 VERBENA_MAX_REPLICAS=2"

SUITE_IN_SCRATCH(long_jobs);

/* It holds until the next call. */
static const json_t *summary(const char *options)
{
    static json_t *root;
    json_decref(root);
    run_script(0, "verbena stats " FOLDER " --json %s >summary.json", options);
    root = json_load_file("summary.json", 0, NULL);
    cr_assert_not_null(root);
    return root;
}

static const json_t *item(const json_t *root, const char *list, size_t index)
{
    const json_t *found = json_array_get(json_object_get(root, list), index);
    cr_assert_not_null(found, "%s has no item %zu", list, index);
    return found;
}

static size_t length(const json_t *root, const char *list)
{
    return json_array_size(json_object_get(root, list));
}

static const json_t *group_named(const json_t *root, const char *name)
{
    for (size_t i = 0;; i++) {
        const char *text = json_string_value(json_object_get(item(root, "groups", i), "name"));
        if (text && name ? strcmp(text, name) == 0 : text == name)
            return item(root, "groups", i);
    }
}

/* The steps must count up from the first, each with that many calls. */
static void expect_steps(const json_t *root, size_t first, size_t count, int calls)
{
    cr_assert_eq(length(root, "steps"), count, "%zu steps", length(root, "steps"));
    for (size_t i = 0; i < count; i++) {
        cr_expect_eq(number_at(item(root, "steps", i), "step"), first + i);
        cr_expect_eq(number_at(item(root, "steps", i), "calls"), calls, "in step %zu", first + i);
    }
}

static void train_in_two_dimensions(vb_comm *comm, int rank, int size)
{
    float values[256] = {0};
    vb_comm *data, *tensor;
    MUST(vb_split(comm, rank % 2, 0, &data));
    MUST(vb_split(comm, rank / 2, 0, &tensor));
    MUST(vb_set_group_name(data, "data"));
    MUST(vb_set_group_name(tensor, AWKWARD_NAME));
    MUST(vb_set_group_name(comm, "taken away"));
    MUST(vb_set_group_name(comm, NULL));
    MUST_FAIL(VB_ERR_INVALID, vb_set_group_name(NULL, "x"), "vb_set_group_name", "comm is NULL");
    for (int step = 0; step < 6; step++) {
        MUST(vb_step_begin(comm, step % 4)); /* the numbers come again */
        allreduce_named(data, values, 256, NULL);
        allreduce_named(tensor, values, 256, NULL);
        allreduce_named(tensor, values, 256, NULL);
        MUST(vb_barrier(comm, NULL, NULL));
        MUST(vb_step_end(comm));
    }
    MUST(vb_finalize(data));
    MUST(vb_finalize(tensor));
}

Test(long_jobs, tell_groups_apart_and_show_their_last_steps)
{
    static const struct job job = {train_in_two_dimensions, .ranks = 4, .settings = TO_FILES};
    job_run(&job);
    struct shell *shell = run_script(0, "verbena stats " FOLDER " --trace trace.json | tr -s ' '");
    expect_output(shell, "\n 24 KiB 24 0 ", 1);
    expect_output(shell, " data\n", 2);
    expect_output(shell, " " SHOWN_NAME "\n", 2);
    expect_output(shell, " (unnamed)\n", 2);
    run_script(0, "grep -qF '\"group_name\":\"%s\"' trace.json", SHOWN_NAME);

    const json_t *root = summary("");
    cr_expect_eq(number_at(root, "calls"), 6 * 16);
    cr_expect_eq(length(root, "operations"), 3);
    cr_expect_eq(length(root, "members"), 4);
    cr_expect_eq(number_at(group_named(root, "data"), "bytes"), 24 * KIB);
    cr_expect_eq(number_at(group_named(root, SHOWN_NAME), "bytes"), 48 * KIB);
    cr_expect_eq(number_at(group_named(root, NULL), "calls"), 24);

    expect_steps(summary("--last 2"), 0, 2, 16);
    expect_steps(summary("--last ' 1'"), 1, 1, 16);
    cr_expect_eq(number_at(item(summary("--last 3"), "steps", 0), "step"), 3);
    cr_expect_eq(number_at(summary("--last 1000"), "calls"), 6 * 16);
    expect_output(run_script(2, "verbena stats " FOLDER " --last 0"), "number of steps", 1);
}

static void work_without_steps(vb_comm *comm, int rank, int size)
{
    float values[2] = {0};
    for (int i = 0; i < 2000; i++)
        allreduce_named(comm, values, 2, NULL);
}

static long folder_bytes(void)
{
    return shell_number_after(run_script(0, "echo bytes $(cat " FOLDER "/* | wc -c)"), "bytes ");
}

Test(long_jobs, keep_everything_unless_told_otherwise)
{
    static const struct job all = {work_without_steps, .ranks = 1, .settings = TO_FILES};
    job_run(&all);
    cr_expect_eq(number_at(summary(""), "calls"), 2000);
    expect_output(run_script(1, "verbena stats " FOLDER " --last 1"), "marked none", 1);

    run_script(0, "rm " FOLDER "/*");
    static const struct job some = {work_without_steps, .ranks = 1,
                                    .settings = TO_FILES " VERBENA_STEP_STATS_LIMIT=64K"};
    job_run(&some);
    cr_expect(folder_bytes() <= 64 * 1024 && folder_bytes() > 16 * 1024);
    expect_output(run_script(0, "verbena stats " FOLDER), "Older records were removed", 1);
}

/* Rank 1 fills its share sooner. Records from before the first step fill several parts. */
static void outgrow_the_limit(vb_comm *comm, int rank, int size)
{
    float values[2] = {0};
    work_without_steps(comm, rank, size);
    CHECK(chdir("/") == 0);
    for (int step = 0; step < 400; step++) {
        MUST(vb_step_begin(comm, step));
        allreduce_named(comm, values, 2, rank ? "a name that takes much room in every node" : NULL);
        MUST(vb_step_end(comm));
    }
}

Test(long_jobs, keep_to_the_limit_and_to_their_own_files)
{
    static const struct job earlier = {work_without_steps, .ranks = 1, .settings = TO_FILES};
    job_run(&earlier);
    run_script(0, "cd " FOLDER " && echo mine >notes && ls >../others && cksum * >../sums");
    static const struct job job = {outgrow_the_limit, .ranks = 2,
                                   .settings = TO_FILES " VERBENA_STEP_STATS_LIMIT=128K"};
    job_run(&job);
    run_script(0, "cd " FOLDER " && xargs cksum <../others | cmp - ../sums && xargs rm <../others");
    cr_expect(folder_bytes() <= 128 * 1024 && folder_bytes() > 56 * 1024);

    const json_t *root = summary("");
    size_t steps = length(root, "steps");
    cr_expect(json_is_true(json_object_get(root, "trimmed")) && steps > 30);
    expect_steps(root, 400 - steps, steps, 2);
    expect_steps(summary("--last 1000"), 400 - steps, steps, 2);
    expect_steps(summary("--last 25"), 375, 25, 2);
}

/* Process 0 dies after step 2, and process 2 takes its place. */
static void replace_a_rank(vb_comm *comm, int process, int size)
{
    comm = join_or_replace(process);
    MUST(vb_set_group_name(comm, "world"));
    for (int step = 0; process < 2 && step < 3; step++)
        small_step(comm, step, 1);
    replace_first(comm, process);
    for (int step = 3; step < (getenv("VERBENA_STEP_STATS_LIMIT") ? 300 : 5); step++)
        small_step(comm, step, 1);
    MUST(vb_finalize(comm));
}

Test(long_jobs, count_their_last_steps_across_a_change_of_members)
{
    static const struct job job = {replace_a_rank, .ranks = 3, .joins_itself = true,
                                   .settings = TO_FILES ELASTIC};
    job_run(&job);
    expect_steps(summary("--last 4"), 1, 4, 2);
    cr_expect_eq(length(summary("--last 4"), "members"), 3);
    const json_t *root = summary("--last 2");
    expect_steps(root, 3, 2, 2);
    cr_expect_eq(length(root, "members"), 2);
    cr_expect_eq(number_at(group_named(root, "world"), "calls"), 4);
}

Test(long_jobs, remove_a_lost_members_files_in_time)
{
    static const struct job job = {replace_a_rank, .ranks = 3, .joins_itself = true,
                                   .settings = TO_FILES ELASTIC " VERBENA_STEP_STATS_LIMIT=128K"};
    job_run(&job);
    expect_output(run_script(0, "ls " FOLDER), ".step_stats.pb", 4);
}

JOB(long_jobs, refuse_a_limit_that_is_too_small, .ranks = 1, .joins_itself = true,
    .settings = TO_FILES " VERBENA_STEP_STATS_LIMIT=1K")
{
    MUST_FAIL(VB_ERR_INVALID, vb_init(NULL, &comm), "VERBENA_STEP_STATS_LIMIT", "at least 64 KiB");
}
