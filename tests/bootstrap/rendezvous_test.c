/* The rendezvous server of a job of a fixed size, on loopback. */
#include <dirent.h>
#include <stdio.h>
#include <string.h>
#include <sys/resource.h>
#include <unistd.h>

#include "tests/bootstrap/meeting.h"

TestSuite(rendezvous, .timeout = 120);

static struct attendee *plan(size_t count, int size)
{
    struct address address = port_reserve();
    return meeting_plan(count, size, address_text(&address).text);
}

static int count_entries(const char *path)
{
    DIR *folder = opendir(path);
    cr_assert(folder);
    int count = 0;
    while (folder && readdir(folder))
        count++;
    if (folder)
        closedir(folder);
    return count;
}

Test(rendezvous, a_group_of_one_needs_no_endpoint)
{
    struct attendee *alone = meeting_plan(1, 1, "");
    meeting_run(alone, 1);
    meeting_expect_success(alone, 1);
}

Test(rendezvous, a_job_on_loopback_listens_only_there)
{
    struct address address = port_reserve();
    char endpoint[32];
    snprintf(endpoint, sizeof endpoint, "LocalHost:%d", address_port(&address));
    struct attendee *ranks = meeting_plan(3, 3, endpoint);
    meeting_run(ranks, 3);
    meeting_expect_success(ranks, 3);
    for (int i = 0; i < 3; i++) {
        cr_expect_str_eq(address_text(&ranks[i].addresses.listen).text, "127.0.0.1:0");
        cr_expect_str_eq(address_text(&ranks[i].addresses.offer).text, "127.0.0.1:0");
        cr_expect_str_eq(address_text(&ranks[i].addresses.store).text, address_text(&address).text);
    }
}

Test(rendezvous, many_ranks_with_the_largest_member_infos)
{
    struct attendee *ranks = plan(40, 40);
    for (int i = 0; i < 40; i++)
        ranks[i].info_unit = MEMBER_INFO_BYTES_MAX / 4;
    meeting_run(ranks, 40);
    meeting_expect_success(ranks, 40);
}

Test(rendezvous, rounds_reuse_the_port_and_leave_nothing_behind)
{
    struct attendee *ranks = plan(4, 4);
    meeting_run(ranks, 4); /* a sanitizer starts a thread of its own with the first */
    int descriptors = count_entries("/proc/self/fd"), threads = count_entries("/proc/self/task");
    for (int round = 0; round < 50; round++) {
        meeting_run(ranks, 4);
        meeting_expect_success(ranks, 4);
    }
    cr_expect_eq(count_entries("/proc/self/fd"), descriptors);
    /* A joined thread stays listed for a moment. */
    for (int i = 0; i < 500 && count_entries("/proc/self/task") > threads; i++)
        usleep(10000);
    cr_expect_leq(count_entries("/proc/self/task"), threads);
}

Test(rendezvous, rank_0_may_start_last)
{
    struct attendee *ranks = plan(3, 3);
    ranks[0].delay_ms = 200;
    meeting_run(ranks, 3);
    meeting_expect_success(ranks, 3);
}

Test(rendezvous, any_rank_may_host_the_server)
{
    struct attendee *ranks = plan(3, 3);
    for (int i = 0; i < 3; i++)
        ranks[i].settings.store_rank = 2;
    meeting_run(ranks, 3);
    meeting_expect_success(ranks, 3);
    ranks[0].settings.join_timeout_ms = 50;
    meeting_run(ranks, 1);
    meeting_expect_failure(ranks, 1, VB_ERR_TIMEOUT, "rank 2 never came");
}

Test(rendezvous, passes_over_dead_and_silent_endpoints)
{
    struct address dead = port_reserve(), silent = port_reserve();
    struct attendee *ranks = plan(2, 2);
    int fd;
    cr_assert_eq(socket_listen(&silent, &fd), VB_OK);
    ranks[1].settings.endpoints[0] = '\0';
    text_append(ranks[1].settings.endpoints, SETTING_TEXT_MAX, "%s,%s,%s", address_text(&dead).text,
                address_text(&silent).text, ranks[0].settings.endpoints);
    meeting_run(ranks, 2);
    meeting_expect_success(ranks, 2);
}

static struct attendee *plan_with_three_names(int size)
{
    struct address address = port_reserve();
    int port = address_port(&address);
    char endpoints[64];
    snprintf(endpoints, sizeof endpoints, "127.0.0.1:%d,localhost:%d,LOCALHOST:%d", port, port,
             port);
    return meeting_plan(size, size, endpoints);
}

Test(rendezvous, endpoints_may_lead_to_one_server)
{
    struct attendee *ranks = plan_with_three_names(12);
    ranks[11].delay_ms = 300;
    meeting_run(ranks, 12);
    meeting_expect_success(ranks, 12);
}

static int64_t last_call(const struct rendezvous_client *client)
{
    int64_t last = 0;
    for (size_t i = 0; i < client->contact_count; i++)
        if (client->contacts[i].connection)
            last = MAX(last, client->contacts[i].connection->opened);
    return last;
}

