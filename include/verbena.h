/* Verbena: collectives on host and GPU memory, over RDMA, shared memory and TCP.
 *
 * Errors
 *   A call returns VB_OK or an error, and vb_last_error() gives the message. VB_ERR_INVALID leaves
 *   the group as it was. A lost rank, mismatched collectives, an operation's deadline and an abort
 *   end the generation on every rank and in every subgroup: pending and later operations fail with
 *   the root cause, and their outputs are undefined. A send or receive may also fail alone, as
 *   vb_send explains. Once a failed operation has returned, no peer writes its buffers.
 *
 * Threads
 *   - Any thread may make any call, even one with a stack of only 32 KiB. Calls on different groups
 *     may run at the same time.
 *   - All ranks of a group start its collectives in the same order, and they run in that order. So
 *     threads that share a group must order their collectives themselves. Sends and receives are
 *     independent of collectives.
 *   - vb_finalize must not overlap another call on the same handle, nor a call that releases a Work
 *     another call on the same Work.
 *   - After fork, the child shares the pool's memory, and its calls fail.
 */
#ifndef VERBENA_H
#define VERBENA_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#pragma GCC visibility push(default)

#define VB_VERSION "0.1.0"

typedef struct vb_config vb_config; /* settings for vb_init */
typedef struct vb_comm vb_comm;     /* a group of ranks */
typedef struct vb_pool vb_pool;     /* registered memory */
typedef struct vb_work vb_work;     /* an operation in flight */

typedef enum vb_status {
    VB_OK = 0,
    VB_ERR_INVALID = 1,  /* a bad argument or setting */
    VB_ERR_NOMEM = 2,    /* the pool, the host's memory or the memlock limit is exhausted */
    VB_ERR_TIMEOUT = 3,  /* a deadline passed */
    VB_ERR_PEER = 4,     /* a rank was lost, or cannot be reached */
    VB_ERR_EVICTED = 5,  /* the others gave this rank up for lost */
    VB_ERR_MISMATCH = 6, /* ranks disagree on a call or a setting */
    VB_ERR_ABORTED = 7,  /* a rank called vb_abort */
    VB_ERR_SYSTEM = 8,   /* the kernel or a device refused */
    VB_PENDING = 9       /* from vb_test and vb_wait_for only: the operation is still running */
} vb_status;

typedef enum vb_dtype {
    VB_I8 = 0,
    VB_U8 = 1,
    VB_I16 = 2,
    VB_I32 = 3,
    VB_U32 = 4,
    VB_I64 = 5,
    VB_U64 = 6,
    VB_F16 = 7,
    VB_BF16 = 8,
    VB_F32 = 9,
    VB_F64 = 10,
    VB_BOOL = 11 /* one byte; any value but 0 is true */
} vb_dtype;

/* Every rank gets the same bits. Integers wrap. VB_F16 and VB_BF16 accumulate in fp32 and round
 * once. NaN propagates through VB_MIN and VB_MAX, which order -0 below +0. */
typedef enum vb_op {
    VB_SUM = 0,  /* OR on VB_BOOL */
    VB_AVG = 1,  /* the sum divided by the group's size, towards 0 on integers; not on VB_BOOL */
    VB_PROD = 2, /* AND on VB_BOOL */
    VB_MIN = 3,
    VB_MAX = 4,
    VB_BAND = 5, /* the bitwise operations take integers and VB_BOOL */
    VB_BOR = 6,
    VB_BXOR = 7,
    VB_PREMUL_SUM = 8 /* floats only: the sum of each rank's input times its premul_factor */
} vb_op;

/* An operation that the algorithm does not cover stays on VB_ALGO_AUTO. */
typedef enum vb_algo {
    VB_ALGO_AUTO = 0,
    VB_ALGO_RING = 1,
    VB_ALGO_TREE = 2,
    VB_ALGO_DOUBLING = 3,
    VB_ALGO_DIRECT = 4,
    VB_ALGO_LOCAL = 5,
    VB_ALGO_HIERARCHICAL = 6
} vb_algo;

/* The running library's version, in the form of VB_VERSION. */
const char *vb_version(void);
/* After a call on this thread has failed: why, in full. The text holds until the next call. */
const char *vb_last_error(void);
/* The constant's name, such as "VB_ERR_PEER". */
const char *vb_status_name(vb_status status);
/* An element's bytes, or 0 for no type. */
size_t vb_dtype_size(vb_dtype dtype);

