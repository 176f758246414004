/* usage: rules all|sum|queue|late|quit|large|device|session
 *
 * What must hold under the layer, and a random test would not show. A case that breaks one of MPI's
 * rules of progress hangs. The errors come last, since every later call fails too. */
#include <dlfcn.h>
#include <fenv.h>
#include <limits.h>
#include <math.h>
#include <mpi.h>
#include <pthread.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define COUNT_OF(array) (sizeof(array) / sizeof *(array))
#define CHECK(condition) ((condition) ? (void)0 : fail(__LINE__, #condition))
#define WORLD MPI_COMM_WORLD
#define MANY (1 << 18)

static int rank, size;
static int many[MANY];
static char *freed_late;

static _Noreturn void fail(int line, const char *condition)
{
    fprintf(stderr, "rules.c:%d: on rank %d, not so: %s\n", line, rank, condition);
    _exit(1);
}

/* It returns only once the peer's MPI has answered. */
static void tell(int peer)
{
    MPI_Ssend(NULL, 0, MPI_INT, peer, 0, WORLD);
}

static void hear(int peer)
{
    MPI_Recv(NULL, 0, MPI_INT, peer, 0, WORLD, MPI_STATUS_IGNORE);
}

static void fill_many(void)
{
    for (int i = 0; i < MANY; i++)
        many[i] = i;
}

/* ---- Progress ---- */

static void mpi_advances_while_a_rank_waits_here(void)
{
    for (int blocks = 0; blocks < 2; blocks++) {
        MPI_Request heard = MPI_REQUEST_NULL, barrier = MPI_REQUEST_NULL;
        if (rank == 0)
            MPI_Irecv(NULL, 0, MPI_INT, 1, 0, WORLD, &heard);
        if (rank == 1) {
            usleep(50000);
            tell(0);
        }
        blocks ? MPI_Barrier(WORLD) : MPI_Ibarrier(WORLD, &barrier);
        MPI_Wait(&barrier, MPI_STATUS_IGNORE);
        MPI_Wait(&heard, MPI_STATUS_IGNORE);
    }
}

/* Calls on one rank never wait, like those whose peers are all on time. */
static void mpi_advances_between_quick_calls(void)
{
    static int arrived;
    MPI_Request request = MPI_REQUEST_NULL;
    if (rank == 1) {
        hear(0);
        usleep(20000);
        MPI_Send(&size, 1, MPI_INT, 0, 1, WORLD);
    } else if (rank == 0) {
        MPI_Irecv(&arrived, 1, MPI_INT, 1, 1, WORLD, &request);
        tell(1);
        while (!*(volatile int *)&arrived)
            MPI_Barrier(MPI_COMM_SELF);
    }
    MPI_Wait(&request, MPI_STATUS_IGNORE);
}

/* MPICH advances a collective write only in a wait or a test for that very request. */
static void waitall_advances_a_file(void)
{
    char name[] = "/tmp/verbena-rules-XXXXXX";
    CHECK(rank != 0 || close(mkstemp(name)) == 0);
    MPI_Bcast(name, sizeof name, MPI_CHAR, 0, WORLD);
    MPI_File file;
    MPI_Datatype column;
    MPI_Request requests[2];
    MPI_Status statuses[2];
    CHECK(MPI_File_open(WORLD, name, MPI_MODE_WRONLY, MPI_INFO_NULL, &file) == MPI_SUCCESS);
    MPI_Type_vector(4, 1, size, MPI_INT, &column);
    MPI_Type_commit(&column);
    MPI_File_set_view(file, rank * (MPI_Offset)sizeof(int), MPI_INT, column, "native",
                      MPI_INFO_NULL);
    MPI_File_iwrite_all(file, many, 4, MPI_INT, &requests[1]);
    if (rank != 0)
        MPI_Wait(&requests[1], MPI_STATUS_IGNORE);
    MPI_Ibarrier(WORLD, &requests[0]);
    MPI_Waitall(2, requests, statuses);
    MPI_File_close(&file);
    MPI_Type_free(&column);
    CHECK(rank != 0 || unlink(name) == 0);
}

static void a_collective_advances_while_a_rank_waits_in_mpi(void)
{
    MPI_Request request;
    fill_many();
    MPI_Iallreduce(MPI_IN_PLACE, many, MANY, MPI_INT, MPI_SUM, WORLD, &request);
    if (rank == 0)
        hear(1);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    if (rank == 1)
        tell(0);
    CHECK(many[MANY - 1] == (MANY - 1) * size);
}

