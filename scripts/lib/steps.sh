# shellcheck shell=bash
# Runs the steps of scripts/check, and counts their tests. Several subshells may run steps at once,
# so each step's output is shown in one piece when it has ended, and its counts go to a file.
# shellcheck source=scripts/lib/jobs.sh
source "$(dirname "${BASH_SOURCE[0]}")/jobs.sh"
# shellcheck source=scripts/lib/skips.sh
source "$(dirname "${BASH_SOURCE[0]}")/skips.sh"

step_seconds=600
background_seconds=3600

jobs=$(mktemp -d)
trap 'jobs_stop; rm -rf "$jobs"' EXIT
# A line for each finding: passed, failed or skipped; a count; and the step's name.
results=$jobs/results
: >"$results"

record() {
    echo "$1 $2 $3" >>"$results"
}

total() {
    awk -v kind="$1" '$1 == kind {sum += $2} END {print sum + 0}' "$results"
}

# launch NAME NICENESS SECONDS COMMAND...
# The kernel shares time between sessions first, and each Criterion test is one. So a command needs
# a session of its own for its niceness to count. timeout stops the command's whole process group.
launch() {
    local name=$1 niceness=$2 seconds=$3
    shift 3
    echo "-- $name starts at $SECONDS s"
    # shellcheck disable=SC2016
    job_start "$name" \
        setsid sh -c '{ echo "$0" >/proc/self/autogroup; } 2>/dev/null; exec nice -n "$0" "$@"' \
        "$niceness" timeout --verbose -k 10 "$seconds" "$@" >"$(job_file "$name" log)" 2>&1
}

# show NAME HEADING
show() {
    {
        flock 9
        echo "== $1 $2"
        cat "$(job_file "$1" log)"
    } 9>"$jobs/output"
}

# The sum of one figure over the summaries that Criterion wrote to a log.
tally() {
    sed -n "s/.*Synthesis: .* $1: \([0-9]*\) .*/\1/p" "$2" | awk '{sum += $1} END {print sum + 0}'
}

# step NAME COMMAND...: counts the command's Criterion tests, or else the command as one test.
step() {
    local name=$1 start=$SECONDS status=0 log passing failing
    shift
    launch "$name" 0 "$step_seconds" "$@"
    job_wait "$name" || status=$?
    show "$name" "took $((SECONDS - start)) s"

    log=$(job_file "$name" log)
    passing=$(tally Passing "$log")
    failing=$(tally Failing "$log")
    if ! grep -q 'Synthesis: ' "$log"; then
        ((status != skip_status)) || { record skipped 1 "$name" && return; }
        passing=$((status == 0))
    fi
    record passed "$passing" "$name"
    if ((failing || status || !passing)); then
        record failed $((failing ? failing : 1)) "$name"
    elif grep -qE 'SUMMARY: [A-Za-z]+Sanitizer|: runtime error: |crashed during its' "$log"; then
        # Criterion passes a test whose process fails on its way out, as one that leaks does.
        record failed 1 "$name"
    fi
}

# start NICENESS NAME COMMAND...: for work that is no test, such as a build. It counts if it fails.
start() {
    launch "$2" "$1" "$background_seconds" "${@:3}"
}

# finish NAME: waits for what `start` began, shows and counts it, and fails if that did.
finish() {
    local name=$1 start=$SECONDS status=0 pid part
    # Now that it holds the tests up, it must no longer give way.
    if pid=$(job_pid "$name"); then { echo 0 >"/proc/$pid/autogroup"; } 2>/dev/null || true; fi
    job_wait "$name" || status=$?
    show "$name" "took $((SECONDS - start)) s more"
    # Its steps are skipped in turn, and count for themselves.
    ((status != skip_status)) || return 0
    while read -r part; do
        record skipped 1 "$part"
    done < <(sed -n 's/^SKIPPED: //p' "$(job_file "$name" log)")
    ((status == 0)) || record failed 1 "$name"
    return "$status"
}

# summarize COMMAND: the command is the one that would run what was skipped.
summarize() {
    echo
    sed -n 's/^skipped [0-9]* /SKIPPED: /p' "$results"
    (($(total skipped) == 0)) || explain_skips "$1" || record failed 1 "CI may skip nothing"
    sed -n 's/^failed [0-9]* /FAILED: /p' "$results"
    echo "$(total passed) passed, $(total failed) failed, $(total skipped) skipped"
    (($(total failed) == 0))
}