/* ---- Configuration ---- */

/* A config holds overrides: vb_init lays them over the defaults and the environment. */
vb_status vb_config_create(vb_config **config);
void vb_config_destroy(vb_config *config);
/* Sets what the environment variable of that name would, such as "VERBENA_TIMEOUT_MS" or "RANK". */
vb_status vb_config_set(vb_config *config, const char *name, const char *value);
/* The same, but it only replaces the default: the environment and the config files still win. */
vb_status vb_config_set_default(vb_config *config, const char *name, const char *value);

/* Keeps another library going while this one waits. A thread that blocks in an operation, or for
 * Work, calls `poll` every few microseconds, and once it sleeps at least every 0.5 ms. Only one
 * thread of the vb_init does so at a time. It is also called while vb_init, vb_finalize and the
 * calls that change the membership wait for the other ranks, once they have met; but not during a
 * vote, or a wait for a key. `poll` must not block. */
typedef void (*vb_poll_fn)(void *context);
vb_status vb_config_on_wait(vb_config *config, vb_poll_fn poll, void *context);

typedef enum vb_config_message {
    VB_CONFIG_JOB = 0,             /* Flyte's ElasticConfig, or either of its PyTorch tasks */
    VB_CONFIG_PROTO = 1,           /* tensorflow.ConfigProto */
    VB_CONFIG_RUN_OPTIONS = 2,     /* tensorflow.RunOptions */
    VB_CONFIG_BATCHING_OPTIONS = 3 /* tensorflow.BatchingOptions */
} vb_config_message;

typedef enum vb_encoding {
    VB_ENCODING_BINARY = 0,
    VB_ENCODING_JSON = 1,
    VB_ENCODING_TEXT = 2
} vb_encoding;

/* These set what the message's fields stand for, as vb_config_set would. After an error the config
 * is unchanged. A file's ending gives its encoding: .pb, .json, or .pbtxt or .txtpb. */
vb_status vb_config_load_file(vb_config *config, vb_config_message message, const char *path);
vb_status vb_config_load_bytes(vb_config *config, vb_config_message message, vb_encoding encoding,
                               const void *data, size_t bytes);

/* The application may introduce the ranks to each other, in place of a rendezvous server. Callbacks
 * run only inside vb_init, on its thread, and return 0 for success. */

/* Gathers `bytes` from every rank into `all`, in rank order. On a rank with a bad setting, vb_init
 * may fail without calling it; the application must then end the other ranks' wait. */
typedef int (*vb_allgather_fn)(void *context, const void *mine, void *all, size_t bytes);
vb_status vb_config_use_allgather(vb_config *config, int rank, int size, vb_allgather_fn allgather,
                                  void *context);

/* `get` waits up to timeout_ms for the key, stores the value's length in *bytes, and copies as much
 * as fits in `capacity`. Each vb_init on one store needs a VERBENA_JOB_ID of its own. */
typedef int (*vb_store_set_fn)(void *context, const char *key, const void *value, size_t bytes);
typedef int (*vb_store_get_fn)(void *context, const char *key, void *value, size_t capacity,
                               size_t *bytes, int64_t timeout_ms);
vb_status vb_config_use_store(vb_config *config, int rank, int size, vb_store_set_fn set,
                              vb_store_get_fn get, void *context);

/* ---- Groups ---- */

/* Joins the job, and returns when all ranks have. A rank that comes late to an elastic job waits
 * here until it is taken in. A NULL config means the environment alone. */
vb_status vb_init(const vb_config *config, vb_comm **comm);

/* Waits for the group's pending Work, and releases the handle even if the call fails. A posted
 * receive fails once its peer has finalized too, or by vb_cancel. The last handle of a vb_init
 * also waits for the other ranks to finalize, unless the generation has failed; it returns that
 * failure only if no other call has. It then frees the pool's memory, unless vb_pool_acquire holds
 * it.
 *
 * A rank that exits without finalizing the handle from vb_init counts as lost. If it leaves only
 * subgroups open, with no Work pending, it waits for the other ranks in exit(). */
vb_status vb_finalize(vb_comm *comm);

/* Collective. Ranks of one colour form a subgroup, ordered by key and then by rank, which shares
 * the pool and the links. A rank whose colour is VB_NO_COLOR gets NULL. */