/* Rank 1 starts only after rank 0 has, and takes the communicators in the other order. They have
 * the same members, and are freed before the calls end. */
static void first_use_waits_for_nobody(void)
{
    MPI_Comm comms[4];
    MPI_Request requests[4];
    MPI_Status statuses[4];
    int values[4];
    MPI_Comm_dup(WORLD, &comms[0]);
    MPI_Comm_dup(WORLD, &comms[1]);
    MPI_Comm_split(WORLD, 0, 0, &comms[2]);
    MPI_Comm_split(WORLD, 0, 0, &comms[3]);
    if (rank == 1)
        hear(0);
    for (int turn = 0; turn < 4; turn++) {
        int i = rank == 1 ? 3 - turn : turn;
        values[i] = 1 << 4 * i;
        MPI_Iallreduce(MPI_IN_PLACE, &values[i], 1, MPI_INT, MPI_SUM, comms[i], &requests[i]);
    }
    if (rank == 0)
        tell(1);
    for (int i = 0; i < 4; i++)
        MPI_Comm_free(&comms[i]);
    MPI_Waitall(4, requests, statuses);
    for (int i = 0; i < 4; i++)
        CHECK(values[i] == size << 4 * i && requests[i] == MPI_REQUEST_NULL);
}

/* MPI_Waitany must return MPI's request, though ours comes first and cannot end yet. */
static void waitany_takes_what_ends_first(void)
{
    MPI_Request requests[2];
    int index;
    if (rank == 1) {
        tell(0);
        hear(0);
    }
    MPI_Ibarrier(WORLD, &requests[0]);
    if (rank == 0) {
        MPI_Irecv(NULL, 0, MPI_INT, 1, 0, WORLD, &requests[1]);
        MPI_Waitany(2, requests, &index, MPI_STATUS_IGNORE);
        CHECK(index == 1);
        MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN);
        int class;
        MPI_Error_class(MPI_Request_free(&requests[0]), &class);
        CHECK(class == MPI_ERR_REQUEST && requests[0] != MPI_REQUEST_NULL);
        MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_ARE_FATAL);
        tell(1);
    }
    MPI_Wait(&requests[0], MPI_STATUS_IGNORE);
}

/* ---- Threads and communicators ---- */

static MPI_Datatype every_other_int(void)
{
    MPI_Datatype type;
    MPI_Type_create_resized(MPI_INT, 0, 2 * sizeof(int), &type);
    MPI_Type_commit(&type);
    return type;
}

static void *run_thread(void *parent)
{
    MPI_Datatype strided = every_other_int();
    for (int turn = 0; turn < 10; turn++) {
        MPI_Comm comm;
        MPI_Request request;
        MPI_Comm_dup(*(MPI_Comm *)parent, &comm);
        int own = 1000 * (int)((uintptr_t)parent % 1000) + turn, first = own, sum = 1;
        MPI_Bcast(&first, 1, MPI_INT, 0, comm);
        int values[4] = {rank ? 0 : own, -1, rank ? 0 : own + 1, -1};
        MPI_Ibcast(values, 2, strided, 0, comm, &request);
        MPI_Allreduce(MPI_IN_PLACE, &sum, 1, MPI_INT, MPI_SUM, comm);
        MPI_Wait(&request, MPI_STATUS_IGNORE);
        CHECK(sum == size && values[0] == first && values[1] == -1 && values[2] == first + 1);
        MPI_Comm_free(&comm);
    }
    MPI_Type_free(&strided);
    return NULL;
}

static void threads_call_at_once(void)
{
    pthread_t threads[3];
    MPI_Comm comms[3];
    for (int i = 0; i < 3; i++) {
        MPI_Comm_dup(WORLD, &comms[i]);
        CHECK(pthread_create(&threads[i], NULL, run_thread, &comms[i]) == 0);
    }
    for (int i = 0; i < 3; i++) {
        pthread_join(threads[i], NULL);
        MPI_Comm_free(&comms[i]);
    }
}

static void *poll_status(void *request)
{
    for (int is_over = 0; !is_over;)
        MPI_Request_get_status(*(MPI_Request *)request, &is_over, MPI_STATUS_IGNORE);
    return NULL;
}

