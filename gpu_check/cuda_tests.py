"""The tests of the suite that need a GPU. Without one, pytest still collects them."""

import collections
import os
from pathlib import Path

from gpu_check.runner import Skip, require

TESTS = Path(__file__).parents[1] / "tests"


def step_tests(world):
    return _pytest("cuda and not True", "step/test_devices.py")


def optimizer_tests(world):
    return _pytest("cuda or for_the_gpu", "optim/test_optimizer.py", "optim/test_clipping.py")


def compiled_step_test(world):
    """Compiling is slow, so it is tried in one engine."""
    if world.device.type == "cuda":
        require("triton")
    return _pytest("cuda and True and func", "step/test_devices.py")


class _Results:
    """A pytest plugin that counts the tests by result."""

    def __init__(self):
        self.counts = collections.Counter()

    def pytest_runtest_logreport(self, report):
        if report.when == "call" or not report.passed:
            self.counts[report.outcome] += 1


def _pytest(expression, *files):
    require("pytest")
    import pytest

    os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    # The suite turns warnings into errors, but another machine's torch has warnings of its own.
    options = ["-q", "--tb=short", "-p", "no:cacheprovider", "-o", "filterwarnings=", "-k", expression]
    results = _Results()
    code = pytest.main([*options, *(str(TESTS / file) for file in files)], plugins=[results])
    summary = ", ".join(f"{count} {outcome}" for outcome, count in results.counts.items())
    assert code == pytest.ExitCode.OK, f"pytest ended with {code!r}: {summary}"
    if not results.counts["passed"]:
        raise Skip(f"needs a GPU: {summary}")
    return summary
