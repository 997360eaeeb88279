"""What a function under `gs.jit` has compiled, and what it has run eagerly."""

import dataclasses
import functools
import textwrap
import weakref
from typing import Any

from gradsync._autodiff.tracing import Report
from gradsync._step.step import Step
from gradsync._values.table import Table

_reports: weakref.WeakKeyDictionary[Any, Report] = weakref.WeakKeyDictionary()


def report_of(fn: Any) -> Report:
    """The report belongs to the function's code, as its graphs do."""
    while isinstance(fn, functools.partial):
        fn = fn.func
    return _reports.setdefault(getattr(fn, "__code__", fn if isinstance(fn, Step) else type(fn)), Report())


@dataclasses.dataclass(frozen=True, repr=False)
class JitExplanation:
    """What `explain` found. It prints as a table, in HTML in a notebook.

    Attributes:
        graphs: How many graphs the calls have compiled on this rank.
        eager: Each part that has run eagerly, with the reason.
    """

    graphs: int
    eager: dict[str, str]
    _table: Table

    @classmethod
    def of(cls, title: str, report: Report) -> "JitExplanation":
        rows = [[part, textwrap.shorten(reason, 400)] for part, reason in report.eager.items()] or [
            ["nothing", ""]
        ]
        table = Table(title, ["runs eagerly", "why"], rows, 2, [f"Graphs compiled: {report.graphs}"])
        return cls(report.graphs, dict(report.eager), table)

    def __repr__(self) -> str:
        return self._table.text()

    def _repr_html_(self) -> str:
        return self._table.html()
