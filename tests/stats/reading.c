#include "tests/stats/reading.h"

#include <ftw.h>
#include <inttypes.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

static char scratch[] = "/tmp/verbena-stats-XXXXXX";

void enter_scratch(void)
{
    cr_assert(mkdtemp(scratch) && chdir(scratch) == 0);
}

static int remove_entry(const char *path, const struct stat *status, int type, struct FTW *walk)
{
    return remove(path);
}

void leave_scratch(void)
{
    nftw(scratch, remove_entry, 8, FTW_DEPTH | FTW_PHYS);
}

static const Tensorflow__StepStats *unpack_and_free(void *data, size_t bytes)
{
    static Tensorflow__StepStats *held;
    if (held)
        tensorflow__step_stats__free_unpacked(held, NULL);
    held = tensorflow__step_stats__unpack(NULL, bytes, data);
    free(data);
    CHECK(held);
    return held;
}

const Tensorflow__DeviceStepStats *last_step(vb_comm *comm)
{
    void *data;
    size_t bytes;
    MUST(vb_get_step_stats(comm, VB_STATS_STEP_STATS, &data, &bytes));
    const Tensorflow__StepStats *step = unpack_and_free(data, bytes);
    CHECK_EQ(step->n_dev_stats, 1);
    return step->dev_stats[0];
}

const Tensorflow__StepStats *read_file(uint64_t member)
{
    struct stat status;
    FILE *file = fopen(file_of(member), "re");
    CHECK(file && fstat(fileno(file), &status) == 0);
    void *data = malloc(status.st_size + 1);
    size_t bytes = fread(data, 1, status.st_size, file);
    fclose(file);
    return unpack_and_free(data, bytes);
}

uint64_t own_id(vb_comm *comm)
{
    vb_member member = {sizeof member};
    MUST(vb_get_member(comm, vb_rank(comm), &member));
    return member.id;
}

const char *file_of(uint64_t member)
{
    static char path[64];
    snprintf(path, sizeof path, FOLDER "/%016" PRIx64 ".step_stats.pb", member);
    return path;
}

const char *header_of(const Tensorflow__DeviceStepStats *piece)
{
    CHECK(piece->n_thread_names > 0 && piece->thread_names[0]->key == 0);
    return piece->thread_names[0]->value;
}

int64_t attribute(const char *text, const char *name)
{
    for (const char *at = text + 1; (at = strstr(at, name)); at++)
        if (strchr("( ", at[-1]) && at[strlen(name)] == '=')
            return strtoll(at + strlen(name) + 1, NULL, 10);
    check_fail(CHECK_SITE, "no %s in %s", name, text);
}

int64_t sum_nodes(const Tensorflow__DeviceStepStats *piece, const char *text, const char *name)
{
    int64_t sum = 0;
    for (size_t i = 0; i < piece->n_node_stats; i++)
        if (strstr(piece->node_stats[i]->timeline_label, text))
            sum += name ? attribute(piece->node_stats[i]->timeline_label, name) : 1;
    return sum;
}

int64_t sum_file(const Tensorflow__StepStats *file, const char *text, const char *name)
{
    int64_t sum = 0;
    for (size_t i = 0; i < file->n_dev_stats; i++)
        sum += sum_nodes(file->dev_stats[i], text, name);
    return sum;
}

void allreduce_named(vb_comm *comm, void *buffer, size_t floats, const char *name)
{
    vb_opts opts = VB_OPTS_INIT;
    opts.name = name;
    MUST(vb_allreduce(comm, buffer, buffer, floats, VB_F32, VB_SUM, &opts, NULL));
}

void small_step(vb_comm *comm, uint64_t step, int operations)
{
    float values[2] = {0};
    MUST(vb_step_begin(comm, step));
    while (operations--)
        allreduce_named(comm, values, 2, NULL);
    MUST(vb_step_end(comm));
}

enum { FIRST_MAY_DIE = 1, FIRST_IS_LOST };

vb_comm *join_or_replace(int process)
{
    atomic_int *stage = job_shared();
    while (process == 2 && *stage < FIRST_IS_LOST)
        sleep_ms(1);
    unsetenv("WORLD_SIZE");
    vb_comm *comm;
    MUST(vb_init(NULL, &comm));
    return comm;
}

void replace_first(vb_comm *comm, int process)
{
    atomic_int *stage = job_shared();
    if (process == 0) {
        while (*stage < FIRST_MAY_DIE)
            sleep_ms(1);
        job_signal(0, SIGKILL);
    }
    if (process == 1) {
        *stage = FIRST_MAY_DIE;
        MUST_GIVE(VB_ERR_PEER, vb_barrier(comm, NULL, NULL));
        *stage = FIRST_IS_LOST;
        MUST(vb_reform(comm));
    }
}
