"""The Python blocks of the README and of each page run, in order, and the reference is complete."""

import re
import sys
import types
from pathlib import Path

import matplotlib.pyplot as plt
import pytest

from tests.test_docstrings import PUBLIC, examples

ROOT = Path(__file__).parent.parent
PAGES = [path for path in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")] if examples(path.read_text())]


@pytest.mark.usefixtures("graphs")
@pytest.mark.filterwarnings("ignore::DeprecationWarning:torch")
@pytest.mark.parametrize("page", sorted(PAGES), ids=lambda path: path.name)
def test_the_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    main = types.ModuleType("__main__")  # As a notebook does.
    monkeypatch.setitem(sys.modules, "__main__", main)
    for block in examples(page.read_text()):
        exec(compile(block, page.name, "exec"), vars(main))
    plt.close("all")


def test_every_export_is_in_the_reference():
    listed = set(re.findall(r"^::: (\S+)", (ROOT / "docs/api.md").read_text(), re.MULTILINE))
    exports = [name for name in PUBLIC if name.startswith("gradsync.")]
    assert [name for name in exports if not listed & {name, name.rpartition(".")[0]}] == []


def test_the_readme_links_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [page.name for page in ROOT.glob("docs/*.md") if f"(docs/{page.name})" not in readme] == []
