/* The text of a failure, shared by all the Work that it ended. A Work may be waited for long after
 * its generation, so the text is counted. The engine's lock guards the count. */
#pragma once

#include <stdlib.h>

#include "base/error.h"
#include "base/heap.h"

struct cause {
    size_t holders;
    char text[ERROR_TEXT_MAX];
};

/* With one holder and no text; NULL if memory has run out. */
static inline struct cause *cause_create(void)
{
    struct cause *cause = heap_calloc(1, sizeof *cause);
    if (cause)
        cause->holders = 1;
    return cause;
}

static inline struct cause *cause_retain(struct cause *cause)
{
    cause->holders++;
    return cause;
}

/* Sets the pointer to NULL; does nothing if it is. */
static inline void cause_release(struct cause **cause)
{
    if (*cause && --(*cause)->holders == 0)
        free(*cause);
    *cause = NULL;
}
