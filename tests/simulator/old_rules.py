"""Puts faulty rules back into a copy of the library, one at a time. The simulator must find each.

usage: old_rules.py [NAME...]      with a name, it shows the history of the seed that finds it
"""

import os
import re
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

SEEDS = 40000


@dataclass(frozen=True)
class Rule:
    name: str
    meaning: str
    source: str
    # The code, in which any white space matches any other, and what takes its place.
    present: str
    old: str
    # What the simulator must say.
    finding: str
    # Where to start looking, so that a rare one is found soon.
    first_seed: int = 1
    # The kinds of fault that it takes, where any mix would seldom show it.
    faults: tuple[str, ...] = ()

    def options(self) -> list[str]:
        return [f"--fault={name}" for name in self.faults]


RULES = [
    Rule(
        "new-lease",
        "a member whose lease is gone takes a new one, and goes on",
        "membership/registry.c",
        "status = check_record(registry);",
        "{ if (registry->founding || registry->proposal) status = check_record(registry);"
        " else registry->holds_until = after_lease(registry, registry->asked); }",
        "split",
        faults=("pauses", "join"),
    ),
    Rule(
        "alone-on-etcd",
        "a job of one rank goes on without asking etcd",
        "membership/membership.c",
        "static void follow_in_etcd(struct membership *membership) {",
        "static void follow_in_etcd(struct membership *membership) {"
        " if (membership->settings->world_size == 1) { membership->registry.own = NULL; return; }",
        "split",
        faults=("pause", "join"),
    ),
    Rule(
        "patient-member",
        "a member waits a heartbeat timeout for a silent rendezvous server",
        "membership/rendezvous_client.c",
        "timeout_ms = MIN(timeout_ms, MEMBER_PATIENCE_MS);",
        ";",
        "starts anew",
        faults=("vanish",),
    ),
    Rule(
        "newcomers-vote",
        "newcomers count, and go on by themselves, before their generation has run",
        "bootstrap/member_info.c",
        "return (int)(voters ?: generation->n_members);",
        "return (int)generation->n_members;",
        "none of its members has the job's state",
    ),
    Rule(
        "shared-error",
        "a newcomer's bad setting is every rank's error",
        "control/control.c",
        "((status != VB_ERR_TIMEOUT || control->timed_out) && is_newcomer(control))",
        "false",
        "is lost, with VB_ERR_INVALID",
    ),
    Rule(
        "first-to-etcd",
        "with etcd, any rank may decide without a quorum",
        "membership/proposer.c",
        "bool is_quorate = has_quorum(quorum);",
        "bool is_quorate = settings_use_etcd(membership->settings) || has_quorum(quorum);",
        "is lost, with VB_ERR_EVICTED",
        faults=("cut-off",),
    ),
    Rule(
        "outage-costs",
        "an outage of etcd costs a restart",
        "membership/proposer.c",
        "(quorum->saw_failure && !quorum->excused)",
        "quorum->saw_failure",
        "restarts are spent",
    ),
    Rule(
        "pause-counts",
        "time that a process did not run counts as its peers' silence",
        "membership/membership.c",
        "membership->loop->clock.gap_max =",
        "(void)membership->loop;",
        "is lost, with VB_ERR_EVICTED",
        faults=("suspend-in-vote", "kill-in-pause"),
    ),
    Rule(
        "exit-unheard",
        "a rank that is told of its eviction exits without voting",
        "membership/membership.c",
        "vb_status status = check_allowed(membership);",
        "vb_status status = membership->control->status == VB_ERR_EVICTED"
        ' ? FAIL(VB_ERR_EVICTED, "evicted") : check_allowed(membership);',
        "lost job",
        first_seed=6100,
    ),
    Rule(
        "any-callee",
        "whoever has a rank's port answers for that rank",
        "membership/acceptor.c",
        "prepare->callee != membership->id",
        "false",
        "lost job|is lost|restarts are spent",
    ),
    Rule(
        "replacement-promises",
        "a replacement promises for its predecessor, but never accepts",
        "membership/acceptor.c",
        "votes.count ? accepts : proposal != NULL",
        "accepts",
        "lost job",
    ),
    Rule(
        "spares-hide",
        "members do not hear of a replacement that waits behind spares",
        "membership/rendezvous_server.c",
        "|| queue[i]->predecessor || queue[i]->restarts",
        "",
        "lost job",
        first_seed=1846,
        faults=("join", "kill"),
    ),
    Rule(
        "spare-withholds",
        "members do not hear of a replacement that takes itself for a spare",
        "membership/rendezvous_server.c",
        "|| queue[i]->restarts",
        "",
        "lost job",
        first_seed=36980,
    ),
    Rule(
        "newcomer-ends",
        "a newcomer that finds no member ready ends the job",
        "membership/proposer.c",
        "} else if (!count->kept && quorum->rank >= count->voters) {",
        "} else if (!count->kept && quorum->rank >= count->voters) { TRY(compose(quorum, count));"
        " } else if (false) {",
        "an empty generation",
        first_seed=528,
        faults=("join-in-pause", "kills"),
    ),
    Rule(
        "leaver-ends",
        "a rank that leaves while the others are paused ends the job",
        "membership/proposer.c",
        "!count->kept && count->may_return",
        "false",
        "an empty generation",
        faults=("leave", "pauses"),
    ),
    Rule(
        "hasty-join",
        "a newcomer that cannot connect shortens the others' time to get ready",
        "membership/proposer.c",
        "!membership->control->joined && !(timed_out && is_suspect(membership, rank))",
        "false",
        "is lost, with VB_ERR_EVICTED|restarts are spent",
    ),
    Rule(
        "closed-job",
        "vb_admit overlooks a joiner that would fill the job",
        "membership/membership.c",
        "membership->roster->size >= membership->settings->max_ranks",
        "membership->roster->size + 1 >= membership->settings->max_ranks",
        "does not take in",
    ),
    Rule(
        "newcomer-judges",
        "a newcomer takes a paused rank 0 for lost",
        "control/control.c",
        "} else if (is_newcomer(control)) {",
        "} else if (false) {",
        "is lost|restarts are spent",
        faults=("join-in-pause",),
    ),
    Rule(
        "stale-ready",
        "rank 0 wakes from a pause, and runs a generation whose newcomer has given up",
        "control/coordinator.c",
        "if (has_newcomers(coordinator))",
        "if (has_newcomers(coordinator) && !coordinator->roster->generation->number)",
        "restarts are spent",
        first_seed=3140,
        faults=("join-in-pause",),
    ),
    Rule(
        "stale-start",
        "rank 0 wakes from a pause, and runs a first generation that the others have given up",
        "control/coordinator.c",
        "if (has_newcomers(coordinator))",
        "if (has_newcomers(coordinator) && coordinator->roster->generation->number)",
        "split|starts anew|none of its members has the job's state",
        first_seed=19526,
        faults=("pause", "join"),
    ),
    Rule(
        "untold-eviction",
        "a rank that was cut off until all that it knows have gone hears nothing of its eviction",
        "membership/rendezvous_server.c",
        "send_to(member, VERBENA__FROM_RENDEZVOUS__KIND_LATER, latest);",
        ";",
        "lost job|does not take in",
        first_seed=1763,
        faults=("cut-off", "leave"),
    ),
    Rule(
        "asked-once",
        "a rank hears of its eviction from a rendezvous server only as it connects to that",
        "membership/membership.c",
        "quorum && quorum->was_cut_off && !quorum->is_chosen",
        "false",
        "does not take in",
        first_seed=1811,
        faults=("leave", "break-paths"),
    ),
    Rule(
        "told-once",
        "a newcomer that loses the decision with its connection is not told again",
        "membership/quorum.c",
        "was_reset && participant->quorum->announces",
        "false",
        "from joining",
        faults=("resets",),
    ),
    Rule(
        "leaver-hurries",
        "a proposer that leaves exits before the newcomers have heard its decision",
        "membership/proposer.c",
        "joiner->rank >= 0 || joiner->has_heard",
        "true",
        "from joining",
        first_seed=55275,
    ),
    Rule(
        "reset-moves-server",
        "with etcd, a joiner whose calls are reset takes the rendezvous server for dead",
        "membership/rendezvous_client.c",
        "!connection_was_reset(connection) ||",
        "true ||",
        "restarts are spent",
        first_seed=11417,
        faults=("reset",),
    ),
    Rule(
        "reset-kills",
        "a control connection that is reset means that its peer has died",
        "control/control_channel.c",
        "error == ECONNREFUSED",
        "error == ECONNREFUSED || error == ECONNRESET",
        "restarts are spent",
    ),
    Rule(
        "repeats-count",
        "a message that is repeated after a reset is taken again",
        "control/control_channel.c",
        "frame->is_repeat && frame->sequence <= channel->taken",
        "false",
        "a control message twice",
    ),
    Rule(
        "no-probe",
        "after a reset the coordinator only waits for the rank to call",
        "control/control_channel.c",
        "if (channel->is_needless ||",
        "if (channel->is_needless || channel->is_coordinators ||",
        "slow to notice",
    ),
    Rule(
        "lonely-leaver",
        "a rank that leaves waits to hear its own decision from ranks that have exited",
        "membership/proposer.c",
        "quorum->is_chosen && next_members_have_exited(quorum)",
        "false",
        "waits to leave",
        first_seed=1072,
        faults=("leave",),
    ),
    Rule(
        "late-leaver",
        "a rank that leaves, and has missed the decision, waits for votes from ranks that exited",
        "membership/proposer.c",
        "membership->change.leaving && quorum->ran && !count->may_return",
        "false",
        "waits to leave",
        faults=("leave",),
    ),
    Rule(
        "no-route-is-death",
        "a member to whose host there is no route is taken to have exited",
        "membership/quorum.c",
        "connection_found_no_path(connection)",
        "false",
        "an empty generation evicts",
        faults=("leave", "cut-off"),
    ),
    Rule(
        "no-second-call",
        "when the network heals, members that had no route are not called again",
        "membership/proposer.c",
        "!is_quorate && count.unreachable",
        "false",
        "the healthy",
        first_seed=2471,
    ),
]


