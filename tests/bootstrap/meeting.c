#include "tests/bootstrap/meeting.h"

#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

struct participant *meeting_plan(size_t count, int size, const char *endpoints)
{
    struct participant *participants =
        mmap(NULL, count * sizeof *participants, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS,
             -1, 0);
    cr_assert_neq(participants, MAP_FAILED);
    for (size_t i = 0; i < count; i++) {
        participants[i] = (struct participant){
            .settings = {.rank = (int64_t)i, .world_size = size, .join_timeout_ms = 30000},
            .info_unit = 25,
            .status = VB_PENDING};
        text_copy(participants[i].settings.endpoints, SETTING_TEXT_MAX, endpoints);
    }
    return participants;
}

static struct blob write_info(size_t rank, size_t unit, uint8_t *data)
{
    struct blob info = {data, rank % 5 * unit};
    for (size_t i = 0; i < info.bytes; i++)
        data[i] = (uint8_t)(rank + i * 7);
    return info;
}

static vb_status exchange(struct participant *participant, struct rendezvous *rendezvous)
{
    uint8_t data[2 * MEMBER_INFO_BYTES_MAX];
    const struct blob *infos;
    TRY(rendezvous_exchange(
        rendezvous, write_info(participant->settings.rank, participant->info_unit, data), &infos));
    participant->infos_are_right = true;
    for (int rank = 0; rank < participant->settings.world_size; rank++) {
        struct blob info = write_info(rank, participant->info_unit, data);
        if (infos[rank].bytes != info.bytes ||
            (info.bytes && memcmp(infos[rank].data, data, info.bytes) != 0))
            participant->infos_are_right = false;
    }
    return VB_OK;
}

static void *take_part(void *argument)
{
    struct participant *participant = argument;
    usleep(participant->delay_ms * 1000);
    if (participant->prepare)
        participant->prepare();
    struct rendezvous *rendezvous = NULL;
    participant->status = rendezvous_open(&participant->settings, &rendezvous);
    if (participant->status == VB_OK) {
        participant->addresses = *rendezvous_addresses(rendezvous);
        if (!participant->leaves_early)
            participant->status = exchange(participant, rendezvous);
    }
    rendezvous_close(rendezvous);
    text_copy(participant->error, sizeof participant->error, vb_last_error());
    return NULL;
}

void meeting_start(struct participant *participants, size_t count)
{
    for (size_t i = 0; i < count; i++)
        pthread_create(&participants[i].thread, NULL, take_part, &participants[i]);
}

void meeting_finish(struct participant *participants, size_t count)
{
    for (size_t i = 0; i < count; i++)
        pthread_join(participants[i].thread, NULL);
}

void meeting_run(struct participant *participants, size_t count)
{
    meeting_start(participants, count);
    meeting_finish(participants, count);
}

void meeting_expect_success(const struct participant *participants, size_t count)
{
    for (size_t i = 0; i < count; i++) {
        cr_assert_eq(participants[i].status, VB_OK, "attendee %zu: %s", i, participants[i].error);
        cr_assert(participants[i].infos_are_right, "attendee %zu", i);
    }
}

void meeting_expect_failure(const struct participant *participants, size_t count, vb_status status,
                            const char *words)
{
    for (size_t i = 0; i < count; i++)
        cr_expect(participants[i].status == status && strstr(participants[i].error, words),
                  "attendee %zu got %s, \"%s\", not \"%s\"", i,
                  vb_status_name(participants[i].status), participants[i].error, words);
}
