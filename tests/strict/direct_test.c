/* GPU memory over verbs: the strict device and the simulated driver play the direct path together.
 * By default the simulated GPU sees a NIC's write only after a flush. */
#ifdef HAVE_CUDA
#include <errno.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "tests/strict/rail_profiles.h"
#include "tests/support/device.h"
#include "tests/support/steady.h"
#include "tests/support/sweep.h"

#define BYTES (64 * KIB + 3)
#define ANY_WAY (WAY_DMABUF | WAY_PEERMEM)
#define WARNS "VERBENA_DEBUG=warn"
#define STAGING "staging GPU memory"

static struct profile two_roce_devices(int rank)
{
    struct profile profile = two_rails(rank);
    profile.spare_apart = true;
    return profile;
}

static vb_comm *join_with_gpu(int rank, struct profile profile)
{
    device_start(rank, 0);
    return strict_join(rank, profile);
}

static char *pool_memory(vb_comm *comm, size_t bytes)
{
    void *memory;
    MUST(vb_alloc_device(comm, bytes, &memory));
    return memory;
}

static int warnings(void)
{
    int count = 0;
    for (const char *at = job_stderr(); (at = strstr(at, STAGING)); at++)
        count++;
    return count;
}

enum path { IN_PLACE, THROUGH_DEVICE_SCRATCH, THROUGH_HOST };

/* Two ranks swap BYTES, from the start of `memory` to just after them. This one's take that path.
 */
static void check_swap(vb_comm *comm, char *memory, enum path path)
{
    static char host[BYTES];
    static int swaps;
    int rank = vb_rank(comm);
    check_context("swap %d", ++swaps);
    for (size_t i = 0; i < BYTES; i++)
        host[i] = (char)(i % 251 + rank + vb_generation(comm));
    device_copy(memory, host, BYTES);
    device_copy(memory + BYTES, host, BYTES);

    vb_counters before = counters_of(comm);
    uint64_t uploaded = SIM(cuda_sim_bytes_copied)(CUDA_SIM_HOST_TO_DEVICE);
    size_t counts[2] = {rank ? BYTES : 0, rank ? 0 : BYTES};
    vb_opts opts = VB_OPTS_INIT;
    opts.algo = VB_ALGO_DIRECT;
    MUST(vb_alltoallv(comm, memory, counts, memory + BYTES, counts, VB_U8, &opts, NULL));
    vb_counters after = counters_of(comm);
    uploaded = SIM(cuda_sim_bytes_copied)(CUDA_SIM_HOST_TO_DEVICE) - uploaded;
    size_t staged = path == THROUGH_HOST ? BYTES : 0;
    CHECK_EQ(after.device_staged_bytes - before.device_staged_bytes, staged);
    CHECK_EQ(after.device_direct_bytes - before.device_direct_bytes, BYTES - staged);
    CHECK_EQ(uploaded, staged);
    CHECK_EQ(after.staged_bytes - before.staged_bytes >= BYTES, path != IN_PLACE);

    device_copy(host, memory + BYTES, BYTES);
    for (size_t i = 0; i < BYTES; i++)
        CHECK_THAT(host[i] == (char)(i % 251 + !rank + vb_generation(comm)), "byte %zu is wrong",
                   i);
}

/* Rank 0 has dmabuf and registrations in pieces, 1 has nvidia-peermem, 2 neither, and 3 no GPU. */
JOB(direct, sweep_is_exact_between_unlike_ranks, .ranks = 4, ON_STRICT,
    .settings = WARNS " 1:CUDA_SIM_DMABUF=0 2:CUDA_SIM_DMABUF=0 2:CUDA_SIM_PEERMEM=0")
{
    struct profile profile = rank < 2 ? two_roce_devices(rank) : one_rail(rank);
    profile.max_mr_size = rank ? 0 : 1200 * KIB;
    profile.max_msg_sz = 48 * KIB;
    comm = rank < 3 ? join_with_gpu(rank, profile) : strict_join(rank, profile);
    trial_pass(comm, (struct trial){.form = FORM_ALLTOALL,
                                    .algo = VB_ALGO_DIRECT,
                                    .count = BYTES,
                                    .dtype = VB_U8,
                                    .in_pool = true});
    vb_counters counters = counters_of(comm);
    CHECK_EQ(counters.device_direct_bytes > 0, rank < 2);
    CHECK_EQ(counters.device_staged_bytes > 0, rank == 2);
    CHECK_EQ(strict_gpu_bytes(WAY_DMABUF) > 0, rank == 0);
    CHECK_EQ(strict_gpu_bytes(WAY_PEERMEM) > 0, rank == 1);
    CHECK_EQ(strict_written(SPARE_PORT) > 16 * KIB, rank < 2);
    sweep_run(comm, (struct sweep){.trials = 19, .max_bytes = 256 * KIB, .seed = 3});
    strict_leave(comm);
    CHECK_EQ(warnings(), rank == 2);
    if (rank == 2)
        CHECK_SAYS(job_stderr(), "open kernel modules", "modprobe nvidia-peermem");
}

