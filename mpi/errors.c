#include "errors.h"

#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <unistd.h>

#define TEXT_MAX 2048
#define LAUNCHER_PATIENCE_SECONDS 3

/* MPI has few codes to give, and never takes one back, so each class gets one. */
static struct error {
    int class, code;
    char text[TEXT_MAX]; /* in full, which MPI has no room for */
} errors[] = {{MPI_ERR_ARG}, {MPI_ERR_COUNT}, {MPI_ERR_NO_MEM}, {MPI_ERR_REQUEST}, {MPI_ERR_OTHER}};
static struct error *const last = &errors[sizeof errors / sizeof *errors - 1];

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static atomic_bool have_occurred, has_lost_rank;

int error_make(int class, const char *text)
{
    struct error *error = errors;
    while (error < last && error->class != class)
        error++;
    char shortened[MPI_MAX_ERROR_STRING];
    snprintf(shortened, sizeof shortened - 1, "verbena: %s", text);
    have_occurred = true;

    pthread_mutex_lock(&lock);
    if (!error->code)
        PMPI_Add_error_code(error->class, &error->code);
    int code = error->code;
    PMPI_Add_error_string(code, shortened);
    snprintf(error->text, sizeof error->text, "%s", text);
    pthread_mutex_unlock(&lock);
    return code;
}

int error_from_verbena(vb_status status)
{
    if (status == VB_ERR_PEER)
        has_lost_rank = true;
    return error_make(status == VB_ERR_INVALID ? MPI_ERR_ARG
                      : status == VB_ERR_NOMEM ? MPI_ERR_NO_MEM
                                               : MPI_ERR_OTHER,
                      vb_last_error());
}

static bool returns_errors(MPI_Comm comm)
{
    MPI_Errhandler handler;
    PMPI_Comm_get_errhandler(comm, &handler);
    bool returns = handler != MPI_ERRORS_ARE_FATAL;
#ifdef MPI_ERRORS_ABORT
    returns &= handler != MPI_ERRORS_ABORT;
#endif
    PMPI_Errhandler_free(&handler);
    return returns;
}

int error_raise(MPI_Comm comm, int code)
{
    /* MPI's last words cut the text short, or leave it out. */
    if (!returns_errors(comm)) {
        pthread_mutex_lock(&lock);
        for (const struct error *error = errors; error <= last; error++)
            if (error->code == code)
                error_print(error->text);
        pthread_mutex_unlock(&lock);
        /* The launcher is about to end the job with the lost rank's exit status. An abort that
         * came first would replace that with ours. */
        if (has_lost_rank)
            sleep(LAUNCHER_PATIENCE_SECONDS);
    }
    PMPI_Comm_call_errhandler(comm, code);
    return code;
}

bool errors_have_occurred(void)
{
    return have_occurred;
}

void error_print(const char *text)
{
    int rank;
    PMPI_Comm_rank(MPI_COMM_WORLD, &rank);
    fprintf(stderr, "verbena[%d]: %s\n", rank, text);
}