#define VB_NO_COLOR (-1)
vb_status vb_split(vb_comm *comm, int color, int key, vb_comm **subgroup);

/* A subgroup of those ranks of `comm`, in that order. Only they call this, and it waits for nobody.
 * They all pass the same tag, which they may use again once they have finalized that subgroup. */
vb_status vb_subgroup(vb_comm *comm, const int *ranks, int count, uint64_t tag, vb_comm **subgroup);

/* Ends the generation on every rank with VB_ERR_ABORTED. The reason may be NULL. On a subgroup
 * whose generation has ended, it does nothing. */
vb_status vb_abort(vb_comm *comm, const char *reason);

/* These give -1 for a NULL handle. */
int vb_rank(const vb_comm *comm);
int vb_size(const vb_comm *comm);
int vb_local_rank(const vb_comm *comm); /* among the group's ranks on this host */
int vb_local_size(const vb_comm *comm);
/* The job's present generation, from 0, also on a subgroup of an earlier one. */
int64_t vb_generation(const vb_comm *comm);
/* The value that vb_init took for that variable, as `verbena config` spells it. VB_ERR_INVALID if
 * it does not fit in `capacity` with its final 0. */
vb_status vb_get_setting(const vb_comm *comm, const char *name, char *value, size_t capacity);

/* Structs that start with `size` can grow: set it to the struct's sizeof before the call. */
typedef struct vb_member {
    size_t size;
    uint64_t id;           /* the same in every group, for the life of the member */
    const char *host;      /* valid until the last vb_finalize of this vb_init */
    const char *transport; /* how this rank reaches it: "shm", "verbs", "tcp" or "self" */
    int64_t pid;
    int previous_rank; /* in the job, before the last change of members; a joiner has VB_NEWCOMER */
} vb_member;
#define VB_NEWCOMER (-1)
vb_status vb_get_member(const vb_comm *comm, int rank, vb_member *member);

/* ---- Changing the members ----
 * These take the handle that vb_init gave, and must not overlap another call on it. In a new
 * generation the survivors keep their order, and joiners follow them. The pool, its allocations
 * and registered ranges stay as they are. Work that was pending has failed, and its outputs are
 * undefined. Subgroups are gone: finalize their handles, and make new ones.
 *
 * Survivors may differ by one training step, and a joiner has no state. So after each change, let
 * the rank with the highest step broadcast the step and the state. */

/* After a failure: forms the next generation from the ranks that call this. It waits for those that
 * are alive, and takes in joiners only if the group would be below its minimum. VB_ERR_EVICTED
 * means that the others have gone on without this rank. If nothing has failed, it first ends the
 * generation as vb_abort does. */
vb_status vb_reform(vb_comm *comm);

/* Collective, between steps: takes in the ranks that wait in vb_init, up to the maximum, and lets
 * go of those that call vb_leave. *joined, if given, is the same on every rank. If nobody comes or
 * goes, the generation stays, and the call costs about a barrier. After an error, call vb_reform.
 */
vb_status vb_admit(vb_comm *comm, int *joined);

/* In place of vb_admit: leaves the job, which counts as no failure. Then call vb_finalize. */
vb_status vb_leave(vb_comm *comm);

/* In an elastic job under `verbena run`: whether this node's launcher has got SIGTERM. A program
 * that has ever asked is trusted to act on it, as by saving its state and calling vb_leave, and is
 * spared the signal for a while. Any other leaves in its next vb_admit, which then does not return,
 * unless it has a handler for SIGTERM. This call is local and cheap, and may overlap others.
 */
int vb_should_leave(const vb_comm *comm);

/* The members that went in the last change, in their old order. Their transport is "". */
int vb_lost_count(const vb_comm *comm);
vb_status vb_get_lost(const vb_comm *comm, int index, vb_member *member);
/* The failures that the job has carried on from; VERBENA_MAX_RESTARTS limits them. */
int vb_restarts(const vb_comm *comm);

/* ---- Keys and values ----
 *
 * The members of a generation share a store for small things, such as the addresses that another
 * library needs to start. Rank 0 keeps it, and each generation starts with an empty one.
 *
 * These calls take the handle that vb_init gave. They are not collective, and any thread may make
 * them at any time. Each takes effect at one moment before it returns. VB_PENDING means that the
 * key is not set. That and VB_ERR_INVALID harm nothing, but the generation's failure fails them. A
 * value that they give has an extra 0 at its end; release it with free(). Any output may be NULL.
 */

