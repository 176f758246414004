/* Sends and receives with tags, on two channels to each partner.
 *
 * Letters are always read, whatever their tags. A small message is a letter with its payload, for
 * which the sender spends a credit; that bounds what the receiver holds. Any other is announced by
 * a letter, and accepted by one once a receive matches. A large one then moves as freight, in order
 * of acceptance, straight between the two buffers. A small one that was announced for want of a
 * credit sends its payload after, on acceptance or on the next credit. */
#pragma once

#include "engine/work.h"

struct partner;
struct pigeonhole;

struct mailbox {
    size_t tasks;                   /* pending Work, and letters that have not left */
    struct partner **partners;      /* by rank; NULL until first use */
    struct list active;             /* the partners that exist */
    struct pigeonhole *pigeonholes; /* NULL until first use */
    uint64_t last_message;
    bool hears_all; /* every rank is a partner */
};

static inline bool mail_busy(const struct mailbox *mailbox)
{
    return mailbox->tasks != 0;
}

void mail_init(struct mailbox *mailbox);
/* Before the group's channels close, and then at its end. */
void mail_close(vb_comm *comm);
void mail_free(vb_comm *comm);

/* Does all that can fail, so that mail_submit cannot. */
vb_status mail_admit(vb_comm *comm, const struct operation *operation);
void mail_submit(vb_comm *comm, vb_work *work);
bool mail_advance(vb_comm *comm);

/* Ends a send or receive. Its `problem`, if set, makes it a mismatch. */
void mail_end(vb_work *work);
