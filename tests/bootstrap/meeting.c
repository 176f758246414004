#include "tests/bootstrap/meeting.h"

#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

struct attendee *meeting_plan(size_t count, int size, const char *endpoints)
{
    struct attendee *attendees = mmap(NULL, count * sizeof *attendees, PROT_READ | PROT_WRITE,
                                      MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    cr_assert_neq(attendees, MAP_FAILED);
    for (size_t i = 0; i < count; i++) {
        attendees[i] = (struct attendee){
            .settings = {.rank = (int64_t)i, .world_size = size, .join_timeout_ms = 30000},
            .card_unit = 25,
            .status = VB_PENDING};
        text_copy(attendees[i].settings.endpoints, SETTING_TEXT_MAX, endpoints);
    }
    return attendees;
}

static struct blob write_card(size_t rank, size_t unit, uint8_t *data)
{
    struct blob info = {data, rank % 5 * unit};
    for (size_t i = 0; i < info.bytes; i++)
        data[i] = (uint8_t)(rank + i * 7);
    return info;
}

static vb_status exchange(struct attendee *attendee, struct rendezvous *rendezvous)
{
    uint8_t data[2 * MEMBER_INFO_BYTES_MAX];
    const struct blob *infos;
    TRY(rendezvous_exchange(
        rendezvous, write_card(attendee->settings.rank, attendee->card_unit, data), &infos));
    attendee->cards_are_right = true;
    for (int rank = 0; rank < attendee->settings.world_size; rank++) {
        struct blob info = write_card(rank, attendee->card_unit, data);
        if (infos[rank].bytes != info.bytes ||
            (info.bytes && memcmp(infos[rank].data, data, info.bytes) != 0))
            attendee->cards_are_right = false;
    }
    return VB_OK;
}

static void *attend(void *argument)
{
    struct attendee *attendee = argument;
    usleep(attendee->delay_ms * 1000);
    if (attendee->prepare)
        attendee->prepare();
    struct rendezvous *rendezvous = NULL;
    attendee->status = rendezvous_open(&attendee->settings, &rendezvous);
    if (attendee->status == VB_OK) {
        attendee->addresses = *rendezvous_addresses(rendezvous);
        if (!attendee->leaves_early)
            attendee->status = exchange(attendee, rendezvous);
    }
    rendezvous_close(rendezvous);
    text_copy(attendee->error, sizeof attendee->error, vb_last_error());
    return NULL;
}

void meeting_start(struct attendee *attendees, size_t count)
{
    for (size_t i = 0; i < count; i++)
        pthread_create(&attendees[i].thread, NULL, attend, &attendees[i]);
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
        cr_assert(attendees[i].cards_are_right, "attendee %zu", i);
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
