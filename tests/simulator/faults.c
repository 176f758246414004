/* The kinds of fault. plan.c says when the next one comes.
 *
 * Each run draws from only some kinds, which finds more than an even mix does. */
#include <string.h>

#include "control/heartbeat.h"
#include "membership/vote.h"
#include "tests/simulator/world.h"

/* One fault that lasts for a while. */
struct fault {
    struct timer end;
    void (*heal)(struct fault *fault);
    struct host *host;
    struct process *process;
    bool disturbs;
};

static unsigned chosen_kinds, drawn_kinds; /* on the command line, and for this run */

/* Those that stay may finish the job while the last rank to leave is still in the vote. They exit
 * when it has decided the next generation itself, or after a number of messages. */
static struct {
    struct process *leaver;
    int64_t messages; /* from its call of vb_leave on; 0 for no limit */
} finish;

static int64_t heartbeat_timeout(void)
{
    return world.settings.heartbeat_timeout_ms * MILLISECOND;
}

static int64_t lease(void)
{
    return registry_lease_ms(&world.settings) * MILLISECOND;
}

/* Mostly beyond every timeout, and otherwise around them. */
static int64_t draw_duration(void)
{
    return one_in(3) ? draw(lease() * 3 / 2) : lease() + draw(10 * SECOND);
}

static void on_end(struct timer *timer, int64_t now)
{
    struct fault *fault = container_of(timer, struct fault, end);
    if (fault->heal)
        fault->heal(fault);
    world.disturbances -= fault->disturbs;
    if (fault->disturbs)
        world.disturbed_until = now;
    world.open_faults--;
    plan_await_recovery();
}

static struct fault *last_for(int64_t duration, void (*heal)(struct fault *), bool disturbs)
{
    struct fault *fault = world_allocate(sizeof *fault);
    *fault = (struct fault){.end.expired = on_end, .heal = heal, .disturbs = disturbs};
    world.disturbances += disturbs;
    world.open_faults++;
    after(duration, &fault->end);
    return fault;
}

static struct host *draw_host(void)
{
    return &world.hosts[draw(world.host_count)];
}

/* In a gentle run, a member. */
static struct process *draw_process(void)
{
    struct process *chosen = NULL;
    int count = 0;
    for_each_living(process) if ((world.is_rough || promises_is_member(process)) && one_in(++count))
        chosen = process;
    return chosen;
}

/* Whether the members elsewhere have a quorum. */
static bool is_minority(const struct host *host)
{
    const Verbena__Generation *newest = promises_newest_generation();
    size_t there = 0;
    for (size_t rank = 0; newest && rank < newest->n_members; rank++)
        there += process_find(newest->members[rank]->id)->host == host;
    return newest &&
           is_quorum((int)(newest->n_members - there),
                     process_find(newest->members[0]->id)->host != host, (int)newest->n_members);
}

static void expose_host(const struct host *host)
{
    for_each_living(process) process->may_be_lost |= process->host == host;
    world.failures++;
}

/* ---- Processes ---- */

static void kill_one(void)
{
    struct process *victim = draw_process();
    world.failures++;
    if (victim)
        process_kill(victim);
}

static void check_notice(struct fault *fault)
{
    for_each_living(process) if (process->control.state == CONTROL_RUNNING &&
                                 generation_find(process->roster.generation,
                                                 fault->process->membership.id) >= 0)
        fail_run("p%d is slow to notice the death of p%d", process->number, fault->process->number);
}

/* With nothing else amiss, its sockets show its death within a few round trips. After a
 * partition, though, TCP may still be waiting to try again. A reset that only the victim has seen
 * shows at the other end with its next heartbeat. */
static void kill_one_plainly(void)
{
    struct process *victim = draw_process();
    world.failures++;
    if (!victim)
        return;
    process_kill(victim);
    int64_t beat = heartbeat_interval(&world.settings);
    int64_t patience = 20 * world.latency_max + (world.now < world.resets_until + beat ? beat : 0);
    if (!world.is_rough && !victim->is_bad &&
        world.now > world.disturbed_until + heartbeat_timeout())
        last_for(patience, check_notice, false)->process = victim;
}

