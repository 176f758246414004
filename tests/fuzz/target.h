/* The listening sockets of the test's own job, and calls to them. */
#pragma once

#include "session/session.h"
#include "tests/fuzz/garble.h"

#define TARGETS_MAX 4

enum target_kind { TARGET_RENDEZVOUS, TARGET_CONTROL, TARGET_LINKS };

struct target {
    struct address address;
    enum target_kind kind;
};

struct target_list {
    size_t count;
    struct target items[TARGETS_MAX];
};

/* All ranks call it. Gives a list for each, and teaches garble the members' member infos. */
const struct target_list *targets_share(vb_comm *comm);
/* Teaches garble what only a member knows. */
void targets_learn_secrets(vb_comm *comm);
/* The rendezvous server. Waits until it listens. */
struct target target_at_endpoint(void);

/* Gives a connected socket. */
int target_call(const struct target *target);
/* Calls, sends that, and waits until the other end has read it or hung up. */
void target_send(const struct target *target, const struct garble *input);
/* The same with a few messages or pieces of junk; an insider sends less junk. */
void target_pester(const struct target *target, bool is_insider);
