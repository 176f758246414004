/* What must hold under the layer, and a random test would not show. */
#pragma once

#include <mpi.h>
#include <stdbool.h>
#include <stddef.h>

#define COUNT_OF(array) (sizeof(array) / sizeof *(array))
#define CHECK(condition) ((condition) ? (void)0 : fail(__FILE__, __LINE__, #condition))
#define WORLD MPI_COMM_WORLD
#define MANY (1 << 18)

/* main.c */
extern int rank, size, many[MANY];
_Noreturn void fail(const char *file, int line, const char *condition);
/* It returns only once the peer's MPI has answered. */
void tell(int peer);
void hear(int peer);
void fill_many(void);

/* progress.c */
void check_progress(void);
void check_barrier(void);
void check_queue(void);

/* threads.c */
void check_threads(void);

/* communicators.c */
void check_communicators(void);
void check_session(void);

/* memory.c */
void check_memory(void);
void check_memory_after_finalize(void);

/* datatypes.c */
void check_datatypes(void);
void check_large(void);

/* device.c */
void load_driver(void);
void check_device(void);
void check_refused_memory(void);

/* errors.c */
void check_error(int code, int expected_class, const char *words);
void check_errors(void);
