/* An application of two ranks that was compiled against the released header. It calls every
 * function, and checks what comes back.
 *
 * usage: program FOLDER
 * Run it in the release's folder. FOLDER gets a store's files, step statistics and a memory dump.
 */
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include <verbena.h>

#define CHECK(condition) check(condition, #condition, __LINE__)
#define MUST(call) CHECK((call) == VB_OK)
#define INTS(...) ((int32_t[]){__VA_ARGS__})
#define SIZES(...) ((size_t[]){__VA_ARGS__})
#define EXPECT(data, ...) CHECK(memcmp(data, INTS(__VA_ARGS__), sizeof INTS(__VA_ARGS__)) == 0)

/* A struct that has grown since must not be written past its released end. */
#define GUARD 0x5a5a5a5a5a5a5a5aULL
#define GUARDED(type)                                                                              \
    struct {                                                                                       \
        type value;                                                                                \
        uint64_t guard;                                                                            \
    }

static const char *folder;
static vb_comm *comm;
static int rank;

static void check(int holds, const char *text, int line)
{
    if (holds)
        return;
    fprintf(stderr, "program.c:%d: rank %d: %s is false; the last error is \"%s\"\n", line, rank,
            text, vb_last_error());
    exit(1);
}

struct path {
    char text[PATH_MAX];
};

static struct path in_folder(const char *name)
{
    struct path path;
    snprintf(path.text, sizeof path.text, "%s/%s", folder, name);
    return path;
}

static void join(void)
{
    static const char text[] = "trace_level: FULL_TRACE";
    vb_config *config;
    MUST(vb_config_create(&config));
    MUST(vb_config_set(config, "VERBENA_STEP_STATS", in_folder("stats").text));
    MUST(vb_config_load_bytes(config, VB_CONFIG_RUN_OPTIONS, VB_ENCODING_TEXT, text, strlen(text)));
    MUST(vb_config_load_file(config, VB_CONFIG_BATCHING_OPTIONS, "configs/batching.pb"));
    CHECK(vb_config_set(config, "VERBENA_TIMEOUT_MS", "soon") == VB_ERR_INVALID);
    CHECK(strstr(vb_last_error(), "VERBENA_TIMEOUT_MS") != NULL);
    MUST(vb_init(config, &comm));
    vb_config_destroy(config);

    rank = vb_rank(comm);
    CHECK(vb_size(comm) == 2 && vb_local_size(comm) == 2 && vb_local_rank(comm) == rank);
    CHECK(vb_generation(comm) == 0);
    CHECK(*vb_version() && vb_dtype_size(VB_BF16) == 2);
    CHECK(strcmp(vb_status_name(VB_ERR_PEER), "VB_ERR_PEER") == 0);

    GUARDED(vb_member) member = {{.size = sizeof(vb_member)}, GUARD};
    MUST(vb_get_member(comm, rank, &member.value));
    CHECK(member.value.id && *member.value.host && member.value.pid == getpid());
    CHECK(strcmp(member.value.transport, "self") == 0 && member.guard == GUARD);
}

/* In all three groups of collectives, rank 0 gives 1, 2, 3 and rank 1 gives 11, 12, 13. */

static void even_collectives(const int32_t *in)
{
    int32_t out[2];
    MUST(vb_allreduce(comm, in, out, 2, VB_I32, VB_SUM, NULL, NULL));
    EXPECT(out, 12, 14);
    MUST(vb_reduce(comm, in, out, 2, VB_I32, VB_PROD, 1, NULL, NULL));
    if (rank == 1)
        EXPECT(out, 11, 24);
    MUST(vb_broadcast(comm, out, 2, VB_I32, 1, NULL, NULL));
    EXPECT(out, 11, 24);
    MUST(vb_reduce_scatter(comm, in, out, 1, VB_I32, VB_MIN, NULL, NULL));
    EXPECT(out, 1 + rank);
    MUST(vb_gather(comm, in + 1, out, 1, VB_I32, 0, NULL, NULL));
    if (rank == 0)
        EXPECT(out, 2, 12);
    MUST(vb_allgather(comm, in, out, 1, VB_I32, NULL, NULL));
    EXPECT(out, 1, 11);
    MUST(vb_scatter(comm, in + 1, out, 1, VB_I32, 1, NULL, NULL));
    EXPECT(out, 12 + rank);
    MUST(vb_alltoall(comm, in, out, 1, VB_I32, NULL, NULL));
    EXPECT(out, 1 + rank, 11 + rank);
    MUST(vb_barrier(comm, NULL, NULL));
}

/* Rank 0's block has one element, and rank 1's has two. */
static const size_t counts[] = {1, 2};

