#include "tests/bootstrap/meeting.h"

#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

struct attendee *meeting_plan(size_t count, int size, const char *endpoints)
{
    struct attendee *attendees = mmap(NULL, count * sizeof *attendees, PROT_READ | PROT_WRITE,
                                      MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    cr_assert_neq(attendees, MAP_FAILED);
    for (size_t i = 0; i < count; i++) {
        attendees[i] = (struct attendee){.settings = {.rank = (int64_t)i,
                                                      .world_size = size,
                                                      .join_timeout_ms = 30000,
                                                      .heartbeat_timeout_ms = 30000,
                                                      .finalize_timeout_ms = 30000},
                                         .info_unit = 25,
                                         .status = VB_PENDING};
        text_copy(attendees[i].settings.endpoints, SETTING_TEXT_MAX, endpoints);
    }
    return attendees;
}

struct rank {
    struct attendee *attendee;
    struct control_plane plane;
    struct roster roster;
    struct rendezvous rendezvous;
    char padding[2 * MEMBER_INFO_BYTES_MAX];
};

static char *pad(struct rank *rank, size_t number)
{
    size_t bytes = number % 5 * rank->attendee->info_unit;
    for (size_t i = 0; i < bytes; i++)
        rank->padding[i] = (char)('a' + (number + i * 7) % 26);
    rank->padding[bytes] = '\0';
    return rank->padding;
}

static vb_status visit_and_leave(struct rank *rank, Verbena__MemberInfo draft)
{
    struct control_plane *plane = &rank->plane;
    const struct rendezvous_addresses *addresses = &rank->rendezvous.addresses;
    Verbena__MemberInfo *info;
    TRY(member_info_complete(draft, plane->membership.settings, &addresses->offer, &info));
    TRY(worker_open(plane->membership.settings, &plane->lock, &plane->worker));
    lock_acquire(&plane->lock);
    vb_status status = membership_introduce(&plane->membership, addresses, info);
    membership_join(&plane->membership, plane->worker);
    while (!plane->membership.rendezvous->contacts[0].has_answered)
        signal_wait(&plane->changed, &plane->lock, clock_after_ms(1));
    if (rank->attendee->before_leaving)
        rank->attendee->before_leaving(plane);
    lock_release(&plane->lock);
    return status;
}

/* As vb_init and vb_finalize would. */
static vb_status run_generation(const struct attendee *attendee, struct control_plane *plane)
{
    TRY(membership_adopt(&plane->membership));
    control_join(&plane->control);
    membership_open_generation(&plane->membership);
    control_ready(&plane->control, VB_OK);
    TRY(control_plane_await(plane, CONTROL_JOINING));
    if (attendee->before_leaving)
        attendee->before_leaving(plane);
    control_leave(&plane->control);
    return control_plane_await(plane, CONTROL_LEAVING);
}

static vb_status attend(struct rank *rank)
{
    struct attendee *attendee = rank->attendee;
    Verbena__MemberInfo draft = VERBENA__MEMBER_INFO__INIT;
    draft.transports = 1U << TRANSPORT_TCP;
    draft.fabric = pad(rank, attendee->settings.rank);
    attendee->addresses = rank->rendezvous.addresses;
    if (attendee->leaves_early)
        return visit_and_leave(rank, draft);
    TRY(rendezvous_introduce(&rank->rendezvous, draft));
    TRY(rendezvous_attend(&rank->rendezvous));
    lock_acquire(&rank->plane.lock);
    vb_status status = run_generation(attendee, &rank->plane);
    lock_release(&rank->plane.lock);
    TRY(status);

    const struct roster *roster = &rank->roster;
    attendee->addresses.store = roster->store_host;
    TRY(address_parse(roster->members[roster->rank]->address, 0, &attendee->addresses.offer));
    attendee->infos_are_right =
        roster->rank == attendee->settings.rank && roster->size == attendee->settings.world_size;
    for (int other = 0; other < roster->size; other++)
        attendee->infos_are_right &= strcmp(roster->members[other]->fabric, pad(rank, other)) == 0;
    return VB_OK;
}

static void *take_part(void *argument)
{
    struct attendee *attendee = argument;
    usleep(attendee->delay_ms * 1000);
    if (attendee->prepare)
        attendee->prepare();
    struct rank *rank = calloc(1, sizeof *rank);
    struct engine *engine;
    if (!rank || engine_create(&engine) != VB_OK || !(engine->cause = cause_create()))
        abort();
    rank->attendee = attendee;
    engine->settings = &attendee->settings;
    control_plane_init(&rank->plane, engine, &rank->roster, &engine->loop);
    if (control_plane_open(&rank->plane) != VB_OK || control_plane_start(&rank->plane) != VB_OK)
        abort();

    attendee->status = rendezvous_open(&rank->rendezvous, &rank->plane);
    if (attendee->status == VB_OK)
        attendee->status = attend(rank);
    rendezvous_close(&rank->rendezvous, attendee->status);
    text_copy(attendee->error, sizeof attendee->error, vb_last_error());

    control_plane_close(&rank->plane);
    roster_free(&rank->roster);
    loop_close(&engine->loop);
    lock_acquire(&engine->lock);
    engine_release(engine);
    free(rank);
    return NULL;
}

void meeting_start(struct attendee *attendees, size_t count)
{
    for (size_t i = 0; i < count; i++)
        pthread_create(&attendees[i].thread, NULL, take_part, &attendees[i]);
}

void meeting_finish(struct attendee *attendees, size_t count)
{
    for (size_t i = 0; i < count; i++)
        pthread_join(attendees[i].thread, NULL);
}

void meeting_run(struct attendee *attendees, size_t count)
{
    meeting_start(attendees, count);
    meeting_finish(attendees, count);
}

void meeting_expect_success(const struct attendee *attendees, size_t count)
{
    for (size_t i = 0; i < count; i++) {
        cr_assert_eq(attendees[i].status, VB_OK, "attendee %zu: %s", i, attendees[i].error);
        cr_assert(attendees[i].infos_are_right, "attendee %zu", i);
    }
}

void meeting_expect_failure(const struct attendee *attendees, size_t count, vb_status status,
                            const char *words)
{
    for (size_t i = 0; i < count; i++)
        cr_expect(attendees[i].status == status && strstr(attendees[i].error, words),
                  "attendee %zu got %s, \"%s\", not \"%s\"", i, vb_status_name(attendees[i].status),
                  attendees[i].error, words);
}
