# shellcheck shell=bash
# A check that needs conda-forge is skipped where there is no micromamba, except in CI.

# The exit status of scripts/conda-env without micromamba, and so of the checks that call it.
# shellcheck disable=SC2034
skip_status=77

# explain_skips COMMAND: says how to run what was skipped. It fails in CI.
explain_skips() {
    echo "To run what was skipped, put micromamba on the PATH, and run: $1"
    echo 'It is one program and needs no root: see "Micromamba Installation" at mamba.readthedocs.io.'
    [[ ${CI:-} != true ]]
}
