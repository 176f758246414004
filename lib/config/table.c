#include "config/table.h"

#include <string.h>

#include "base/log.h"
#include "base/names.h"
#include "config/span.h"

static const char *const debug_names[] = {"NONE", "WARN", "VERSION", "INFO", "TRACE", NULL};
static const char *const backend_names[] = {"static", "c10d", "etcd", "etcd-v2", NULL};
static const char *const hosting_names[] = {"no", "yes", "auto", NULL};
static const char *const hosting_aliases[] = {"0", "1", "auto", "false", "true", NULL};
static const char *const trace_names[] = {"none", "software", "hardware", "full", NULL};
static const char *const trace_aliases[] = {
    "NO_TRACE", "SOFTWARE_TRACE", "HARDWARE_TRACE", "FULL_TRACE", "0", "1", "2", "3", NULL};
static const char *const job_type_names[] = {"auto", "elastic", "task", "kubeflow-task", NULL};
static const char *const job_type_aliases[] = {
    "auto", "flyteidl.plugins.ElasticConfig", "flyteidl.plugins.DistributedPyTorchTrainingTask",
    "flyteidl.plugins.kubeflow.DistributedPyTorchTrainingTask", NULL};

/* About 30 years, which still fits the clock's nanoseconds. */
#define FOREVER_MS INT64_C(1000000000000)

#define FIELD(name) offsetof(struct settings, name)
#define INTEGER(field, initial, min, max) FIELD(field), SETTING_INTEGER, initial, min, max
#define SIZE(field, initial, min, max) FIELD(field), SETTING_SIZE, initial, min, max
#define SWITCH(field, initial) FIELD(field), SETTING_SWITCH, initial
#define CHOICE(field, initial, names) FIELD(field), SETTING_CHOICE, initial, .choices = (names)
#define SET(field, names) FIELD(field), SETTING_SET, .choices = (names)

