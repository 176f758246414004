/* What VERBENA_MPI_SUMMARY prints. */
#pragma once

#include "policy.h"

enum outcome {
    CARRIED,
    MPI_IS_FASTER,
    NO_SUCH_REDUCTION,
    FOREIGN_COMMUNICATOR,
    NO_DATA,
    BAD_ARGUMENT,
    OUTCOME_COUNT
};

void summary_count(enum collective kind, bool is_nonblocking, enum outcome outcome);
/* Collective, over MPI. Rank 0 prints the totals of all ranks. */
void summary_print(void);
