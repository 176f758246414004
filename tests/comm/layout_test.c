/* From cards to the ring. */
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
    Verbena__Card cards[7], *pointers[7];
    for (int rank = 0; rank < 7; rank++) {
        verbena__card__init(pointers[rank] = &cards[rank]);
        cards[rank].machine = cards[rank].host = hosts[rank];
        cards[rank].ring_key = ring_keys[rank];
        cards[rank].transports = rank == 6 ? 1U << TRANSPORT_TCP : ALL_TRANSPORTS;
        cards[rank].cpus = (ProtobufCBinaryData){1, &cpus};
    }
    struct roster roster = {.size = 7, .cards = pointers};
    struct layout layout;
    cr_assert_eq(layout_create(&roster, members, 7, &layout), VB_OK);
    cr_assert_arr_eq(layout.order, order, sizeof order);
    cr_assert_eq(layout.hosts, 3);
    cr_assert_arr_eq(layout.host_start, ((int[]){0, 4, 5, 7}), 4 * sizeof(int));
    cr_assert_not(layout.crowded);
    layout_free(&layout);

    cpus = 0x0f;
    cr_assert_eq(layout_create(&roster, members, 7, &layout), VB_OK);
    cr_assert(layout.crowded);
    layout_free(&layout);
}
