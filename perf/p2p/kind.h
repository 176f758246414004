/* What tells the point-to-point tests apart. */
#pragma once

#include <stdbool.h>

enum verb { VERB_WRITE, VERB_READ, VERB_SEND };

struct p2p_kind {
    enum verb verb;
    bool latency; /* or else bandwidth */
};
