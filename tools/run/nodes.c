#include "tools/run/nodes.h"

#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>

#include "base/clock.h"
#include "bootstrap/addresses.h"
#include "tools/command.h"
#include "tools/run/ending.h"
#include "tools/run/restarts.h"

#define STORE_LINGER_MS 300000 /* as torchrun waits for the other nodes */

/* ---- The launchers' meeting ---- */

void nodes_follow_meeting(struct keeper *keeper)
{
    struct meeting *meeting = &keeper->meeting;
    struct round *round = &keeper->round;
    restarts_look_for_rendezvous(keeper);
    if (meeting->state != MEETING_ENDED || round->restarting || round->failed)
        return;
    meeting->state = MEETING_NONE;
    if (meeting->reason[0])
        command_complain("%s", meeting->reason);
    switch (meeting->end) {
    case VERBENA__ROUND_END__KIND__FAILURE:
        if (keeper->restarts >= max_restarts(keeper)) {
            restarts_give_up(keeper, EXIT_FAILURE);
            break;
        }
        restarts_start_all_anew(keeper, keeper->restarts + 1, EXIT_FAILURE);
        command_complain("starting all ranks anew: restart %d of %" PRId64, keeper->restarts,
                         max_restarts(keeper));
        break;
    case VERBENA__ROUND_END__KIND__CHANGE:
        /* Not at once: if the whole job is told to end, this node hears of it soon. */
        round->restarting = true;
        ending_start_countdown(keeper, &round->ending);
        command_complain("starting all ranks anew, which counts as no restart");
        break;
    case VERBENA__ROUND_END__KIND__FAILED:
        meeting_close(meeting);
        ending_fail_job(keeper, EXIT_FAILURE);
        break;
    case VERBENA__ROUND_END__KIND__FINISHED:
        round->finished_elsewhere = true;
        meeting_close(meeting);
        break;
    default:
        meeting_close(meeting);
    }
}

bool nodes_await_place(struct keeper *keeper, int restart_cause)
{
    struct meeting *meeting = &keeper->meeting;
    meeting_arrive(meeting, keeper->restarts);
    while (meeting->state == MEETING_WAITING && !keeper->orphaned)
        loop_run(&keeper->loop, NEVER, NULL);
    if (keeper->interruption || keeper->orphaned) {
        keep_first_code(keeper, 128 + keeper->interruption);
        return false;
    }
    if (meeting->state == MEETING_PLACED) {
        keeper->job->place = meeting->place;
        keeper->restarts = meeting->restarts;
        return true;
    }
    if (meeting->end == VERBENA__ROUND_END__KIND__RANKS_MEET) {
        if (!keeper->job->place.nodes)
            command_complain(
                "an elastic Verbena group has the endpoint, so this node's ranks start "
                "with no RANK; if that is another job, give each a port of its own");
        return true;
    }
    bool failed = meeting->end != VERBENA__ROUND_END__KIND__FINISHED;
    command_complain("%s", failed ? meeting->reason : "the job has finished without this node");
    keep_first_code(keeper, restart_cause ?: failed);
    return false;
}

/* ---- PyTorch's store ---- */

/* Only this node's own ranks show that the job needs the port. Other nodes' ranks call again. */
static bool ranks_need_port(void *owner)
{
    struct keeper *keeper = owner;
    for_each_slot (slot, keeper)
        if (slot_taken(slot))
            return !keeper->job->options.meets;
    return false;
}

vb_status nodes_open_store(struct keeper *keeper)
{
    const struct job *job = keeper->job;
    if (!job->options.serves_store || !job->place.master.port || job->place.node_rank)
        return VB_OK;
    /* On loopback or on all interfaces, as if the master were the job's endpoint. */
    struct settings as_endpoint = *job->options.settings;
    if (!job->options.meets)
        endpoint_format(&job->place.master, as_endpoint.endpoints, sizeof as_endpoint.endpoints);
    struct address address = addresses_for_server(&as_endpoint);
    address_set_port(&address, job->place.master.port);
    vb_status status =
        agent_store_open(&keeper->loop, &address, ranks_need_port, keeper, &keeper->store);
    /* Any of Verbena's ranks on the endpoint's host may take its port, an earlier node's too. */
    if (status != VB_OK && errno == EADDRINUSE && !job->options.meets && job->place.nodes > 1) {
        command_complain("going on without PyTorch's store: %s; unless a rank of this job has that "
                         "port, choose another --master-port, and check that no other node has "
                         "--node-rank 0, which is the default",
                         vb_last_error());
        return VB_OK;
    }
    return WITHIN(status, "cannot start PyTorch's store; choose another --master-port");
}

void nodes_close_store(struct keeper *keeper)
{
    int64_t deadline = clock_after_ms(STORE_LINGER_MS);
    while (agent_store_has_clients(keeper->store) && !keeper->exit_code &&
           !keeper->round.restarting && !keeper->interruption && !keeper->orphaned &&
           clock_now() < deadline)
        loop_run(&keeper->loop, deadline, NULL);
    agent_store_close(&keeper->store);
}
