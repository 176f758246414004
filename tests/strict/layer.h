/* What the files of the strict device share. They define libibverbs' functions, which the linker
 * then prefers for the library's calls. */
#pragma once

#include <dlfcn.h>
#include <errno.h>
#include <stdatomic.h>

#include "tests/strict/strict.h"

#define RANKS_MAX 8
#define QUEUE_PAIRS_MAX 32 /* alive at once; the places of the oldest are then used again */
#define REGIONS_MAX 512
#define QUEUE_MAX 256
#define SRQS_MAX 16
#define SGE_MAX 2
#define RXE_PORT 1

/* libibverbs' own function. It also exports an older ABI under most names. */
#define REAL(name, version) ((__typeof__(&(name)))dlvsym(RTLD_DEFAULT, #name, "IBVERBS_" version))

/* ---- What other ranks see ---- */

struct region {
    _Atomic uint32_t rkey; /* written last; 0 while the entry is free */
    uint32_t lkey;
    uint64_t start, bytes;
    unsigned access;
    const struct ibv_pd *pd;
};

/* Of a shared receive queue. A receive is used when a peer posts a message for it. */
struct shared_end {
    _Atomic uint32_t posted, used;
    _Atomic uint32_t least_bytes;
};

struct end {
    _Atomic uint32_t qp_num;
    _Atomic enum ibv_qp_state state; /* IBV_QPS_ERR once it is destroyed */
    struct ibv_qp_attr attributes;
    uint32_t ece_options;
    const struct ibv_pd *pd;
    _Atomic uint32_t receives_posted;
    uint32_t receive_bytes[QUEUE_MAX];
    int shared_end; /* an index, or -1 */
};

struct nic {
    struct profile profile;
    atomic_bool struck;
    atomic_bool cut[STRICT_PORT + 1], silent[STRICT_PORT + 1];
    _Atomic size_t longest_carried[STRICT_PORT + 1]; /* 0 for no limit */
    struct end ends[QUEUE_PAIRS_MAX];
    struct shared_end shared_ends[SRQS_MAX];
    struct region regions[REGIONS_MAX];
};

/* ---- This rank's own ---- */

struct posted {
    uint64_t wr_id;
    struct ibv_sge parts[SGE_MAX]; /* that the device may still use */
    const void *contents[SGE_MAX]; /* of a send's parts */
    int part_count;
    uint64_t checksum;
    bool reads;
};

/* Requests are numbered, and hold their entries until they are retired. */
struct queue {
    struct posted entries[QUEUE_MAX];
    uint32_t posted, retired;
};

/* Its receives complete in any order. A destroyed queue pair keeps those that it has taken. */
struct shared_queue {
    struct ibv_srq *srq; /* NULL once it is destroyed */
    struct shared_end *end;
    struct ibv_srq_attr limits;
    struct posted entries[QUEUE_MAX]; /* a free one has no part */
};

struct queue_pair {
    struct ibv_qp *qp; /* NULL once it is destroyed */
    struct end *end;
    struct ibv_qp_cap cap;
    bool signals_all;
    struct queue sends, receives;
    uint32_t signalled, receives_used; /* the latter are the peer's */
    bool flushes;                      /* no completion succeeds any more */
    uint64_t written;
    struct nic *peer_nic;
    struct end *peer;
    int their_port;
};

/* Soft-RoCE cannot reach a device. It gets a view of the memory, under the device's addresses. */
struct gpu_view {
    enum gpu_way way; /* 0 for host memory */
    char *contents;
    char *astray; /* what it gets in its place, if the NIC misses the GPU */
};

enum kind { KIND_LIST, KIND_CONTEXT, KIND_PD, KIND_CHANNEL, KIND_CQ, KIND_MR, KIND_SRQ, KIND_QP };

struct object {
    enum kind kind;
    const void *handle; /* NULL while the entry is free */
    const void *parents[4];
    unsigned events; /* not yet acknowledged */
    int real_async_fd, event_bell;
    bool second; /* a context of rxe1 */
};