static void expect_calls_to_end(struct control_plane *plane)
{
    const int64_t calm = 2 * RENDEZVOUS_CALL_INTERVAL;
    for (int64_t end = clock_now() + 20 * SECOND; clock_now() < end;) {
        int64_t last = last_call(plane->membership.rendezvous);
        if (last && loop_now(&plane->loop) > last + calm)
            return;
        signal_wait(&plane->changed, &plane->lock, clock_after_ms(10));
    }
    cr_expect_fail("a member keeps calling the rendezvous server");
}

Test(rendezvous, a_member_keeps_one_connection_to_a_server_with_three_names)
{
    struct attendee *ranks = plan_with_three_names(2);
    for (int i = 0; i < 2; i++) {
        ranks[i].settings.elastic = true;
        ranks[i].settings.is_host = HOSTING_AUTO;
        ranks[i].settings.min_ranks = ranks[i].settings.max_ranks = 2;
        ranks[i].before_leaving = expect_calls_to_end;
    }
    meeting_run(ranks, 2);
    meeting_expect_success(ranks, 2);
}

static int call_and_send(const struct address *address, const void *data, size_t bytes)
{
    for (int attempt = 0; attempt < 3000; attempt++, usleep(10000)) {
        int fd = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
        if (connect(fd, &address->any, address->length) == 0) {
            cr_assert_eq(send(fd, data, bytes, MSG_NOSIGNAL), (ssize_t)bytes);
            return fd;
        }
        close(fd);
    }
    cr_assert_fail("the server never listened");
    return -1;
}

Test(rendezvous, junk_and_silence_do_not_affect_the_job)
{
    struct address address = port_reserve();
    struct attendee *ranks = meeting_plan(2, 2, address_text(&address).text);
    meeting_start(&ranks[0], 1);
#define SEND(text) call_and_send(&address, text, sizeof(text) - 1)
    SEND("");
    SEND("GET / HTTP/1.1\r\n\r\n");
    SEND("VBN\1\377\377\377\377");     /* too long */
    SEND("VBN\1\0\0\0\3\377\377\377"); /* malformed */
    SEND("VBN\1\0\0\1\0half");
    SEND("VBN\1\0\0\0\2\x1a\0");        /* the end of the job, from no member */
    SEND("VBN\1\0\0\0\4\x0a\2\x50\2");  /* a rank with no member info */
    close(SEND("VBN\1\0\0\0\2\x0a\0")); /* an empty presence, and gone */
    meeting_run(&ranks[1], 1);
    meeting_finish(&ranks[0], 1);
    meeting_expect_success(ranks, 2);
}

Test(rendezvous, a_rank_of_another_job_fails_alone)
{
    struct attendee *ranks = plan(3, 2), *outsider = &ranks[2];
    outsider->settings.rank = 1;
    outsider->settings.world_size = 5;
    text_copy(outsider->settings.job_id, SETTING_TEXT_MAX, "other");
    meeting_start(&ranks[0], 1);
    meeting_run(outsider, 1);
    meeting_run(&ranks[1], 1);
    meeting_finish(&ranks[0], 1);
    meeting_expect_success(ranks, 2);
    meeting_expect_failure(outsider, 1, VB_ERR_MISMATCH, "VERBENA_JOB_ID is \"other\"");
}

Test(rendezvous, a_rank_with_a_wrong_token_or_none_fails_alone)
{
    struct attendee *ranks = plan(4, 2), *outsiders = &ranks[2];
    for (int i = 0; i < 3; i++)
        text_copy(ranks[i].settings.token, SETTING_TEXT_MAX, i < 2 ? "right" : "wrong");
    outsiders[0].settings.rank = outsiders[1].settings.rank = 1;
    meeting_start(&ranks[0], 1);
    meeting_run(outsiders, 2);
    meeting_run(&ranks[1], 1);
    meeting_finish(&ranks[0], 1);
    meeting_expect_success(ranks, 2);
    meeting_expect_failure(outsiders, 2, VB_ERR_MISMATCH, "VERBENA_TOKEN");
}

Test(rendezvous, two_processes_with_one_rank_fail_all)
{
    struct attendee *ranks = plan(3, 3);
    ranks[2].settings.rank = 1;
    meeting_run(ranks, 3);
    meeting_expect_failure(ranks, 3, VB_ERR_MISMATCH, "two processes have RANK 1: pid ");
}

Test(rendezvous, differing_sizes_fail_all_even_a_latecomer)
{
    struct attendee *ranks = plan(3, 3);
    ranks[1].settings.world_size = 4;
    meeting_start(&ranks[0], 1);
    meeting_run(&ranks[1], 1);
    meeting_run(&ranks[2], 1);
    meeting_finish(&ranks[0], 1);
    meeting_expect_failure(ranks, 3, VB_ERR_MISMATCH, "has WORLD_SIZE 4, but rank 0 has 3");
}

