"""The checks that a healthy job never sets off must be able to go off."""

import tempfile
import unittest
from pathlib import Path

from journal import Finding, Journal


def judge(*lines: str) -> None:
    with tempfile.NamedTemporaryFile() as file:
        journal = Journal(Path(file.name))
        Path(file.name).write_text("".join(f"{line}\n" for line in lines))
        with journal.stream:
            journal.read()
    journal.check_order()


class Findings(unittest.TestCase):
    def test_a_round_that_straddles_a_change_is_none(self) -> None:
        judge("7 0 11 2 100 10 20", "7 1 12 1 100 30 40", "7 0 11 2 101 15 50")

    def test_a_wrong_result(self) -> None:
        with self.assertRaisesRegex(Finding, "wrong allreduce"):
            judge("wrong allreduce at pid 100")

    def test_two_memberships_under_one_number(self) -> None:
        with self.assertRaisesRegex(Finding, "two memberships"):
            judge("7 1 11 1 100 10 20", "7 1 12 1 101 10 20")

    def test_an_older_generation_that_goes_on(self) -> None:
        with self.assertRaisesRegex(
            Finding, "generation 0 of incarnation 7 ran after generation 1"
        ):
            judge("7 0 11 2 100 10 20", "7 1 12 1 100 30 40", "7 0 11 2 101 41 50")

    def test_an_older_incarnation_that_goes_on(self) -> None:
        with self.assertRaisesRegex(
            Finding, "incarnation 7 ran after generation 0 of incarnation 3"
        ):
            judge("7 5 11 1 100 10 20", "3 0 12 1 101 30 40", "7 6 13 1 100 41 50")


if __name__ == "__main__":
    unittest.main()