struct layer {
    struct nic *nics, *nic;
    struct ibv_context_ops real_ops;
    struct queue_pair queue_pairs[QUEUE_PAIRS_MAX];
    unsigned queue_pair_count, queue_pairs_made;
    struct shared_queue shared_queues[SRQS_MAX];
    unsigned shared_queues_made;
    struct ibv_context *contexts[2]; /* the newest of rxe0 and of rxe1 */
    uint64_t written[STRICT_PORT + 1], written_with_immediate;
    unsigned vectors_used;
    unsigned blocks, blocks_in_a_row;
    int64_t unblocked_ms;
    struct gpu_view views[REGIONS_MAX]; /* one for each of nic->regions */
    bool dead; /* after IBV_EVENT_DEVICE_FATAL: commands fail, and nothing more completes */
};

extern struct layer layer;

/* layer.c */
bool layer_lock(void);
void layer_unlock(bool *held);
/* Sleeps for the command's delay, if it has one. Call it before taking the lock. */
void take_time(enum slow_command command, size_t bytes);
/* Holds the layer's lock to the end of the block. Everything below needs it. */
#define LOCKED __attribute__((cleanup(layer_unlock), unused)) bool held = layer_lock()

_Noreturn void breach(const char *format, ...) PRINTF_LIKE(1);
#define REQUIRE(condition, ...) ((condition) ? (void)0 : breach(__VA_ARGS__))

/* Counts an occurrence. If the fault strikes, errno holds its error. */
bool strikes(enum verb verb);
/* The same for a call that a dead device fails too. */
bool refuses(enum verb verb);
/* What a destroying call returns, given the real one's result. */
int released(enum verb verb, int result);

struct object *object_add(struct object object);
struct object *object_find(enum kind kind, const void *handle);
void object_remove(enum kind kind, const void *handle);

/* context.c */
/* The row, or NULL for a hole. */
const struct gid_row *profile_gid(const struct profile *profile, int port, unsigned index,
                                  union ibv_gid *gid);
/* Whether it is this device's and has an address, though it may have been cut. */
bool port_is_wired(struct ibv_context *context, int port);
union ibv_gid rxe_gid(struct ibv_context *context, uint8_t *index);

/* events.c */
void events_open(struct object *object, struct ibv_context *context);
void events_close(const struct object *object, struct ibv_context *context);
/* Around a real call that uses the context's descriptor: puts the real one in, and out again. */
void events_swap(struct ibv_context *context);
void events_forget(const struct ibv_qp *qp);
void events_raise(enum ibv_event_type type, int port);
void events_strike(enum ibv_event_type type, struct queue_pair *pair);

/* regions.c */
const struct region *region_of_part(const struct ibv_pd *pd, const struct ibv_sge *part);
/* Where the CPU can read what the NIC would. */
const void *region_contents(const struct region *region, uint64_t address);
bool is_on_gpu(uint64_t address);
const struct region *region_of_rkey(const struct nic *nic, uint32_t rkey);
bool region_holds(const struct region *region, uint64_t start, uint64_t bytes);

/* queue_pairs.c */
struct queue_pair *queue_pair_of(const struct ibv_qp *qp);
/* As the device does on an error. */
void queue_pair_break(struct queue_pair *pair);

/* shared_queues.c */
struct shared_queue *shared_queue_of(const struct ibv_srq *srq);

/* paths.c */
void path_check(struct queue_pair *pair, const struct ibv_qp_attr *attributes);
/* Whether a message of that length would be lost now. */
bool path_drops(const struct queue_pair *pair, uint64_t bytes);
/* Before a step to RTR, and without the lock. */
bool path_resolves(const struct ibv_qp *qp);

/* work.c */
int strict_post_send(struct ibv_qp *qp, struct ibv_send_wr *request, struct ibv_send_wr **refused);
int strict_post_recv(struct ibv_qp *qp, struct ibv_recv_wr *request, struct ibv_recv_wr **refused);
int strict_post_srq_recv(struct ibv_srq *srq, struct ibv_recv_wr *request,
                         struct ibv_recv_wr **refused);
int strict_poll_cq(struct ibv_cq *cq, int capacity, struct ibv_wc *completions);
/* Passes on the work that has been held back, if its path carries it now. */
void work_catch_up(void);
void work_forget(const struct queue_pair *pair);
bool work_uses_key(uint32_t lkey);

/* completion_queues.c */
int strict_req_notify_cq(struct ibv_cq *cq, int solicited_only);
