/* Networks of other shapes, made of namespaces that lead nowhere else. The test's thread becomes
 * rank 0's host, and a rank's thread may move to a second one, at the far end of a veth pair. */
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mount.h>
#include <sys/wait.h>
#include <unistd.h>

#include "tests/bootstrap/meeting.h"

TestSuite(addresses, .timeout = 120);

enum { NO_NAMESPACES = 70, SCRIPT_FAILED };

/* ThreadSanitizer lets no forked child of a threaded process start threads. */
#ifndef __has_feature
#define __has_feature(name) 0 /* NOLINT(bugprone-reserved-identifier) */
#endif
#if defined(__SANITIZE_THREAD__) || __has_feature(thread_sanitizer)
#define CHILD_MAY_START_THREADS false
#else
#define CHILD_MAY_START_THREADS true
#endif

static pid_t first_host;

static void run_script(const char *script)
{
    char command[2048];
    snprintf(command, sizeof command, "set -e; PATH=$PATH:/usr/sbin:/sbin; first=%d; %s",
             first_host, script);
    if (system(command) != 0)
        _exit(SCRIPT_FAILED);
}

static bool write_file(const char *path, const char *text)
{
    FILE *file = fopen(path, "w");
    if (!file)
        return false;
    fputs(text, file);
    return fclose(file) == 0;
}

static bool become_root(void)
{
    char users[32], groups[32];
    snprintf(users, sizeof users, "0 %u 1", geteuid());
    snprintf(groups, sizeof groups, "0 %u 1", getegid());
    return unshare(CLONE_NEWUSER) == 0 && write_file("/proc/self/setgroups", "deny") &&
           write_file("/proc/self/uid_map", users) && write_file("/proc/self/gid_map", groups);
}

/* Gives this thread a network with only loopback, and an empty /etc/hosts. */
static bool become_host(void)
{
    if (unshare(CLONE_NEWNET | CLONE_NEWNS) ||
        mount("none", "/", "none", MS_REC | MS_PRIVATE, NULL) ||
        mount("none", "/mnt", "tmpfs", 0, NULL) || !write_file("/mnt/hosts", "") ||
        mount("/mnt/hosts", "/etc/hosts", "none", MS_BIND, NULL))
        return false;
    run_script("ip link set lo up");
    return true;
}

static void become_second_host(const char *script)
{
    if (!become_host())
        _exit(SCRIPT_FAILED);
    run_script(script);
}

static bool try_on_host(const char *script, struct attendee *ranks, size_t count)
{
    first_host = gettid();
    if (!become_host())
        return false;
    run_script(script);
    meeting_run(ranks, count);
    return true;
}

/* Without privileges it takes a user namespace, which only a process with one thread may make. */
static void run_on_host(const char *script, struct attendee *ranks, size_t count)
{
    if (try_on_host(script, ranks, count))
        return;
    pid_t child = fork();
    cr_assert_geq(child, 0);
    if (child == 0) {
        alarm(100);
        bool ran = CHILD_MAY_START_THREADS && become_root() && try_on_host(script, ranks, count);
        _exit(ran ? 0 : NO_NAMESPACES);
    }
    int status;
    cr_assert_eq(waitpid(child, &status, 0), child);
    if (WIFEXITED(status) && WEXITSTATUS(status) == NO_NAMESPACES)
        cr_skip_test("this user may not make network and mount namespaces");
    cr_assert_eq(status, 0);
}

static void expect_host(const struct address *address, const char *host)
{
    cr_expect_str_eq(address_host(address).text, host, "%s is not %s", address_host(address).text,
                     host);
}

#define WIRE_TO_FIRST_HOST                                                                         \
    "ip link add eth1 type veth peer name eth0 netns $first; ip link set eth1 up; "                \
    "on_first() { nsenter -t $first -n \"$@\"; }; on_first ip link set eth0 up; "

static void join_by_ipv4(void)
{
    become_second_host(WIRE_TO_FIRST_HOST
                       "on_first ip addr add 10.9.0.1/24 dev eth0; "
                       "ip addr add 10.9.0.2/24 dev eth1; echo 10.9.0.1 head >/etc/hosts");
}