static void uneven_collectives(const int32_t *in)
{
    int32_t out[4] = {0};
    MUST(vb_reduce_scatterv(comm, in, out, counts, VB_I32, VB_SUM, NULL, NULL));
    EXPECT(out, rank ? 14 : 12, rank ? 16 : 0);
    MUST(vb_scatterv(comm, in, out, counts, VB_I32, 0, NULL, NULL));
    EXPECT(out, 1 + rank, rank ? 3 : 0);
    MUST(vb_gatherv(comm, in + 1, out, counts, VB_I32, 0, NULL, NULL));
    if (rank == 0)
        EXPECT(out, 2, 12, 13);
    MUST(vb_allgatherv(comm, in, out, counts, VB_I32, NULL, NULL));
    EXPECT(out, 1, 11, 12);
    MUST(
        vb_alltoallv(comm, in, counts, out, SIZES(counts[rank], counts[rank]), VB_I32, NULL, NULL));
    if (rank == 0)
        EXPECT(out, 1, 11);
    else
        EXPECT(out, 2, 3, 12, 13);
}

static void list_collectives(const int32_t *in)
{
    int32_t out[4] = {0};
    const void *ins[] = {in + 2, in};
    void *outs[] = {out + 2, out};
    MUST(vb_reduce_scatter_list(comm, ins, out, counts, VB_I32, VB_SUM, NULL, NULL));
    EXPECT(out, rank ? 12 : 16, rank ? 14 : 0);
    MUST(vb_scatter_list(comm, ins, out, counts, VB_I32, 0, NULL, NULL));
    EXPECT(out, rank ? 1 : 3, rank ? 2 : 0);
    MUST(vb_gather_list(comm, in + 1, outs, counts, VB_I32, 0, NULL, NULL));
    if (rank == 0)
        EXPECT(out, 12, 13, 2);
    MUST(vb_allgather_list(comm, in, outs, counts, VB_I32, NULL, NULL));
    EXPECT(out, 11, 12, 1);
    MUST(vb_allreduce_list(comm, ins, outs, counts, 2, VB_I32, VB_MAX, NULL, NULL));
    EXPECT(out, 11, 12, 13);
    MUST(vb_alltoall_list(comm, ins, counts, outs, SIZES(counts[rank], counts[rank]), VB_I32, NULL,
                          NULL));
    if (rank == 0)
        EXPECT(out, 13, 12, 3);
    else
        EXPECT(out, 11, 12, 1, 2);
}

static void note_status(vb_status status, void *context)
{
    *(vb_status *)context = status;
}

static void options_and_work(void)
{
    /* Nor may what follows the released end be read as new fields. */
    struct {
        vb_opts value;
        uint64_t guard[4];
    } opts = {VB_OPTS_INIT, {GUARD, GUARD, GUARD, GUARD}};
    opts.value.name = "gradient";
    opts.value.timeout_ms = 100000;
    opts.value.premul_factor = rank ? 0.5 : 4;
    opts.value.algo = VB_ALGO_RING;
    double value = 2;
    vb_status noted = VB_PENDING;
    vb_work *work;
    MUST(vb_allreduce(comm, &value, &value, 1, VB_F64, VB_PREMUL_SUM, &opts.value, &work));
    MUST(vb_on_done(work, note_status, &noted));
    MUST(vb_wait(work));
    CHECK(value == 9 && noted == VB_OK);

    int32_t message[4];
    vb_received received;
    vb_opts receiving = VB_OPTS_INIT;
    receiving.received = &received;
    MUST(vb_recv(comm, message, 4, VB_I32, VB_ANY_SOURCE, 7, &receiving, &work));
    CHECK(vb_test(work) == VB_PENDING && vb_wait_for(work, 1) == VB_PENDING);
    MUST(vb_barrier(comm, NULL, NULL));
    MUST(vb_send(comm, INTS(rank, 5, 6), 3, VB_I32, !rank, 7, NULL, NULL));
    MUST(vb_wait_for(work, 100000));
    vb_work_release(work);
    CHECK(received.source == !rank && received.count == 3);
    EXPECT(message, !rank, 5, 6);
}

static void memory(void)
{
    static char own[1 << 16];
    void *blocks[4], *dump;
    vb_pool *pool;
    MUST(vb_pool_acquire(comm, &pool));
    MUST(vb_alloc(comm, 1 << 10, &blocks[0]));
    MUST(vb_alloc_named(comm, 1 << 20, "weights", &blocks[1]));
    MUST(vb_pool_alloc(pool, 1 << 12, &blocks[2]));
    MUST(vb_pool_alloc_named(pool, 1 << 18, "momentum", &blocks[3]));
    MUST(vb_register(comm, own, sizeof own));
    memset(own, 1 + rank, sizeof own);
    MUST(vb_allreduce(comm, own, blocks[1], sizeof own, VB_U8, VB_BOR, NULL, NULL));
    CHECK(((char *)blocks[1])[sizeof own - 1] == 3);
    MUST(vb_deregister(comm, own));

    GUARDED(vb_counters) counters = {{.size = sizeof(vb_counters)}, GUARD};
    MUST(vb_get_counters(comm, &counters.value));
    CHECK(counters.value.operations >= 20 && counters.value.shm_bytes > 0);
    CHECK(counters.value.verbs_bytes == 0 && counters.value.links == 1 && counters.guard == GUARD);
    CHECK(counters.value.pool_bytes_in_use >= (1 << 20) + (1 << 18));
    CHECK(counters.value.pool_bytes >= counters.value.pool_bytes_in_use);

    size_t bytes;
    MUST(vb_get_memory_dump(comm, &dump, &bytes));
    CHECK(memmem(dump, bytes, "momentum", 8) != NULL);
    free(dump);
    if (rank == 0)
        MUST(vb_dump_memory(comm, in_folder("pool.memory_dump.pb").text));
    for (int i = 0; i < 2; i++) {
        MUST(vb_free(comm, blocks[i]));
        MUST(vb_pool_free(pool, blocks[2 + i]));
    }
    vb_pool_release(pool);
}

