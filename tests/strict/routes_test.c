/* How payloads are spread over a fabric's paths. */
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>

#include "tests/strict/strict.h"
#include "tests/support/sweep.h"

#define BYTES (192 * KIB + 5)
#define PRIMARY 1 /* the queue pair that carries no payload */

static struct profile roce(int rank, unsigned lanes, unsigned spare_lanes)
{
    struct profile profile = {.lanes = {[STRICT_PORT] = lanes, [SPARE_PORT] = spare_lanes}};
    snprintf(profile.gids[0].address, sizeof profile.spare.address, "::ffff:203.0.113.%d",
             1 + rank);
    if (spare_lanes)
        snprintf(profile.spare.address, sizeof profile.spare.address, "::ffff:198.51.100.%d",
                 1 + rank);
    return profile;
}

static struct profile on_infiniband(int rank, struct profile profile)
{
    profile.lid = 1 + rank;
    snprintf(profile.gids[0].address, sizeof profile.spare.address, "fe80::%d", 1 + rank);
    if (profile.spare.address[0])
        snprintf(profile.spare.address, sizeof profile.spare.address, "fec0::%d", 1 + rank);
    return profile;
}

static vb_comm *join_and_exchange(int rank, struct profile profile)
{
    vb_comm *comm = strict_join(rank, profile);
    trial_pass(comm, (struct trial){.form = FORM_ALLTOALL,
                                    .algo = VB_ALGO_DIRECT,
                                    .count = BYTES,
                                    .dtype = VB_U8,
                                    .in_pool = true});
    return comm;
}

static void check_near(uint64_t written, size_t expected)
{
    CHECK_THAT(llabs((long long)(written - expected)) < 1024, "%d bytes were written, not %d",
               (int)written, (int)expected);
}

JOB(routes, fast_roce_has_four_flows_with_different_udp_ports, .ranks = 2, ON_STRICT)
{
    strict_leave(join_and_exchange(rank, roce(rank, 8, 0)));
    CHECK_EQ(strict_queue_pairs_connected(), PRIMARY + 4);
    for (unsigned i = PRIMARY; i < PRIMARY + 4; i++) {
        uint32_t label = strict_attributes(i).ah_attr.grh.flow_label;
        check_near(strict_written_by(i), BYTES / 4);
        CHECK(label);
        for (unsigned j = 0; j < i; j++)
            CHECK(ibv_flow_label_to_udp_sport(label) !=
                  ibv_flow_label_to_udp_sport(strict_attributes(j).ah_attr.grh.flow_label));
    }
    CHECK_EQ(strict_written_with_immediate(), BYTES);
}

JOB(routes, a_device_with_few_queue_pairs_has_fewer_flows, .ranks = 2, ON_STRICT)
{
    struct profile profile = roce(rank, 8, 0);
    profile.max_qp = rank ? 24 : 0;
    strict_leave(join_and_exchange(rank, profile));
    CHECK_EQ(strict_queue_pairs_connected(), PRIMARY + 2);
}

/* The spare is half as fast at one end, and each end wants another number of flows. */
JOB(routes, infiniband_stripes_by_speed_in_plain_writes, .ranks = 2, ON_STRICT,
    .settings = "0:VERBENA_IB_QPS_PER_CONNECTION=3 1:VERBENA_IB_QPS_PER_CONNECTION=2")
{
    struct profile profile = on_infiniband(rank, roce(rank, 8, rank ? 4 : 8));
    profile.spare_apart = rank;
    comm = join_and_exchange(rank, profile);
    CHECK_EQ(strict_queue_pairs_connected(), PRIMARY + 4);
    check_near(strict_written(SPARE_PORT), BYTES / 3);
    check_near(strict_written(STRICT_PORT), 2 * BYTES / 3);
    sweep_run(comm, (struct sweep){.trials = 10, .max_bytes = 256 * KIB, .seed = 3});
    CHECK_EQ(strict_written_with_immediate(), 0);
    strict_leave(comm);
}

JOB(routes, a_much_slower_port_is_no_rail, .ranks = 2, ON_STRICT)
{
    strict_leave(join_and_exchange(rank, on_infiniband(rank, roce(rank, 8, 2))));
    CHECK_EQ(strict_queue_pairs_connected(), PRIMARY + 1);
    CHECK_EQ(strict_written(STRICT_PORT), BYTES);
    CHECK_EQ(strict_vectors_used(), 1U << rank);
}

/* Ranks 0 and 1 have the same NIC, rank 2 a newer one, and rank 3 has no ECE. */
JOB(routes, ece_is_on_between_equal_offers, .ranks = 4, ON_STRICT)
{
    struct profile profile = roce(rank, 0, 0);
    profile.ece_options = (uint32_t[]){0x30000002, 0x30000002, 0x30000003, 0}[rank];
    strict_leave(join_and_exchange(rank, profile));
    uint32_t options = 0;
    for (unsigned i = 0; i < 3 * (PRIMARY + 1); i++)
        options += strict_ece_options(i);
    CHECK_EQ(options, rank < 2 ? (PRIMARY + 1) * profile.ece_options : 0);
    CHECK_EQ(strict_written_with_immediate(), (rank < 2 ? 2 : 3) * BYTES);
}

/* Only the sender's setting counts for adaptive routing. */
JOB(routes, settings_overrule_ece_and_adaptive_routing, .ranks = 2, ON_STRICT,
    .settings = "0:VERBENA_IB_ECE=0 1:VERBENA_IB_ADAPTIVE_ROUTING=1")
{
    struct profile profile = roce(rank, 0, 0);
    profile.ece_options = 1;
    strict_leave(join_and_exchange(rank, profile));
    CHECK_EQ(strict_ece_options(0), 0);
    CHECK_EQ(strict_written_with_immediate(), rank ? 0 : BYTES);
}

JOB(routes, adaptive_routing_can_be_off_on_infiniband, .ranks = 2, ON_STRICT,
    .settings = "VERBENA_IB_ADAPTIVE_ROUTING=0")
{
    strict_leave(join_and_exchange(rank, on_infiniband(rank, roce(rank, 8, 0))));
    CHECK_EQ(strict_written_with_immediate(), BYTES);
}

JOB(routes, ece_that_one_end_refuses_is_an_error, .ranks = 2, ON_STRICT)
{
    struct profile profile = roce(rank, 0, 0);
    profile.ece_options = 1;
    comm = strict_join(rank, profile);
    if (rank == 0)
        strict_inject((struct fault){VERB_SET_ECE, EINVAL, 1, 1});
    job_meet();
    CHECK(vb_barrier(comm, NULL, NULL) != VB_OK);
    CHECK_SAYS(vb_last_error(), "ibv_set_ece");
    vb_finalize(comm);
    strict_check_no_leaks();
}