static void threads_poll_one_request(void)
{
    for (int turn = 0; turn < 10; turn++) {
        MPI_Request request;
        pthread_t thread;
        if (rank == 1)
            usleep(3000);
        MPI_Ibarrier(WORLD, &request);
        CHECK(pthread_create(&thread, NULL, poll_status, &request) == 0);
        poll_status(&request);
        pthread_join(thread, NULL);
        MPI_Wait(&request, MPI_STATUS_IGNORE);
    }
}

static int count_ranks(MPI_Comm comm, int keyval, void *value, void *context)
{
    int count = 1;
    MPI_Allreduce(MPI_IN_PLACE, &count, 1, MPI_INT, MPI_SUM, comm);
    CHECK(count == size);
    return MPI_SUCCESS;
}

/* Open MPI deletes a duplicate's attributes in an order that depends on the numbers of their keys,
 * and here those differ from rank to rank. */
static void callbacks_use_a_communicator_that_is_being_freed(void)
{
    MPI_Comm parent, duplicate;
    int keyval;
    for (int unused = 0; unused < 7 * rank; unused++)
        MPI_Comm_create_keyval(MPI_COMM_NULL_COPY_FN, MPI_COMM_NULL_DELETE_FN, &keyval, NULL);
    MPI_Comm_dup(WORLD, &parent);
    for (int used = 0; used < 12; used++) {
        MPI_Comm_create_keyval(MPI_COMM_DUP_FN, count_ranks, &keyval, NULL);
        MPI_Comm_set_attr(parent, keyval, NULL);
    }
    MPI_Comm_dup(parent, &duplicate);
    MPI_Comm_free(&duplicate);
    MPI_Comm_dup(parent, &duplicate);
    MPI_Comm_disconnect(&duplicate);
    MPI_Comm_free(&parent);
}

static void check_count_and_free(MPI_Comm comm, int expected)
{
    int one = 1, sum = 0;
    MPI_Allreduce(&one, &sum, 1, MPI_INT, MPI_SUM, comm);
    CHECK(sum == expected);
    MPI_Comm_free(&comm);
}

static void other_constructors_work(void)
{
    MPI_Comm half, inter, grid, made;
    MPI_Group group;
    MPI_Comm_split(WORLD, rank == 0, 0, &half);
    MPI_Intercomm_create(half, 0, WORLD, rank == 0, 5, &inter);
    MPI_Intercomm_merge(inter, rank == 0, &made);
    check_count_and_free(made, size);
    check_count_and_free(inter, rank == 0 ? size - 1 : 1);
    MPI_Comm_group(half, &group);
    MPI_Comm_create(WORLD, group, &made);
    MPI_Group_free(&group);
    check_count_and_free(made, rank == 0 ? 1 : size - 1);
    MPI_Cart_create(WORLD, 2, (int[]){1, size}, (int[]){0, 0}, 0, &grid);
    MPI_Cart_sub(grid, (int[]){0, 1}, &made);
    check_count_and_free(made, size);
    int next = (rank + 1) % size, previous = (rank + size - 1) % size, one = 1;
    MPI_Dist_graph_create_adjacent(WORLD, 1, &previous, &one, 1, &next, &one, MPI_INFO_NULL, 0,
                                   &made);
    check_count_and_free(made, size);
    MPI_Dist_graph_create(WORLD, 1, &rank, &one, &next, &one, MPI_INFO_NULL, 0, &made);
    check_count_and_free(made, size);
    MPI_Comm_dup(MPI_COMM_SELF, &made);
    check_count_and_free(made, 1);
    MPI_Barrier(half); /* it is never freed */
}

/* ---- Memory and numbers ---- */

static bool is_in_pool(const void *address)
{
    FILE *maps = fopen("/proc/self/maps", "r");
    char line[4096], *rest;
    bool found = false;
    while (maps && fgets(line, sizeof line, maps))
        if (strtoull(line, &rest, 16) <= (uintptr_t)address &&
            (uintptr_t)address < strtoull(rest + 1, NULL, 16))
            found = strstr(line, "memfd:verbena");
    CHECK(maps && fclose(maps) == 0);
    return found;
}

