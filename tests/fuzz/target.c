#include "tests/fuzz/target.h"

#include <poll.h>
#include <string.h>

#include "base/fd.h"
#include "membership/vote.h"
#include "proto/link.pb-c.h"
#include "proto/membership.pb-c.h"
#include "proto/rendezvous.pb-c.h"
#include "tests/support/job.h"

static struct target identify(int fd, const Verbena__MemberInfo *info)
{
    struct address address = socket_own_address(fd);
    int port = address_port(&address);
    if (address.any.sa_family == AF_UNIX || port == (int)info->link_port)
        return (struct target){address, TARGET_LINKS};
    if (port == job_port())
        return (struct target){address, TARGET_RENDEZVOUS};
    CHECK_THAT(port == (int)info->control_port, "teach this test what listens on port %d", port);
    return (struct target){address, TARGET_CONTROL};
}

/* From the descriptors, so that no listener is forgotten. */
static void list_own(const Verbena__MemberInfo *info, struct target_list *list)
{
    *list = (struct target_list){0};
    for (int fd = 0; fd < 256; fd++) {
        int listens = 0;
        getsockopt(fd, SOL_SOCKET, SO_ACCEPTCONN, &listens, &(socklen_t){sizeof listens});
        if (!listens)
            continue;
        struct target target = identify(fd, info);
        size_t i = 0;
        while (i < list->count && strcmp(address_text(&list->items[i].address).text,
                                         address_text(&target.address).text) != 0)
            i++;
        CHECK(i < TARGETS_MAX);
        list->items[i] = target;
        list->count += i == list->count;
    }
    CHECK(list->count >= 2);
}

const struct target_list *targets_share(vb_comm *comm)
{
    const struct roster *roster = &comm->session->roster;
    struct target_list *lists = job_shared();
    list_own(roster->members[roster->rank], &lists[roster->rank]);
    garble_forget();
    garble_learn_text("address", "127.0.0.1");
    garble_learn("endpoint_info", sizeof(struct endpoint_info));
    for (int rank = 0; rank < roster->size; rank++) {
        const Verbena__MemberInfo *info = roster->members[rank];
        garble_learn("pid", info->pid);
        garble_learn("control_port", info->control_port);
        garble_learn("link_port", info->link_port);
    }
    job_meet();
    return lists;
}

void targets_learn_secrets(vb_comm *comm)
{
    const struct session *session = comm->session;
    const Verbena__MemberInfo *own = session->control_plane.membership.info;
    garble_learn_text("job_name", session->settings.job_id);
    garble_learn_text("shared_settings", own->shared_settings);
    garble_learn("job", session->roster.generation->job);
    garble_learn("members", generation_hash_members(session->roster.generation));
    garble_learn("group", comm->communicator->group.id);
    garble_learn("machine", own->machine);
    garble_learn("host", own->host);
    garble_learn("pid_space", own->pid_space);
    garble_learn("transports", own->transports);
    garble_learn("liveness_fd", own->liveness_fd);
    for (int rank = 0; rank < session->roster.size; rank++) {
        garble_learn("id", session->roster.members[rank]->id);
        garble_learn("callee", session->roster.members[rank]->id);
        garble_learn("generation", rank / 2);
        garble_learn("number", rank);
        garble_learn("ballot", ballot_of(1 + rank / 2, rank));
        garble_learn("promised", ballot_of(1, rank));
        garble_learn("accepted", ballot_of(1, rank));
    }
}

/* ---- Calls ---- */

static int try_to_connect(const struct address *address)
{
    int fd = -1, error = 0;
    if (socket_connect(address, &fd) == VB_OK && socket_wait(fd, POLLOUT, NEVER))
        getsockopt(fd, SOL_SOCKET, SO_ERROR, &error, &(socklen_t){sizeof error});
    if (error)
        fd_close(&fd);
    return fd;
}

struct target target_at_endpoint(void)
{
    struct target target = {.kind = TARGET_RENDEZVOUS};
    MUST(address_parse("127.0.0.1", job_port(), &target.address));
    int fd;
    while ((fd = try_to_connect(&target.address)) < 0)
        sleep_ms(1);
    fd_close(&fd);
    return target;
}

int target_call(const struct target *target)
{
    int fd = try_to_connect(&target->address);
    CHECK_THAT(fd >= 0, "%s no longer listens", address_text(&target->address).text);
    return fd;
}

void target_send(const struct target *target, const struct garble *input)
{
    int fd = target_call(target);
    send(fd, input->data, input->bytes, MSG_NOSIGNAL);
    shutdown(fd, SHUT_WR);
    /* A link's socket is read only while the application is in a call, hence the deadline. */
    char answer[4 * KIB];
    for (int64_t deadline = clock_after_ms(200); socket_wait(fd, POLLIN, deadline);)
        if (recv(fd, answer, sizeof answer, 0) <= 0)
            break;
    fd_close(&fd);
}

void target_pester(const struct target *target, bool is_insider)
{
    static const ProtobufCMessageDescriptor *const hellos[] = {
        [TARGET_RENDEZVOUS] = &verbena__to_rendezvous__descriptor,
        [TARGET_CONTROL] = &verbena__control_hello__descriptor,
        [TARGET_LINKS] = &verbena__handshake__descriptor,
    };
    struct garble input = {.bytes = 0};
    for (size_t i = 0, frames = 1 + garble_below(6); i < frames; i++) {
        const ProtobufCMessageDescriptor *descriptor = i && target->kind == TARGET_CONTROL
                                                           ? &verbena__paxos_message__descriptor
                                                           : hellos[target->kind];
        if (garble_below(is_insider ? 12 : 2))
            garble_message(&input, descriptor);
        else
            garble_junk(&input, descriptor);
    }
    target_send(target, &input);
}
