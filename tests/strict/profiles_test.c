/* The sweep on NICs of each kind, and the settings that reach their queue pairs. */
#include <stdio.h>
#include <string.h>

#include "tests/strict/strict.h"
#include "tests/support/steady.h"
#include "tests/support/sweep.h"

#define EVERY_FORM 19

static struct profile infiniband(int rank, const char *subnet)
{
    struct profile profile = {.lid = 40 + rank, .max_inline = 256};
    snprintf(profile.gids[0].address, sizeof profile.gids[0].address, "%s::2:c903:0:%d", subnet,
             1 + rank);
    return profile;
}

static void sweep_on(int rank, struct profile profile, uint64_t seed)
{
    vb_comm *comm = strict_join(rank, profile);
    sweep_run(comm, (struct sweep){.trials = 2 * EVERY_FORM, .max_bytes = 128 * KIB, .seed = seed});
    /* The sweep may draw few large messages. This also links every pair. */
    trial_pass(comm, (struct trial){.form = FORM_ALLTOALL,
                                    .algo = VB_ALGO_DIRECT,
                                    .count = 40 * KIB + 1,
                                    .dtype = VB_U8,
                                    .in_pool = true});
    strict_leave(comm);
}

JOB(profiles, infiniband_goes_by_lid, .ranks = 3, ON_STRICT)
{
    sweep_on(rank, infiniband(rank, "fe80"), 1);
    struct ibv_qp_attr first = strict_attributes(0), second = strict_attributes(2);
    CHECK(!first.ah_attr.is_global && !second.ah_attr.is_global);
    CHECK(first.timeout == 20 && first.retry_cnt == 7);
    CHECK(first.sq_psn != second.sq_psn || first.sq_psn != first.rq_psn);
}

/* The device would notice a write that is posted while its staging copy has yet to run. */
JOB(profiles, staging_copies_may_finish_late, .ranks = 3, ON_STRICT, .settings = "LATE_EXECUTOR=3")
{
    sweep_on(rank, infiniband(rank, "fe80"), 9);
}

/* An empty entry shows as a bare prefix, and a later one has the router's floating LID. */
static struct profile behind_router(int rank, int subnet)
{
    struct profile profile = {.lid = 40 + rank};
    snprintf(profile.gids[0].address, sizeof profile.gids[0].address, "fec0:0:0:%d::%d", subnet,
             1 + rank);
    snprintf(profile.gids[1].address, sizeof profile.gids[1].address, "fec0:0:999:%d::", subnet);
    snprintf(profile.gids[2].address, sizeof profile.gids[2].address, "fec0:0:a0%d:%d::%d", rank,
             subnet, 1 + rank);
    return profile;
}

/* Ranks 0 and 1 share a subnet, under different switches. */
JOB(profiles, infiniband_goes_through_a_router_only_across_subnets, .ranks = 3, ON_STRICT)
{
    comm = strict_join(rank, behind_router(rank, 1 + rank / 2));
    trial_pass(comm,
               (struct trial){
                   .form = FORM_ALLTOALL, .algo = VB_ALGO_DIRECT, .count = 9000, .dtype = VB_U8});
    strict_leave(comm);
    CHECK_EQ(strict_attributes(0).ah_attr.is_global + strict_attributes(2).ah_attr.is_global,
             1 + rank / 2);
}

JOB(profiles, infiniband_subnets_without_a_router_say_so, .ranks = 2, ON_STRICT)
{
    comm = strict_join(rank, infiniband(rank, rank ? "fec1:0:1" : "fec1:0:2"));
    MUST_FAIL(VB_ERR_MISMATCH, vb_barrier(comm, NULL, NULL), "no rail joins", "FLID");
    vb_finalize(comm);
    strict_check_no_leaks();
}

/* The same mistake, in a set-up that nobody made for Verbena. */
JOB(profiles, a_borrowed_gid_that_leads_nowhere_falls_back_to_tcp, .ranks = 2,
    .networks = ON_SHM_AND_VERBS, .hosts = "ab", .joins_itself = true,
    .settings = "1:NCCL_IB_GID_INDEX=0 VERBENA_DEBUG=warn")
{
    comm = strict_join(rank, infiniband(rank, rank ? "fec1:0:1" : "fec1:0:2"));
    MUST(vb_barrier(comm, NULL, NULL));
    CHECK_SAYS(job_stderr(), "using TCP in place of RDMA");
    strict_leave(comm);
}

