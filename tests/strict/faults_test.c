/* A fault in each verbs call and completion in turn, in one small scenario of two ranks.
 *
 * Of the many like occurrences on the data path a few are drawn, and the ranks take turns as the
 * victim. With STRICT_EVERY=1 in the environment, up to 20 are, and each fails on each rank. */
#include <errno.h>
#include <limits.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#include "tests/strict/strict.h"

#define FOREVER UINT_MAX
#define SAMPLES_MAX 20
#define ATTEMPTS_MAX 8
#define LARGE (12 * KIB) /* above the eager limit */

enum outcome {
    FAILS,     /* on both ranks, with the words */
    SURVIVES,  /* and the words, if any, are a warning */
    NO_DEVICE, /* the victim's vb_init fails with the words, before it meets the other rank */
};

struct plan {
    enum verb verb;
    int error;
    unsigned times;
    enum outcome outcome;
    const char *words[4];
    unsigned samples; /* 0 for all occurrences */
    unsigned spared;  /* the first so many */
};

/* In the job's shared memory. */
struct shared {
    unsigned occurrences[2][VERB_COUNT];
    struct {
        _Atomic unsigned gathers;
        atomic_bool gave_up, recovered;
        char infos[2][16 * KIB];
    } ranks[2];
};

static struct shared *shared;
static int self;

static const struct profile profiles[] = {
    {.lid = 7, .gids = {{"fe80::a"}}, .max_inline = 64, .max_qp_wr = 8},
    {.lid = 9, .gids = {{"fe80::b"}}, .max_inline = 64, .max_qp_wr = 8},
};

/* ---- The scenario ---- */

/* As a launcher would, this tells a rank that the other has given up. */
static int allgather(void *context, const void *mine, void *all, size_t bytes)
{
    CHECK(bytes <= sizeof shared->ranks[self].infos[0]);
    unsigned gather = shared->ranks[self].gathers;
    memcpy(shared->ranks[self].infos[gather % 2], mine, bytes);
    shared->ranks[self].gathers++;
    while (shared->ranks[!self].gathers <= gather) {
        /* It may have given up just after it took its part. */
        if (shared->ranks[!self].gave_up && shared->ranks[!self].gathers <= gather)
            return -1;
        sleep_ms(1);
    }
    for (int rank = 0; rank < 2; rank++)
        memcpy((char *)all + rank * bytes, shared->ranks[rank].infos[gather % 2], bytes);
    return 0;
}

static vb_status join(vb_comm **comm)
{
    vb_config *config;
    MUST(vb_config_create(&config));
    MUST(vb_config_use_allgather(config, self, 2, allgather, NULL));
    vb_status status = vb_init(config, comm);
    vb_config_destroy(config);
    shared->ranks[self].gave_up = status != VB_OK;
    return status;
}

/* An operation that posted nothing has shown no peer its buffers, and need not fence. */
static vb_status sum(vb_comm *comm, char *data, size_t bytes)
{
    for (size_t i = 0; i < bytes; i++)
        data[i] = (char)(i % 61 + self);
    unsigned posts = strict_occurrences(VERB_POST_SEND);
    vb_opts opts = VB_OPTS_INIT;
    opts.algo = VB_ALGO_RING;
    vb_status status = vb_allreduce(comm, data, data, bytes, VB_U8, VB_SUM, &opts, NULL);
    if (status != VB_OK && strict_occurrences(VERB_POST_SEND) > posts)
        strict_check_fenced();
    for (size_t i = 0; i < bytes && status == VB_OK; i++)
        CHECK_EQ(data[i], i % 61 * 2 + 1);
    return status;
}

/* A registration that the application asks for fails alone, and can be tried again. */
static bool needs_retry(vb_status status)
{
    if (status == VB_OK)
        return false;
    MUST_FAIL(VB_ERR_NOMEM, status, "ibv_reg_mr", "rxe0:2");
    strict_inject((struct fault){0});
    shared->ranks[self].recovered = true;
    return true;
}

/* One read takes the event, and the next finds none. Two events raised together might share that.
 */
