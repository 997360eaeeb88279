"""The frameworks are optional."""

import importlib
import sys

import pytest

import gradsync as gs
from tests.jobs import run_all

FRAMEWORKS = ["accelerate", "lightning", "transformers"]


@pytest.mark.parametrize(
    ("extra", "missing"), [*zip(FRAMEWORKS, FRAMEWORKS, strict=True), ("transformers", "accelerate")]
)
def test_a_missing_framework_names_the_extra(extra, missing, monkeypatch):
    for name in [missing, *(name for name in sys.modules if name.startswith(f"{missing}."))]:
        monkeypatch.setitem(sys.modules, name, None)
    monkeypatch.delitem(sys.modules, f"gradsync.integrations.{extra}", raising=False)
    with pytest.raises(gs.UsageError, match=rf'needs {missing}.*pip install "gradsync\[{extra}\]"') as caught:
        importlib.import_module(f"gradsync.integrations.{extra}")
    assert isinstance(caught.value, ImportError)


def test_importing_gradsync_loads_no_framework():
    [output] = run_all([sys.executable, "-c", "import sys, gradsync.integrations; print(*sys.modules)"])
    assert "gradsync" in output.split()
    assert not set(FRAMEWORKS) & set(output.split())
