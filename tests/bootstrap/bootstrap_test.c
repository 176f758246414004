/* The application's store and allgather. */
#include <stdatomic.h>
#include <string.h>
#include <unistd.h>

#include "base/clock.h"
#include "tests/bootstrap/meeting.h"

TestSuite(bootstrap, .timeout = 120);

#define RANKS 12

static struct {
    pthread_mutex_t mutex;
    atomic_int requests;
    size_t count;
    struct value {
        char key[64];
        size_t bytes;
        uint8_t data[RANKS * MEMBER_INFO_BYTES_MAX];
    } values[2 * (RANKS + 1)];
} table = {PTHREAD_MUTEX_INITIALIZER};

static struct value *find(const char *key)
{
    for (size_t i = 0; i < table.count; i++)
        if (strcmp(table.values[i].key, key) == 0)
            return &table.values[i];
    return NULL;
}

static int table_set(void *context, const char *key, const void *data, size_t bytes)
{
    table.requests++;
    pthread_mutex_lock(&table.mutex);
    struct value *value = find(key);
    if (!value)
        value = &table.values[table.count++];
    text_copy(value->key, sizeof value->key, key);
    memcpy(value->data, data, value->bytes = bytes);
    pthread_mutex_unlock(&table.mutex);
    return 0;
}

static int table_get(void *context, const char *key, void *data, size_t capacity, size_t *bytes,
                     int64_t timeout_ms)
{
    table.requests++;
    for (int64_t deadline = clock_after_ms(timeout_ms);; usleep(1000)) {
        pthread_mutex_lock(&table.mutex);
        const struct value *value = find(key);
        if (value) {
            *bytes = value->bytes;
            memcpy(data, value->data, MIN(*bytes, capacity));
        }
        pthread_mutex_unlock(&table.mutex);
        if (value || clock_now() >= deadline)
            return !value;
    }
}

static struct attendee *plan_store(size_t count, int size, const char *job_id)
{
    struct attendee *ranks = meeting_plan(count, size, "");
    for (size_t i = 0; i < count; i++) {
        text_copy(ranks[i].settings.socket_ifname, SETTING_TEXT_MAX, "lo");
        ranks[i].settings.bootstrap = (struct bootstrap){.set = table_set, .get = table_get};
        text_copy(ranks[i].settings.job_id, SETTING_TEXT_MAX, job_id);
    }
    return ranks;
}

Test(bootstrap, a_store_gets_a_few_requests_for_each_rank)
{
    struct attendee *ranks = plan_store(RANKS, RANKS, "job");
    for (int i = 0; i < RANKS; i++)
        ranks[i].info_unit = MEMBER_INFO_BYTES_MAX / 5;
    meeting_run(ranks, RANKS);
    meeting_expect_success(ranks, RANKS);
    cr_expect_leq(table.requests, 4 * RANKS);
    cr_expect_eq(ranks[1].addresses.store.length, 0);
    cr_expect_gt(ranks[1].addresses.offer.length, 0);
}

Test(bootstrap, a_store_serves_each_job_id_once)
{
    const char *jobs[] = {"one", "two"};
    for (size_t i = 0; i < COUNT_OF(jobs); i++) {
        struct attendee *ranks = plan_store(2, 2, jobs[i]);
        meeting_run(ranks, 2);
        meeting_expect_success(ranks, 2);
    }
    struct attendee *again = plan_store(2, 2, "one");
    meeting_run(&again[1], 1);
    meeting_expect_failure(&again[1], 1, VB_ERR_MISMATCH, "a VERBENA_JOB_ID of its own");
}

Test(bootstrap, a_store_names_the_absent_on_every_rank)
{
    struct attendee *ranks = plan_store(3, 6, "job");
    ranks[0].settings.join_timeout_ms = 1000;
    ranks[1].settings.join_timeout_ms = 700;
    meeting_run(ranks, 3);
    meeting_expect_failure(ranks, 3, VB_ERR_TIMEOUT, "ranks 3-5 never came");
}

