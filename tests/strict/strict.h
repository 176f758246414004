/* The strict device: a layer between the library and libibverbs, for the ranks of a job.
 *
 * Data still moves through Soft-RoCE. The layer shows the library another NIC, with the addresses
 * and limits of a profile, fails the rank on any breach of the verbs contract that Soft-RoCE would
 * forgive, and injects faults. */
#pragma once

#include <infiniband/verbs.h>
#include <setjmp.h>

#include "base/util.h"
#include "tests/support/job.h"

/* The device has two ports, and the first is down unless the profile has a spare. */
#define STRICT_PORT 2
#define SPARE_PORT 1
#define STRICT_GIDS 16
#define STRICT_VECTORS 3
/* The first entries of a larger table; the rest are empty. RoCE has only one. */
#define STRICT_PKEYS 4

/* For a JOB whose ranks plug their own devices in. */
#define ON_STRICT .networks = ON_VERBS, .joins_itself = true

struct gid_row {
    char address[48]; /* empty for a hole */
    bool v1;
};

/* The ways to register memory of the simulated GPU. */
enum gpu_way { WAY_DMABUF = 1 << 0, WAY_PEERMEM = 1 << 1 };

/* A limit of 0 is a generous one, except for the inline limit and the reads. */
struct profile {
    uint16_t lid; /* 0 for RoCE */
    bool grh_required;
    bool is_limited_member; /* of each partition */
    struct gid_row gids[STRICT_GIDS];
    enum ibv_mtu mtu;
    unsigned max_inline, max_qp_wr, max_cqe, max_sge, max_msg_sz;
    size_t max_mr_size;
    unsigned max_reads;
    enum ibv_transport_type transport;
    int max_qp;
    bool lacks_srqs;                 /* otherwise they have the limits of a queue pair */
    unsigned lanes[STRICT_PORT + 1]; /* of 50 Gb/s, by port: 1, 2, 4 or 8. With 0 it is slow. */
    uint32_t ece_options;            /* 0 if it has no ECE */

    /* A second rail, if it has an address. It is on a network of its own, which reaches only other
     * spares. Its LID is the other port's. */
    struct gid_row spare;
    bool spare_apart; /* it is the port of a second device, rxe1 */
    /* Or all ports are on one switch, or one cable joins a rank's spare to the next rank's other
     * port. */
    enum { SPARE_NETWORK, ONE_SWITCH, RING } cabling;
    /* As on RoCE, the step to RTR on a port that is silent blocks for so long, and then fails. */
    int resolve_ms;
    /* As on irdma with a short timeout, a probe that gets no answer ends in a fatal event. */
    bool gives_up_on_probes;

    size_t bar1_bytes; /* the most device memory that can be registered at once */
    /* The ways in which rxe0 and rxe1 register it without complaint, and then miss it. */
    unsigned misses_gpu[2];
};

/* What can fail. */
enum verb {
    VERB_GET_DEVICE_LIST,
    VERB_OPEN_DEVICE,
    VERB_QUERY_DEVICE,
    VERB_QUERY_PORT,
    VERB_QUERY_GID, /* of an entry that is no hole */
    VERB_QUERY_PKEY,
    VERB_ALLOC_PD,
    VERB_CREATE_CHANNEL,
    VERB_CREATE_CQ,
    VERB_REG_MR, /* of a dmabuf too */
    VERB_CREATE_SRQ,
    VERB_CREATE_QP,
    VERB_MODIFY_TO_INIT,
    VERB_SET_ECE,
    VERB_MODIFY_TO_RTR,
    VERB_MODIFY_TO_RTS,
    VERB_MODIFY_TO_ERROR,
    VERB_POST_RECV, /* the last request of the chain is refused */
    VERB_POST_SRQ_RECV,
    VERB_POST_SEND,
    VERB_POLL_CQ,
    VERB_REQ_NOTIFY_CQ,
    VERB_GET_CQ_EVENT,
    VERB_GET_ASYNC_EVENT,
    VERB_DESTROY_QP, /* these report the failure, and the object is gone all the same */
    VERB_DESTROY_SRQ,
    VERB_DEREG_MR,
    VERB_DESTROY_CQ,
    VERB_DESTROY_CHANNEL,
    VERB_DEALLOC_PD,
    VERB_CLOSE_DEVICE,
    VERB_SEND_COMPLETION, /* the error is an ibv_wc_status, and the queue pair breaks */
    VERB_RECV_COMPLETION,
    VERB_EVENT, /* at an ibv_post_send; the error is an ibv_event_type */
    VERB_COUNT
};