/* The window's target waits in a carried barrier, so the put needs its MPI to advance too. */
static void pool_memory_serves_a_window(void)
{
    int *exposed, value = 7;
    MPI_Win window;
    MPI_Alloc_mem(4096, MPI_INFO_NULL, (void *)&exposed);
    MPI_Alloc_mem(4096, MPI_INFO_NULL, (void *)&freed_late);
    CHECK(is_in_pool(exposed));
    *exposed = 0;
    MPI_Win_create(exposed, 4096, 1, MPI_INFO_NULL, WORLD, &window);
    if (rank == 1) {
        MPI_Win_lock(MPI_LOCK_EXCLUSIVE, 0, 0, window);
        MPI_Put(&value, 1, MPI_INT, 0, 0, 1, MPI_INT, window);
        MPI_Win_unlock(0, window);
    }
    MPI_Barrier(WORLD);
    MPI_Win_free(&window);
    CHECK(*exposed == (rank == 0 ? value : 0));
    MPI_Free_mem(exposed);

    MPI_Info hints;
    MPI_Info_create(&hints);
    MPI_Info_set(hints, "mpi_minimum_memory_alignment", "4096");
    MPI_Alloc_mem(8, hints, (void *)&exposed);
    CHECK(!is_in_pool(exposed));
    MPI_Free_mem(exposed);
    MPI_Info_free(&hints);
}

static void freed_memory_goes_back_to_the_system(void)
{
    char *memory;
    if (rank != 0)
        return;
    MPI_Alloc_mem(65 << 20, MPI_INFO_NULL, (void *)&memory);
    CHECK(is_in_pool(memory));
    MPI_Free_mem(memory);
    CHECK(!is_in_pool(memory));
}

static void integers_wrap_and_nan_wins(void)
{
    uint16_t sum = 40000, most = rank ? 1 : 40000;
    int wrapped = INT_MAX, both = 2 << rank;
    double extreme = rank == 1 ? NAN : 1.0;
    MPI_Allreduce(MPI_IN_PLACE, &sum, 1, MPI_UINT16_T, MPI_SUM, WORLD);
    MPI_Allreduce(MPI_IN_PLACE, &most, 1, MPI_UINT16_T, MPI_MAX, WORLD);
    MPI_Allreduce(MPI_IN_PLACE, &wrapped, 1, MPI_INT, MPI_SUM, WORLD);
    MPI_Allreduce(MPI_IN_PLACE, &both, 1, MPI_INT, MPI_LAND, WORLD);
    MPI_Allreduce(MPI_IN_PLACE, &extreme, 1, MPI_DOUBLE, MPI_MIN, WORLD);
    CHECK(sum == (uint16_t)(40000 * size) && most == 40000);
    CHECK(wrapped == (int)((unsigned)INT_MAX * size) && both == 1 && isnan(extreme));
}

/* The type's size leaves out its padding. */
static void padded_pairs_move(void)
{
    struct {
        double value;
        int index;
    } pairs[2] = {{rank, rank}, {rank + 0.5, rank + 5}};
    MPI_Bcast(pairs, 2, MPI_DOUBLE_INT, 1, WORLD);
    CHECK(pairs[0].index == 1 && pairs[1].value == 1.5 && pairs[1].index == 6);
}

/* A packed copy of over 2 GiB: rank 0's rows have a gap between them. */
static void large(void)
{
    enum { ROW = 1 << 20, ROWS = 2050 };
    size_t stride = ROW + (rank == 0);
    char *rows = calloc(ROWS, stride);
    MPI_Datatype dense, row;
    MPI_Type_contiguous(ROW, MPI_CHAR, &dense);
    MPI_Type_create_resized(dense, 0, (MPI_Aint)stride, &row);
    MPI_Type_commit(&dense);
    MPI_Type_commit(&row);
    CHECK(rows);
    for (size_t i = 0; rank == 0 && i < ROWS; i++)
        rows[i * stride + ROW - 1] = (char)(i % 100);
    MPI_Bcast(rows, ROWS, rank == 0 ? row : dense, 0, WORLD);
    for (size_t i = 0; i < ROWS; i++)
        CHECK(rows[i * stride + ROW - 1] == (char)(i % 100));
    free(rows);
}

/* ---- Device memory ---- */

