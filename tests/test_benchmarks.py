"""The suite runs, and its candidates agree on their gradients. No time is asserted."""

from tests.examples.common import run, run_forked


def test_the_suite_prints_its_table():
    table = run("../benchmarks/run", "--seconds", "0", "deep-module", "upgrad").stdout
    titles = [line.split(" | ")[0] for line in table.splitlines() if " ms " in line]
    assert titles == [
        "| 24 layers of width 64, as a module",
        "| Four losses, UPGrad",
    ]


def test_the_profile_finds_each_stage_of_a_step(jobs):
    table = run_forked(jobs, "../benchmarks/stages", "--seconds", "0", "adamw")
    times = [line.split("|")[2].strip() for line in table.splitlines() if line.startswith("|")][2:]
    assert len(times) == 8
    assert all(times)
