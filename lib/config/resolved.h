/* The value of every setting, once defaults, files, environment and API calls are combined. */
#pragma once

#include "base/util.h"
#include "verbena.h"

#define SETTING_TEXT_MAX 1024
#define WORLD_SIZE_MAX 65536
/* The largest VERBENA_CHUNK_BYTES. It asks for no pipelining: only longer messages are cut. */
#define CHUNK_MAX_BYTES (16 * MIB)
#define EAGER_BYTES_MAX MIB
#define THREADS_MAX 64
#define TCP_STRIPES_MAX 8
#define SETTING_PREFIX "VERBENA_"

/* Set when the application introduces the ranks. */
struct bootstrap {
    vb_allgather_fn allgather;
    vb_store_set_fn set;
    vb_store_get_fn get;
    void *context;
};

/* What a waiting caller polls besides, if `poll` is set. */
struct wait_hook {
    vb_poll_fn poll;
    void *context;
};

enum rdzv_backend { BACKEND_STATIC, BACKEND_C10D, BACKEND_ETCD, BACKEND_ETCD_V2 };
enum hosting { HOSTING_NO, HOSTING_YES, HOSTING_AUTO };
enum job_type { JOB_AUTO, JOB_ELASTIC, JOB_TASK, JOB_KUBEFLOW_TASK };
/* FULL has the bits of both the others. */
enum trace_level { TRACE_NONE, TRACE_SOFTWARE, TRACE_HARDWARE, TRACE_FULL };

/* What a node may have a rank for each of. */
enum rank_unit { UNIT_CORE, UNIT_GPU };
typedef vb_status count_units_fn(enum rank_unit unit, int *count);

/* Integers, choices and switches are all int64_t, so that one table can fill them. */
struct settings {
    /* In an elastic job, the rank is a hint for the order, or -1, and the size is max_ranks. */
    int64_t rank, world_size;
    char endpoints[SETTING_TEXT_MAX];   /* where ranks meet; empty in a group of one */
    char master_host[SETTING_TEXT_MAX]; /* as given; `endpoints` has the outcome */
    int64_t master_port;
    char store_host[SETTING_TEXT_MAX]; /* of the application's store */
    char local_host[SETTING_TEXT_MAX]; /* by which others reach this host */
    int64_t is_host;                   /* enum hosting */
    char job_id[SETTING_TEXT_MAX];
    char token[SETTING_TEXT_MAX];   /* never printed */
    char host_id[SETTING_TEXT_MAX]; /* ranks that differ in it count as on different hosts */

    char job_file[SETTING_TEXT_MAX], config_file[SETTING_TEXT_MAX];
    char run_options_file[SETTING_TEXT_MAX], batching_options_file[SETTING_TEXT_MAX];
    int64_t job_type; /* enum job_type */
    char task[SETTING_TEXT_MAX];

    int64_t rdzv_backend;                               /* enum rdzv_backend */
    int64_t min_replicas, max_replicas, nproc_per_node; /* 0: unset */
    int64_t min_nproc_per_node;                         /* 0: as nproc_per_node */
    int64_t max_restarts;                               /* -1: unset */
    int64_t last_call_ms;
    char etcd_cacert[SETTING_TEXT_MAX], etcd_cert[SETTING_TEXT_MAX], etcd_key[SETTING_TEXT_MAX];
    int64_t etcd_tls; /* also set by a CA or a certificate */
    char vitals[SETTING_TEXT_MAX], predecessor[SETTING_TEXT_MAX]; /* paths, from `verbena run` */

    /* These follow from the rest, and have no row in the table. */
    int64_t min_ranks, max_ranks; /* both 0 in a job without bounds */
    bool elastic;
    bool agent_store;    /* `endpoints` is the store of torchrun's agent */
    int64_t agent_round; /* how often that agent has restarted its ranks */
    int64_t store_rank;  /* which rank of a fixed group hosts the server; -1: another */
    int64_t node_rank;   /* for the launcher; -1: unset */

