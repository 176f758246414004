#include "layer.h"

#include <dlfcn.h>
#include <fenv.h>
#include <limits.h>
#include <link.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "communicators.h"
#include "datatypes.h"
#include "errors.h"
#include "memory.h"
#include "staging.h"
#include "summary.h"

/* MPICH's, which is the larger of the two kinds. */
#define VERSION_TEXT_MAX 8192
#define FOREVER_MS "1000000000000"
#define START_WARNING_SECONDS 10

struct layer layer;
/* No message ever comes on it. */
static MPI_Comm idle_comm;

/* The two kinds have handles of different sizes, so not even passing calls on could work. */
static void check_kind(__typeof__(PMPI_Get_library_version) *get_version)
{
    static char version[VERSION_TEXT_MAX];
    int length;
    get_version(version, &length);
#ifdef OPEN_MPI
    const char *built_for = "Open MPI";
    bool is_other =
        !strstr(version, "Open MPI") && (strstr(version, "PICH") || strstr(version, "Intel"));
#else
    const char *built_for = "MPICH's ABI";
    bool is_other = strstr(version, "Open MPI");
#endif
    if (!is_other)
        return;
    fprintf(
        stderr,
        "verbena: libverbena-mpi.so was built for %s, but this program uses %.*s; build it with "
        "this program's mpicc: make mpi MPICC=PATH\n",
        built_for, (int)strcspn(version, ",\n"), version);
    exit(EXIT_FAILURE);
}

/* The layer brings its own MPI along. That one hides the program's, if the program has MPI only
 * through a Fortran binding or a Python extension. So every loaded library is asked for its MPI. */
void layer_check_mpi(void)
{
    for (const struct link_map *library = _r_debug.r_map; library; library = library->l_next) {
        void *handle = dlopen(library->l_name, RTLD_LAZY | RTLD_NOLOAD);
        if (!handle)
            continue;
        void *get_version = dlsym(handle, "PMPI_Get_library_version");
        if (get_version)
            check_kind(get_version);
        dlclose(handle);
    }
}

/* ---- Starting together, or not at all ----
 *
 * vb_init may fail on one rank before an allgather in which the others wait. So the ranks vote
 * before each allgather, and once more after vb_init. A failed rank's last vote meets whichever
 * vote the others have come to, and nobody votes again after that. */

struct startup {
    int rank, size;
    int failed_rank; /* the lowest that has voted so, or `size` */
};

/* A rank without the layer never comes here, and MPI would wait for it in silence. The barrier is
 * non-blocking so that this rank can say so, and so that it matches none of the blocking
 * collectives with which that rank's program may begin. */
static void wait_for_all_layers(int rank)
{
    MPI_Request request;
    PMPI_Ibarrier(MPI_COMM_WORLD, &request);
    int is_done = 0;
    double deadline = PMPI_Wtime() + START_WARNING_SECONDS;
    while (!is_done && PMPI_Wtime() < deadline)
        PMPI_Test(&request, &is_done, MPI_STATUS_IGNORE);
    if (!is_done)
        fprintf(stderr,
                "verbena[%d]: warning: MPI_Init has waited %d s for the other ranks, and waits on; "
                "does every rank have libverbena-mpi.so?\n",
                rank, START_WARNING_SECONDS);
    PMPI_Wait(&request, MPI_STATUS_IGNORE);
}

static bool vote(struct startup *startup, bool has_failed)
{
    int own = has_failed ? startup->rank : startup->size;
    if (startup->failed_rank == startup->size)
        PMPI_Allreduce(&own, &startup->failed_rank, 1, MPI_INT, MPI_MIN, MPI_COMM_WORLD);
    return startup->failed_rank == startup->size;
}

static int allgather(void *startup, const void *mine, void *all, size_t bytes)
{
    return !vote(startup, false) || PMPI_Allgather(mine, (int)bytes, MPI_BYTE, all, (int)bytes,
                                                   MPI_BYTE, MPI_COMM_WORLD) != MPI_SUCCESS;
}

OUT_OF_LINE void layer_advance_mpi(void *unused)
{
    int found;
    PMPI_Iprobe(MPI_ANY_SOURCE, MPI_ANY_TAG, idle_comm, &found, MPI_STATUS_IGNORE);
}

static bool may_use_gpu(void)
{
    void *driver = dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD);
    if (driver)
        dlclose(driver);
    return driver || access("/dev/nvidiactl", F_OK) == 0;
}

static vb_status configure(vb_config *config, struct startup *startup)
{
    const char *statistics = getenv("VERBENA_STEP_STATS");
    const char *const defaults[][2] = {
        /* MPI has no deadlines, and lets a debugger stop a rank. Its launcher finds dead ones. */
        {"VERBENA_TIMEOUT_MS", FOREVER_MS},
        {"VERBENA_HEARTBEAT_TIMEOUT_MS", FOREVER_MS},
        {"VERBENA_FINALIZE_TIMEOUT_MS", FOREVER_MS},
        /* A rank that slept in a barrier would be slow to serve its peers' sends and windows. */
        {"VERBENA_SPIN_US", "1000000000"},
        /* When the pool is full, other memory will do. */
        {"VERBENA_POOL_WAIT_MS", "0"},
        /* A program that has freed memory expects to be able to use it for something else. */
        {"VERBENA_POOL_RETAINED_BYTES", "64M"},
        /* No rank knows whether another's buffer is on a GPU, where MPI may not reach it. And
         * statistics would miss a wait in a call that is passed on, and blame the wrong rank. */
        {"VERBENA_MPI_CARRY_ALL", may_use_gpu() || (statistics && *statistics) ? "1" : "0"},
    };
    vb_status status = vb_config_on_wait(config, layer_advance_mpi, NULL);
    for (size_t i = 0; i < sizeof defaults / sizeof *defaults; i++)
        status = status ?: vb_config_set_default(config, defaults[i][0], defaults[i][1]);
    /* A full queue would make MPI_Iallreduce wait for the other ranks. */
    status = status ?: vb_config_set(config, "VERBENA_MAX_ENQUEUED_BATCHES", "0");
    return status
               ?: vb_config_use_allgather(config, startup->rank, startup->size, allgather, startup);
}

