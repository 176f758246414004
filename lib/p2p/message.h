/* The messages of the protocol in p2p.h. */
#pragma once

#include "transport/transport.h"

/* The limits that verbena.h states. Credits come back in batches, so a sender starts with one batch
 * more than the 256 messages that it is promised. */
#define EAGER_MESSAGES 256
#define CREDIT_BATCH 64
#define PENDING_SENDS_MAX 65536
/* A longer payload travels in several fragments. Only the first has the header. */
#define FRAGMENT_BYTES 1024

enum message_kind {
    MESSAGE_EAGER,
    MESSAGE_RTS,
    MESSAGE_CTS,
    MESSAGE_REJECT,  /* in place of a CTS: the message does not fit its receive */
    MESSAGE_PAYLOAD, /* of a small send that began with an RTS */
    MESSAGE_CREDITS,
};

struct message_header {
    uint64_t group;
    int64_t tag;
    uint64_t bytes;   /* of the send */
    uint64_t send_id; /* the sender's number for a send that began with an RTS */
    int32_t source;   /* the sender's rank in the group */
    uint16_t credits; /* that the message gives back */
    uint8_t kind;
    uint8_t dtype : 6;
    bool small : 1;  /* by the sender's VERBENA_EAGER_BYTES, which the receiver's need not equal */
    bool on_gpu : 1; /* RTS and CTS: either buffer is, as far as known, so pieces are larger */
};
_Static_assert(sizeof(struct message_header) + FRAGMENT_BYTES <= TRANSPORT_EAGER_BYTES,
               "a message never waits for its receive");

/* Those that follow the header. */
static inline size_t message_payload_bytes(const struct message_header *header)
{
    return header->kind == MESSAGE_EAGER || header->kind == MESSAGE_PAYLOAD ? header->bytes : 0;
}