static void kill_later(struct fault *fault)
{
    kill_one();
}

/* The later ones fall into the vote, and the join. */
static void kill_several(void)
{
    kill_one();
    for (int64_t more = 1 + draw(3); more--;)
        last_for(draw_delay(2 * SECOND), kill_later, false);
}

static void continue_one(struct fault *fault)
{
    process_continue(fault->process);
}

static void pause_for(struct process *process, bool freezes_clock, int64_t duration)
{
    process_pause(process, freezes_clock);
    last_for(duration, continue_one, true)->process = process;
}

static void pause_one(void)
{
    struct process *victim = draw_process();
    if (!victim)
        return;
    victim->may_be_lost = true;
    world.failures++;
    pause_for(victim, one_in(4),
              one_in(2) ? draw_duration() : heartbeat_timeout() + draw(2 * SECOND));
}

static void pause_some(void)
{
    bool freezes_clock = one_in(2), by_membership = one_in(2);
    int64_t duration = draw_duration();
    for_each_living(process) if (by_membership ? promises_is_member(process) : one_in(2))
        pause_for(process, freezes_clock, duration + draw_delay(2 * heartbeat_timeout()));
}

/* As a scheduler suspends a job, with its launchers. */
static void pause_all(void)
{
    bool freezes_clock = one_in(2);
    int64_t duration = draw_duration();
    for_each_living(process)
        pause_for(process, freezes_clock, duration + draw_delay(heartbeat_timeout() / 4));
    for (struct slot *slot = world.slots; slot < world.slots + world.slot_count; slot++)
        if (timer_is_set(&world.timers, &slot->restart))
            after(slot->restart.due - world.now + duration + heartbeat_timeout() / 4,
                  &slot->restart);
}

static void pause_all_later(struct fault *fault)
{
    pause_all();
}

static void pause_all_in_a_vote(void)
{
    kill_one();
    last_for(draw_delay(2 * SECOND), pause_all_later, false);
}

static void kill_one_in_a_pause(void)
{
    pause_all();
    kill_one();
    for (struct slot *slot = world.slots; slot < world.slots + world.slot_count; slot++)
        if (timer_is_set(&world.timers, &slot->restart))
            after(2 * lease() + 15 * SECOND, &slot->restart);
    last_for(2 * lease() + 15 * SECOND, NULL, false);
}

static void check_leavers_are_gone(struct fault *fault)
{
    for_each_living(process) if (process->wants_to_leave)
        fail_run("p%d waits to leave, though all that stay have exited", process->number);
}

/* With etcd, their leases have to run out. */
static void end_all_but_the_leavers(struct fault *fault)
{
    for_each_living(process)
    {
        if (!process->wants_to_leave) {
            process->slot->is_replaced = false;
            world.failures++;
            process_kill(process);
        }
    }
    last_for(5 * SECOND + (settings_use_etcd(&world.settings) ? lease() : 0),
             check_leavers_are_gone, false);
}

static void make_one_leave(void)
{
    struct process *leaver = draw_process();
    if (!leaver)
        return;
    tell(leaver, "is to leave");
    leaver->wants_to_leave = true;
    leaver->page->notice = one_in(2) ? NOTICE_LEAVE : NOTICE_LEAVE_NOW;
    if (world.is_rough || world.faults_left || leaver->number % 2 == 0)
        return;
    finish.leaver = leaver;
    finish.messages = one_in(2) ? 1 + draw(40) : 0;
    if (finish.messages && one_in(3))
        make_one_leave();
}

/* Sometimes so many that spares fill the queue. */
static void add_processes(void)
{
    for (int64_t count = one_in(3) ? world.settings.max_ranks + 1 : 1; count--;)
        slot_add(draw_host(), SOUND, true, 0);
}

static void pause_members(struct fault *fault)
{
    int64_t duration =
        draw_duration() + (one_in(8) ? world.settings.join_timeout_ms * MILLISECOND : 0);
    for_each_living(process) if (process->has_run)
        pause_for(process, false, duration + draw_delay(heartbeat_timeout() / 4));
}

