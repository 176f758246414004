/* Ports that could pair in several ways find the way that works. */
#include <stdio.h>

#include "tests/strict/failover.h"

static struct profile in_one_subnet(int rank, bool has_spare)
{
    struct profile profile = one_rail(rank);
    if (has_spare)
        snprintf(profile.spare.address, sizeof profile.spare.address, "::ffff:203.0.113.%d",
                 101 + rank);
    return profile;
}

JOB(failover, to_the_port_that_had_no_counterpart, .ranks = 2, ON_STRICT, .settings = QUICK)
{
    for (int owner = 0; owner < 2; owner++, job_meet()) {
        struct profile profile = in_one_subnet(rank, rank == owner);
        profile.cabling = ONE_SWITCH;
        comm = strict_join(rank, profile);
        transfer_until_on(comm, MAIN);
        strict_set_silent(STRICT_PORT, rank == owner);
        transfer_until_on(comm, rank == owner ? SPARE : MAIN);
        leave(comm);
    }
}

JOB(failover, to_the_cable_between_neighbours_in_a_ring, .ranks = 2, ON_STRICT, .settings = QUICK)
{
    struct profile profile = in_one_subnet(rank, true);
    profile.cabling = RING;
    comm = strict_join(rank, profile);
    transfer_until_on(comm, rank ? MAIN : SPARE);
    leave(comm);
}

/* The ranks have their rails in opposite orders, so the first guess misses. */
JOB(failover, narrow_links_find_the_rail_that_unlike_hosts_share, .ranks = 3, ON_STRICT)
{
    struct profile profile = narrow(rank == 2 ? one_rail(rank) : two_rails(rank));
    profile.spare_apart = rank == 1;
    comm = strict_join(rank, profile);
    sweep_run(comm, (struct sweep){.trials = 19, .max_bytes = 64 * KIB, .seed = 11});
    leave(comm);
}