Test(rendezvous, a_rank_with_bounds_fails_alone)
{
    struct attendee *ranks = plan(3, 2), *outsider = &ranks[2];
    outsider->settings.elastic = true;
    outsider->settings.is_host = HOSTING_NO;
    meeting_start(&ranks[0], 1);
    meeting_run(outsider, 1);
    meeting_run(&ranks[1], 1);
    meeting_finish(&ranks[0], 1);
    meeting_expect_success(ranks, 2);
    meeting_expect_failure(outsider, 1, VB_ERR_MISMATCH, "VERBENA_MAX_REPLICAS");
}

Test(rendezvous, a_rank_that_leaves_is_named)
{
    struct attendee *ranks = plan(3, 4);
    ranks[2].leaves_early = true;
    meeting_run(ranks, 3);
    meeting_expect_failure(ranks, 2, VB_ERR_PEER, "rank 2 (pid ");
}

static _Atomic bool waiting;

static void await_rank_0s_end(struct control_plane *plane)
{
    waiting = true;
    while (plane->membership.change.outcome == VB_PENDING)
        signal_wait(&plane->changed, &plane->lock, NEVER);
    cr_expect_eq(plane->membership.change.outcome, VB_ERR_PEER);
    cr_expect(
        strstr(plane->membership.change.problem, "rank 0, which ran the rendezvous server, left"));
}

static void await_rank_1(struct control_plane *plane)
{
    while (!waiting)
        signal_wait(&plane->changed, &plane->lock, clock_after_ms(1));
}

Test(rendezvous, the_servers_rank_is_named_if_it_leaves)
{
    struct attendee *ranks = plan(2, 3);
    ranks[0].leaves_early = ranks[1].leaves_early = true;
    ranks[0].before_leaving = await_rank_1;
    ranks[1].before_leaving = await_rank_0s_end;
    meeting_run(ranks, 2);
    cr_expect(waiting);
}

Test(rendezvous, a_rank_that_retries_waits_for_the_next_round)
{
    struct attendee *ranks = plan(4, 4);
    ranks[2].leaves_early = true;
    meeting_start(&ranks[0], 1);
    meeting_run(&ranks[1], 2);
    meeting_expect_failure(&ranks[1], 1, VB_ERR_PEER, "rank 2 (pid ");
    ranks[2].leaves_early = false;
    meeting_start(&ranks[1], 2);
    meeting_finish(&ranks[0], 1);
    meeting_expect_failure(ranks, 1, VB_ERR_PEER, "rank 2 (pid ");

    meeting_start(&ranks[0], 1);
    meeting_start(&ranks[3], 1);
    meeting_finish(ranks, 4);
    meeting_expect_success(ranks, 4);
}

Test(rendezvous, a_port_in_use_is_named_with_the_fix)
{
    struct address address = port_reserve();
    int fd;
    cr_assert_eq(socket_listen(&address, &fd), VB_OK);
    struct attendee *ranks = meeting_plan(2, 2, address_text(&address).text);
    ranks[1].settings.join_timeout_ms = 200;
    meeting_run(ranks, 2);
    meeting_expect_failure(&ranks[0], 1, VB_ERR_SYSTEM,
                           "in use; choose a free port with MASTER_PORT");
    meeting_expect_failure(&ranks[1], 1, VB_ERR_TIMEOUT, "nothing answers at 127.0.0.1:");
}

Test(rendezvous, too_few_descriptors_show_at_once)
{
    struct attendee *first = plan(1, 1000);
    struct rlimit limit;
    getrlimit(RLIMIT_NOFILE, &limit);
    limit.rlim_cur = 256;
    setrlimit(RLIMIT_NOFILE, &limit);
    meeting_run(first, 1);
    meeting_expect_failure(first, 1, VB_ERR_SYSTEM, "may open 256; raise `ulimit -n`");
}

static void expect_absent_ranks_named(int first_to_give_up)
{
    struct attendee *ranks = plan(4, 10);
    ranks[2].settings.rank = 4;
    ranks[first_to_give_up].settings.join_timeout_ms = 1000;
    meeting_run(ranks, 4);
    meeting_expect_failure(ranks, 4, VB_ERR_TIMEOUT, "ranks 2, 5-9 never came within 1000 ms");
}

Test(rendezvous, all_name_the_absent_at_rank_0s_deadline)
{
    expect_absent_ranks_named(0);
}

Test(rendezvous, all_name_the_absent_at_another_ranks_deadline)
{
    expect_absent_ranks_named(3);
}

Test(rendezvous, an_absent_rank_0_is_named)
{
    struct attendee *ranks = plan(2, 2);
    ranks[1].settings.join_timeout_ms = 100;
    meeting_run(&ranks[1], 1);
    meeting_expect_failure(&ranks[1], 1, VB_ERR_TIMEOUT, "rank 0 never came");
    meeting_expect_failure(&ranks[1], 1, VB_ERR_TIMEOUT, "Connection refused");
}
