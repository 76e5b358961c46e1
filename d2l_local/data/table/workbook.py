"""An xlsx file as rows of text cells, each with its row number."""

import bisect
import re
import warnings
import zipfile
from contextlib import closing
from pathlib import Path
from typing import Any

from d2l_local.data.table.limits import BINARY, check_count, check_size
from d2l_local.data.table.values import Row, Tell, as_text

import openpyxl
from openpyxl.cell.cell import ERROR_CODES
from openpyxl.utils import get_column_letter, range_boundaries

UNCOMPUTED = re.compile(rb'<c r="(\w+)"(?: s="\d+")?><f[^<]*</f>(?:<v ?/>|<v></v>)?</c>')
RESULT = re.compile(rb'<c r="([A-Z]+)(\d+)"[^>]*><f[^<]*(?:</f>)?<v>([^<]*)</v>')  # of a formula
MERGED = re.compile(rb'mergeCell ref="([A-Z]+\d+:[A-Z]+\d+)"')
HIDDEN = re.compile(rb'row (?=[^>]*\bhidden="(?:1|true)")[^>]*?\br="(\d+)"')


def read_workbook(
    path: Path, sheet: str | int | None, decimal: str | None, max_bytes: int, tell: Tell
) -> list[Row]:
    with path.open("rb") as file, zipfile.ZipFile(file) as archive:
        if "xl/workbook.xml" not in archive.namelist():
            raise ValueError(BINARY)
        check_size(sum(part.file_size for part in archive.infolist()), max_bytes, "unpacks to")
        try:
            with warnings.catch_warnings(action="ignore"):  # they are about styles
                book = openpyxl.load_workbook(file, read_only=True, data_only=True)
                with closing(book):
                    parts = {page.title: page._worksheet_path for page in book.worksheets}
                    for part in parts.values():
                        _refuse_formulas(UNCOMPUTED.findall(archive.read(part)))
                    name, rows = _choose(book.worksheets, sheet, decimal, max_bytes)
            markup = archive.read(parts[name])
            if b'fullCalcOnLoad="1"' in archive.read("xl/workbook.xml"):  # a program wrote it
                results = RESULT.findall(markup)
                computed = {column for column, _, value in results if value != b"0"}
                _refuse_formulas([x + line for x, line, _ in results if x not in computed])
        except (ValueError, MemoryError):
            raise
        except Exception as error:
            raise ValueError(f"this workbook is damaged ({error}). Save it again.") from error
    width = max((len(cells) for _, cells in rows), default=0)
    for _, cells in rows:
        cells += [""] * (width - len(cells))
    _fill_merged(rows, markup, tell)
    if hidden := sorted(set(map(int, HIDDEN.findall(markup))) & {line for line, _ in rows}):
        tell(
            f"{len(hidden):,} rows are hidden or filtered out, from rows {hidden[:10]} on. They "
            "were read like the rest. To leave them out, pass skip= or delete them."
        )
    return rows


def _refuse_formulas(cells: list[bytes]) -> None:
    if cells:
        raise ValueError(
            f"cell {cells[0].decode()} is a formula with no stored result, or a 0 in its place. "
            "Have a spreadsheet program recalculate the workbook, and save it."
        )


def _choose(
    pages: list[Any], sheet: str | int | None, decimal: str | None, max_bytes: int
) -> tuple[str, list[Row]]:
    names = [page.title for page in pages]
    if sheet is not None:
        by_key = {**dict(enumerate(pages)), **dict(zip(names, pages, strict=True))}
        if sheet not in by_key:
            raise ValueError(f"there is no sheet {sheet!r}. The sheets are {names}.")
        pages = [by_key[sheet]]
    tables: dict[str, list[Row]] = {}
    first = None
    for page in pages:
        rows = _rows(page, decimal, max_bytes)
        first = first or (page.title, rows)
        if rows and rows[-1][0] > 1 and any(len(cells) > 1 for _, cells in rows):
            tables[page.title] = [] if tables else rows  # only a lone table is needed
    if len(tables) > 1:
        raise ValueError(f"there are tables on the sheets {list(tables)}. Choose one with sheet=.")
    return next(iter(tables.items()), first or ("", []))


def _rows(page: Any, decimal: str | None, max_bytes: int) -> list[Row]:
    page.reset_dimensions()  # or one far cell would make every row as wide
    rows: list[Row] = []
    seen, width, farthest = 0, 0, (0, 0)
    for line, values in enumerate(page.iter_rows(values_only=True), 1):
        if not values:
            continue
        cells = ["nan" if x in ERROR_CODES else as_text(x, decimal) for x in values]
        while cells and not cells[-1]:
            cells.pop()
        if cells:
            rows.append((line, cells))
        seen, width = seen + len(values), max(width, len(cells))
        if len(values) > farthest[0]:
            farthest = len(values), line
        place = f"{get_column_letter(farthest[0])}{farthest[1]}"
        subject = f"sheet {page.title!r} reaches out to cell {place}, which makes"
        check_count(max(seen, width * len(rows)), "cells", max_bytes, subject)
    return rows


def _fill_merged(rows: list[Row], markup: bytes, tell: Tell) -> None:
    """A label that is merged down several rows is stored only in the first."""
    lines, filled = [line for line, _ in rows], []
    for area in map(bytes.decode, MERGED.findall(markup)):
        column, top, _, bottom = range_boundaries(area)
        covered = rows[bisect.bisect_left(lines, top) : bisect.bisect_right(lines, bottom)]
        if len(covered) > 1 and covered[0][0] == top and any(covered[0][1][column - 1 : column]):
            filled.append(area)
            for _, cells in covered:
                cells[column - 1] = covered[0][1][column - 1]
    if filled:
        tell(f"merged cells, such as {filled[0]}, gave their value to each of their rows.")