Test(bootstrap, a_store_shows_differing_sizes)
{
    struct attendee *ranks = plan_store(3, 3, "job");
    ranks[1].settings.world_size = 2;
    meeting_run(ranks, 3);
    meeting_expect_failure(ranks, 3, VB_ERR_MISMATCH, "rank 1 has WORLD_SIZE 2, but rank 0 has 3");
}

Test(bootstrap, a_store_shows_differing_tokens)
{
    struct attendee *ranks = plan_store(3, 3, "job");
    for (int i = 0; i < 3; i++)
        text_copy(ranks[i].settings.token, SETTING_TEXT_MAX, i < 2 ? "secret" : "Secret");
    meeting_run(ranks, 3);
    meeting_expect_failure(ranks, 3, VB_ERR_MISMATCH, "has another; give all ranks");
}

Test(bootstrap, a_member_info_over_the_limit_is_refused)
{
    struct attendee *second = plan_store(2, 2, "job") + 1;
    second->info_unit = MEMBER_INFO_BYTES_MAX + 1;
    meeting_run(second, 1);
    meeting_expect_failure(second, 1, VB_ERR_INVALID, "over the limit of 16384");
}

static int failing_get(void *context, const char *key, void *data, size_t capacity, size_t *bytes,
                       int64_t timeout_ms)
{
    return 5;
}

Test(bootstrap, a_failing_store_is_not_a_timeout)
{
    struct attendee *ranks = plan_store(2, 2, "job");
    ranks[0].settings.bootstrap.get = failing_get;
    meeting_run(ranks, 2);
    meeting_expect_failure(&ranks[0], 1, VB_ERR_SYSTEM,
                           "returned 5 for getting \"verbena/job/card/0\"");
    meeting_expect_failure(&ranks[1], 1, VB_ERR_PEER, "rank 0 failed: the application's store");
}

static pthread_barrier_t barrier;
static const void *blocks[RANKS];

/* The context is the caller's place among `blocks`. */
static int allgather(void *context, const void *mine, void *all, size_t bytes)
{
    *(const void **)context = mine;
    pthread_barrier_wait(&barrier);
    for (size_t i = 0; i < RANKS; i++)
        memcpy((char *)all + i * bytes, blocks[i], bytes);
    pthread_barrier_wait(&barrier);
    return 0;
}

static struct attendee *plan_allgather(void)
{
    pthread_barrier_init(&barrier, NULL, RANKS);
    struct attendee *ranks = meeting_plan(RANKS, RANKS, "");
    for (size_t i = 0; i < RANKS; i++) {
        text_copy(ranks[i].settings.socket_ifname, SETTING_TEXT_MAX, "lo");
        ranks[i].settings.bootstrap = (struct bootstrap){allgather, .context = &blocks[i]};
    }
    return ranks;
}

Test(bootstrap, an_allgather_carries_member_infos_of_unequal_sizes)
{
    struct attendee *ranks = plan_allgather();
    meeting_run(ranks, RANKS);
    meeting_expect_success(ranks, RANKS);
}

Test(bootstrap, an_allgather_in_another_order_is_refused)
{
    struct attendee *ranks = plan_allgather();
    ranks[2].settings.rank = 3;
    meeting_run(ranks, RANKS);
    meeting_expect_failure(ranks, RANKS, VB_ERR_MISMATCH, "block 2 of 12");
}

/* Open MPI gives the shell's variables only to the ranks on its own host. */
Test(bootstrap, an_allgather_shows_a_missing_token)
{
    struct attendee *ranks = plan_allgather();
    for (int i = 0; i < RANKS / 2; i++)
        text_copy(ranks[i].settings.token, SETTING_TEXT_MAX, "secret");
    meeting_run(ranks, RANKS);
    meeting_expect_failure(ranks, RANKS, VB_ERR_MISMATCH, "has a VERBENA_TOKEN, but rank 6");
}

static int failing_allgather(void *context, const void *mine, void *all, size_t bytes)
{
    return -3;
}

Test(bootstrap, a_failing_allgather_is_reported)
{
    struct attendee *first = meeting_plan(1, 2, "");
    first->settings.bootstrap.allgather = failing_allgather;
    meeting_run(first, 1);
    meeting_expect_failure(first, 1, VB_ERR_SYSTEM, "allgather returned -3");
}