/* The pause may begin before the newcomer calls, or fall into its vote or its join. */
static void add_process_in_a_pause(void)
{
    slot_add(draw_host(), SOUND, true, draw_delay(SECOND));
    last_for(draw(2 * SECOND + world.prepare_max / 8), pause_members, false);
}

static void add_bad_newcomers(void)
{
    struct host *outside = &world.hosts[world.host_count];
    enum firewall firewall = world.newcomers_firewall;
    bool is_inbound = world.is_inbound;
    tell(NULL, "bad newcomers come%s",
         firewall == OPEN ? ""
         : is_inbound     ? ", which nobody can call"
                          : ", which reach only the endpoint");
    for (int i = 0; i < world.host_count; i++) {
        world.hosts[i].firewall[outside->number] = is_inbound ? OPEN : firewall;
        outside->firewall[i] = is_inbound ? firewall : OPEN;
    }
    for (int64_t count = 1 + draw(3); count--;)
        slot_add(outside, firewall == OPEN ? 1 + draw(3) : SOUND, false, draw_delay(SECOND));
    last_for(2 * SECOND, NULL, false);
}

/* ---- Hosts and the network ---- */

static void boot(struct fault *fault)
{
    tell(NULL, "h%d is back", fault->host->number);
    fault->host->is_down = false;
    for (struct slot *slot = world.slots; slot < world.slots + world.slot_count; slot++)
        if (slot->host == fault->host && slot->is_replaced)
            after(draw_delay(SECOND), &slot->restart);
}

static void make_host_vanish(void)
{
    struct host *host = one_in(2) ? world.hosts : draw_host();
    if (host->is_down || (!world.is_rough && !is_minority(host)))
        return;
    tell(NULL, "h%d vanishes", host->number);
    expose_host(host);
    host->is_down = true;
    network_drop_host(host);
    for_each_living(process) if (process->host == host) process_kill(process);
    for (struct slot *slot = world.slots; slot < world.slots + world.slot_count; slot++)
        if (slot->host == host)
            slot->predecessor = NULL;
    last_for(draw(20 * SECOND), boot, false)->host = host;
}

static void heal_network(struct fault *fault)
{
    tell(NULL, "the network is whole again");
    for (struct host *host = world.hosts; host <= world.hosts + world.host_count; host++) {
        memset(host->is_deaf_to, 0, sizeof host->is_deaf_to);
        if (host->number < world.host_count)
            memset(host->firewall, 0, world.host_count * sizeof *host->firewall);
        host->is_cut_from_etcd = false;
    }
}

static void cut_off_host(void)
{
    struct host *host = one_in(2) ? world.hosts : draw_host();
    if (!world.is_rough && !is_minority(host))
        return;
    host->is_cut_from_etcd = one_in(3);
    tell(NULL, "h%d is cut off from all%s", host->number,
         host->is_cut_from_etcd ? "" : " but etcd");
    expose_host(host);
    for (int i = 0; i < HOSTS_MAX; i++)
        host->is_deaf_to[i] = world.hosts[i].is_deaf_to[host->number] = i != host->number;
    last_for(draw_duration() + (one_in(2) ? heartbeat_timeout() : 0), heal_network, true);
}

static void break_paths(void)
{
    for (int64_t count = 1 + draw(4); count--;) {
        struct host *from = draw_host(), *to = draw_host();
        enum firewall firewall = draw(3);
        if (from == to)
            continue;
        tell(NULL, "h%d %s h%d", to->number,
             firewall == OPEN    ? "gets no packets from"
             : firewall == DROPS ? "drops calls from"
                                 : "rejects calls from",
             from->number);
        to->firewall[from->number] = firewall;
        world.has_rejected_calls |= firewall == REJECTS;
        to->is_deaf_to[from->number] = firewall == OPEN;
    }
    if (one_in(2))
        network_reset_some_connection();
    last_for(draw_duration(), heal_network, true);
}

/* Often with a change of members, whose messages matter most. */
static void reset_connections(void)
{
    int64_t duration = draw(4 * SECOND);
    world.resets_until = world.now + duration;
    last_for(duration + heartbeat_timeout(), NULL, false);
    if (one_in(3))
        make_one_leave();
    else if (world.settings.elastic && one_in(2))
        slot_add(draw_host(), SOUND, true, 0);
}