#define VB_KV_KEY_MAX 4096
#define VB_KV_VALUE_MAX 1048576

/* Gives the key that value, in place of any other. */
vb_status vb_kv_set(vb_comm *comm, const char *key, const void *value, size_t bytes);
/* Gives the key's value. It waits up to timeout_ms for that to be set, and with 0 not at all. */
vb_status vb_kv_get(vb_comm *comm, const char *key, int64_t timeout_ms, void **value,
                    size_t *bytes);
/* Adds to a value that is a number in decimal. A key that is not set counts as 0. */
vb_status vb_kv_add(vb_comm *comm, const char *key, int64_t amount, int64_t *sum);
/* Sets the key if its value is the expected one, and gives the value that it has afterwards. A key
 * that is not set counts as empty. */
vb_status vb_kv_compare_set(vb_comm *comm, const char *key, const void *expected,
                            size_t expected_bytes, const void *value, size_t bytes, void **outcome,
                            size_t *outcome_bytes);
/* Takes the key's value away. */
vb_status vb_kv_delete(vb_comm *comm, const char *key);

/* ---- Statistics ---- */

/* Marks a step of this rank, for all groups that share the links. Steps do not nest, and the calls
 * are not collective. Operations in a step are recorded if VERBENA_STEP_STATS or
 * VERBENA_TRACE_LEVEL asks, and allocations carry the step's number. */
vb_status vb_step_begin(vb_comm *comm, uint64_t step);
vb_status vb_step_end(vb_comm *comm);

/* Names the group in this rank's step statistics and in `verbena status`, from now on. Groups of
 * one name are summed up together, so give all tensor-parallel groups the same. The call is local.
 * The first 63 bytes are kept, and NULL takes the name away. */
vb_status vb_set_group_name(vb_comm *comm, const char *name);

typedef enum vb_stats_message {
    VB_STATS_STEP_STATS = 0,  /* tensorflow.StepStats */
    VB_STATS_RUN_METADATA = 1 /* tensorflow.RunMetadata */
} vb_stats_message;

/* The last recorded step that has ended, serialized. Release *data with free(). */
vb_status vb_get_step_stats(vb_comm *comm, vb_stats_message message, void **data, size_t *bytes);

/* Totals for this rank since vb_init, over all groups that share the links. */
typedef struct vb_counters {
    size_t size;
    uint64_t operations; /* finished without error */
    uint64_t batches;    /* fused batches of those */
    uint64_t shm_bytes;  /* payload sent, by transport */
    uint64_t verbs_bytes;
    uint64_t tcp_bytes;
    uint64_t staged_bytes;     /* payload copied through a slot or a bounce buffer */
    uint64_t registrations;    /* ranges registered with the device */
    uint64_t heap_allocations; /* by the library, in the whole process */
    uint64_t work_requests;    /* posted to send queues */
    uint64_t doorbells;        /* calls that posted them */
    uint64_t completions;      /* polled from the device */
    uint64_t sleeps;           /* times that a waiting thread blocked */
    uint64_t links;            /* peers connected */
    uint64_t pool_bytes;       /* the size of the pool's regions, now */
    uint64_t pool_bytes_in_use;
    uint64_t scratch_bytes; /* the size of the library's own regions, now */
    /* Payload sent from GPU memory, by path. It also counts under its transport. */
    uint64_t device_mapped_bytes;
    uint64_t device_direct_bytes;
    uint64_t device_staged_bytes;
    uint64_t device_pool_bytes; /* these three are as those of the host */
    uint64_t device_pool_bytes_in_use;
    uint64_t device_scratch_bytes;
} vb_counters;
vb_status vb_get_counters(vb_comm *comm, vb_counters *counters);

typedef enum vb_rail_state {
    VB_RAIL_UP,
    VB_RAIL_AVOIDED, /* the port is up, but has failed to reach some peer, and is left out for it */
    VB_RAIL_DOWN,
} vb_rail_state;

/* An RDMA port that this rank uses. The totals are since vb_init. */
typedef struct vb_rail {
    size_t size;
    char name[80]; /* such as "mlx5_0:1" */
    vb_rail_state state;
    uint64_t sent_bytes; /* payload, with what was sent again after a failure */
    uint64_t failures;   /* times that it went down, or stopped reaching its peers */
} vb_rail;
/* 0 if the rank uses no RDMA. */
int vb_rail_count(const vb_comm *comm);
vb_status vb_get_rail(vb_comm *comm, int index, vb_rail *rail);