struct fault {
    enum verb verb;
    int error;
    unsigned first, times; /* occurrences, from 1 */
    bool loses_spare;      /* the spare's device reports its failure as the fault strikes */
};

/* What can be slow. */
enum slow_command {
    SLOW_REGISTRATION = 1 << 0,
    SLOW_CREATE_QP = 1 << 1,
    SLOW_MODIFY_QP = 1 << 2,
    SLOW_DESTROY_QP = 1 << 3,
    SLOW_QUEUE_PAIRS = SLOW_CREATE_QP | SLOW_MODIFY_QP | SLOW_DESTROY_QP,
};

/* The next `times` of those commands each block their caller, and no other thread. */
struct delay {
    unsigned commands;
    int milliseconds;
    unsigned times;
    size_t bytes_min; /* a shorter registration takes no time */
};

/* Gives this rank a fresh device. No peer may be using the last one. */
void strict_plug(int rank, const struct profile *profile);
/* Plugs it in, and joins the job. */
vb_comm *strict_join(int rank, struct profile profile);
/* Finalizes, and checks for leaks. */
void strict_leave(vb_comm *comm);
void strict_inject(struct fault fault);
void strict_delay(struct delay delay);
/* How many delays have begun, and how many have ended, since the last strict_delay. */
unsigned strict_delays_begun(void);
unsigned strict_delays_ended(void);
unsigned strict_occurrences(enum verb verb);
/* Whether a fault has struck on that rank. */
bool strict_struck(int rank);
/* An event of the port, or of its device. */
void strict_raise(enum ibv_event_type type, int port);
/* With the event. Only this end learns of it, and nothing passes in either direction. */
void strict_set_port(int port, bool up);
/* The same with no event, as behind a failed switch. */
void strict_set_silent(int port, bool silent);
/* The same for longer messages only, as with a wrong MTU. 0 lifts it. */
void strict_limit_path(int port, size_t bytes);
/* How many steps to RTR have blocked, and how many of those came within resolve_ms of the last. */
unsigned strict_blocks(void);
unsigned strict_blocks_in_a_row(void);
void strict_set_lid(uint16_t lid);
/* The bytes that this rank has written through the port, but for probes. */
uint64_t strict_written(int port);
/* Of those, the bytes in writes with an immediate value, which take a fixed route. */
uint64_t strict_written_with_immediate(void);
bool strict_is_registered(const void *address);
/* The device memory that this rank has registered now, in any of those ways. */
size_t strict_gpu_bytes(unsigned ways);

/* All that ibv_modify_qp has set on this rank's queue pair of that age, from 0. */
struct ibv_qp_attr strict_attributes(unsigned index);
unsigned strict_queue_pairs_connected(void);
unsigned strict_srqs_alive(void);
/* The bytes written through that queue pair, and the options that ibv_set_ece has given it. */
uint64_t strict_written_by(unsigned index);
uint32_t strict_ece_options(unsigned index);
/* A bit for each interrupt vector that a completion queue has had. */
unsigned strict_vectors_used(void);
/* No queue pair of this rank can be written through. */
void strict_check_fenced(void);
void strict_check_no_leaks(void);

/* For the layer's own tests: the next breach jumps here, in place of failing the rank. */
extern jmp_buf *strict_catcher;
extern char strict_breach_text[256];