Test(addresses, a_name_that_resolves_to_127_0_1_1_on_its_own_host)
{
    struct attendee *ranks = meeting_plan(3, 3, "head:29500");
    ranks[2].prepare = join_by_ipv4;
    run_on_host("echo 127.0.1.1 head >/etc/hosts", ranks, 3);
    meeting_expect_success(ranks, 3);
    cr_expect(address_is_loopback(&ranks[1].addresses.offer));
    cr_expect_not(address_is_loopback(&ranks[1].addresses.listen));
    expect_host(&ranks[2].addresses.offer, "10.9.0.2");
    expect_host(&ranks[2].addresses.store, "10.9.0.1");
}

static void join_by_ipv6(void)
{
    become_second_host(WIRE_TO_FIRST_HOST "ip addr del 127.0.0.1/8 dev lo; "
                                          "on_first ip addr add fd09::1/64 dev eth0 nodad; "
                                          "ip addr add fd09::2/64 dev eth1 nodad");
}

Test(addresses, ipv6_only)
{
    struct attendee *ranks = meeting_plan(2, 2, "[fd09::1]:29500");
    ranks[1].prepare = join_by_ipv6;
    run_on_host("ip addr del 127.0.0.1/8 dev lo", ranks, 2);
    meeting_expect_success(ranks, 2);
    expect_host(&ranks[0].addresses.offer, "fd09::1");
    expect_host(&ranks[1].addresses.offer, "fd09::2");
    expect_host(&ranks[1].addresses.listen, "::");
}

Test(addresses, localhost_with_ipv6_only)
{
    struct attendee *ranks = meeting_plan(2, 2, "localhost:29500");
    run_on_host("ip addr del 127.0.0.1/8 dev lo", ranks, 2);
    meeting_expect_success(ranks, 2);
    expect_host(&ranks[1].addresses.listen, "::1");
}

static void publish_name(void)
{
    run_script("echo 127.0.1.1 head >>/etc/hosts");
}

Test(addresses, a_name_that_resolves_only_later)
{
    struct attendee *ranks = meeting_plan(3, 3, "head:29500");
    ranks[2].delay_ms = 200;
    ranks[2].prepare = publish_name;
    run_on_host("true", ranks, 3);
    meeting_expect_success(ranks, 3);
}

/* As a pod's readiness probe does. */
static void publish_name_once_the_port_is_open(void)
{
    run_script("timeout 20 bash -c 'until : </dev/tcp/127.0.0.1/29500; do sleep 0.05; done' "
               "2>/dev/null; echo 10.9.0.1 head >>/etc/hosts");
}

Test(addresses, a_name_that_resolves_only_once_rank_0_listens)
{
    struct attendee *ranks = meeting_plan(3, 3, "head:29500");
    ranks[2].prepare = publish_name_once_the_port_is_open;
    run_on_host("ip link add eth0 type veth peer name eth1; ip link set eth0 up; "
                "ip addr add 10.9.0.1/24 dev eth0",
                ranks, 3);
    meeting_expect_success(ranks, 3);
    expect_host(&ranks[0].addresses.offer, "10.9.0.1");
    expect_host(&ranks[1].addresses.offer, "10.9.0.1");
}

/* The second host's own address comes first, and there a listener accepts nobody. */
static void join_past_a_silent_listener(void)
{
    join_by_ipv4();
    run_script("printf '127.0.0.1 head\\n10.9.0.1 head\\n' >/etc/hosts");
    struct address silent;
    int fd;
    if (address_parse("127.0.0.1", 29500, &silent) != VB_OK || socket_listen(&silent, &fd) != VB_OK)
        _exit(SCRIPT_FAILED);
}

Test(addresses, a_rank_goes_on_from_a_silent_address_to_the_next)
{
    struct attendee *ranks = meeting_plan(2, 2, "head:29500");
    ranks[0].settings.join_timeout_ms = ranks[1].settings.join_timeout_ms = 15000;
    ranks[1].prepare = join_past_a_silent_listener;
    run_on_host("echo 127.0.1.1 head >/etc/hosts", ranks, 2);
    meeting_expect_success(ranks, 2);
    expect_host(&ranks[1].addresses.store, "10.9.0.1");
}