static void raise_and_await(enum ibv_event_type type, int port)
{
    unsigned reads = strict_occurrences(VERB_GET_ASYNC_EVENT) + 2;
    strict_raise(type, port);
    while (strict_occurrences(VERB_GET_ASYNC_EVENT) < reads && !strict_struck(self))
        sleep_ms(1);
}

static vb_status exchange(vb_comm *comm)
{
    static char plain[2 * LARGE], registered[2 * LARGE];
    void *pooled;
    if (needs_retry(vb_alloc(comm, 2 * LARGE, &pooled)))
        MUST(vb_alloc(comm, 2 * LARGE, &pooled));
    if (needs_retry(vb_register(comm, registered, sizeof registered)))
        MUST(vb_register(comm, registered, sizeof registered));
    /* Neither event concerns the job. */
    raise_and_await(IBV_EVENT_PORT_ERR, SPARE_PORT);
    raise_and_await(IBV_EVENT_CLIENT_REREGISTER, STRICT_PORT);

    const struct {
        char *data;
        size_t bytes;
    } steps[] = {
        {plain, 8}, {pooled, 2 * LARGE}, {plain, 2 * LARGE}, {registered, 2 * LARGE}, {plain, KIB}};
    vb_status status = VB_OK;
    for (size_t i = 0; i < COUNT_OF(steps) && status == VB_OK; i++) {
        if (i == 1 + (size_t)self)
            sleep_ms(5); /* and so does the other rank, in the library */
        status = sum(comm, steps[i].data, steps[i].bytes);
    }
    if (status == VB_OK) {
        MUST(vb_deregister(comm, registered));
        MUST(vb_free(comm, pooled));
    }
    return status;
}

/* ---- One round ---- */

static void check_words(const char *text, const struct plan *plan)
{
    for (size_t i = 0; i < COUNT_OF(plan->words) && plan->words[i]; i++)
        CHECK_SAYS(text, plan->words[i]);
}

static void check_error(vb_status status, const struct plan *plan, int victim)
{
    CHECK_THAT(strict_struck(victim) && plan->outcome != SURVIVES, "the scenario gave %s",
               vb_status_name(status));
    if (plan->outcome == NO_DEVICE && self != victim)
        return;
    check_words(vb_last_error(), plan);
    if (plan->outcome == FAILS)
        CHECK_SAYS(vb_last_error(), victim ? "rank 1" : "rank 0");
    CHECK_THAT(status == VB_ERR_PEER ||
                   (self == victim && (status == VB_ERR_SYSTEM || status == VB_ERR_NOMEM)),
               "the error is %s", vb_status_name(status));
}

static void run_joined(vb_comm *comm, const struct plan *plan, int victim)
{
    vb_status status = exchange(comm);
    job_meet();
    bool doomed =
        plan->outcome != SURVIVES && strict_struck(victim) && !shared->ranks[victim].recovered;
    job_meet();
    /* The news may still be on its way. */
    for (int64_t deadline = now_ms() + 20000; doomed && status == VB_OK;) {
        CHECK_THAT(now_ms() < deadline, "the fault went unnoticed");
        status = sum(comm, (char[8]){0}, 8);
    }
    if (status != VB_OK)
        check_error(status, plan, victim);
    job_meet();
    status = vb_finalize(comm);
    /* An occurrence that was counted on the data path may come as late as this. */
    if (!doomed && status != VB_OK && plan->samples)
        check_error(status, plan, victim);
    else if (!doomed)
        MUST(status);
}

/* Whether the fault struck. */
static bool run_round(const struct plan *plan, int victim, unsigned first)
{
    check_context("verb %d (%s) fails with %d at occurrence %u on rank %d", plan->verb,
                  plan->words[0] ? plan->words[0] : "silently", plan->error, first, victim);
    memset(&shared->ranks[self], 0, sizeof shared->ranks[self]);
    strict_plug(self, &profiles[self]);
    if (self == victim)
        strict_inject((struct fault){plan->verb, plan->error, first, plan->times});
    size_t logged = strlen(job_stderr());
    job_meet();

    vb_comm *comm;
    vb_status status = join(&comm);
    if (status == VB_OK)
        run_joined(comm, plan, victim);
    else
        check_error(status, plan, victim);
    strict_check_no_leaks();
    job_check_nothing_left();
    job_meet();
    bool struck = strict_struck(victim);
    if (struck && self == victim && plan->outcome == SURVIVES)
        check_words(job_stderr() + logged, plan);
    job_meet();
    return struck;
}

