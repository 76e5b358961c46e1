"""Results as tables: HTML in a notebook, aligned text anywhere else."""

import csv
import os
import re
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

Format = str | Callable[[Any], str]
WRITTEN = {".tex": "latex", ".latex": "latex", ".tsv": "excel-tab"}
# Endings that promise a format which is not written here.
OTHERS = "md|markdown|html?|xlsx?|ods|pkl|pickle|json|xml|parquet|feather|pdf|png|svg|jpg|docx?|np."


class Table:
    """Rows given as dicts from column name to value.

    `formats` maps a column to a format spec such as ".2f", or to a function. Other floats
    show four significant digits. `table[column]` gives a column's values, unrounded.
    """

    def __init__(
        self, rows: Iterable[Mapping[str, Any]], formats: Mapping[str, Format] | None = None
    ) -> None:
        self.rows = [dict(row) for row in rows]
        self.columns = list(dict.fromkeys(name for row in self.rows for name in row))
        self.formats = dict(formats or {})
        if self.rows and (unknown := [c for c in self.formats if c not in self.columns]):
            raise ValueError(f"formats names {unknown}, but the columns are {self.columns}")

    def __getitem__(self, column: str) -> list[Any]:
        if column not in self.columns:
            raise KeyError(f"no column {column!r}: the columns are {self.columns}")
        return [row.get(column) for row in self.rows]

    def to_frame(self) -> Any:
        """The unrounded values as a pandas DataFrame."""
        import pandas as pd

        return pd.DataFrame(self.rows, columns=self.columns)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the unrounded values as CSV (or TSV), or for ".tex" the table as it is shown.

        Text that a spreadsheet would run as a formula gets an apostrophe before it. The endings of
        other formats are refused. An old file stays until the new is whole.
        """
        kind, unfinished = file_format(path), Path(f"{os.fspath(path)}.part")
        lines: list[list[Any]] = [self.columns]
        lines += [[row.get(column) for column in self.columns] for row in self.rows]
        try:
            if kind == "latex":
                # After a row's \\, LaTeX would take a [ or a * as part of that command.
                text = re.sub(r"(?m)^( *)([\[*])", r"\1{}\2", self._render("latex"))
                unfinished.write_text(f"{text}\n", encoding="utf-8")
            else:  # the byte-order mark tells Excel the encoding
                with unfinished.open("w", encoding="utf-8-sig", newline="") as file:
                    csv.writer(file, kind).writerows(map(_inert, line) for line in lines)
            unfinished.replace(path)
        finally:
            unfinished.unlink(missing_ok=True)

    def _text(self, column: str, value: Any) -> str:
        if value is None or isinstance(value, str):
            return value or ""
        style = self.formats.get(column, ".4g" if isinstance(value, float | np.floating) else "")
        return style(value) if callable(style) else format(value, style)

    def _render(self, style: str) -> str:
        from tabulate import tabulate

        cells = [[self._text(c, row.get(c)) for c in self.columns] for row in self.rows]
        return str(tabulate(cells, self.columns, style, disable_numparse=True, stralign="right"))

    def __repr__(self) -> str:
        return self._render("simple")

    def _repr_html_(self) -> str:
        html = self._render("html")
        # The classes keep Jupyter from reading what lies between two dollar signs as maths.
        return f'<div class="mathjax_ignore tex2jax_ignore">{html}</div>' if "$" in html else html


class Tabular:
    """A result that shows itself as its `table()`."""

    table: Callable[..., Table]

    def __repr__(self) -> str:
        return repr(self.table())

    def _repr_html_(self) -> str:
        return self.table()._repr_html_()


def file_format(path: str | os.PathLike[str]) -> str:
    """What a file's name asks for: "latex", or a dialect of the csv module."""
    ending = Path(path).suffix.lower()
    if re.fullmatch(OTHERS, ending[1:]):
        raise ValueError(f"a table is saved as .csv, .tsv or .tex, not as {ending}: see to_frame()")
    return WRITTEN.get(ending, "excel")


def _inert(value: Any) -> Any:
    """An apostrophe keeps a spreadsheet from running text as a formula."""
    formula = isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{value}" if formula else value


def format_seconds(seconds: float) -> str:
    """A duration to three significant digits, in the unit that suits it."""
    rounded = float(f"{seconds:.3g}")
    for unit, size in (("s", 1), ("ms", 1e-3), ("µs", 1e-6)):
        if abs(rounded) >= size:
            return f"{rounded / size:g} {unit}"
    return f"{rounded / 1e-9:g} ns"
