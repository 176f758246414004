/* From member infos to the ring. */
#include <criterion/criterion.h>

#include "session/layout.h"

#define ALL_TRANSPORTS (1U << TRANSPORT_SHM | 1U << TRANSPORT_TCP)

/* Two hosts with interleaved ranks. On the first, ranks alternate between two sockets, and rank 6
 * may not use shared memory. */
Test(layout, puts_hosts_and_then_sockets_together)
{
    static const uint64_t hosts[] = {9, 4, 9, 4, 9, 9, 9};
    static const uint32_t ring_keys[] = {0, 1, 8, 0, 1, 9, 2};
    static const int members[] = {0, 1, 2, 3, 4, 5, 6}, order[] = {0, 4, 2, 5, 6, 3, 1};
    uint8_t cpus = 0xff;
    Verbena__MemberInfo infos[7], *pointers[7];
    for (int rank = 0; rank < 7; rank++) {
        verbena__member_info__init(pointers[rank] = &infos[rank]);
        infos[rank].machine = infos[rank].host = hosts[rank];
        infos[rank].ring_key = ring_keys[rank];
        infos[rank].transports = rank == 6 ? 1U << TRANSPORT_TCP : ALL_TRANSPORTS;
        infos[rank].cpus = (ProtobufCBinaryData){1, &cpus};
    }
    struct roster roster = {.size = 7, .members = pointers};
    struct layout layout;
    cr_assert_eq(layout_create(&roster, members, 7, &layout), VB_OK);
    cr_assert_arr_eq(layout.order, order, sizeof order);
    cr_assert_eq(layout.hosts, 3);
    cr_assert_arr_eq(layout.host_start, ((int[]){0, 4, 5, 7}), 4 * sizeof(int));
    cr_assert_not(layout.oversubscribed);
    layout_free(&layout);

    cpus = 0x0f;
    cr_assert_eq(layout_create(&roster, members, 7, &layout), VB_OK);
    cr_assert(layout.oversubscribed);
    layout_free(&layout);
}
