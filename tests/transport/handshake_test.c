/* Two ranks' link threads, run by hand in one thread, over transports that move nothing. */
#include <criterion/criterion.h>
#include <stdio.h>
#include <unistd.h>

#include "base/error.h"
#include "base/fd.h"
#include "tests/support/port.h"
#include "transport/links.h"

static struct end {
    struct settings settings;
    vb_counters counters;
    struct loop loop;
    struct transport_context context;
    struct transport pathless, fallback;
    struct link link;
    struct links links;
    struct address address;
} ends[2];

static vb_status create_link(struct transport *transport, int peer, struct link **link,
                             struct endpoint_info *own)
{
    *link = &ends[!peer].link;
    **link = (struct link){transport, peer};
    return VB_OK;
}

static vb_status connect_link(struct link *link, const struct endpoint_info *theirs)
{
    bool has_path = link->transport == &ends[!link->peer].fallback;
    return has_path ? VB_OK : FAIL(VB_ERR_MISMATCH, "no rail joins them");
}

static vb_status start_link(struct link *link, int socket)
{
    fd_close(&socket);
    return VB_OK;
}

static struct route find_route(void *owner, int rank)
{
    return (struct route){&ends[!rank].pathless, ends[rank].address};
}

static vb_status find_fallback(void *owner, int rank, struct transport **transport)
{
    *transport = &ends[!rank].fallback;
    return VB_OK;
}

static void on_fault(void *owner, vb_status status, int peer)
{
    cr_assert_fail("%s", vb_last_error());
}

static void open_end(int rank)
{
    static const struct transport_ops ops = {
        .link_create = create_link, .link_connect = connect_link, .link_start = start_link};
    static const struct links_handler handler = {find_route, find_fallback};
    struct end *end = &ends[rank];
    *end = (struct end){.address = port_reserve()};
    cr_assert_eq(loop_open(&end->loop), VB_OK);
    end->context = (struct transport_context){.settings = &end->settings,
                                              .counters = &end->counters,
                                              .engine_loop = &end->loop,
                                              .link_loop = &end->loop,
                                              .fault = on_fault};
    end->pathless = end->fallback = (struct transport){&ops, &end->context};
    char name[64];
    snprintf(name, sizeof name, "verbena-handshake-test-%d-%d", getpid(), rank);
    struct address local = address_abstract(name);
    cr_assert_eq(links_listen(&end->links, &end->context, &end->address, &local), VB_OK);
    cr_assert_eq(links_serve(&end->links, 1, 1, rank, 2, &handler, end), VB_OK);
}

/* Bit n of the schedule says which rank runs in turn n. After those, they alternate. */
static void call_each_other(unsigned schedule, int turns)
{
    open_end(0);
    open_end(1);
    links_get(&ends[0].links, 1);
    links_get(&ends[1].links, 0);
    for (int turn = 0; !links_peek(&ends[0].links, 1) || !links_peek(&ends[1].links, 0); turn++) {
        cr_assert_lt(turn, 1000000, "schedule %#x makes no link", schedule);
        loop_run(&ends[(turn < turns ? schedule >> turn : (unsigned)turn) & 1].loop, 0, NULL);
    }
    for (struct end *end = ends; end < ends + 2; end++) {
        cr_assert_eq(end->link.transport, &end->fallback);
        links_close(&end->links);
        loop_close(&end->loop);
    }
}

/* One rank runs alone for a while, as when the other's link thread is in a slow command. */
Test(handshake, two_callers_with_no_path_fall_back_together)
{
    for (int shared = 0; shared <= 8; shared++)
        for (unsigned alone = 0; alone < 2; alone++)
            call_each_other((0xaau & ((1u << shared) - 1)) | (alone ? ~0u << shared : 0),
                            shared + 12);
}
