"""Whole processes: how they end, and training while they come and go."""

import contextlib
import os
import re
import runpy
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import verbena

HERE = Path(__file__).parent
EXAMPLE = str(HERE.parent / "examples" / "elastic.py")
VERBENA = Path(verbena.__file__).parents[1] / "bin" / "verbena"  # where pip's --target puts it
SECONDS = 200


def output_of(*command):
    done = subprocess.run(command, stdout=subprocess.PIPE, text=True, timeout=SECONDS, check=True)
    return done.stdout


@pytest.mark.parametrize(
    "ending, heard, status",
    [
        ("forgets", "the hook saw 2.0", 0),
        pytest.param(
            "forgets two jobs",
            "the hook saw 2.0",
            0,
            marks=pytest.mark.skipif(torch.__version__ < "2.9", reason="no merge"),
        ),
        ("listens", "after 1 receive: verbena: the process group is ending", 0),
        ("raises", "rank 0: .*rank 1 .*it ended with KeyError", 1),
        ("exits", "rank 0: .*rank 1 .*it exited with status 3", 3),
        ("exits and destroys", r"rank 0: .*rank 1 .*it called sys.exit\('no data'\)", 1),
        ("cleans up", "the cleanup ran to its end", 4),
        ("is killed", "rank 0: .*Connection closed by peer.*rank 1 .*VB_ERR_PEER", -signal.SIGKILL),
    ],
)
def test_how_a_rank_ends(tmp_path, ending, heard, status):
    output = output_of(sys.executable, HERE / "ending.py", ending, tmp_path / "store")
    assert re.search(heard, output) and f"ended with status {status}\n" in output


def test_the_backend_needs_no_import_and_loads_only_when_used():
    expected = ["gloo gloo gloo 0 False", "cpu:gloo cpu:gloo gloo 0 False"]
    expected += ["verbena verbena verbena 1 True"]
    expected += ["GLOO gloo verbena 1 True", "cpu:gloo cpu:gloo verbena 1 True"]
    lines = output_of(sys.executable, HERE / "no_import.py").splitlines()
    *shown, refusal = [line for line in lines if not line.startswith("[Gloo]")]
    if not torch.accelerator.current_accelerator():
        assert re.fullmatch("None (undefined|gloo) verbena 1 True", shown.pop())
    assert shown == expected and 'VERBENA_TORCH_DEFAULT is "maybe"' in refusal


def test_a_pytorch_without_a_wrapped_function_still_imports(monkeypatch):
    monkeypatch.setenv("TORCH_DEVICE_BACKEND_AUTOLOAD", "0")
    program = """import torch.distributed as dist, verbena._plugin
del dist.distributed_c10d._set_pg_timeout
verbena._plugin.register()
print(dist.is_backend_available("verbena"), hasattr(dist.distributed_c10d, "_set_pg_timeout"))"""
    assert output_of(sys.executable, "-c", program) == "True False\n"


def test_a_second_world_leaves_the_default_group_working():
    assert output_of(sys.executable, HERE / "second_world.py") == "both work\n"


def output_in_own_network(script):
    as_user = ["--user", "--map-root-user"] if os.geteuid() else []
    return output_of("unshare", *as_user, "--net", sys.executable, HERE / script)


def test_ranks_offer_the_address_by_which_they_reach_the_store():
    assert output_in_own_network("two_hosts.py") == "sum 2.0, status 0\n"


@pytest.mark.skipif(torch.__version__ < "2.10", reason="the debug server came later")
def test_pytorchs_debug_server_shows_a_pending_collective():
    dumps, analysis, statuses = output_in_own_network("debug_server.py").splitlines()[-3:]
    assert dumps == "['verbena:all_reduce'] 3"
    assert "verbena:all_reduce" in analysis and "{1}" in analysis
    assert statuses == "[0, 0]"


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


def test_preempted_nodes_leave_and_no_step_is_run_again():
    with contextlib.ExitStack() as cleanup:
        reserved = cleanup.enter_context(socket.socket())
        reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reserved.bind(("127.0.0.1", 0))
        launcher = [VERBENA, "run", "-n", "1", "--nnodes", "1:3", "--max-restarts", "0"]
        launcher += ["--rdzv-endpoint", f"127.0.0.1:{reserved.getsockname()[1]}"]
        launcher += ["--rdzv-conf", "last_call_timeout=100"]
        nodes = []
        for role in ("stays", "asks", "never asks"):
            command = ["timeout", "--foreground", str(SECONDS), *launcher]
            command += [sys.executable, HERE / "preempted.py", role]
            nodes.append(subprocess.Popen(command, stdout=subprocess.PIPE, text=True))
            cleanup.enter_context(nodes[-1])
            cleanup.callback(nodes[-1].terminate)
        stays, asks, never_asks = nodes

        assert "size 3\n" in asks.stdout and "size 3\n" in stays.stdout
        asks.terminate()
        assert asks.stdout.read() == "left\n" and stays.stdout.readline() == "size 2\n"
        never_asks.terminate()
        assert stays.stdout.read() == "size 1\n"
        assert (stays.wait(), never_asks.wait()) == (0, 128 + signal.SIGTERM)
