"""Every public name is documented, and its example runs."""

import inspect
import re
import textwrap

import matplotlib.pyplot as plt
import pytest
import torch

import gradsync as gs

MODULES = [gs, gs.rules, gs.penalties, gs.plot]
PUBLIC = {f"{module.__name__}.{name}": getattr(module, name) for module in MODULES for name in module.__all__}
PUBLIC["step.explain"] = type(gs.grad(sum)).explain


def examples(text):
    return [textwrap.dedent(block) for block in re.findall(r"```python\n(.*?)```", text, re.DOTALL)]


@pytest.mark.usefixtures("graphs")
@pytest.mark.parametrize("name", PUBLIC)
def test_docstring_example_runs(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    thing = PUBLIC[name]
    assert inspect.getdoc(thing)
    members = vars(thing).values() if inspect.isclass(thing) else []
    docs = [inspect.getdoc(thing), *(inspect.getdoc(member) or "" for member in members)]
    blocks = [block for doc in docs for block in examples(doc)]
    assert blocks or not inspect.isfunction(thing)
    for block in blocks:
        exec(block, {"torch": torch, "gs": gs, "__name__": "__main__"})
    plt.close("all")