    int64_t transports; /* a bit for each enum transport_kind; 0: whichever work */
    int64_t algo;       /* vb_algo */
    int64_t deterministic;
    int64_t chunk_bytes; /* 0: chosen for the transports */
    int64_t eager_bytes;
    char ring_order[SETTING_TEXT_MAX];
    char tuning_file[SETTING_TEXT_MAX];
    uint64_t tuning_digest; /* of its contents; set by tuning_load_named */

    int64_t bf16_wire;
    int64_t max_batch_size, batch_timeout_us, max_enqueued_batches;

    int64_t timeout_ms, heartbeat_timeout_ms, join_timeout_ms, finalize_timeout_ms;
    int64_t threads;          /* the most that copy and reduce; 0 chooses */
    int64_t spin_us;          /* how long a waiting thread spins before it sleeps */
    int64_t poll_active_us;   /* the background thread's pause while Work is pending; 0: none */
    int64_t poll_inactive_ms; /* its longest sleep while none is; 0: until it is woken */
    int64_t progress_cpu;     /* for the background thread; -1: wherever the rank may run */

    int64_t pool_limit;        /* 0: what the host and the cgroup can give */
    double pool_fraction;      /* of this rank's part of the memory; 0: unset. pool_limit wins. */
    int64_t device_pool_limit; /* 0: by pool_fraction, or else what the GPU can give */
    int64_t pool_preallocate, pool_retained_bytes, pool_timestamps;
    double pool_fragmentation_fraction; /* 0: unset */
    int64_t pool_wait_ms;
    int64_t report_allocations;
    char memory_dump[SETTING_TEXT_MAX]; /* a folder */
    int64_t huge_pages;
    char kernels[SETTING_TEXT_MAX]; /* a kernel set's name; empty: the best that works */

    int64_t ib_reg_cache, ib_keep_pinned;
    int64_t ib_ece, ib_adaptive_routing; /* the latter is -1 if the fabric decides */
    int64_t gpu_mapped, gpu_direct;      /* whether those paths may be tried */

    char ib_hca[SETTING_TEXT_MAX];
    int64_t ib_gid_index;   /* -1: chosen from the table */
    int64_t ib_failover_ms; /* 0: a rail that fails ends the generation */
    int64_t ib_tc, ib_sl, ib_timeout, ib_retry_count, ib_pkey_index, ib_qps_per_connection;
    char socket_ifname[SETTING_TEXT_MAX];
    char port_range[SETTING_TEXT_MAX]; /* FIRST-LAST; empty: any */
    int64_t tcp_stripes;               /* 0 chooses */
    int64_t numa_affinity;
    char topology_file[SETTING_TEXT_MAX]; /* hwloc XML in place of this machine */

    char step_stats[SETTING_TEXT_MAX]; /* a folder */
    int64_t step_stats_limit;          /* on this job's files there; 0: none */
    int64_t trace_level;               /* enum trace_level */
    int64_t timeline_step;             /* 0: every step */
    int64_t job_version;

    int64_t torch_default, torch_separate_groups; /* only python/verbena acts on these */
    int64_t log_placement;
    int64_t debug; /* enum log_level */
    char debug_file[SETTING_TEXT_MAX];

    /* For the settings of these names: the variable that lent the value, or NULL. See borrowed.h.
     */
    struct {
        const char *transports, *socket_ifname, *ib_hca, *ib_gid_index, *ib_pkey_index;
    } borrowed;

    int64_t mpi_summary, mpi_carry_all; /* for the MPI layer */

    struct bootstrap bootstrap;
    struct wait_hook wait_hook;
};

static inline bool settings_use_etcd(const struct settings *settings)
{
    return settings->rdzv_backend == BACKEND_ETCD || settings->rdzv_backend == BACKEND_ETCD_V2;
}
