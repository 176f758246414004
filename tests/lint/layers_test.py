"""Each rule of layers.py finds what breaks it, and lets the rest pass."""

import tempfile
import unittest
from pathlib import Path

from layers import findings


def judge(files: dict[str, str]) -> list[str]:
    with tempfile.TemporaryDirectory() as folder:
        root = Path(folder)
        for name, text in files.items():
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            (root / name).write_text(text)
        return list(findings(root))


def judge_include(source: str, header: str) -> list[str]:
    return judge({source: f'#include "{header}"\n', f"lib/{header}": ""})


def circle_of(count: int) -> dict[str, str]:
    files = {f"lib/coll/m{i}.c": f'#include "coll/m{(i + 1) % count}.h"' for i in range(count)}
    return files | {f"lib/coll/m{i}.h": "" for i in range(count)}


class Rules(unittest.TestCase):
    def test_a_folder_includes_only_those_after_it(self) -> None:
        self.assertEqual(judge_include("lib/api/a.c", "base/b.h"), [])
        self.assertEqual(judge_include("lib/coll/a.c", "p2p/b.h"), [])
        self.assertEqual(
            judge_include("lib/p2p/a.c", "coll/b.h"),
            ["lib/p2p/a.c:1: includes lib/coll/b.h, but coll/ is above p2p/"],
        )

    def test_any_spelling_of_an_include_counts(self) -> None:
        for spelling in ('"../sched/b.h"', '"lib/sched/b.h"', "<sched/b.h>"):
            files = {"lib/config/a.h": f"/* a\n b */\n# include {spelling}", "lib/sched/b.h": ""}
            self.assertEqual(
                judge(files),
                ["lib/config/a.h:3: includes lib/sched/b.h, but sched/ is above config/"],
            )

    def test_an_unknown_folder_and_an_empty_tree_fail(self) -> None:
        self.assertEqual(judge({"lib/x/a.c": ""}), ["lib/x has no place in the order of folders"])
        self.assertIn("has no sources", judge({})[0])

    def test_the_library_includes_none_of_its_users(self) -> None:
        files = {"lib/api/a.c": '#include "perf/b.h"', "perf/b.h": ""}
        self.assertIn("must build without it", judge(files)[0])

    def test_a_circle_has_at_most_four_modules(self) -> None:
        bystander = {"lib/api/a.c": '#include "coll/m0.h"'}
        self.assertEqual(judge(circle_of(4) | bystander), [])
        names = " ".join(f"lib/coll/m{i}" for i in range(5))
        self.assertEqual(
            judge(circle_of(5) | bystander), [f"5 modules include each other in a circle: {names}"]
        )

    def test_only_the_verbs_transport_includes_libibverbs(self) -> None:
        include = "#include <infiniband/verbs.h>"
        self.assertEqual(judge({"lib/transport/verbs/a.c": include}), [])
        self.assertIn("only lib/transport/verbs/", judge({"lib/transport/a.c": include})[0])

    def test_inner_headers_stay_in_the_transports(self) -> None:
        self.assertEqual(judge_include("lib/transport/a.c", "transport/shm/link.h"), [])
        self.assertEqual(judge_include("lib/session/a.c", "transport/links.h"), [])
        self.assertEqual(judge_include("lib/session/a.c", "transport/shm/shm.h"), [])
        self.assertIn("inner headers", judge_include("lib/session/a.c", "transport/shm/link.h")[0])

    def test_only_config_reads_the_environment(self) -> None:
        call = 'char quote = \'"\';\nchar *home = getenv("HOME");'
        self.assertEqual(judge({"lib/config/a.c": call}), [])
        self.assertEqual(judge({"lib/mem/a.c": '/* getenv */ "getenv" // getenv'}), [])
        self.assertEqual(
            judge({"lib/mem/a.c": call}), ["lib/mem/a.c:2: uses getenv, but only lib/config/ may"]
        )

    def test_the_command_and_the_benchmarks_stay_out_of_the_core(self) -> None:
        for source in ("perf/p2p/a.c", "tools/a.h"):
            self.assertEqual(judge_include(source, "membership/b.h"), [])
            for folder in ("api", "session", "coll", "p2p", "engine"):
                self.assertIn("behind verbena.h", judge_include(source, f"{folder}/b.h")[0])


if __name__ == "__main__":
    unittest.main()
