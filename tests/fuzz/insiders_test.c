/* Whoever is let in can end the job with nonsense. But no rank may crash, hang or leak. These jobs
 * have no token, so that the nonsense needs no tags to reach the code that reads it. */
#include <stdio.h>

#include "base/fd.h"
#include "membership/rendezvous_client.h"
#include "session/session.h"
#include "tests/fuzz/target.h"
#include "tests/support/job.h"

#define MESSAGES 30
#define PATIENCE_MS 100

/* As if the library had sent it. The control lock is held. */
static void slip_in(const struct connection *connection,
                    const ProtobufCMessageDescriptor *descriptor)
{
    struct garble input = {.bytes = 0};
    garble_message(&input, descriptor);
    if (connection && connection_flushed(connection))
        send(connection->watch.fd, input.data, input.bytes, MSG_NOSIGNAL);
}

static void babble_at_the_coordinator(struct session *session)
{
    const struct coordinator *coordinator = &session->control_plane.control.coordinator;
    slip_in(session->control_plane.control.channel.connection, &verbena__control_frame__descriptor);
    if (coordinator->ranks)
        slip_in(coordinator->ranks[garble_below(session->roster.size)].channel.connection,
                &verbena__control_frame__descriptor);
}

/* Since a failure ends the coordinator's interest in all that follows. */
static void favour_inquiries(void)
{
    garble_learn("inquiry", 0);
    garble_learn("answer", 0);
    for (int number = 1; number <= 3; number++) {
        garble_learn("question", number);
        garble_learn("sequence", number);
    }
}

static void babble_at_the_rendezvous(struct session *session)
{
    slip_in(session->control_plane.membership.rendezvous->contacts[0].connection,
            &verbena__to_rendezvous__descriptor);
    /* The server keeps its clients to itself. */
    for (int fd = 0; fd < 256; fd++) {
        struct address own = socket_own_address(fd);
        if (own.any.sa_family == AF_INET && address_port(&own) == job_port())
            slip_in(&(struct connection){.watch.fd = fd}, &verbena__from_rendezvous__descriptor);
    }
}

static void babble_to_proposers(struct session *session)
{
    list_for_each (connection, &session->control_plane.membership.acceptor.proposers,
                   struct connection, node)
        slip_in(connection, &verbena__response__descriptor);
}

static void babble(struct session *session, void (*once)(struct session *))
{
    for (size_t left = 1 + garble_below(MESSAGES); left--;) {
        lock_acquire(&session->control_plane.lock);
        once(session);
        lock_release(&session->control_plane.lock);
    }
}

/* The others wait for this rank's vb_reform meanwhile. */
static void await_proposer(struct session *session)
{
    lock_acquire(&session->control_plane.lock);
    for (int64_t end = clock_after_ms(PATIENCE_MS);
         list_empty(&session->control_plane.membership.acceptor.proposers) && clock_now() < end;)
        signal_wait(&session->control_plane.changed, &session->control_plane.lock, end);
    lock_release(&session->control_plane.lock);
}

static void pester_as_proposer(const struct target *listener)
{
    static const uint8_t hello[] = {'V', 'B', 'N', 1, 0, 0, 0, 2, 2 << 3, true};
    struct garble input = {.bytes = sizeof hello};
    memcpy(input.data, hello, sizeof hello);
    for (int i = 0; i < 3; i++)
        garble_message(&input, &verbena__paxos_message__descriptor);
    target_send(listener, &input);
}

static void pester_listeners(const struct target_list *victim)
{
    const struct target *target = &victim->items[garble_below(victim->count)];
    for (int i = 0; i < MESSAGES; i++)
        target_pester(target, true);
}

static void pester_acceptor(const struct target_list *victim)
{
    for (size_t i = 0; i < victim->count; i++)
        for (int j = 0; victim->items[i].kind == TARGET_CONTROL && j < 4 * MESSAGES; j++)
            pester_as_proposer(&victim->items[i]);
}