JOB(profiles, partitions_that_differ_say_so, .ranks = 2, ON_STRICT,
    .settings = "1:VERBENA_IB_PKEY=2")
{
    comm = strict_join(rank, infiniband(rank, "fe80"));
    MUST_FAIL(VB_ERR_MISMATCH, vb_barrier(comm, NULL, NULL), "no rail joins", "partition 0x7ffd",
              "VERBENA_IB_PKEY");
    vb_finalize(comm);
    strict_check_no_leaks();
}

JOB(profiles, a_limited_member_reaches_only_a_full_one, .ranks = 2, ON_STRICT)
{
    for (int limited = 1; limited <= 2; limited++, job_meet()) {
        struct profile profile = infiniband(rank, "fe80");
        profile.is_limited_member = rank < limited;
        comm = strict_join(rank, profile);
        if (limited == 1)
            MUST(vb_barrier(comm, NULL, NULL));
        else
            MUST_FAIL(VB_ERR_MISMATCH, vb_barrier(comm, NULL, NULL), "partition 0x7fff, limited",
                      "full member");
        vb_finalize(comm);
        strict_check_no_leaks();
    }
}

JOB(profiles, borrowed_partitions_that_differ_fall_back_to_tcp, .ranks = 2,
    .networks = ON_SHM_AND_VERBS, .hosts = "ab", .joins_itself = true,
    .settings = "1:NCCL_IB_PKEY=2 VERBENA_DEBUG=warn")
{
    comm = strict_join(rank, infiniband(rank, "fe80"));
    MUST(vb_barrier(comm, NULL, NULL));
    CHECK_SAYS(job_stderr(), "using TCP in place of RDMA");
    strict_leave(comm);
}

JOB(profiles, iwarp_and_efa_fall_back_to_tcp_with_one_warning, .ranks = 2,
    .networks = ON_SHM_AND_VERBS, .hosts = "ab", .joins_itself = true,
    .settings = "VERBENA_DEBUG=warn")
{
    strict_plug(rank, &(struct profile){.transport = rank ? IBV_TRANSPORT_IWARP
                                                          : IBV_TRANSPORT_UNSPECIFIED});
    MUST(vb_init(NULL, &comm));
    MUST(vb_barrier(comm, NULL, NULL));
    job_meet(); /* or re-forming could abort the other rank's barrier */
    MUST(vb_reform(comm));
    strict_leave(comm);
    const char *warnings = job_stderr();
    CHECK_SAYS(warnings, "using TCP");
    CHECK_SAYS(warnings, rank ? "iWARP" : "EFA");
    CHECK_THAT(strchr(warnings, '\n') == strrchr(warnings, '\n'), "more than one warning");
}

JOB(profiles, infiniband_where_one_port_requires_a_global_header, .ranks = 2, ON_STRICT)
{
    struct profile profile = infiniband(rank, "fe80");
    profile.grh_required = rank == 1;
    sweep_on(rank, profile, 3);
    CHECK(strict_attributes(0).ah_attr.is_global);
}

/* The first port is as fast as the second, and up, but was given no address. */
static const struct profile holey_roce[] = {
    {.gids = {{"fe80::1", true},
              {"fe80::1"},
              [4] = {"::ffff:192.0.2.11", true},
              {"::ffff:192.0.2.11"},
              [9] = {"2001:db8::1"}},
     .spare = {"fe80::11"},
     .mtu = IBV_MTU_4096,
     .max_inline = 64},
    {.gids = {[2] = {"2001:db8::2"},
              [6] = {"fe80::2"},
              [14] = {"::ffff:192.0.2.12", true},
              {"::ffff:192.0.2.12"}},
     .spare = {"fe80::12"},
     .mtu = IBV_MTU_1024,
     .max_inline = 256},
};

JOB(profiles, roce_with_holes_unequal_mtus_and_an_idle_port, .ranks = 2, ON_STRICT)
{
    sweep_on(rank, holey_roce[rank], 4);
    CHECK_EQ(strict_attributes(0).ah_attr.grh.sgid_index, rank ? 15 : 5);
    CHECK_EQ(strict_attributes(0).path_mtu, IBV_MTU_1024);
}

JOB(profiles, roce_v1_with_0_and_64_bytes_inline, .ranks = 2, ON_STRICT)
{
    static const struct profile profiles[] = {
        {.gids = {[3] = {"fe80::1", true}}, .max_inline = 0},
        {.gids = {[1] = {"fe80::2", true}}, .max_inline = 64},
    };
    sweep_on(rank, profiles[rank], 5);
}

