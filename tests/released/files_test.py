"""Today's build reads all of each file that the release wrote, or read."""

import json
import tempfile
import unittest
from collections import Counter
from pathlib import Path

from release import RELEASE, VERBENA, key_paths, run, sections

NODES = {"operations": 50, "transfers": 88, "counters": 4, "allocations": 16}


class Files(unittest.TestCase):
    def assert_has_row(self, table: str, *cells: str) -> None:
        """Some line has those cells in that order, whatever columns lie between them."""
        self.assertRegex(table, "(?m)^ *" + " (.* )?".join(cells) + r"( |$)")

    def test_step_statistics(self) -> None:
        with tempfile.NamedTemporaryFile() as file:
            summary = run(VERBENA, "stats", "--all", "--trace", file.name, "stats")
            trace = json.loads(Path(file.name).read_text())
        self.assertIn("880001a7fb6df5b9 of released: 2 members, 2 steps, 50 operations", summary)
        self.assert_has_row(summary, "allreduce", "64 KiB", "2", "0", "1.2 ms", "73.5 us")
        self.assert_has_row(summary, "allreduce", "8 B", "39.3 us", "gradient")
        self.assert_has_row(summary, "1", "887.3 us", "40")
        self.assert_has_row(summary, "1", "6f4c5f0bb23e1571", "64.11 KiB", "64.11 KiB", "node1")

        events = Counter(event.get("cat") for event in trace["traceEvents"])
        for category, count in NODES.items():
            self.assertEqual(events[category], count, category)
        for _, keys in sections("trace-keys.txt"):
            self.assertEqual(set(keys) - set(key_paths(trace)), set())

    def test_a_memory_dump(self) -> None:
        summary = run(VERBENA, "mem", "pool.memory_dump.pb")
        for figures in ("6 MiB in 2 regions", "2.254 MiB in 4 chunks", "1.255 MiB", "3.746 MiB"):
            self.assertIn(figures, summary)
        self.assert_has_row(summary, "12", "1 MiB", "1", "1.999 MiB")
        self.assert_has_row(summary, "1.999 MiB", "88.7%", "1", "2", "weights")
        self.assert_has_row(summary, "256 KiB", "11.1%", "1", "2", "momentum")
        self.assertIn(">momentum<", run(VERBENA, "mem", "--svg", "pool.memory_dump.pb"))

    def test_a_tuning_file_gives_its_costs_and_every_rule(self) -> None:
        rules = [line.split() for line in (RELEASE / "host.tuning").read_text().splitlines()]
        rules = [rule for rule in rules if "from=" in str(rule) and rule[-1] != "use=auto"]
        self.assertEqual(len(rules), 25)
        for rule in rules:
            collective, fields = rule[0], dict(word.split("=") for word in rule[1:])
            # A rule's size is that of one rank's block, and the model's that of the whole buffer.
            blocks = 1 if collective in ("allreduce", "reduce", "broadcast") else 2
            size = max(int(fields["from"].replace("K", "")) << 10 * ("K" in fields["from"]), 8)
            with self.subTest(rule):
                model = json.loads(
                    run(
                        VERBENA,
                        *"perf model --tuning host.tuning --ranks 2 --ranks-per-host 2".split(),
                        *f"--collective {collective} -d {fields.get('type', 'float')}".split(),
                        *f"-b {size * blocks} -e {size * blocks} --json".split(),
                    )
                )
                self.assertEqual(model["results"][0]["choice"], fields["use"])
                costs = {"latency_ns": 111, "overhead_ns": 111, "ps_per_byte": 29}
                self.assertLessEqual(costs.items(), model["inside_a_host"].items())

    def test_a_job_runs_on_the_tuning_file(self) -> None:
        words = "perf allreduce --np 2 -b 64 -e 1K -f 2 -n 1 --json".split()
        report = run(VERBENA, *words, settings={"VERBENA_TUNING_FILE": "host.tuning"})
        self.assertTrue(json.loads(report)["ok"])

    def test_config_files_in_each_encoding(self) -> None:
        unread = set((RELEASE / "configs").iterdir())
        for heading, expected in sections("configs.txt"):
            variable, stem = heading.split("=")
            for path in (f"{stem}.pb", f"{stem}.json", f"{stem}.pbtxt"):
                unread.remove(RELEASE / path)
                with self.subTest(path):
                    shown = json.loads(run(VERBENA, "config", "--json", settings={variable: path}))
                    self.assertEqual(shown[variable]["ignored"], [])
                    for name, value in (entry.split(" ", 1) for entry in expected):
                        self.assertEqual(shown[name]["value"], json.loads(value), name)
                        self.assertIn(path, shown[name]["origin"])
        self.assertEqual(unread, set())
