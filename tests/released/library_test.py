"""Programs that were written or built for the release work with today's header and library."""

import re
import tempfile
import unittest
from pathlib import Path

from header import Header, breaks
from release import BUILD, RELEASE, ROOT, VERBENA, run

RELEASED = Header((RELEASE / "verbena.h").read_text())


def breaks_after(old: str, new: str) -> str:
    assert old in RELEASED.text
    return "\n".join(breaks(RELEASED, Header(RELEASED.text.replace(old, new))))


class Library(unittest.TestCase):
    def test_the_header_keeps_all_that_was_released(self) -> None:
        today = Header((ROOT / "include/verbena.h").read_text())
        self.assertEqual(list(breaks(RELEASED, today)), [])

    def test_the_library_keeps_its_name_and_symbol_versions(self) -> None:
        library = BUILD / "lib/libverbena.so.0"
        self.assertRegex(run("objdump", "-p", library), r"SONAME +libverbena\.so\.0\n")
        symbols = re.findall(r"(\w+)@@?VERBENA_0\n", run("nm", "-D", "--defined-only", library))
        self.assertEqual(RELEASED.functions - set(symbols), set())

    def test_a_program_of_the_release_runs(self) -> None:
        with tempfile.TemporaryDirectory() as folder:
            program = Path(folder) / "program"
            source = ROOT / "tests/released/program.c"
            linking = [f"-L{BUILD}/lib", f"-Wl,-rpath,{BUILD}/lib", "-lverbena"]
            run("cc", "-D_GNU_SOURCE", f"-I{RELEASE}", source, "-o", program, *linking)
            self.assertEqual(
                set(re.findall(r"vb_\w+", run("nm", "-Du", program))), RELEASED.functions
            )
            output = run(VERBENA, "run", "-n", "2", program, folder)
        self.assertEqual(sorted(output.splitlines()), ["rank 0 passed", "rank 1 passed"])


class Comparison(unittest.TestCase):
    def test_it_reads_the_whole_header(self) -> None:
        names = set(re.findall(r"\b(?:VB_[A-Z]|vb_[a-z])\w*", RELEASED.text))
        read = {*RELEASED.constants, *RELEASED.enums, *RELEASED.structs, *RELEASED.declarations}
        self.assertEqual(names - read, {"VB_VERSION", "VB_OPTS_INIT"})

    def test_it_lets_a_sized_struct_grow(self) -> None:
        self.assertEqual(breaks_after("} vb_counters;", "uint64_t more; } vb_counters;"), "")

    def test_it_finds_each_kind_of_break(self) -> None:
        for old, new, finding in (
            ("int vb_restarts(const vb_comm *comm);", "", "vb_restarts"),
            ("int64_t vb_generation", "int vb_generation", "vb_generation"),
            ("(*vb_callback)(vb_status status, ", "(*vb_callback)(", "vb_callback"),
            ("VB_BF16 = 8", "VB_BF16 = 12", "VB_BF16 was 8, and is 12"),
            ("VB_ANY_SOURCE (-1)", "VB_ANY_SOURCE (-2)", "VB_ANY_SOURCE was -1"),
            ("NULL, 0, 1.0,", "NULL, 0, 2.0,", "premul_factor was 1"),
            ("uint64_t batches;", "uint64_t more; uint64_t batches;", "batches) was 16"),
            ("int64_t pid;", "double pid;", "->pid"),
            ("} vb_received;", "size_t more; } vb_received;", "sizeof(vb_received)"),
            ("} vb_opts;", "int more; } vb_opts;", "vb_opts.more lies inside"),
        ):
            with self.subTest(old):
                self.assertIn(finding, breaks_after(old, new))