static void *driver;
#define CUDA(name, parameters, ...)                                                                \
    CHECK(((int(*) parameters)dlsym(driver, #name))(__VA_ARGS__) == 0)

/* Rank 1 keeps to host memory. This MPI would crash on the others' buffers. */
static void device(void)
{
    void *context, *buffer = many;
    MPI_Request request;
    int block = MANY / size;
    fill_many();
    if (rank != 1) {
        CUDA(cuInit, (unsigned), 0);
        CUDA(cuDevicePrimaryCtxRetain, (void **, int), &context, 0);
        CUDA(cuCtxSetCurrent, (void *), context);
        CUDA(cuMemAlloc_v2, (void **, size_t), &buffer, sizeof many);
        CUDA(cuMemcpyHtoD_v2, (void *, void *, size_t), buffer, many, sizeof many);
    }
    MPI_Iallreduce(MPI_IN_PLACE, buffer, 2, MPI_INT, MPI_SUM, WORLD, &request);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    MPI_Reduce_scatter_block(MPI_IN_PLACE, buffer, block, MPI_INT, MPI_SUM, WORLD);
    int counts[] = {1, 1, 1}, places[] = {block, block + 2, block + 4};
    CHECK(size == COUNT_OF(counts));
    MPI_Gatherv((int *)buffer + 1, 1, MPI_INT, buffer, counts, places, MPI_INT, 0, WORLD);
    if (rank != 1)
        CUDA(cuMemcpyDtoH_v2, (void *, void *, size_t), many, buffer, sizeof many);
    CHECK(many[block - 1] == ((rank + 1) * block - 1) * size);
    CHECK(rank != 0 || (many[block] == size * size && many[block + 4] == (2 * block + 1) * size));
}

/* ---- Errors ---- */

static MPI_Comm failed_comm;
static int handler_calls, handled_code;

static void note_error(MPI_Comm *comm, int *code, ...)
{
    failed_comm = *comm;
    handled_code = *code;
    handler_calls++;
}

static void check_error(int code, int expected_class, const char *words)
{
    char text[MPI_MAX_ERROR_STRING];
    int class, length;
    MPI_Error_class(code, &class);
    MPI_Error_string(code, text, &length);
    if (class != expected_class || !strstr(text, words))
        fprintf(stderr, "class %d, not %d with '%s': %s\n", class, expected_class, words, text);
    CHECK(class == expected_class && strstr(text, words));
}

/* The world's handler stays fatal. */
static void errors_reach_the_handler(void)
{
    MPI_Comm comm;
    MPI_Errhandler handler;
    MPI_Comm_dup(WORLD, &comm);
    MPI_Comm_create_errhandler(note_error, &handler);
    MPI_Comm_set_errhandler(comm, handler);
    MPI_Bcast(many, 1, MPI_INT, size, comm);
    check_error(handled_code, MPI_ERR_ROOT, "");
    check_error(MPI_Allgather(many, 2, MPI_INT, many + 2, 1, MPI_INT, comm), MPI_ERR_COUNT,
                "8 bytes");
    CHECK(MPI_Barrier(comm) == MPI_SUCCESS && handler_calls == 2);

    /* Rank 1 has the wrong count. It starts last, so that the others' calls are pending by then. */
    MPI_Request requests[3] = {MPI_REQUEST_NULL};
    MPI_Status statuses[3];
    for (int peer = 0; rank == 1 && peer < size - 1; peer++)
        hear(MPI_ANY_SOURCE);
    MPI_Iallreduce(MPI_IN_PLACE, many, rank == 1 ? 2 : 1, MPI_INT, MPI_SUM, comm, &requests[1]);
    if (rank != 1) {
        MPI_Ibarrier(comm, &requests[2]);
        tell(1);
        int index;
        check_error(MPI_Waitany(1, &requests[2], &index, statuses), MPI_ERR_OTHER, "disagree");
        CHECK(index == 0 && requests[2] == MPI_REQUEST_NULL && handler_calls-- == 3);
    }
    CHECK(MPI_Waitall(2, requests, statuses) == MPI_ERR_IN_STATUS);
    CHECK(statuses[0].MPI_ERROR == MPI_SUCCESS && requests[1] == MPI_REQUEST_NULL);
    check_error(statuses[1].MPI_ERROR, MPI_ERR_OTHER, "disagree");
    check_error(MPI_Barrier(comm), MPI_ERR_OTHER, "disagree");
    requests[0] = (MPI_Request)0;
    check_error(MPI_Ibarrier(comm, requests), MPI_ERR_OTHER, "disagree");
    CHECK(requests[0] == MPI_REQUEST_NULL && handler_calls == 5 && failed_comm == comm);
}

static void sum(void)
{
    int one = 1, total = 0;
    MPI_Allreduce(&one, &total, 1, MPI_INT, MPI_SUM, WORLD);
    CHECK(total == size);
    MPI_Request request;
    MPI_Ibarrier(WORLD, &request);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
}

/* A session's communicators outlive MPI_Finalize, so a call on one may span it. */
static void session(void)
{
#if MPI_VERSION >= 4 || OMPI_MAJOR_VERSION >= 5
    MPI_Session handle;
    MPI_Group group;
    MPI_Comm whole, part;
    MPI_Request request;
    int count = 1;
    MPI_Session_init(MPI_INFO_NULL, MPI_ERRORS_ARE_FATAL, &handle);
    MPI_Group_from_session_pset(handle, "mpi://WORLD", &group);
    MPI_Comm_create_from_group(group, "rules", MPI_INFO_NULL, MPI_ERRORS_ARE_FATAL, &whole);
    MPI_Comm_split(whole, 0, 0, &part);
    if (rank != 0)
        MPI_Finalize();
    MPI_Iallreduce(MPI_IN_PLACE, &count, 1, MPI_INT, MPI_SUM, part, &request);
    if (rank == 0)
        MPI_Finalize();
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    CHECK(count == size);
    MPI_Comm_free(&part);
    MPI_Comm_free(&whole);
    MPI_Group_free(&group);
    MPI_Session_finalize(&handle);
    exit(0);
#else
    CHECK(!"this MPI has sessions");
#endif
}

/* Rank 1 starts its calls only after rank 0 has started all of its own. */
static void queue(void)
{
    enum { CALLS = 16 };
    MPI_Request requests[CALLS];
    MPI_Status statuses[CALLS];
    fill_many();
    if (rank == 1)
        hear(0);
    for (int i = 0; i < CALLS; i++)
        MPI_Iallreduce(MPI_IN_PLACE, &many[i], 1, MPI_INT, MPI_SUM, WORLD, &requests[i]);
    if (rank == 0)
        tell(1);
    MPI_Waitall(CALLS, requests, statuses);
    CHECK(many[CALLS - 1] == (CALLS - 1) * size);
}

static void quit(void)
{
    if (rank == 1) {
        usleep(100000);
        exit(3);
    }
    sum();
}

static void late(void)
{
    if (rank == 1)
        pause();
    sum();
}

static void all(void)
{
    mpi_advances_while_a_rank_waits_here();
    mpi_advances_between_quick_calls();
    waitall_advances_a_file();
    a_collective_advances_while_a_rank_waits_in_mpi();
    first_use_waits_for_nobody();
    waitany_takes_what_ends_first();
    threads_call_at_once();
    threads_poll_one_request();
    callbacks_use_a_communicator_that_is_being_freed();
    other_constructors_work();
    pool_memory_serves_a_window();
    freed_memory_goes_back_to_the_system();
    integers_wrap_and_nan_wins();
    padded_pairs_move();
    errors_reach_the_handler();
}

int main(int argc, char **argv)
{
    static const struct {
        const char *name;
        void (*run)(void);
    } cases[] = {{"all", all},   {"sum", sum},     {"queue", queue},   {"late", late},
                 {"quit", quit}, {"large", large}, {"device", device}, {"session", session}};
    size_t chosen = 0;
    CHECK(argc == 2);
    while (strcmp(argv[1], cases[chosen].name) != 0)
        CHECK(++chosen < COUNT_OF(cases));
    if (cases[chosen].run == device)
        CHECK((driver = dlopen("libcuda.so.1", RTLD_NOW)));

    int provided;
    MPI_Init_thread(&argc, &argv, MPI_THREAD_MULTIPLE, &provided);
    MPI_Comm_rank(WORLD, &rank);
    MPI_Comm_size(WORLD, &size);
    CHECK(provided == MPI_THREAD_MULTIPLE && size > 1);
    CHECK(!fetestexcept(FE_ALL_EXCEPT & ~FE_INEXACT)); /* gfortran would report them at STOP */
    cases[chosen].run();
    MPI_Finalize();
    if (freed_late) {
        memset(freed_late, 1, 4096);
        CHECK(MPI_Free_mem(freed_late) == MPI_SUCCESS);
    }
    return 0;
}
