"""Whole processes: how they end, and training while they come and go."""

import os
import re
import runpy
import signal
import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent
EXAMPLE = str(HERE.parent / "examples" / "elastic.py")
VERBENA = Path(os.environ.get("BUILD", "build"), "bin", "verbena")
SECONDS = 200


def output_of(*command):
    done = subprocess.run(command, stdout=subprocess.PIPE, text=True, timeout=SECONDS, check=True)
    return done.stdout


@pytest.mark.parametrize(
    "ending, heard, status",
    [
        ("forgets", "the hook saw 2.0", 0),
        ("raises", "rank 0: .*rank 1 .*it ended with KeyError", 1),
        ("is killed", "rank 0: .*rank 1 .*VB_ERR_PEER", -signal.SIGKILL),
    ],
)
def test_a_rank_that_never_destroys_its_group(tmp_path, ending, heard, status):
    output = output_of(sys.executable, HERE / "ending.py", ending, tmp_path / "store")
    assert re.search(heard, output) and f"ended with status {status}\n" in output


def test_the_example_survives_the_loss_of_rank_0(monkeypatch, capsys):
    def losses(output):
        return [float(loss) for loss in re.findall(r"final loss ([\d.]+)", output)]

    monkeypatch.setattr(sys, "argv", [EXAMPLE, "--steps", "20"])
    runpy.run_path(EXAMPLE)
    undisturbed = losses(capsys.readouterr().out)

    launcher = [VERBENA, "run", "-n", "2", "--max-restarts", "1"]
    output = output_of(*launcher, sys.executable, *sys.argv, "--kill-at", "7")
    assert output.count("rank 0 dies") == 1
    assert losses(output) == pytest.approx(undisturbed * 2, abs=1e-5)