/* A profiler that comes first calls PMPI itself. Of these calls, MPI's own would wait for ever for
 * the layer's requests, free its memory, or put the ranks out of step. */
static const char *find_displaced_call(void)
{
    static const char *const names[] = {
        "MPI_Wait",      "MPI_Waitall",  "MPI_Waitany",           "MPI_Waitsome",
        "MPI_Test",      "MPI_Testall",  "MPI_Testany",           "MPI_Testsome",
        "MPI_Comm_free", "MPI_Free_mem", "MPI_Comm_create_group", "MPI_Request_get_status"};
    static char problem[PATH_MAX];
    Dl_info own, found;
    dladdr(problem, &own);
    for (size_t i = 0; i < sizeof names / sizeof *names; i++)
        if (dladdr(dlsym(RTLD_DEFAULT, names[i]), &found) && found.dli_fbase != own.dli_fbase) {
            snprintf(problem, sizeof problem, "%s defines %s ahead of the layer", found.dli_fname,
                     names[i]);
            return problem;
        }
    return NULL;
}

/* Gives what went wrong, or NULL. */
static const char *join(struct startup *startup, vb_comm **world)
{
    /* Starting raises floating-point flags, which a Fortran program would report as its own. */
    fenv_t environment;
    feholdexcept(&environment);
    vb_config *config = NULL;
    vb_status status = vb_config_create(&config);
    status = status ?: configure(config, startup);
    status = status ?: vb_init(config, world);
    vb_config_destroy(config);
    status = status ?: staging_start(*world);
    fesetenv(&environment);
    return status == VB_OK ? NULL : vb_last_error();
}

/* Whether any rank has that switch on. A launcher may give a variable only to some. */
static bool agree_on_switch(vb_comm *world, const char *name)
{
    char value[2];
    int on = vb_get_setting(world, name, value, sizeof value) == VB_OK && value[0] == '1';
    PMPI_Allreduce(MPI_IN_PLACE, &on, 1, MPI_INT, MPI_MAX, MPI_COMM_WORLD);
    return on;
}

/* ---- Stopping ---- */

/* MPI_Finalize begins by deleting the attributes of MPI_COMM_SELF, the oldest last. So this runs
 * in every binding, and after the collectives that other libraries make from their attributes. */
static int stop(MPI_Comm comm, int keyval, void *value, void *context)
{
    vb_comm *world = layer.world;
    layer.world = NULL;
    communicators_stop();
    staging_stop();
    memory_stop();
    /* vb_finalize waits for the others too, but would not keep MPI going for them. */
    vb_opts opts = VB_OPTS_INIT;
    opts.name = "MPI_Finalize";
    if (vb_barrier(world, &opts, NULL) != VB_OK && !errors_have_occurred())
        error_print(vb_last_error());
    if (vb_finalize(world) != VB_OK)
        error_print(vb_last_error());
    if (layer.counts_calls)
        summary_print();
    return PMPI_Comm_free(&idle_comm);
}

static void fall_back(vb_comm *world)
{
    if (world) {
        vb_abort(world, "another rank cannot start");
        staging_stop();
        vb_finalize(world);
    }
    PMPI_Comm_free(&idle_comm);
}

void layer_start(void)
{
    static bool has_tried; /* a Fortran binding may come here both itself and through C's */
    if (has_tried)
        return;
    has_tried = true;

    struct startup startup;
    PMPI_Comm_rank(MPI_COMM_WORLD, &startup.rank);
    PMPI_Comm_size(MPI_COMM_WORLD, &startup.size);
    startup.failed_rank = startup.size;
    wait_for_all_layers(startup.rank);
    PMPI_Comm_dup(MPI_COMM_WORLD, &idle_comm);
    vb_comm *world = NULL;
    const char *problem = find_displaced_call() ?: join(&startup, &world);
    if (!vote(&startup, problem)) {
        if (startup.failed_rank == startup.rank)
            fprintf(stderr,
                    "verbena[%d]: warning: MPI runs all calls, since Verbena cannot start: %s\n",
                    startup.rank, problem);
        fall_back(world);
        return;
    }

    datatypes_start();
    communicators_start();
    memory_start(world);
    layer = (struct layer){.world = world};
    layer.carries_all = agree_on_switch(world, "VERBENA_MPI_CARRY_ALL");
    layer.counts_calls = agree_on_switch(world, "VERBENA_MPI_SUMMARY");
    policy_start();
    int keyval;
    PMPI_Comm_create_keyval(MPI_COMM_NULL_COPY_FN, stop, &keyval, NULL);
    PMPI_Comm_set_attr(MPI_COMM_SELF, keyval, NULL);
    PMPI_Comm_free_keyval(&keyval);
}

int MPI_Init(int *argc, char ***argv)
{
    layer_check_mpi();
    int code = PMPI_Init(argc, argv);
    if (code == MPI_SUCCESS)
        layer_start();
    return code;
}

int MPI_Init_thread(int *argc, char ***argv, int required, int *provided)
{
    layer_check_mpi();
    int code = PMPI_Init_thread(argc, argv, required, provided);
    if (code == MPI_SUCCESS)
        layer_start();
    return code;
}
