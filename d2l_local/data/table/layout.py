"""Find the title, the header and the data among rows of cells."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

from d2l_local.data.table.cells import SAMPLE, usual_width
from d2l_local.data.table.values import MISSING, Row, Tell, is_number

import numpy as np
import pandas as pd

Texts = Callable[[list[int]], Iterator[pd.Series]]  # reads the columns at these places, as text
LONGEST_TITLE = 30  # lines
TOTAL = re.compile(r"(grand )?(totals?|sum|average|mean):?", re.IGNORECASE)


@dataclass
class Layout:
    header: list[str]  # one for each column, and empty where there is no name
    sample: list[Row]  # the first rows of data

    def data(self, rows: Iterable[Row]) -> Iterator[Row]:
        """The rows below the header, each of the right width."""
        first, width = self.sample[0][0], len(self.header)
        return (_of_width(row, width) for row in rows if row[0] >= first)


def layout_of(
    rows: list[Row], header: bool | None, names: Sequence[str] | None, tell: Tell
) -> Layout:
    """From the first rows of a table."""
    if not rows:
        raise ValueError("the file is empty.")
    if (width := usual_width(rows)) < 2:
        raise ValueError(
            f"line {rows[0][0]} has only one column, and a table needs a feature and a target. "
            "If the columns are separated by something unusual, pass delimiter=."
        )
    if start := _title_length(rows, width, header):
        title = " ".join(rows[0][1]).strip()[:40]
        tell(f"the text above line {rows[start][0]}, from {title!r} on, was taken for a title.")
    rows = rows[start:]
    line, first = rows[0][0], _uncommented(rows[0][1], width)
    if len(first) == width - 1 and [c[0] for _, c in rows[1:4]] == ["1", "2", "3"]:
        first = ["", *first]  # R gives its row count no name
    if header is None:
        header = _guess_header(line, first, rows[1:SAMPLE], width)
        if header and (names or len(rows) < 2 or sum(map(is_number, rows[1][1])) < 2):
            tell(f"line {line} was taken for the header. If it is data, pass header=False.")
    if header is None:
        raise ValueError(
            f"line {line} could be a header or data: {first[:8]}. Pass header=True or header=False."
        )
    if len(rows) == header:
        raise ValueError(f"line {line} is a header, and there is no data below it.")
    if header and len(first) != width:  # a delimiter at the end of it, or of every other line
        spare = any(first[width:]) or any(any(cells[len(first) :]) for _, cells in rows[1:SAMPLE])
        first = first if spare else (first + [""] * width)[:width]
    if not header and names is None:
        tell("there is no header, so the columns are numbered. If there is, pass header=True.")
    first = _of_width((line, first), width)[1] if header else [""] * width
    return Layout(first, [_of_width(row, width) for row in rows[int(header) :]])


def _of_width(row: Row, width: int) -> Row:
    line, cells = row
    if len(cells) == width:
        return row
    if len(cells) < width or any(cells[width:]):
        raise ValueError(
            f"line {line} has {len(cells)} cells where most have {width}, so column "
            f"{min(len(cells), width) + 1} is {'missing' if len(cells) < width else 'extra'}. "
            f"Mend it, pass skip=[{line}] to leave it out, or name the delimiter=."
        )
    return line, cells[:width]


def _uncommented(cells: list[str], width: int) -> list[str]:
    """NumPy, among others, writes a header as a comment."""
    if cells[0] == "#" and len(cells) == width + 1:
        return cells[1:]
    return [cells[0].removeprefix("# "), *cells[1:]]


def _guess_header(line: int, first: list[str], below: list[Row], width: int) -> bool | None:
    header = _is_header(first, below, width)
    if header is not False and len(below) > 2:
        next_line, second = below[0]
        plain = len(second) == width and not any(c.casefold() in MISSING for c in second)
        if plain and not any(map(is_number, second)) and _is_header(second, below[1:], width):
            raise ValueError(
                f"lines {line} and {next_line} both look like a header. Pass skip=[{line}] if the "
                f"first is a title, skip=[{next_line}] if the second holds units, or header=True."
            )
    return header


def _title_length(rows: list[Row], width: int, header: bool | None) -> int:
    """Lines above a header that fills every column, or else lines that are plainly prose."""
    sample = [cells for _, cells in rows[:SAMPLE] if len(cells) == width]
    used = [i for i in range(1, width) if 2 * sum(bool(cells[i]) for cells in sample) > len(sample)]
    for start, (_, cells) in enumerate(rows[: 0 if header is False else LONGEST_TITLE]):
        if cells[0].startswith("#") and any(c[0].startswith("#") for _, c in rows[start + 1 :][:1]):
            continue  # of several comments, only the last can be the header
        cells = _uncommented(cells, width)
        filled = [cell for cell in cells if cell]
        if len(cells) >= width and len(filled) > 1 and not any(cells[width:]):
            if all(cells[i] for i in used) and _is_header(cells, rows[start + 1 : SAMPLE], width):
                return start
            if all(cells[i] for i in used):
                break
        if 2 * sum(map(is_number, filled)) > len(filled):
            break
    for start, (_, cells) in enumerate(rows[:LONGEST_TITLE]):
        filled = [cell for cell in cells if cell]
        comment = cells[0].startswith("#") and len(cells) != width
        data = len(filled) > 1 or is_number(filled[0]) or (header is False and len(cells) == width)
        if data and not comment:
            return start
    return 0


def _is_header(first: list[str], below: list[Row], width: int) -> bool | None:
    """None if the evidence is mixed, or if there is none."""
    body = [cells for _, cells in below if len(cells) >= width]
    over_numbers, over_text = [], []
    for name, column in zip(first, zip(*body, strict=False), strict=False):
        known = [cell for cell in column if cell.casefold() not in MISSING]
        if 2 * sum(map(is_number, known)) > len(known):
            if name.casefold() not in MISSING:
                over_numbers.append(not is_number(name))
        elif name and 2 * len(set(known)) <= len(known) + 1 and known:
            over_text.append(name not in known)  # a header is not among a column's few values
    numbers = [name for name in first if name.isdecimal()]
    counting = len(numbers) > 2 - (len(numbers[0]) == 4 if numbers else 0) and numbers == [
        str(int(numbers[0]) + i) for i in range(len(numbers))
    ]
    if not body or not (over_numbers or over_text):
        return not any(map(is_number, first)) or None
    if over_numbers and all(over_numbers):
        return None if len(over_numbers) == 1 and not all(over_text) else True
    if not over_numbers:
        return all(over_text) or (None if any(over_text) else False)
    if counting and (
        len(numbers[0]) == 4 or any(not c.isdecimal() for c in body[0] if is_number(c))
    ):
        return None  # years, or the numbers that pandas gives to columns
    rounder = len(numbers) == len(over_numbers) and not any(map(str.isdecimal, body[0]))
    return None if any(over_numbers) or (any(over_text) and (len(body) > 20 or rounder)) else False


def refuse_a_total(last_rows: list[Row], texts: Texts) -> None:
    for line, cells in last_rows:
        for i, cell in enumerate(cells):
            if TOTAL.fullmatch(cell) and sum(x.strip() == cell for x in next(texts([i]))) == 1:
                raise ValueError(
                    f"line {line}, column {i + 1}, says {cell!r}, so it looks like a summary of "
                    f"the other rows. Pass skip=[{line}] to leave it out, or reword it to keep it."
                )


def name_columns(
    layout: Layout, texts: Texts, names: Sequence[str] | None, tell: Tell
) -> dict[str, int]:
    """The place of each column by its name, without empty margins and a count of the rows."""
    header = layout.header
    margins = [i for i, x in enumerate(header) if not (x or any(c[i] for _, c in layout.sample))]
    empty = {cells.name for cells in texts(margins) if not any(map(str.strip, cells))}
    kept = [i for i in range(len(header)) if i not in empty]
    if any(header) and not header[kept[0]]:
        steps = np.diff(pd.to_numeric(next(texts(kept[:1])), errors="coerce"))
        if layout.sample[0][1][kept[0]] in ("0", "1") and (steps == 1).all():
            tell("the first column has no name and only counts the rows, so it was left out.")
            del kept[0]
    found = [re.sub(r"^'(.*)'$", r"\1", header[i]) or f"column {n}" for n, i in enumerate(kept, 1)]
    return dict(zip(unique_names(found, names, tell), kept, strict=True))


def unique_names(found: list[str], names: Sequence[str] | None, tell: Tell) -> list[str]:
    if names is not None and len(names) != len(found):
        raise ValueError(f"names has {len(names)} entries, and the table has {len(found)} columns.")
    seen: Counter[str] = Counter()
    unique: list[str] = []
    for name in found if names is None else map(str, names):
        seen[name] += 1
        unique.append(name if seen[name] == 1 else f"{name} (no. {seen[name]})")
    if repeated := [name for name, count in seen.items() if count > 1]:
        tell(f"{repeated} name several columns, so the later ones are numbered.")
    return unique
