"""A small table that prints as aligned text, and as HTML in a notebook."""

import html
from collections.abc import Sequence
from typing import NamedTuple


class Table(NamedTuple):
    """Cells are plain text. The first `labels` columns are set to the left, and the others to the right."""

    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    labels: int = 1
    notes: Sequence[str] = ()
    """Lines to print under the table."""

    def text(self) -> str:
        lines = [self.header, *self.rows]
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        aligned = [
            "  ".join(
                cell.ljust(widths[column]) if column < self.labels else cell.rjust(widths[column])
                for column, cell in enumerate(line)
            ).rstrip()
            for line in lines
        ]
        return "\n".join([self.title, *aligned, *self.notes])

    def html(self) -> str:
        body = "".join(self._html_row("td", row) for row in self.rows)
        return (
            f"<table><caption>{html.escape(self.title)}</caption>"
            f"<thead>{self._html_row('th', self.header)}</thead><tbody>{body}</tbody></table>"
        ) + "".join(f"<p>{html.escape(note)}</p>" for note in self.notes)

    def _html_row(self, tag: str, cells: Sequence[str]) -> str:
        marked = (
            f'<{tag} style="text-align: {"left" if column < self.labels else "right"}">'
            f"{html.escape(cell)}</{tag}>"
            for column, cell in enumerate(cells)
        )
        return f"<tr>{''.join(marked)}</tr>"