static void speed_up(struct fault *fault)
{
    world.latency_max = MILLISECOND;
}

static void slow_down(void)
{
    world.latency_max = world.is_rough ? draw(2 * heartbeat_timeout()) : 100 * MILLISECOND;
    tell(NULL, "packets take up to %d ms", (int)(world.latency_max / MILLISECOND));
    last_for(draw_duration(), speed_up, world.is_rough);
}

/* ---- etcd ---- */

static void revive_etcd(struct fault *fault)
{
    tell(NULL, "etcd answers again");
    world.etcd_hangs = false;
}

static void hang_etcd(void)
{
    tell(NULL, "etcd hangs");
    world.etcd_hangs = true;
    last_for(draw_duration(), revive_etcd, true);
}

static void wipe_etcd(void)
{
    tell(NULL, "etcd restarts empty");
    etcd_forget_all();
    world.etcd_hangs = world.etcd_has_forgotten = true;
    int64_t duration = draw_delay(2 * lease());
    world.unfenced_until = MAX(world.unfenced_until, world.now + duration + 2 * lease());
    last_for(duration, revive_etcd, true);
}

/* ---- The kinds ---- */

enum { ROUGH = 1, ELASTIC = 2, ETCD = 4 };

static const struct {
    const char *name;
    void (*inject)(void);
    unsigned needs;
} kinds[] = {
    {"kill", kill_one_plainly},
    {"kills", kill_several, ROUGH},
    {"pause", pause_one},
    {"pauses", pause_some, ROUGH},
    {"suspend", pause_all},
    {"suspend-in-vote", pause_all_in_a_vote},
    {"kill-in-pause", kill_one_in_a_pause},
    {"leave", make_one_leave},
    {"join", add_processes, ELASTIC},
    {"join-in-pause", add_process_in_a_pause, ELASTIC},
    {"bad-join", add_bad_newcomers, ELASTIC},
    {"vanish", make_host_vanish},
    {"cut-off", cut_off_host},
    {"break-paths", break_paths, ROUGH},
    {"reset", network_reset_some_connection},
    {"resets", reset_connections},
    {"slow", slow_down},
    {"hang-etcd", hang_etcd, ETCD},
    {"wipe-etcd", wipe_etcd, ETCD},
};

bool faults_choose(const char *name)
{
    error_set("there is no fault \"%s\"; there are:", name);
    for (size_t kind = 0; kind < COUNT_OF(kinds); kind++) {
        if (strcmp(kinds[kind].name, name) == 0) {
            chosen_kinds |= 1U << kind;
            return true;
        }
        error_set("%s %s", vb_last_error(), kinds[kind].name);
    }
    return false;
}

static bool is_possible(size_t kind)
{
    unsigned has = (world.is_rough ? ROUGH : 0) | (world.settings.elastic ? ELASTIC : 0) |
                   (settings_use_etcd(&world.settings) ? ETCD : 0);
    return !(kinds[kind].needs & ~has);
}

void faults_start(void)
{
    finish.leaver = NULL;
    drawn_kinds = 0;
    for (size_t kind = 0; kind < COUNT_OF(kinds); kind++)
        drawn_kinds |= chosen_kinds & (unsigned)is_possible(kind) << kind;
    while (!drawn_kinds)
        for (size_t kind = 0; kind < COUNT_OF(kinds); kind++)
            drawn_kinds |= (unsigned)(is_possible(kind) && one_in(3)) << kind;
}

void faults_inject(void)
{
    int64_t kind;
    do
        kind = draw(COUNT_OF(kinds));
    while (!(drawn_kinds >> kind & 1));
    world.has_only_resets = kinds[kind].inject == reset_connections;
    kinds[kind].inject();
}

void faults_note_message(void)
{
    if (!finish.leaver || !finish.leaver->is_alive || !finish.leaver->membership.change.leaving)
        return;
    const struct quorum *quorum = finish.leaver->membership.proposer.quorum;
    if ((quorum && quorum->is_chosen) || (finish.messages && !--finish.messages)) {
        last_for(0, end_all_but_the_leavers, false);
        finish.leaver = NULL;
    }
}