/* The ranks differ, and each link needs a completion queue of its own. */
static struct profile tiny(int rank)
{
    struct profile profile = infiniband(rank, "fe80");
    profile.max_inline = 0;
    profile.max_sge = 1;
    profile.max_qp_wr = (unsigned[]){4, 7, 64}[rank];
    profile.max_cqe = (unsigned[]){8, 15, 100}[rank];
    profile.max_msg_sz = (unsigned[]){2048, 5000, 16384}[rank];
    profile.max_mr_size = (size_t[]){512 * KIB, 600001, 512 * KIB}[rank];
    return profile;
}

JOB(profiles, tiny_queues_messages_and_regions, .ranks = 3, ON_STRICT)
{
    sweep_on(rank, tiny(rank), 6);
}

JOB(profiles, floods_in_both_directions_stay_within_tiny_queues, .ranks = 2, ON_STRICT)
{
    enum { MESSAGES = 100 };
    comm = strict_join(rank, tiny(2 * rank));
    for (int32_t i = 0; i < MESSAGES; i++)
        MUST(vb_send(comm, &i, 1, VB_I32, !rank, 0, NULL, NULL));
    for (int32_t i = 0, value; i < MESSAGES; i++) {
        MUST(vb_recv(comm, &value, 1, VB_I32, !rank, 0, NULL, NULL));
        CHECK_EQ(value, i);
    }
    strict_leave(comm);
}

JOB(profiles, a_buffer_above_max_mr_size_moves_without_a_copy, .ranks = 2, ON_STRICT,
    .settings = "VERBENA_CHUNK_BYTES=200K")
{
    struct profile profile = infiniband(rank, "fe80");
    profile.max_mr_size = 600 * KIB;
    comm = strict_join(rank, profile);
    trial_pass(
        comm,
        (struct trial){.form = FORM_BROADCAST, .count = 2 * MIB, .dtype = VB_U8, .in_pool = true});
    vb_counters counters = counters_of(comm);
    CHECK_THAT(counters.staged_bytes < 64 * KIB, "%d bytes were staged",
               (int)counters.staged_bytes);
    strict_leave(comm);
}

JOB(settings, reach_the_queue_pair, .ranks = 2, ON_STRICT,
    .settings = "VERBENA_IB_SL=5 VERBENA_IB_TC=106 VERBENA_IB_PKEY=3 VERBENA_IB_TIMEOUT=22 "
                "VERBENA_IB_RETRY_CNT=4 VERBENA_IB_GID_INDEX=2")
{
    struct profile profile = infiniband(rank, "fe80");
    profile.grh_required = true;
    profile.gids[2] = infiniband(8 + rank, "fe80").gids[0];
    comm = strict_join(rank, profile);
    MUST(vb_barrier(comm, NULL, NULL));
    strict_leave(comm);
    struct ibv_qp_attr attributes = strict_attributes(0);
    CHECK_EQ(attributes.ah_attr.sl, 5);
    CHECK_EQ(attributes.ah_attr.grh.traffic_class, 106);
    CHECK_EQ(attributes.ah_attr.grh.sgid_index, 2);
    CHECK_EQ(attributes.pkey_index, 3);
    CHECK_EQ(attributes.timeout, 22);
    CHECK_EQ(attributes.retry_cnt, 4);
}

/* One is an empty entry, and the other is past the table. */
JOB(settings, a_missing_partition_key_is_refused_at_start_up, .ranks = 2, ON_STRICT,
    .settings = "0:VERBENA_IB_PKEY=4 1:VERBENA_IB_PKEY=100")
{
    struct profile profile = infiniband(rank, "fe80");
    strict_plug(rank, &profile);
    MUST_FAIL(VB_ERR_INVALID, vb_init(NULL, &comm), "VERBENA_IB_PKEY", "rxe0:2");
    strict_check_no_leaks();
}

JOB(settings, a_device_that_is_too_limited_says_so, .ranks = 2, ON_STRICT)
{
    struct profile profile = infiniband(rank, "fe80");
    profile.max_qp_wr = rank ? 3 : 0;
    profile.max_msg_sz = rank ? 0 : 1024;
    strict_plug(rank, &profile);
    MUST_FAIL(VB_ERR_SYSTEM, vb_init(NULL, &comm), "too limited",
              rank ? "queues of 3" : "messages of 1024");
    strict_check_no_leaks();
}
