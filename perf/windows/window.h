/* One-sided transfers, for the read and write benchmarks. They are built on the inner parts of the
 * shared-memory and verbs transports; TCP has none.
 *
 * A window exposes one range of the pool to a link's peer, which opens a window of the same length.
 * Transfers copy between the two while the other CPU does nothing. As with channels, nothing blocks
 * and everything runs under the transport's lock. Halting the transport leaves a window open: close
 * it before its range is reused, and before the transport is destroyed. */
#pragma once

#include "transport/transport.h"

enum transfer_kind {
    TRANSFER_READ,
    TRANSFER_WRITE,
    /* A write that counts in the peer's `announced` once it is all there. The peer must have seen
     * one before the next is started. */
    TRANSFER_ANNOUNCED_WRITE,
};

struct transfer {
    enum transfer_kind kind;
    size_t from, to; /* offsets in the two windows */
    size_t bytes;
};

struct window_spec {
    void *base;
    size_t bytes;
    unsigned depth;          /* the transfers that the caller would like to have unfinished */
    bool readable, writable; /* by the peer */
    bool watched;            /* the caller would like to see writes arrive by watching memory */
};

struct window {
    const struct window_ops *ops;
    unsigned depth;     /* the transfers that may be unfinished */
    uint64_t finished;  /* transfers, which end in order */
    uint64_t announced; /* writes of the peer's */
    /* The same at both ends: the last byte of a write of up to this length lands last. */
    size_t ordered_bytes;
};

struct window_ops {
    bool writes; /* all can read */
    /* Both ends open, swap endpoint info and connect. Neither starts a transfer until the other has
     * connected. While connecting gives VB_PENDING, try it again. */
    vb_status (*open)(struct link *link, const struct window_spec *spec, struct window **window,
                      struct endpoint_info *own);
    vb_status (*connect)(struct window *window, const struct endpoint_info *theirs);
    void (*start)(struct window *window, const struct transfer *transfer);
    /* Sends out what has been started, and brings the counts up to date. */
    vb_status (*advance)(struct window *window);
    /* When it returns, the peer no longer writes the range. */
    void (*close)(struct window *window);
};

extern const struct window_ops shm_windows, verbs_windows;

/* A verbs window's own queue pair, only for looking at. */
struct link *verbs_window_link(struct window *window);
