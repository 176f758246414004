/* Fortran's waits and tests, as calls of C's. */
#include <stdlib.h>

#include "errors.h"
#include "fortran.h"

#define ON_STACK 32
/* In both MPIs, and in all bindings, a status has the size of C's. */
#define STATUS_INTEGERS (sizeof(MPI_Status) / sizeof(MPI_Fint))

/* A call's requests and statuses, in C's form. */
struct converted {
    int count, status_count;
    MPI_Request *requests;
    MPI_Status *statuses; /* ignored if status_count is 0 */
    MPI_Request few_requests[ON_STACK];
    MPI_Status few_statuses[ON_STACK];
};

static bool is_ignored(const MPI_Fint *statuses)
{
#ifdef OPEN_MPI
    return statuses == MPI_F_STATUS_IGNORE || statuses == MPI_F_STATUSES_IGNORE;
#else
    return (const void *)statuses == MPI_F08_STATUS_IGNORE ||
           (const void *)statuses == MPI_F08_STATUSES_IGNORE;
#endif
}

static int convert(struct converted *c, int count, const MPI_Fint *requests, int status_count,
                   const MPI_Fint *statuses)
{
    c->count = count;
    c->status_count = is_ignored(statuses) ? 0 : status_count;
    c->requests = count > ON_STACK ? calloc(count, sizeof(MPI_Request)) : c->few_requests;
    c->statuses =
        c->status_count > ON_STACK ? calloc(status_count, sizeof(MPI_Status)) : c->few_statuses;
    if (!c->requests || !c->statuses) {
        c->count = c->status_count = 0;
        return error_raise(MPI_COMM_WORLD,
                           error_make(MPI_ERR_NO_MEM, "the heap has no room for the requests"));
    }
    for (int i = 0; i < count; i++)
        c->requests[i] = PMPI_Request_f2c(requests[i]);
    /* MPI may write only some of them. */
    for (int i = 0; i < c->status_count; i++)
        PMPI_Status_f2c(statuses + i * STATUS_INTEGERS, &c->statuses[i]);
    return MPI_SUCCESS;
}

/* `requests` is NULL if the call only reads them. */
static void convert_back(struct converted *c, MPI_Fint *requests, MPI_Fint *statuses)
{
    for (int i = 0; requests && i < c->count; i++)
        if (c->requests[i] == MPI_REQUEST_NULL)
            requests[i] = PMPI_Request_c2f(MPI_REQUEST_NULL);
    for (int i = 0; i < c->status_count; i++)
        PMPI_Status_c2f(&c->statuses[i], statuses + i * STATUS_INTEGERS);
    if (c->requests != c->few_requests)
        free(c->requests);
    if (c->statuses != c->few_statuses)
        free(c->statuses);
}

#define STATUS (c.status_count ? c.statuses : MPI_STATUS_IGNORE)
#define STATUSES (c.status_count ? c.statuses : MPI_STATUSES_IGNORE)

/* Makes a call on `c`, with that many of the subroutine's `requests` and `statuses`. A LOGICAL goes
 * to C as an int: Fortran compilers all take 1 for true. */
#define CALL(count, status_count, changed_requests, call)                                          \
    struct converted c;                                                                            \
    int code = convert(&c, count, requests, status_count, statuses) ?: (call);                     \
    convert_back(&c, changed_requests, statuses);                                                  \
    give_code(error, code)

/* Fortran counts from 1. */
static void shift_indices(MPI_Fint *indices, int count)
{
    for (int i = 0; i < count; i++)
        indices[i] += indices[i] != MPI_UNDEFINED;
}

SUBROUTINE(wait, MPI_Fint *requests, MPI_Fint *statuses)
{
    CALL(1, 1, requests, MPI_Wait(c.requests, STATUS));
}

SUBROUTINE(test, MPI_Fint *requests, MPI_Fint *flag, MPI_Fint *statuses)
{
    CALL(1, 1, requests, MPI_Test(c.requests, flag, STATUS));
}

SUBROUTINE(waitall, const MPI_Fint *count, MPI_Fint *requests, MPI_Fint *statuses)
{
    CALL(*count, *count, requests, MPI_Waitall(*count, c.requests, STATUSES));
}

SUBROUTINE(testall, const MPI_Fint *count, MPI_Fint *requests, MPI_Fint *flag, MPI_Fint *statuses)
{
    CALL(*count, *count, requests, MPI_Testall(*count, c.requests, flag, STATUSES));
}

SUBROUTINE(waitany, const MPI_Fint *count, MPI_Fint *requests, MPI_Fint *index, MPI_Fint *statuses)
{
    *index = MPI_UNDEFINED;
    CALL(*count, 1, requests, MPI_Waitany(*count, c.requests, index, STATUS));
    shift_indices(index, 1);
}

SUBROUTINE(testany, const MPI_Fint *count, MPI_Fint *requests, MPI_Fint *index, MPI_Fint *flag,
           MPI_Fint *statuses)
{
    *index = MPI_UNDEFINED;
    CALL(*count, 1, requests, MPI_Testany(*count, c.requests, index, flag, STATUS));
    shift_indices(index, 1);
}

SUBROUTINE(waitsome, const MPI_Fint *count, MPI_Fint *requests, MPI_Fint *outcount,
           MPI_Fint *indices, MPI_Fint *statuses)
{
    *outcount = 0;
    CALL(*count, *count, requests, MPI_Waitsome(*count, c.requests, outcount, indices, STATUSES));
    shift_indices(indices, *outcount);
}

SUBROUTINE(testsome, const MPI_Fint *count, MPI_Fint *requests, MPI_Fint *outcount,
           MPI_Fint *indices, MPI_Fint *statuses)
{
    *outcount = 0;
    CALL(*count, *count, requests, MPI_Testsome(*count, c.requests, outcount, indices, STATUSES));
    shift_indices(indices, *outcount);
}

SUBROUTINE(request_free, MPI_Fint *request)
{
    MPI_Request handle = PMPI_Request_f2c(*request);
    give_code(error, MPI_Request_free(&handle));
    if (handle == MPI_REQUEST_NULL)
        *request = PMPI_Request_c2f(handle);
}

SUBROUTINE(request_get_status, const MPI_Fint *requests, MPI_Fint *flag, MPI_Fint *statuses)
{
    CALL(1, 1, NULL, MPI_Request_get_status(c.requests[0], flag, STATUS));
}

#if HAS_GET_STATUS_OF_MANY
SUBROUTINE(request_get_status_all, const MPI_Fint *count, const MPI_Fint *requests, MPI_Fint *flag,
           MPI_Fint *statuses)
{
    CALL(*count, *count, NULL, MPI_Request_get_status_all(*count, c.requests, flag, STATUSES));
}

SUBROUTINE(request_get_status_any, const MPI_Fint *count, const MPI_Fint *requests, MPI_Fint *index,
           MPI_Fint *flag, MPI_Fint *statuses)
{
    *index = MPI_UNDEFINED;
    CALL(*count, 1, NULL, MPI_Request_get_status_any(*count, c.requests, index, flag, STATUS));
    shift_indices(index, 1);
}

SUBROUTINE(request_get_status_some, const MPI_Fint *count, const MPI_Fint *requests,
           MPI_Fint *outcount, MPI_Fint *indices, MPI_Fint *statuses)
{
    *outcount = 0;
    CALL(*count, *count, NULL,
         MPI_Request_get_status_some(*count, c.requests, outcount, indices, STATUSES));
    shift_indices(indices, *outcount);
}
#endif