/* Only now, since vb_init must succeed on a slow machine too. */
static void shorten_deadlines(struct session *session)
{
    struct settings *settings = &session->settings;
    lock_acquire(&session->control_plane.lock);
    settings->timeout_ms = settings->join_timeout_ms = settings->finalize_timeout_ms =
        settings->heartbeat_timeout_ms = PATIENCE_MS;
    lock_release(&session->control_plane.lock);
}

enum mischief {
    AT_THE_COORDINATOR,
    AT_THE_RENDEZVOUS,
    AT_LISTENERS,
    AS_PROPOSER,
    AS_ACCEPTOR,
    MISCHIEFS
};

static void play_round(enum mischief mischief, bool is_culprit)
{
    vb_comm *comm = job_join();
    struct session *session = comm->session;
    const struct target_list *victim = &targets_share(comm)[garble_below(vb_size(comm))];
    targets_learn_secrets(comm);
    job_meet();
    if (mischief == AT_THE_COORDINATOR && garble_below(4))
        favour_inquiries();
    if (mischief == AT_THE_COORDINATOR)
        babble(session, babble_at_the_coordinator);
    if (mischief == AT_THE_RENDEZVOUS)
        babble(session, babble_at_the_rendezvous);
    if (is_culprit && mischief == AT_LISTENERS)
        pester_listeners(victim);
    if (is_culprit && mischief == AS_PROPOSER)
        pester_acceptor(victim);
    job_meet();

    shorten_deadlines(session);
    vb_admit(comm, NULL);
    if (is_culprit && mischief == AS_ACCEPTOR) {
        await_proposer(session);
        babble(session, babble_to_proposers);
    }
    vb_reform(comm);
    vb_barrier(comm, NULL, NULL);
    job_meet();
    vb_finalize(comm);
    job_meet();
}

JOB(insiders, crash_no_rank, .ranks = 3, .joins_itself = true, .deadline_s = 600,
    .settings = "VERBENA_MIN_REPLICAS=1 VERBENA_MAX_REPLICAS=3 VERBENA_LAST_CALL_MS=600000")
{
    garble_seed(rank);
    for (int round = 0; round < MISCHIEFS * size * garble_scale(); round++) {
        check_context("round %d, mischief %d", round, round % MISCHIEFS);
        play_round(round % MISCHIEFS, rank == round / MISCHIEFS % size);
    }
}

static void serve_for_a_moment(struct loop *loop)
{
    for (int i = 0; i < 4 * MESSAGES; i++)
        loop_run(loop, 0, NULL);
}

JOB(insiders, do_not_crash_the_server_of_a_fixed_job, .ranks = 1, .joins_itself = true,
    .deadline_s = 600)
{
    static struct settings settings = {.world_size = 3, .heartbeat_timeout_ms = 4};
    struct target target = {.kind = TARGET_RENDEZVOUS};
    struct loop loop;
    MUST(address_parse("127.0.0.1", job_port(), &target.address));
    MUST(loop_open(&loop));
    garble_seed(rank);
    garble_learn("presence", 0);
    garble_learn("world_size", 3);
    garble_learn("member", false);
    garble_learn("pid", 1);
    garble_learn_text("job_name", "");
    garble_learn_text("address", "127.0.0.1");
    for (int round = 0; round < 100 * garble_scale(); round++) {
        struct rendezvous_server *server;
        int callers[8];
        MUST(rendezvous_server_open(&settings, &loop, 1, &(Verbena__Generation *){NULL},
                                    &target.address, &server));
        for (size_t i = 0; i < COUNT_OF(callers); i++) {
            struct garble input = {.bytes = 0};
            for (size_t left = 1 + garble_below(2); left--;)
                garble_message(&input, &verbena__to_rendezvous__descriptor);
            send(callers[i] = target_call(&target), input.data, input.bytes, MSG_NOSIGNAL);
            if (!garble_below(4))
                shutdown(callers[i], SHUT_WR);
            serve_for_a_moment(&loop);
        }
        rendezvous_server_close(&server);
        for (size_t i = 0; i < COUNT_OF(callers); i++)
            fd_close(&callers[i]);
    }
    loop_close(&loop);
}
