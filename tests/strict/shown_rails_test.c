/* A rail's bytes and its loss, as the commands show them. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/text.h"
#include "tests/strict/strict.h"

static bool prints(const char *command, const char *operand, const char *pattern)
{
    char script[512] = "";
    text_append(script, sizeof script,
                "\"$(dirname \"$(readlink /proc/%d/exe)\")/../bin/verbena\" %s %s | grep -qE '%s'",
                getpid(), command, operand, pattern);
    return system(script) == 0; /* NOLINT: a fixed script */
}

static vb_rail rail_at(vb_comm *comm, int index)
{
    vb_rail rail = {sizeof rail};
    MUST(vb_get_rail(comm, index, &rail));
    return rail;
}

static void check_commands(vb_rail up, vb_rail down, const char *folder)
{
    char pid[16], pattern[256];
    snprintf(pid, sizeof pid, "%d", getpid());
    snprintf(pattern, sizeof pattern, "^ +0 +%s +down +%s +1$", down.name,
             text_bytes(down.sent_bytes).text);
    CHECK(prints("status --timeout 60", pid, pattern));
    snprintf(pattern, sizeof pattern, "^ +0 +%s +%s +1 +down ", down.name,
             text_bytes(down.sent_bytes).text);
    CHECK(prints("stats", folder, pattern));
    snprintf(pattern, sizeof pattern, "^verbena_rail_sent_bytes_total.*\"%s\"} %llu$", up.name,
             (unsigned long long)up.sent_bytes);
    CHECK(prints("metrics", pid, pattern));
    snprintf(pattern, sizeof pattern, "^verbena_rail_state.*\"%s\",state=\"down\"} 1$", down.name);
    CHECK(prints("metrics", pid, pattern));
}

JOB(shown_rails, have_their_bytes_failures_and_state, .ranks = 2, ON_STRICT)
{
    char *folder = job_shared();
    if (rank == 0)
        CHECK(mkdtemp(strcpy(folder, "/tmp/verbena-rails-XXXXXX"))); /* NOLINT: there is room */
    job_meet();
    setenv("VERBENA_STEP_STATS", folder, 1);
    struct profile profile = {.max_inline = 64};
    snprintf(profile.gids[3].address, sizeof profile.spare.address, "::ffff:203.0.113.%d",
             1 + rank);
    snprintf(profile.spare.address, sizeof profile.spare.address, "::ffff:198.51.100.%d", 1 + rank);
    comm = strict_join(rank, profile);

    void *buffer;
    MUST(vb_alloc(comm, 256 * KIB, &buffer));
    memset(buffer, 0, 256 * KIB);
    MUST(vb_step_begin(comm, 0));
    MUST(vb_allreduce(comm, buffer, buffer, 256 * KIB, VB_U8, VB_SUM, NULL, NULL));
    MUST(vb_step_end(comm));
    job_meet();

    if (rank == 0)
        strict_set_port(STRICT_PORT, false);
    MUST(vb_reform(comm));
    MUST(vb_step_begin(comm, 1));
    MUST(vb_barrier(comm, NULL, NULL));
    MUST(vb_step_end(comm));
    if (rank == 0) {
        int down = rail_at(comm, 1).state == VB_RAIL_DOWN;
        CHECK(rail_at(comm, down).sent_bytes > 64 * KIB);
        check_commands(rail_at(comm, !down), rail_at(comm, down), folder);
    }
    job_meet();
    strict_leave(comm);
    job_meet();
    char script[64];
    snprintf(script, sizeof script, "rm -r %s", folder);
    CHECK(rank != 0 || system(script) == 0); /* NOLINT: a fixed script */
}