/* ---- All rounds ---- */

static void count_occurrences(void)
{
    run_round(&(struct plan){.outcome = SURVIVES}, 0, 0);
    for (int verb = 0; verb < VERB_COUNT; verb++)
        shared->occurrences[self][verb] = strict_occurrences(verb);
    job_meet();
}

static unsigned counted(enum verb verb)
{
    return MIN(shared->occurrences[0][verb], shared->occurrences[1][verb]);
}

/* Timing decides how often some calls occur, and whether a rank ever sleeps. The first occurrence
 * must be struck. A later one must be too, if the plan takes all and a fresh count still has it. */
static void strike(const struct plan *plan, int victim, unsigned first)
{
    for (int attempt = 1; !run_round(plan, victim, first); attempt++) {
        if (first > 1 && plan->samples)
            return;
        CHECK_THAT(attempt < ATTEMPTS_MAX, "the fault did not strike");
        count_occurrences();
        if (first > MAX(counted(plan->verb), 1))
            return;
    }
}

static void run_plan(const struct plan *plan)
{
    static unsigned turn;
    bool every = getenv("STRICT_EVERY");
    unsigned count = MAX(counted(plan->verb) - plan->spared, 1);
    unsigned samples = every ? SAMPLES_MAX : plan->samples;
    unsigned rounds = plan->samples ? MIN(samples, count) : count;
    for (unsigned round = 0; round < rounds; round++)
        for (int side = 0; side <= every; side++)
            strike(plan, (int)(turn++ % 2), 1 + plan->spared + round * count / rounds);
}

static void run_plans(int rank, const struct plan *plans, size_t count)
{
    self = rank;
    shared = job_shared();
    count_occurrences();
    for (size_t i = 0; i < count; i++)
        run_plan(&plans[i]);
}

/* The suite `failover` has what a link rides out. */
#define FAULTS(name, ...)                                                                          \
    JOB(faults, name, .ranks = 2, ON_STRICT, .deadline_s = 500,                                    \
        .settings = "VERBENA_SPIN_US=0 VERBENA_HUGE_PAGES=0 VERBENA_IB_PKEY=1 VERBENA_DEBUG=warn " \
                    "VERBENA_IB_FAILOVER_MS=0")                                                    \
    {                                                                                              \
        static const struct plan plans[] = {__VA_ARGS__};                                          \
        run_plans(rank, plans, COUNT_OF(plans));                                                   \
    }

/* clang-format off */
FAULTS(while_opening,
    {VERB_GET_DEVICE_LIST, ENOMEM, 1, NO_DEVICE, {"list", "Cannot allocate memory"}},
    {VERB_OPEN_DEVICE, EACCES, 1, NO_DEVICE, {"open", "rxe0", "Permission denied"}},
    {VERB_QUERY_DEVICE, EIO, 1, NO_DEVICE, {"ibv_query_device", "Input/output error"}},
    {VERB_QUERY_PORT, EIO, 1, NO_DEVICE, {"ibv_query_port", "rxe0:2"}, 1},
    {VERB_QUERY_GID, EIO, 1, NO_DEVICE, {"cannot read GID 0", "Input/output", "rxe0:2"}, 1},
    {VERB_QUERY_PKEY, EIO, 1, NO_DEVICE, {"ibv_query_pkey", "rxe0:2"}},
    {VERB_ALLOC_PD, ENOMEM, 1, NO_DEVICE, {"ibv_alloc_pd", "rxe0:2"}},
    {VERB_REG_MR, ENOMEM, 1, NO_DEVICE, {"ibv_reg_mr", "rxe0:2"}, 1}, /* the probe page */
    {VERB_CREATE_CHANNEL, EMFILE, 1, NO_DEVICE, {"ibv_create_comp_channel", "Too many open"}})