static void two_steps(void)
{
    const int32_t *in = INTS(10 * rank + 1, 10 * rank + 2, 10 * rank + 3);
    MUST(vb_step_begin(comm, 1));
    even_collectives(in);
    uneven_collectives(in);
    list_collectives(in);
    MUST(vb_step_end(comm));
    MUST(vb_step_begin(comm, 2));
    options_and_work();
    memory();
    MUST(vb_step_end(comm));

    void *stats;
    size_t bytes;
    MUST(vb_get_step_stats(comm, VB_STATS_RUN_METADATA, &stats, &bytes));
    CHECK(memmem(stats, bytes, "gradient", 8) != NULL);
    free(stats);
}

/* Checks a group that has this job's ranks in reverse, and releases it. */
static void finish_reversed(vb_comm *group)
{
    int32_t ranks[2];
    MUST(vb_allgather(group, INTS(rank), ranks, 1, VB_I32, NULL, NULL));
    EXPECT(ranks, 1, 0);
    MUST(vb_finalize(group));
}

static void subgroups(void)
{
    vb_comm *group;
    MUST(vb_split(comm, VB_NO_COLOR, 0, &group));
    CHECK(group == NULL);
    MUST(vb_split(comm, 3, -rank, &group));
    finish_reversed(group);
    MUST(vb_subgroup(comm, (int[]){1, 0}, 2, 42, &group));
    finish_reversed(group);
}

static int gather_reversed(void *context, const void *mine, void *all, size_t bytes)
{
    void *outs[] = {(char *)all + bytes, all};
    return vb_allgather_list(context, mine, outs, SIZES(bytes, bytes), VB_U8, NULL, NULL);
}

static struct path path_of_key(const char *key)
{
    struct path path = in_folder(key);
    for (char *slash = path.text + strlen(folder) + 1; (slash = strchr(slash, '/'));)
        *slash = '-';
    return path;
}

static int set_key(void *context, const char *key, const void *value, size_t bytes)
{
    /* Renamed when it is whole, since the other rank may be looking. */
    struct path draft = in_folder(rank ? "draft1" : "draft0");
    FILE *file = fopen(draft.text, "w");
    CHECK(file && fwrite(value, 1, bytes, file) == bytes && fclose(file) == 0);
    return rename(draft.text, path_of_key(key).text);
}

static int get_key(void *context, const char *key, void *value, size_t capacity, size_t *bytes,
                   int64_t timeout_ms)
{
    FILE *file;
    for (; !(file = fopen(path_of_key(key).text, "r")); timeout_ms--) {
        if (timeout_ms <= 0)
            return 1;
        usleep(1000);
    }
    *bytes = capacity ? fread(value, 1, capacity, file) : 0;
    while (fgetc(file) != EOF)
        ++*bytes;
    return fclose(file);
}

static void own_bootstraps(void)
{
    for (int by_store = 0; by_store < 2; by_store++) {
        vb_config *config;
        vb_comm *other;
        MUST(vb_config_create(&config));
        MUST(by_store ? vb_config_use_store(config, !rank, 2, set_key, get_key, NULL)
                      : vb_config_use_allgather(config, !rank, 2, gather_reversed, comm));
        MUST(vb_init(config, &other));
        vb_config_destroy(config);
        finish_reversed(other);
    }
}

static void change_members(void)
{
    if (rank == 1)
        MUST(vb_abort(comm, "on purpose"));
    int32_t unsent;
    CHECK(vb_recv(comm, &unsent, 1, VB_I32, !rank, 0, NULL, NULL) == VB_ERR_ABORTED);
    MUST(vb_reform(comm));
    CHECK(vb_generation(comm) == 1 && vb_restarts(comm) == 1 && vb_lost_count(comm) == 0);

    if (rank == 0) {
        MUST(vb_leave(comm));
        return;
    }
    int joined = -1;
    MUST(vb_admit(comm, &joined));
    CHECK(joined == 0 && vb_size(comm) == 1 && vb_lost_count(comm) == 1);
    GUARDED(vb_member) member = {{.size = sizeof(vb_member)}, GUARD};
    MUST(vb_get_lost(comm, 0, &member.value));
    CHECK(member.value.previous_rank == 0 && !*member.value.transport && member.guard == GUARD);
    MUST(vb_get_member(comm, 0, &member.value));
    CHECK(member.value.previous_rank == 1);
}

int main(int argc, char **argv)
{
    CHECK(argc == 2);
    folder = argv[1];
    join();
    two_steps();
    subgroups();
    own_bootstraps();
    change_members();
    MUST(vb_finalize(comm));
    printf("rank %d passed\n", rank);
    return 0;
}