/* ---- Memory ----
 * Operations take any host or GPU memory at any alignment. Pool memory moves without a copy on
 * shared memory and verbs, and registered memory does on verbs. So do large buffers of ordinary
 * memory, where the host lets the library register them safely. */

/* Pool memory, aligned to 256 bytes and not cleared. 0 bytes give NULL, which vb_free accepts. */
vb_status vb_alloc(vb_comm *comm, size_t bytes, void **ptr);
vb_status vb_free(vb_comm *comm, void *ptr);
/* Pins the caller's own writable memory, on the host or the GPU. Deregister it, by the same
 * pointer, before unmapping or freeing it. */
vb_status vb_register(vb_comm *comm, void *ptr, size_t bytes);
vb_status vb_deregister(vb_comm *comm, void *ptr);

/* As vb_alloc, with a name for memory dumps and errors. The first 63 bytes are kept. */
vb_status vb_alloc_named(vb_comm *comm, size_t bytes, const char *name, void **ptr);
/* The pool as a serialized tensorflow.MemoryDump. Release *data with free(). */
vb_status vb_get_memory_dump(vb_comm *comm, void **data, size_t *bytes);
/* Writes that to the file, or with NULL to a new one in the folder VERBENA_MEMORY_DUMP. There, a
 * rank that has used a GPU also writes one of its device pool. */
vb_status vb_dump_memory(vb_comm *comm, const char *path);

/* From the pool of the calling thread's current CUDA device. Release it with vb_free once no kernel
 * uses it any more. A rank uses one GPU: the first that it allocates on, or passes a buffer
 * of. */
vb_status vb_alloc_device(vb_comm *comm, size_t bytes, void **ptr);
vb_status vb_alloc_device_named(vb_comm *comm, size_t bytes, const char *name, void **ptr);
/* As vb_get_memory_dump, for that pool. VB_ERR_INVALID if this rank has not used a GPU. */
vb_status vb_get_device_memory_dump(vb_comm *comm, void **data, size_t *bytes);

/* A counted handle on the pool, which keeps its memory valid after vb_finalize. */
vb_status vb_pool_acquire(vb_comm *comm, vb_pool **pool);
void vb_pool_release(vb_pool *pool);
vb_status vb_pool_alloc(vb_pool *pool, size_t bytes, void **ptr);
vb_status vb_pool_alloc_named(vb_pool *pool, size_t bytes, const char *name, void **ptr);
vb_status vb_pool_free(vb_pool *pool, void *ptr);

/* ---- Operations ----
 * Each ends in (opts, work). NULL opts mean the defaults. With NULL work the call blocks; otherwise
 * it returns at once, the operation advances in the background, and its buffers are the library's
 * until it ends. Options and arrays of counts or pointers are copied at the call.
 *
 * A count is in elements, and per rank where a buffer holds one block for each rank. In place means
 * in == out for buffers of one size, or else that the smaller is this rank's block of the larger;
 * any other overlap is an error. A buffer of no elements may be NULL. A buffer that only the root
 * uses may be NULL on the other ranks.
 *
 * A buffer may be in GPU memory, whatever the other ranks pass; those of one list must be all on
 * the host or all on the GPU, and arrays of counts or pointers on the host. The operation then
 * starts once opts.stream has run all that was on it at the call, and when it ends, any stream may
 * use its output. Waiting blocks the host's thread, so an operation cannot be captured in a CUDA
 * graph. */

typedef struct vb_received {
    int source;
    size_t count;
} vb_received;

typedef struct vb_opts {
    size_t size;
    const char *name;      /* shown in errors; the first 63 bytes are kept */
    int64_t timeout_ms;    /* from the call; 0 means VERBENA_TIMEOUT_MS */
    double premul_factor;  /* for VB_PREMUL_SUM; it may differ between ranks */
    vb_received *received; /* where vb_recv reports what came, by the time that it ends */
    vb_algo algo;          /* VB_ALGO_AUTO means VERBENA_ALGO */
    void
        *stream; /* the CUstream or cudaStream_t that produces the input; NULL is the default one */
} vb_opts;