const struct setting setting_table[] = {
    {"RANK", INTEGER(rank, -1, 0, WORLD_SIZE_MAX - 1), .meaning = "This process's rank."},
    {"WORLD_SIZE", INTEGER(world_size, 0, 1, WORLD_SIZE_MAX), .meaning = "The number of ranks."},
    {"MASTER_ADDR", FIELD(master_host), SETTING_HOST,
     .meaning = "The host of rank 0, which runs the rendezvous server."},
    {"MASTER_PORT", INTEGER(master_port, 0, 1, UINT16_MAX),
     .meaning = "The rendezvous server's port."},
    {"VERBENA_RDZV_ENDPOINT", FIELD(endpoints), SETTING_ENDPOINTS,
     .meaning = "Where the rendezvous server or etcd is, in place of MASTER_ADDR and MASTER_PORT."},
    {"VERBENA_RDZV_IS_HOST", CHOICE(is_host, HOSTING_AUTO, hosting_names),
     .aliases = hosting_aliases,
     .meaning = "Whether the endpoint of an elastic job leads to this host. auto: if it is "
                "MASTER_ADDR on rank 0, or if one of its "
                "interfaces has that address."},
    {"VERBENA_STORE_ADDR", FIELD(store_host), SETTING_HOST,
     .meaning = "With vb_config_use_store: that store's host. Ranks then choose their addresses by "
                "the route to it, as they do by the route to MASTER_ADDR."},
    {"VERBENA_LOCAL_ADDR", FIELD(local_host), SETTING_HOST,
     .meaning = "The address by which other hosts reach this one, if it is translated or they "
                "would choose wrongly."},
    {"VERBENA_JOB_ID", FIELD(job_id), SETTING_TEXT,
     .meaning = "The job's name at the rendezvous server, which refuses ranks of other jobs."},
    {"VERBENA_HOST_ID", FIELD(host_id), SETTING_TEXT,
     .meaning = "Ranks that differ in it count as being on different hosts."},
    {"VERBENA_TOKEN", FIELD(token), SETTING_TEXT, .secret = true,
     .meaning = "The job's secret, which a process must know to join. It is never printed."},

    {"VERBENA_JOB", FIELD(job_file), SETTING_TEXT,
     .meaning = "A file with Flyte's ElasticConfig, or one of its PyTorch tasks."},
    {"VERBENA_JOB_TYPE", CHOICE(job_type, JOB_AUTO, job_type_names), .aliases = job_type_aliases,
     .meaning = "Which message VERBENA_JOB holds. The message's full name works too."},
    {"VERBENA_CONFIG", FIELD(config_file), SETTING_TEXT,
     .meaning = "A file with TensorFlow's ConfigProto."},
    {"VERBENA_RUN_OPTIONS", FIELD(run_options_file), SETTING_TEXT,
     .meaning = "A file with TensorFlow's RunOptions."},
    {"VERBENA_BATCHING_OPTIONS", FIELD(batching_options_file), SETTING_TEXT,
     .meaning = "A file with TensorFlow's BatchingOptions."},
    {"VERBENA_TASK", FIELD(task), SETTING_TEXT,
     .meaning = "This process's task in the ConfigProto's cluster_def, such as /job:worker/task:1 "
                "or worker:1, in place of RANK."},

    {"VERBENA_RDZV_BACKEND", CHOICE(rdzv_backend, BACKEND_C10D, backend_names),
     .meaning = "Where ranks meet. With static and c10d, a rank runs the server; etcd and etcd-v2 "
                "both mean an "
                "etcd server, through its v3 API."},
    {"VERBENA_MIN_REPLICAS", INTEGER(min_replicas, 0, 0, WORLD_SIZE_MAX),
     .meaning = "The fewest nodes that an elastic job runs with. 0: unset."},
    {"VERBENA_MAX_REPLICAS", INTEGER(max_replicas, 0, 0, WORLD_SIZE_MAX),
     .meaning = "The most nodes that an elastic job takes. 0: unset. An unset bound is the job's "
                "starting size if that is known, and otherwise the other bound."},
    {"VERBENA_NPROC_PER_NODE", INTEGER(nproc_per_node, 0, 0, WORLD_SIZE_MAX),
     .meaning = "The ranks on each node. 0: unset, which counts as 1."},
    {"VERBENA_MIN_NPROC_PER_NODE", INTEGER(min_nproc_per_node, 0, 0, WORLD_SIZE_MAX),
     .meaning = "Times VERBENA_MIN_REPLICAS, the fewest ranks that the job runs with. 0: as "
                "VERBENA_NPROC_PER_NODE."},
    {"VERBENA_MAX_RESTARTS", INTEGER(max_restarts, -1, -1, INT32_MAX), .shared = true,
     .meaning = "How many failures the job survives, however many ranks each takes. -1: vb_reform "
                "has no limit, and `verbena run` restarts nothing."},
    {"VERBENA_LAST_CALL_MS", INTEGER(last_call_ms, 3000, 0, FOREVER_MS),
     .meaning = "How long a job that has its minimum waits for more ranks before it starts."},
    {"VERBENA_ETCD_TLS", SWITCH(etcd_tls, 0),
     .meaning = "Reach etcd over TLS. A CA or a certificate implies it."},
    {"VERBENA_ETCD_CACERT", FIELD(etcd_cacert), SETTING_TEXT,
     .meaning = "A file with the CA that signed etcd's certificate."},
    {"VERBENA_ETCD_CERT", FIELD(etcd_cert), SETTING_TEXT,
     .meaning = "A file with the certificate to show to etcd."},
    {"VERBENA_ETCD_KEY", FIELD(etcd_key), SETTING_TEXT,
     .meaning = "A file with the key of VERBENA_ETCD_CERT."},
    {"VERBENA_VITALS", FIELD(vitals), SETTING_TEXT,
     .meaning = "Private to `verbena run`: the file in which a rank tells its launcher its state."},
    {"VERBENA_PREDECESSOR", FIELD(predecessor), SETTING_TEXT,
     .meaning = "Private to `verbena run`: the VERBENA_VITALS of the rank that this one replaces."},

    {"VERBENA_TRANSPORT", SET(transports, transport_names),
     .meaning = "The transports to use, with no fallback; verbs alone uses the NIC inside a host "
                "too. Unset: whichever work."},
    {"VERBENA_ALGO", CHOICE(algo, VB_ALGO_AUTO, algo_names), .shared = true,
     .meaning = "The algorithm. Operations that it does not cover stay on auto."},
    {"VERBENA_DETERMINISTIC", SWITCH(deterministic, 0), .shared = true,
     .meaning = "Reduce in rank order, so that the bits do not depend on transport, placement or "
                "size. The algorithm must be auto, direct or local."},
    {"VERBENA_CHUNK_BYTES", SIZE(chunk_bytes, 0, 64, CHUNK_MAX_BYTES), .shared = true,
     .meaning = "The unit of pipelining. 0: chosen for the transports."},
    {"VERBENA_EAGER_BYTES", SIZE(eager_bytes, KIB, 0, EAGER_BYTES_MAX),
     .meaning = "The largest send of this rank that does not wait for its receive."},
    {"VERBENA_RING_ORDER", FIELD(ring_order), SETTING_ORDER, .shared = true,
     .meaning = "The order of each host's local ranks in the ring. Unset: by the caches and "
                "sockets that they share."},
    {"VERBENA_TUNING_FILE", FIELD(tuning_file), SETTING_TEXT,
     .meaning = "A file from `verbena perf tune`, with measured choices and link costs. Its path "
                "may differ between ranks, but not its contents."},

    {"VERBENA_BF16_WIRE", SWITCH(bf16_wire, 0), .shared = true,
     .meaning =
         "In a group that spans hosts, fp32 reductions travel as bf16: half the bytes, and lossy."},
    {"VERBENA_MAX_BATCH_SIZE", INTEGER(max_batch_size, 0, 0, 512), .shared = true,
     .meaning = "How many small asynchronous allreduces may be fused into one. 0: none."},
    {"VERBENA_BATCH_TIMEOUT_US", INTEGER(batch_timeout_us, 1000, 0, 1000000),
     .meaning = "How long a batch stays open for more, while no caller waits."},
    {"VERBENA_MAX_ENQUEUED_BATCHES", INTEGER(max_enqueued_batches, 0, 0, 1000000),
     .meaning =
         "With this many full batches pending, a call that would add to them waits. 0: no limit."},

    {"VERBENA_TIMEOUT_MS", INTEGER(timeout_ms, 600000, 1, FOREVER_MS),
     .meaning = "An operation's deadline."},
    {"VERBENA_HEARTBEAT_TIMEOUT_MS", INTEGER(heartbeat_timeout_ms, 30000, 1, FOREVER_MS),
     .shared = true, .meaning = "The silence after which a rank is lost."},
    {"VERBENA_JOIN_TIMEOUT_MS", INTEGER(join_timeout_ms, 300000, 1, FOREVER_MS),
     .meaning = "How long vb_init waits for the other ranks, and how long a rank may take to "
                "prepare for a generation."},
    {"VERBENA_FINALIZE_TIMEOUT_MS", INTEGER(finalize_timeout_ms, 600000, 1, FOREVER_MS),
     .meaning = "How long vb_finalize waits for the other ranks."},
    {"VERBENA_THREADS", INTEGER(threads, 0, 0, THREADS_MAX),
     .meaning = "The most threads that copy and reduce for a rank, with the one that polls. 0: its "
                "share of the cores, up to 4 for each rail, and only while a caller waits."},
    {"VERBENA_SPIN_US", INTEGER(spin_us, 200, 0, 1000000000),
     .meaning = "How long a waiting thread spins before it sleeps."},
    {"VERBENA_POLL_ACTIVE_US", INTEGER(poll_active_us, 0, 0, INT32_MAX),
     .meaning = "The background thread's pause between polls while Work is pending. 0: none."},
    {"VERBENA_POLL_INACTIVE_MS", INTEGER(poll_inactive_ms, 0, 0, INT32_MAX),
     .meaning = "The background thread's longest sleep while no Work is pending. 0: it sleeps "
                "until it is woken."},
    {"VERBENA_PROGRESS_CPU", INTEGER(progress_cpu, -1, -1, 8191),
     .meaning = "The CPU of the background thread. -1: wherever the rank may run."},

    {"VERBENA_POOL_LIMIT", SIZE(pool_limit, 0, 0, INT64_C(1) << 50),
     .meaning = "The most that the pool may grow to. 0: what the host and the cgroup can give."},
    {"VERBENA_DEVICE_POOL_LIMIT", SIZE(device_pool_limit, 0, 0, INT64_C(1) << 50),
     .meaning = "The most that the device pool may grow to. 0: what the GPU can give."},
    {"VERBENA_POOL_FRACTION", FIELD(pool_fraction), SETTING_FRACTION,
     .meaning =
         "The pool's limit as a share of this rank's part of the host's or the cgroup's "
         "memory, and the device pool's as a share of the GPU's. 0: unset. A limit in bytes wins."},
    {"VERBENA_POOL_PREALLOCATE", SWITCH(pool_preallocate, 0),
     .meaning = "Take the pool's whole limit in vb_init. It needs a limit or a fraction."},
    {"VERBENA_POOL_RETAINED_BYTES", SIZE(pool_retained_bytes, 0, 0, INT64_C(1) << 50),
     .meaning = "A free releases wholly free regions until they add up to no more than this. 0: "
                "they stay until an allocation needs the room."},
    {"VERBENA_POOL_TIMESTAMPS", SWITCH(pool_timestamps, 0),
     .meaning =
         "A chunk freed while earlier Work is in flight is not reused until that Work ends."},
    {"VERBENA_POOL_FRAGMENTATION_FRACTION", FIELD(pool_fragmentation_fraction), SETTING_FRACTION,
     .meaning = "A free chunk is split if the rest would reach this share of the pool's limit. "
                "With 0, the threshold is 128 MiB."},
    {"VERBENA_POOL_WAIT_MS", INTEGER(pool_wait_ms, 10000, 0, FOREVER_MS),
     .meaning = "How long an allocation from a full pool waits for a free. 0: it fails at once."},
    {"VERBENA_REPORT_ALLOCATIONS", SWITCH(report_allocations, 0),
     .meaning = "The error of a full pool lists the largest live chunks."},
    {"VERBENA_MEMORY_DUMP", FIELD(memory_dump), SETTING_TEXT,
     .meaning =
         "A folder for `*.memory_dump.pb`, written when the pool is exhausted and at vb_finalize."},
    {"VERBENA_HUGE_PAGES", SWITCH(huge_pages, 1),
     .meaning = "Put the pool on huge pages where the host offers them."},
    {"VERBENA_KERNELS", FIELD(kernels), SETTING_TEXT,
     .meaning = "The set of reduction kernels: avx512, avx2, neon or portable. Unset: the best "
                "that the CPU has."},

    {"VERBENA_GPU_MAPPED", SWITCH(gpu_mapped, 1),
     .meaning =
         "Let ranks of one host read each other's GPU memory. 0: stage it through the host."},
    {"VERBENA_GPU_DIRECT", SWITCH(gpu_direct, 1),
     .meaning = "Let the NIC read and write GPU memory. 0: stage it through the host."},

    {"VERBENA_IB_HCA", FIELD(ib_hca), SETTING_FILTER,
     .meaning = "The RDMA devices and ports to choose from."},
    {"VERBENA_IB_GID_INDEX", INTEGER(ib_gid_index, -1, -1, UINT8_MAX),
     .meaning = "The entry of the port's GID table. -1: chosen from the table."},
    {"VERBENA_IB_TC", INTEGER(ib_tc, 0, 0, UINT8_MAX),
     .meaning = "The traffic class of RDMA packets."},
    {"VERBENA_IB_SL", INTEGER(ib_sl, 0, 0, 15), .meaning = "The service level of RDMA packets."},
    {"VERBENA_IB_TIMEOUT", INTEGER(ib_timeout, 20, 0, 31),
     .meaning = "The NIC resends after 4.096 microseconds times 2 to this power. 0: never."},
    {"VERBENA_IB_RETRY_CNT", INTEGER(ib_retry_count, 7, 0, 7),
     .meaning = "How often the NIC resends before it gives up."},
    {"VERBENA_IB_FAILOVER_MS", INTEGER(ib_failover_ms, 2000, 0, 3600000),
     .meaning = "How long a rail may be silent before a link leaves it. 0: no failover, so a "
                "rail that fails ends the running operations."},
    {"VERBENA_IB_PKEY", INTEGER(ib_pkey_index, 0, 0, INT16_MAX),
     .meaning = "The index in the port's table of partition keys."},
    {"VERBENA_IB_QPS_PER_CONNECTION", INTEGER(ib_qps_per_connection, 0, 0, 128),
     .meaning = "The queue pairs for writes to a peer on each rail, up to 32 on all rails "
                "together. 0: four "
                "on RoCE v2 from 100 Gb/s, and otherwise one."},
    {"VERBENA_IB_REG_CACHE", SWITCH(ib_reg_cache, 1),
     .meaning = "Register large buffers of ordinary memory, where that is safe. 0: stage them."},
    {"VERBENA_IB_KEEP_PINNED", SWITCH(ib_keep_pinned, 0),
     .meaning = "Without on-demand paging, keep ordinary memory pinned between operations. Only "
                "for programs that use neither MADV_GUARD_INSTALL nor SHM_REMAP on a former "
                "buffer."},
    {"VERBENA_IB_ECE", SWITCH(ib_ece, 1),
     .meaning = "Turn on the vendor's extensions that both NICs offer (enhanced connection "
                "establishment)."},
    {"VERBENA_IB_ADAPTIVE_ROUTING", INTEGER(ib_adaptive_routing, -1, -1, 1),
     .meaning = "1: send large payloads as plain writes, which switches may route adaptively. 0: "
                "do not. -1: do so on InfiniBand, and on RoCE with ECE."},
    {"VERBENA_SOCKET_IFNAME", FIELD(socket_ifname), SETTING_FILTER,
     .meaning = "The interfaces whose address a rank may offer its peers. Unset: the one by which "
                "it reaches the rendezvous server."},
    {"VERBENA_PORT_RANGE", FIELD(port_range), SETTING_PORTS,
     .meaning = "The TCP ports that a rank may listen on, apart from the endpoint's. Allow four "
                "for each rank of a host. Unset: any."},
    {"VERBENA_TCP_STRIPES", INTEGER(tcp_stripes, 0, 0, TCP_STRIPES_MAX),
     .meaning =
         "The TCP connections over which a rank sends a large message to a peer. 0: one, and "
         "more where they prove faster."},
    {"VERBENA_NUMA_AFFINITY", SWITCH(numa_affinity, 0),
     .meaning = "Bind the thread that calls vb_init, and so the threads started from it later, to "
                "the NUMA node of the rank's RDMA device."},
    {"VERBENA_TOPO_FILE", FIELD(topology_file), SETTING_TEXT,
     .meaning = "An hwloc XML file to use in place of this machine's topology."},

    {"VERBENA_STEP_STATS", FIELD(step_stats), SETTING_TEXT,
     .meaning = "A folder for `*.step_stats.pb`. Alone, it records operations."},
    {"VERBENA_STEP_STATS_LIMIT", SIZE(step_stats_limit, 0, 0, INT64_C(1) << 50),
     .meaning = "The most that all ranks together keep in that folder; they drop their oldest "
                "records. 0: no limit."},
    {"VERBENA_TRACE_LEVEL", CHOICE(trace_level, TRACE_NONE, trace_names), .aliases = trace_aliases,
     .meaning = "What to record: operations (software), transfers and NIC counters (hardware), or "
                "both with allocations (full). TensorFlow's names and numbers work too."},
    {"VERBENA_TIMELINE_STEP", INTEGER(timeline_step, 0, 0, INT32_MAX),
     .meaning = "Record only every Nth step. 0: all."},
    {"VERBENA_JOB_VERSION", INTEGER(job_version, 0, 0, INT64_MAX),
     .meaning = "A number that statistics carry beside the job's name."},

    {"VERBENA_MPI_SUMMARY", SWITCH(mpi_summary, 0),
     .meaning = "The MPI layer says at MPI_Finalize what it carried, what it passed on, and why."},
    {"VERBENA_MPI_CARRY_ALL", SWITCH(mpi_carry_all, 0),
     .meaning = "The MPI layer also carries the calls and sizes at which MPI is faster."},
    {"VERBENA_TORCH_DEFAULT", SWITCH(torch_default, 0),
     .meaning = "PyTorch uses Verbena wherever it would use Gloo."},
    {"VERBENA_TORCH_SEPARATE_GROUPS", SWITCH(torch_separate_groups, 0),
     .meaning = "Each of PyTorch's process groups is a job of its own, so that a failure ends only "
                "that group. Set it on all ranks."},

    {"VERBENA_LOG_PLACEMENT", SWITCH(log_placement, 0),
     .meaning = "Log each rank's NIC, NUMA node and transports."},
    {"VERBENA_DEBUG", CHOICE(debug, LOG_WARN, debug_names), .meaning = "How much to log."},
    {"VERBENA_DEBUG_FILE", FIELD(debug_file), SETTING_TEXT,
     .meaning = "A file to append the log to, where %h is the host's name and %p the process id. "
                "Unset: stderr."},
};

const size_t setting_count = COUNT_OF(setting_table);

const struct setting *setting_find(const char *variable)
{
    for (size_t i = 0; i < setting_count; i++)
        if (span_equals(span_of(variable), setting_table[i].variable))
            return &setting_table[i];
    return NULL;
}

#define VARIABLE_MAX 64

const struct setting *setting_suggest(const char *variable)
{
    size_t length = strlen(variable), prefix = strlen(SETTING_PREFIX);
    if (length > VARIABLE_MAX)
        return NULL;
    const struct setting *best = NULL;
    size_t own_letters = length > prefix ? length - prefix : 0;
    size_t best_distance = 2 + own_letters / 3; /* one more than a typo */
    for (size_t i = 0; i < setting_count; i++) {
        const char *known = setting_table[i].variable;
        /* A part of a name, such as VERBENA_CHUNK or TIMEOUT_MS, counts as one typo. */
        size_t distance = edit_distance(variable, known);
        if (own_letters >= 2 && strcasestr(known, variable))
            distance = MIN(distance, 1);
        if (distance < best_distance) {
            best = &setting_table[i];
            best_distance = distance;
        }
    }
    return best;
}