FAULTS(while_connecting,
    {VERB_CREATE_CQ, ENOMEM, 1, FAILS, {"ibv_create_cq", "rxe0:2"}},
    {VERB_REG_MR, ENOMEM, FOREVER, FAILS, {"ibv_reg_mr", "rxe0:2"}, .spared = 1},
    {VERB_CREATE_QP, EINVAL, 1, SURVIVES, {NULL}, 1}, /* only the primary asks for inline data */
    {VERB_CREATE_QP, ENOMEM, FOREVER, FAILS, {"ibv_create_qp", "rxe0:2"}},
    {VERB_MODIFY_TO_INIT, EIO, 1, FAILS, {"ibv_modify_qp to INIT"}},
    {VERB_MODIFY_TO_RTR, ETIMEDOUT, 2, SURVIVES},
    {VERB_MODIFY_TO_RTR, ETIMEDOUT, FOREVER, FAILS, {"to RTR", "fe80::a", "fe80::b", "GID_INDEX"}},
    {VERB_MODIFY_TO_RTR, EINVAL, 1, FAILS, {"ibv_modify_qp to RTR", "Invalid argument"}},
    {VERB_MODIFY_TO_RTS, EIO, 1, FAILS, {"ibv_modify_qp to RTS"}})

FAULTS(on_the_data_path,
    {VERB_POST_RECV, ENOMEM, 1, FAILS, {"ibv_post_recv"}, 3},
    {VERB_POST_SEND, ENOMEM, 1, FAILS, {"ibv_post_send"}, 5},
    {VERB_POLL_CQ, EIO, 1, FAILS, {"ibv_poll_cq"}, 3},
    {VERB_POLL_CQ, EIO, FOREVER, FAILS, {"ibv_poll_cq"}, 2},
    {VERB_REQ_NOTIFY_CQ, EIO, 1, FAILS, {"ibv_req_notify_cq"}, 2},
    {VERB_GET_CQ_EVENT, EIO, 1, FAILS, {"ibv_get_cq_event"}, 2},
    {VERB_GET_CQ_EVENT, EAGAIN, 1, SURVIVES, {NULL}, 1})

FAULTS(in_completions,
    {VERB_SEND_COMPLETION, IBV_WC_RETRY_EXC_ERR, 1, FAILS,
     {"was lost, as seen by", "GID fe80::a, LID 7", "GID fe80::b, LID 9", "the usual causes"}, 4},
    {VERB_SEND_COMPLETION, IBV_WC_REM_ACCESS_ERR, 1, FAILS, {"remote access error"}, 2},
    {VERB_SEND_COMPLETION, IBV_WC_LOC_PROT_ERR, 1, FAILS, {"local protection error"}, 1},
    {VERB_RECV_COMPLETION, IBV_WC_LOC_LEN_ERR, 1, FAILS, {"local length error"}, 5})

FAULTS(as_events,
    {VERB_GET_ASYNC_EVENT, EIO, 1, FAILS, {"ibv_get_async_event"}, .spared = 1},
    {VERB_EVENT, IBV_EVENT_PORT_ERR, 1, FAILS, {"port error", "rxe0:2"}, 2},
    {VERB_EVENT, IBV_EVENT_QP_FATAL, 1, FAILS, {"work queue catastrophic error", "link to rank"}, 3},
    {VERB_EVENT, IBV_EVENT_CQ_ERR, 1, FAILS, {"CQ error"}, 1},
    {VERB_EVENT, IBV_EVENT_DEVICE_FATAL, 1, FAILS, {"local catastrophic error"}, 2})

FAULTS(while_closing,
    {VERB_MODIFY_TO_ERROR, EIO, 1, SURVIVES},
    {VERB_DESTROY_QP, EIO, 1, SURVIVES, {"ibv_destroy_qp"}},
    {VERB_DEREG_MR, EIO, 1, SURVIVES, {"ibv_dereg_mr"}},
    {VERB_DESTROY_CQ, EIO, 1, SURVIVES, {"ibv_destroy_cq"}},
    {VERB_DESTROY_CHANNEL, EIO, 1, SURVIVES, {"ibv_destroy_comp_channel"}},
    {VERB_DEALLOC_PD, EIO, 1, SURVIVES, {"ibv_dealloc_pd"}},
    {VERB_CLOSE_DEVICE, EIO, 1, SURVIVES})
/* clang-format on */