/* vb_opts opts = VB_OPTS_INIT; */
#define VB_OPTS_INIT                                                                               \
    {                                                                                              \
        sizeof(vb_opts), NULL, 0, 1.0, NULL, VB_ALGO_AUTO, NULL                                    \
    }

vb_status vb_allreduce(vb_comm *comm, const void *in, void *out, size_t count, vb_dtype dtype,
                       vb_op op, const vb_opts *opts, vb_work **work);
vb_status vb_reduce(vb_comm *comm, const void *in, void *out, size_t count, vb_dtype dtype,
                    vb_op op, int root, const vb_opts *opts, vb_work **work);
vb_status vb_reduce_scatter(vb_comm *comm, const void *in, void *out, size_t count, vb_dtype dtype,
                            vb_op op, const vb_opts *opts, vb_work **work);
vb_status vb_broadcast(vb_comm *comm, void *buf, size_t count, vb_dtype dtype, int root,
                       const vb_opts *opts, vb_work **work);
vb_status vb_allgather(vb_comm *comm, const void *in, void *out, size_t count, vb_dtype dtype,
                       const vb_opts *opts, vb_work **work);
vb_status vb_gather(vb_comm *comm, const void *in, void *out, size_t count, vb_dtype dtype,
                    int root, const vb_opts *opts, vb_work **work);
vb_status vb_scatter(vb_comm *comm, const void *in, void *out, size_t count, vb_dtype dtype,
                     int root, const vb_opts *opts, vb_work **work);
vb_status vb_alltoall(vb_comm *comm, const void *in, void *out, size_t count, vb_dtype dtype,
                      const vb_opts *opts, vb_work **work);
vb_status vb_barrier(vb_comm *comm, const vb_opts *opts, vb_work **work);

/* Uneven forms. Rank r's block has counts[r] elements, and blocks lie end to end. Every rank passes
 * the same counts, except to vb_alltoallv, where in_counts[r] here must equal out_counts[this rank]
 * on rank r; in place, its two arrays must be equal. */
vb_status vb_allgatherv(vb_comm *comm, const void *in, void *out, const size_t *counts,
                        vb_dtype dtype, const vb_opts *opts, vb_work **work);
vb_status vb_reduce_scatterv(vb_comm *comm, const void *in, void *out, const size_t *counts,
                             vb_dtype dtype, vb_op op, const vb_opts *opts, vb_work **work);
vb_status vb_gatherv(vb_comm *comm, const void *in, void *out, const size_t *counts, vb_dtype dtype,
                     int root, const vb_opts *opts, vb_work **work);
vb_status vb_scatterv(vb_comm *comm, const void *in, void *out, const size_t *counts,
                      vb_dtype dtype, int root, const vb_opts *opts, vb_work **work);
vb_status vb_alltoallv(vb_comm *comm, const void *in, const size_t *in_counts, void *out,
                       const size_t *out_counts, vb_dtype dtype, const vb_opts *opts,
                       vb_work **work);

/* The uneven forms with one buffer for each rank's block. Nothing is packed, and a rank may use
 * these where another uses the forms above. */
vb_status vb_allgather_list(vb_comm *comm, const void *in, void *const *outs, const size_t *counts,
                            vb_dtype dtype, const vb_opts *opts, vb_work **work);
vb_status vb_reduce_scatter_list(vb_comm *comm, const void *const *ins, void *out,
                                 const size_t *counts, vb_dtype dtype, vb_op op,
                                 const vb_opts *opts, vb_work **work);
vb_status vb_gather_list(vb_comm *comm, const void *in, void *const *outs, const size_t *counts,
                         vb_dtype dtype, int root, const vb_opts *opts, vb_work **work);
vb_status vb_scatter_list(vb_comm *comm, const void *const *ins, void *out, const size_t *counts,
                          vb_dtype dtype, int root, const vb_opts *opts, vb_work **work);
vb_status vb_alltoall_list(vb_comm *comm, const void *const *ins, const size_t *in_counts,
                           void *const *outs, const size_t *out_counts, vb_dtype dtype,
                           const vb_opts *opts, vb_work **work);

/* One allreduce over `buffers` buffers, as if they lay end to end. Each may be in place. */
vb_status vb_allreduce_list(vb_comm *comm, const void *const *ins, void *const *outs,
                            const size_t *counts, size_t buffers, vb_dtype dtype, vb_op op,
                            const vb_opts *opts, vb_work **work);