Test(addresses, a_name_that_never_resolves)
{
    struct attendee *ranks = meeting_plan(2, 2, "head:29500");
    ranks[0].settings.join_timeout_ms = ranks[1].settings.join_timeout_ms = 100;
    run_on_host("true", ranks, 2);
    meeting_expect_failure(ranks, 2, VB_ERR_TIMEOUT, "cannot resolve head");
    /* So the time ran out in the wait for the ranks, and not in another before it. */
    meeting_expect_failure(&ranks[1], 1, VB_ERR_TIMEOUT, "rank 0 never came");
}

Test(addresses, rank_0_takes_the_endpoint_on_its_own_host)
{
    struct attendee *ranks = meeting_plan(2, 2, "10.9.0.7:29400,head:29500");
    run_on_host("echo 127.0.1.1 head >/etc/hosts", ranks, 2);
    meeting_expect_success(ranks, 2);
    cr_expect_eq(address_port(&ranks[1].addresses.store), 29500);
}

Test(addresses, an_interfaces_second_address_is_on_this_host)
{
    struct attendee *ranks = meeting_plan(2, 2, "10.9.1.7:29400,10.9.0.2:29500");
    run_on_host("ip link add eth0 type veth peer name eth1; ip link set eth0 up; "
                "ip addr add 10.9.0.1/24 dev eth0; ip addr add 10.9.0.2/24 dev eth0",
                ranks, 2);
    meeting_expect_success(ranks, 2);
    expect_host(&ranks[1].addresses.store, "10.9.0.2");
}

Test(addresses, a_rank_does_not_take_itself_for_the_store)
{
    struct attendee *ranks = meeting_plan(2, 2, "127.0.0.1:40000");
    ranks[0].delay_ms = 300;
    run_on_host("echo 40000 40007 >/proc/sys/net/ipv4/ip_local_port_range", ranks, 2);
    meeting_expect_success(ranks, 2);
}

/* The kernel gives listeners the odd ports of the range's lower half first, which are eight. */
Test(addresses, early_ranks_leave_the_endpoints_port_free)
{
    struct attendee *ranks = meeting_plan(9, 9, "127.0.0.1:40001");
    ranks[0].delay_ms = 300;
    run_on_host("echo 40000 40031 >/proc/sys/net/ipv4/ip_local_port_range", ranks, 9);
    meeting_expect_success(ranks, 9);
}

Test(addresses, early_ranks_leave_the_ports_of_all_endpoints_free)
{
    struct attendee *ranks = meeting_plan(9, 9, "10.9.0.7:40003,127.0.0.1:40001");
    ranks[0].delay_ms = 300;
    run_on_host("echo 40000 40031 >/proc/sys/net/ipv4/ip_local_port_range", ranks, 9);
    meeting_expect_success(ranks, 9);
}

#define FOUR_INTERFACES                                                                            \
    "ip link add docker0 type veth peer name eth0; ip link add ib0 type veth peer name eth1; "     \
    "n=0; for name in docker0 eth0 ib0 eth1; do n=$((n + 1)); "                                    \
    "ip addr add 10.9.$n.1/24 dev $name; ip link set $name up; done; "                             \
    "while ip -o link | grep -q NO-CARRIER && [ $((n += 1)) -lt 40 ]; do "                         \
    "sleep 0.05; done"

Test(addresses, the_interface_filter_chooses_the_offer)
{
    const char *filters[] = {"", "eth", "=eth1", "^eth", "^eth,ib", "lo", "wlan"};
    const char *offers[] = {"10.9.2.1", "10.9.2.1", "10.9.4.1",
                            "10.9.3.1", "10.9.1.1", "127.0.0.1"};
    struct attendee *ranks = meeting_plan(7, 6, "10.9.2.1:29500");
    for (size_t i = 0; i < COUNT_OF(filters); i++)
        text_copy(ranks[i].settings.socket_ifname, SETTING_TEXT_MAX, filters[i]);
    ranks[6].settings.rank = 1;
    run_on_host(FOUR_INTERFACES, ranks, 7);
    meeting_expect_success(ranks, 6);
    for (size_t i = 0; i < COUNT_OF(offers); i++)
        expect_host(&ranks[i].addresses.offer, offers[i]);
    meeting_expect_failure(&ranks[6], 1, VB_ERR_INVALID, "VERBENA_SOCKET_IFNAME is \"wlan\"");
    meeting_expect_failure(&ranks[6], 1, VB_ERR_INVALID, "ib0 (10.9.3.1)");
}