def build(rule: Rule) -> Path:
    text = (Path("lib") / rule.source).read_text()
    pattern = r"\s+".join(map(re.escape, rule.present.split()))
    changed, count = re.subn(pattern, lambda _: rule.old, text)
    if count != 1:
        sys.exit(f"{rule.name}: lib/{rule.source} has {count} places with `{rule.present}`")
    folder = os.environ.get("BUILD", "build")
    program = Path(folder) / "old-rules" / rule.name
    program.parent.mkdir(exist_ok=True)
    program.with_suffix(".c").write_text(changed)
    subprocess.run(["make", "-s", f"BUILD={folder}", program], check=True)
    return program


def find(rule: Rule, program: Path) -> re.Match[str] | None:
    command = [str(program), "--seed", str(rule.first_seed), "--runs", str(SEEDS), "--keep-going"]
    command += rule.options()
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as simulator:
        assert simulator.stdout
        for line in simulator.stdout:
            if match := re.fullmatch(rf"Seed (\d+) fails: (.*({rule.finding}).*)\n", line):
                simulator.kill()
                return match
    return None


def passes_today(rule: Rule, seed: str) -> bool:
    simulator = Path(os.environ.get("BUILD", "build")) / "tests/simulator"
    command = [str(simulator), "--seed", seed, *rule.options()]
    return subprocess.run(command, stdout=subprocess.DEVNULL, check=False).returncode == 0


def main(names: list[str]) -> int:
    known = [rule.name for rule in RULES]
    if unknown := [name for name in names if name not in known]:
        sys.exit(f"there is no old rule {unknown[0]}; there are {', '.join(known)}")
    missed = 0
    for rule in RULES:
        if names and rule.name not in names:
            continue
        program = build(rule)
        match = find(rule, program)
        if match and not passes_today(rule, match[1]):
            sys.exit(f"{rule.name}: today's rules fail seed {match[1]} too, with {rule.options()}")
        missed += not match
        if match and names:
            subprocess.run([program, "--seed", match[1], *rule.options()], check=False)
        outcome = f"seed {match[1]}: {match[2]}" if match else f"NOT FOUND in {SEEDS} seeds"
        print(f"{rule.name}: {rule.meaning}\n    {outcome}", flush=True)
    return 1 if missed else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