/* Messages match on the tag: in order within a tag, in any order across tags. The peer may be this
 * rank. A receive's count is its capacity. A message that is longer, or of another type, is dropped
 * and fails the receive with VB_ERR_MISMATCH, which does not end the generation.
 *
 * A send of up to this rank's VERBENA_EAGER_BYTES, by default 1 KiB, ends without waiting for its
 * receive, while fewer than 256 such messages lie unreceived at that peer. Any other send ends once
 * it is received; 65,536 of those may be pending for each peer.
 *
 * A send or receive that waits for a peer which has finalized the group fails with VB_ERR_MISMATCH,
 * and the generation goes on. Single-threaded ranks whose sends and receives wait for each other in
 * a cycle get VB_ERR_MISMATCH too, which ends the generation. */
#define VB_ANY_SOURCE (-1)
vb_status vb_send(vb_comm *comm, const void *buf, size_t count, vb_dtype dtype, int peer,
                  int64_t tag, const vb_opts *opts, vb_work **work);
vb_status vb_recv(vb_comm *comm, void *buf, size_t count, vb_dtype dtype, int peer, int64_t tag,
                  const vb_opts *opts, vb_work **work);

/* A send and a receive at once, so that ranks may all send first at any size. It always blocks,
 * until both have ended, and returns the receive's error if both fail. The buffers must not
 * overlap. A half whose peer is VB_NO_PEER is left out, as at the edge of a grid. */
#define VB_NO_PEER (-2)
vb_status vb_sendrecv(vb_comm *comm, const void *in, size_t in_count, vb_dtype in_dtype, int to,
                      int64_t send_tag, void *out, size_t out_count, vb_dtype out_dtype, int from,
                      int64_t recv_tag, const vb_opts *opts);

/* ---- Work ----
 * Every Work is released once, by vb_wait, vb_wait_all, vb_wait_any or vb_work_release, before or
 * after vb_finalize. The calls that return an operation's error also make it this thread's last
 * error. */

/* Waits for the operation, releases the Work, and returns the result. */
vb_status vb_wait(vb_work *work);
/* Waits for every operation, also after one has failed, releases each Work and sets its entry to
 * NULL. It returns the first error in the array's order. NULL entries are passed over. */
vb_status vb_wait_all(vb_work **works, size_t count);
/* Waits for one of the operations, which must belong to one vb_init. It releases that Work, sets
 * its entry to NULL and *index to its place, and returns its result. Of several that have ended, it
 * takes the one that started first. *index is `count` if all entries are NULL, or the call is
 * refused. */
vb_status vb_wait_any(vb_work **works, size_t count, size_t *index);
/* The result, or VB_PENDING after timeout_ms, which harms nothing. The Work stays valid. */
vb_status vb_wait_for(vb_work *work, int64_t timeout_ms);
/* Advances the pending operations as far as it can without waiting, but runs no callback. Then
 * gives the result, or VB_PENDING. The Work stays valid. */
vb_status vb_test(vb_work *work);
/* Moves the operation's deadline to timeout_ms from now, which must be positive. For a collective,
 * that time also starts again as the collectives before it end, so only a queue that stands still
 * times out. It does nothing to an operation that has ended. */
vb_status vb_set_timeout(vb_work *work, int64_t timeout_ms);
/* Fails a receive that waits for its message, with VB_ERR_MISMATCH and the reason, which may be
 * NULL. The group goes on, and a later receive may take the message. Any other operation is left
 * alone. VB_OK means that the operation has ended, now or earlier, and VB_PENDING that it goes on.
 * The Work stays valid: wait for it to learn its result. */
vb_status vb_cancel(vb_work *work, const char *reason);
/* Gives up the handle. The operation goes on, and its callback still runs. */
void vb_work_release(vb_work *work);

/* Has the callback run once when the operation ends. If it has ended already, the callback runs
 * inside this call. Otherwise it runs on any thread that is inside the library, before a wait for
 * this Work returns. A Work takes one callback. It may read vb_last_error, start asynchronous
 * operations and release Work; a call that would block fails there, and releases nothing. No
 * operation of any group advances while it runs, so keep it short. */
typedef void (*vb_callback)(vb_status status, void *context);
vb_status vb_on_done(vb_work *work, vb_callback callback, void *context);

#pragma GCC visibility pop

#ifdef __cplusplus
}
#endif

#endif