static void check_registered_memory(vb_comm *comm)
{
    char *plain = device_alloc(3 * BYTES, false), *odd = plain + 1001;
    check_swap(comm, odd, THROUGH_DEVICE_SCRATCH);
    MUST(vb_register(comm, odd, 2 * BYTES));
    check_swap(comm, odd, IN_PLACE);

    device_free(plain);
    CHECK(device_alloc(3 * BYTES, false) == plain);
    MUST_FAIL(VB_ERR_INVALID, vb_broadcast(comm, plain, 3 * BYTES, VB_U8, 0, NULL, NULL),
              "were freed", "vb_deregister");
    MUST(vb_deregister(comm, odd));
    check_swap(comm, odd, THROUGH_DEVICE_SCRATCH);
    device_free(plain);

    char *managed = device_alloc(2 * BYTES, true);
    size_t registered = strict_gpu_bytes(ANY_WAY);
    MUST(vb_register(comm, managed, 2 * BYTES));
    CHECK_EQ(strict_gpu_bytes(ANY_WAY), registered);
    check_swap(comm, managed, THROUGH_DEVICE_SCRATCH);
    MUST(vb_deregister(comm, managed));
    device_free(managed);
}

/* As in PyTorch's expandable segments, two allocations lie side by side. */
static void check_memory_of_two_mappings(vb_comm *comm)
{
    const size_t granule = 2 * MIB;
    CUmemAllocationProp properties = {.type = CU_MEM_ALLOCATION_TYPE_PINNED,
                                      .location = {CU_MEM_LOCATION_TYPE_DEVICE, 0},
                                      .allocFlags.gpuDirectRDMACapable = 1};
    CUmemAccessDesc access = {properties.location, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    CUdeviceptr start;
    CU(cuMemAddressReserve, &start, 2 * granule, 0, 0, 0);
    for (int i = 0; i < 2; i++) {
        CUmemGenericAllocationHandle handle;
        CU(cuMemCreate, &handle, granule, &properties, 0);
        CU(cuMemMap, start + i * granule, granule, 0, handle, 0);
        CU(cuMemRelease, handle);
    }
    CU(cuMemSetAccess, start, 2 * granule, &access, 1);
    char *within = (char *)start, *across = within + granule - BYTES / 2;
    MUST(vb_register(comm, within, 2 * BYTES));
    MUST(vb_register(comm, across, 2 * BYTES));
    check_swap(comm, within, IN_PLACE);
    check_swap(comm, across, THROUGH_DEVICE_SCRATCH);
    MUST(vb_deregister(comm, within));
    MUST(vb_deregister(comm, across));
    for (int i = 0; i < 2; i++)
        CU(cuMemUnmap, start + i * granule, granule);
    CU(cuMemAddressFree, start, 2 * granule);
}

static void reform_after_failure(vb_comm *comm)
{
    while (vb_barrier(comm, NULL, NULL) == VB_OK)
        continue;
    MUST(vb_reform(comm));
}

static void check_failed_flush(vb_comm *comm, char *memory, bool is_collective)
{
    job_meet();
    if (vb_rank(comm) == 0) {
        SIM(cuda_sim_fail)("cuFlushGPUDirectRDMAWrites", 1, 0);
        MUST_FAIL(VB_ERR_SYSTEM,
                  is_collective ? vb_broadcast(comm, memory, BYTES, VB_U8, 1, NULL, NULL)
                                : vb_recv(comm, memory, BYTES, VB_U8, 1, 0, NULL, NULL),
                  "cuFlushGPUDirectRDMAWrites");
    } else if (is_collective) {
        vb_broadcast(comm, memory, BYTES, VB_U8, 1, NULL, NULL);
    } else {
        vb_send(comm, memory, BYTES, VB_U8, 0, 0, NULL, NULL);
    }
    reform_after_failure(comm);
    check_swap(comm, memory, IN_PLACE);
}

/* Rank 1's GPU orders the writes itself. */
JOB(direct, pool_and_registered_memory_go_in_place, .ranks = 2, ON_STRICT,
    .settings = WARNS " 1:CUDA_SIM_DMABUF=0 1:CUDA_SIM_WRITES_ORDERING=200 1:CUDA_SIM_FLUSH=0")
{
    comm = join_with_gpu(rank, one_rail(rank));
    char *pooled = pool_memory(comm, 2 * BYTES);
    uint64_t flushes = SIM(cuda_sim_calls)("cuFlushGPUDirectRDMAWrites");
    check_swap(comm, pooled, IN_PLACE);
    steady_allreduce(comm, BYTES - 3, VB_ALGO_RING, 1, NULL); /* on the host, with no flush */
    CHECK_EQ(SIM(cuda_sim_calls)("cuFlushGPUDirectRDMAWrites") - flushes, rank == 0);
    job_meet();
    MUST(vb_reform(comm)); /* whose fence flushes, for writes that it has cut off */
    CHECK_EQ(SIM(cuda_sim_calls)("cuFlushGPUDirectRDMAWrites") - flushes, rank == 0 ? 2 : 0);
    check_registered_memory(comm);
    check_memory_of_two_mappings(comm);
    check_failed_flush(comm, pooled, true);
    check_failed_flush(comm, pooled, false);
    strict_leave(comm);
    CHECK_EQ(warnings(), 0);
}

/* Rank 0 has room for its first region only, and so for no scratch. */
JOB(direct, a_full_bar1_stages_one_region_and_the_switch_all, .ranks = 2, ON_STRICT,
    .settings = WARNS " 1:VERBENA_GPU_DIRECT=0")
{
    struct profile profile = one_rail(rank);
    profile.bar1_bytes = 2 * MIB;
    comm = join_with_gpu(rank, profile);
    char *first = pool_memory(comm, 2 * BYTES);
    CHECK_EQ(warnings(), 0);
    char *second = pool_memory(comm, 2 * MIB);
    check_swap(comm, second, THROUGH_HOST);
    check_swap(comm, first, rank ? THROUGH_HOST : IN_PLACE);
    CHECK_EQ(strict_gpu_bytes(ANY_WAY), rank ? 0 : 2 * MIB);
    CHECK_EQ(SIM(cuda_sim_calls)("cuMemGetHandleForAddressRange") > 0, rank == 0);
    CHECK_EQ(warnings(), rank == 0);
    if (rank == 0)
        CHECK_SAYS(job_stderr(), "ibv_reg_dmabuf_mr failed on rxe0", "BAR1");
    strict_leave(comm);
}

/* Registrations start every 50 KiB. Rank 0 sends across the end of one, and rank 1 receives so. */
JOB(direct, a_message_that_no_one_registration_holds_goes_through_scratch, .ranks = 2, ON_STRICT)
{
    struct profile profile = one_rail(rank);
    profile.max_mr_size = 100 * KIB;
    comm = join_with_gpu(rank, profile);
    char *pooled = pool_memory(comm, 3 * BYTES);
    uint64_t copied = SIM(cuda_sim_bytes_copied)(CUDA_SIM_DEVICE_TO_DEVICE);
    check_swap(comm, pooled + (rank ? 26 : 40) * KIB, rank ? IN_PLACE : THROUGH_DEVICE_SCRATCH);
    CHECK_EQ(SIM(cuda_sim_bytes_copied)(CUDA_SIM_DEVICE_TO_DEVICE) - copied, BYTES);
    strict_leave(comm);
}

/* ---- Generations ---- */

/* The delay lets the link thread read the event before its queue pair has gone. */
JOB(direct, a_test_that_breaks_its_queue_pair_ends_no_generation, .ranks = 2, ON_STRICT)
{
    comm = join_with_gpu(rank, one_rail(rank));
    strict_inject((struct fault){VERB_EVENT, IBV_EVENT_QP_ACCESS_ERR, 1, 1});
    strict_delay((struct delay){SLOW_DESTROY_QP, 100, 1});
    char *pooled = pool_memory(comm, 2 * BYTES);
    CHECK(strict_struck(rank) && strict_gpu_bytes(WAY_PEERMEM));
    check_swap(comm, pooled, IN_PLACE);
    strict_leave(comm);
}

/* The spare is down when the GPUs are opened. When it returns, rank 1's fails the test. */
JOB(direct, a_rail_that_comes_back_is_tested_first, .ranks = 2, ON_STRICT,
    .settings = WARNS " VERBENA_IB_FAILOVER_MS=0")
{
    struct profile profile = two_roce_devices(rank);
    profile.misses_gpu[1] = rank ? ANY_WAY : 0;
    comm = join_with_gpu(rank, profile);
    MUST(vb_barrier(comm, NULL, NULL));
    job_meet();
    strict_set_port(SPARE_PORT, false);
    reform_after_failure(comm);
    char *pooled = pool_memory(comm, 2 * BYTES), *plain = device_alloc(2 * BYTES, false);
    check_swap(comm, pooled, IN_PLACE);
    check_swap(comm, plain, THROUGH_DEVICE_SCRATCH);
    CHECK_EQ(strict_written(SPARE_PORT), 0);

    job_meet();
    strict_set_port(SPARE_PORT, true);
    MUST(vb_reform(comm));
    check_swap(comm, pooled, rank ? THROUGH_HOST : IN_PLACE);
    CHECK(strict_written(SPARE_PORT) > BYTES / 3);

    job_meet();
    if (rank == 0)
        strict_raise(IBV_EVENT_DEVICE_FATAL, SPARE_PORT);
    reform_after_failure(comm);
    check_swap(comm, plain, rank ? THROUGH_HOST : THROUGH_DEVICE_SCRATCH);
    CHECK_EQ(warnings(), rank);
    if (rank == 1)
        CHECK_SAYS(job_stderr(), "came through rxe1:1 damaged");
    device_free(plain);
    strict_leave(comm);
}

/* The message was routed for a NIC, so TCP finds it in device memory at both ends. */
JOB(direct, a_message_on_its_way_survives_the_last_rail, .ranks = 2, .hosts = "ab",
    .networks = ON_SHM_AND_VERBS, .joins_itself = true, .settings = "VERBENA_IB_FAILOVER_MS=600")
{
    static char host[BYTES];
    comm = join_with_gpu(rank, one_rail(rank));
    char *memory = pool_memory(comm, 2 * BYTES);
    check_swap(comm, memory, IN_PLACE);
    job_meet();
    strict_set_silent(STRICT_PORT, true);
    device_copy(memory, memset(host, 1 + rank, BYTES), BYTES);
    size_t counts[2] = {rank ? BYTES : 0, rank ? 0 : BYTES};
    vb_opts opts = VB_OPTS_INIT;
    opts.algo = VB_ALGO_DIRECT;
    MUST(vb_alltoallv(comm, memory, counts, memory + BYTES, counts, VB_U8, &opts, NULL));
    CHECK_EQ(counters_of(comm).device_staged_bytes, 0);
    device_copy(host, memory + BYTES, BYTES);
    for (size_t i = 0; i < BYTES; i++)
        CHECK_EQ(host[i], 1 + !rank);
    check_swap(comm, memory, THROUGH_HOST);
    strict_leave(comm);
}

JOB(direct, a_kill_in_mid_operation_is_survived, .ranks = 3, ON_STRICT,
    .settings = "VERBENA_MIN_REPLICAS=2 VERBENA_MAX_REPLICAS=3 VERBENA_CHUNK_BYTES=32768")
{
    comm = join_with_gpu(rank, one_rail(rank));
    char *pooled = pool_memory(comm, MIB);
    vb_opts opts = VB_OPTS_INIT;
    opts.algo = VB_ALGO_RING;
    vb_work *work;
    job_meet();
    MUST(vb_allreduce(comm, pooled, pooled, MIB / 4, VB_I32, VB_SUM, &opts, &work));
    if (rank == 2) {
        while (counters_of(comm).device_direct_bytes < 256 * KIB)
            MUST_GIVE(VB_PENDING, vb_test(work));
        job_signal(rank, SIGKILL);
    }
    MUST_GIVE(VB_ERR_PEER, vb_wait(work));
    strict_check_fenced();
    /* The simulated driver objects to a read of what a NIC has written and no flush has shown. */
    char *copy = device_alloc(MIB, false);
    device_copy(copy, pooled, MIB);
    device_free(copy);

    MUST(vb_reform(comm));
    check_swap(comm, pooled, IN_PLACE);
    strict_leave(comm);
}

/* Process 0 is alone at first, so its memory is there before any NIC is to register it. */
JOB(direct, memory_from_before_the_first_peer_goes_in_place, .ranks = 2, ON_STRICT,
    .settings = "VERBENA_MIN_REPLICAS=1 VERBENA_MAX_REPLICAS=2 VERBENA_LAST_CALL_MS=0")
{
    struct profile profile = one_rail(rank);
    strict_plug(rank, &profile);
    device_start(rank, size);
    unsetenv("RANK");
    unsetenv("WORLD_SIZE");
    if (rank == 1)
        job_meet();
    MUST(vb_init(NULL, &comm));
    char *pooled = pool_memory(comm, 2 * BYTES), *plain = device_alloc(2 * BYTES, false);
    MUST(vb_register(comm, plain, 2 * BYTES));
    CHECK_EQ(strict_gpu_bytes(ANY_WAY) > 0, rank == 1);
    if (rank == 0)
        job_meet();
    for (; vb_size(comm) < 2; sleep_ms(1))
        MUST(vb_admit(comm, NULL));
    check_swap(comm, pooled, IN_PLACE);
    check_swap(comm, plain, IN_PLACE);
    strict_leave(comm);
    device_free(plain);
}
#endif
