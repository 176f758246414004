"""Today's command takes every released variable and flag, and prints every released JSON key."""

import json
import os
import subprocess
import time
import unittest

from release import ENVIRONMENT, VERBENA, key_paths, run, sections


def status_of_a_job() -> str:
    name = f"released-{os.getpid()}"
    endless = [str(VERBENA), "perf", "barrier", "-N", "0"]
    launch = ["timeout", "60", str(VERBENA), "run", "-n", "2", "--job-id", name, *endless]
    quiet = subprocess.DEVNULL
    with subprocess.Popen(launch, env=ENVIRONMENT, stdout=quiet, stderr=quiet) as job:
        while job.poll() is None:
            asking = [str(VERBENA), "status", "--json", name]
            asked = subprocess.run(asking, env=ENVIRONMENT, capture_output=True)
            if b'"running"' in asked.stdout:
                job.terminate()
                return asked.stdout.decode()
            time.sleep(0.05)
    raise AssertionError("`verbena status` never found the job")


class Commands(unittest.TestCase):
    def test_each_variable_has_its_effect(self) -> None:
        for assignments, expected in sections("variables.txt"):
            with self.subTest(assignments):
                settings = dict(word.split("=", 1) for word in assignments.split())
                shown = json.loads(run(VERBENA, "config", "--json", settings=settings))
                for name, value in (entry.split(" ", 1) for entry in expected):
                    self.assertEqual(shown[name]["value"], json.loads(value), name)
                    self.assertLessEqual({"origin", "meaning"}, shown[name].keys())

    def test_the_launcher_sets_its_variables(self) -> None:
        fixed = run(VERBENA, "run", "-n", "1", "--job-id", "a", "env").splitlines()
        expected = "RANK=0 WORLD_SIZE=1 LOCAL_RANK=0 LOCAL_WORLD_SIZE=1 VERBENA_JOB_ID=a"
        self.assertLessEqual(set(expected.split()), set(fixed))
        self.assertLessEqual({"MASTER_ADDR", "MASTER_PORT"}, {each.split("=")[0] for each in fixed})
        elastic = run(VERBENA, "run", "-n", "1", "--max-restarts", "1", "env").splitlines()
        self.assertIn("TORCHELASTIC_RESTART_COUNT=0", elastic)

    def test_each_flag_is_accepted(self) -> None:
        self.assertRegex(run(VERBENA, "--version"), r"^verbena \d+\.\d+\.\d+\n$")
        for flag in ("-h", "--help"):
            self.assertIn("usage", run(VERBENA, flag))
        for commands, entries in sections("flags.txt"):
            words = " ".join(entries).split()
            for command in commands.split(", "):
                with self.subTest(command):
                    # Flags and their values are checked in order, so --help ends a good line.
                    self.assertIn("usage", run(VERBENA, *command.split(), *words, "--help"))
                    run(VERBENA, *command.split(), *words, "--no-such-flag", "-h", status=2)

    def test_each_json_key_is_printed(self) -> None:
        for command, expected in sections("json-keys.txt"):
            with self.subTest(command):
                if command.startswith("status"):
                    output = status_of_a_job()
                else:
                    output = run(VERBENA, *command.split(), settings={"VERBENA_TRANSPORT": "shm"})
                self.assertEqual(set(expected) - set(key_paths(json.loads(output))), set())
