"""A table whose header is known, and whose columns can be read a few at a time."""

import array
import collections
import csv
import io
import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from d2l_local.data.table import cells, layout, workbook
from d2l_local.data.table.limits import check_count
from d2l_local.data.table.values import LARGEST, MISSING, Row, Tell, as_text, is_number, marks_of

import numpy as np
import pandas as pd

Numbers = Iterator[tuple[int, np.ndarray]]  # columns by their places
TEXTS_AT_ONCE = 5_000_000  # cells, each of which may become a Python string


@dataclass
class Options:
    skip: set[int]
    header: bool | None
    names: Sequence[str] | None
    delimiter: str | None
    quotes: bool
    decimal: str | None
    encoding: str | None
    sheet: str | int | None
    max_bytes: int
    gaps: bool  # whether rows with a missing value are left out
    tell: Tell


class Frame:
    """Columns that are already in memory. They are indexed by line number."""

    def __init__(self, frame: pd.DataFrame, decimal: str | None) -> None:
        self.frame, self.decimal, self.lines = frame, decimal, frame.index
        self.places = {name: i for i, name in enumerate(frame.columns)}
        self.marks: set[str] = set()  # the decimal marks that `numbers` has seen proved
        self.points_are_decimal = True

    def texts(self, places: list[int]) -> Iterator[pd.Series]:
        for i in places:
            column = self.frame.iloc[:, i]
            known = zip(column, column.notna(), strict=True)
            text = [as_text(x, self.decimal) if is_there else "" for x, is_there in known]
            yield pd.Series(text, self.lines, object, name=i)

    def numbers(self, places: list[int], gaps: bool) -> Numbers:
        for i in places:
            if (column := self.frame.iloc[:, i]).dtype.kind in "iuf":
                numbers = column.to_numpy(float, copy=True, na_value=np.nan)
                if _is_plain(numbers, gaps):
                    yield i, numbers


def from_workbook(path: Path, how: Options) -> Frame:
    rows = workbook.read_workbook(path, how.sheet, how.decimal, how.max_bytes, how.tell)
    rows = [row for row in rows if row[0] not in how.skip]
    found = layout.layout_of(cells.sample_of(rows), how.header, how.names, how.tell)
    lines, data = zip(*found.data(rows), strict=True)
    frame = pd.DataFrame(data, list(lines), dtype=object)

    def texts(places: list[int]) -> Iterator[pd.Series]:
        return (frame[i] for i in places)

    layout.refuse_a_total(list(zip(lines[-5:], data[-5:], strict=True)), texts)
    places = layout.name_columns(found, texts, how.names, how.tell)
    return Frame(frame[list(places.values())].set_axis(list(places), axis=1), how.decimal)


def from_frame(frame: pd.DataFrame, how: Options) -> Frame:
    if any(frame.index.names):
        how.tell(f"its index, {frame.index.names}, was left out. reset_index() makes it a column.")
    frame = frame.set_axis(pd.RangeIndex(1, len(frame) + 1)).drop(how.skip, errors="ignore")
    if frame.empty:
        raise ValueError("it is empty.")
    header = [str(name).strip() for name in frame.columns]
    named = layout.unique_names(header, how.names, how.tell)
    return Frame(frame.set_axis(named, axis=1), how.decimal)


class Text:
    """A delimited file. pandas parses it, once every row is known to be whole."""

    def __init__(self, path: Path, how: Options) -> None:
        text = cells.read_text(path, how.encoding, how.tell)
        check_count(max(text.count("\n"), text.count("\r")), "lines", how.max_bytes)
        text = cells.without(text, how.skip)
        self.delimiter = how.delimiter or cells.guess_delimiter(text, how.tell, how.quotes)
        self.points_are_decimal, self.max_bytes = self.delimiter == ",", how.max_bytes
        data = text.encode()
        del text

        sample = cells.sample_of(cells.split(data, self.delimiter, how.quotes))
        check_count(cells.usual_width(sample), "columns", how.max_bytes)
        self.layout = layout.layout_of(sample, how.header, how.names, how.tell)
        self.width, self.decimal, self.marks = len(self.layout.header), how.decimal, set[str]()
        self.has_commas = True  # in its cells, for all that we know
        last_rows = self._take(data, how.quotes)
        last_rows = last_rows or self._rewrite(cells.split(data, self.delimiter, how.quotes))
        del data
        layout.refuse_a_total(last_rows, self.texts)
        self.places = layout.name_columns(self.layout, self.texts, how.names, how.tell)

    def _take(self, data: bytes, quotes: bool) -> list[Row]:
        """Most large files need no rewriting: below the header, all their lines are alike."""
        if self.delimiter not in "\t,;|":
            return []
        first, delimiter = self.layout.sample[0][0], self.delimiter.encode()
        above = re.match(rb"(?:[^\r\n]*+(?:\r\n?+|\n)){%d}" % (first - 1), data)
        start, end = above.end() if above else 0, re.search(rb"[\r\n]*\Z", data[-999:])
        self.data = data[start : len(data) - len(end[0] if end else b"")]
        skeleton = self.data.translate(None, bytes(set(range(256)) - set(b'"\r\n' + delimiter)))
        if quotes and (pairs := skeleton.count(b'""')):  # each must enclose a whole cell
            opening = sum(self.data.count(x + b'"') for x in (delimiter, b"\n"))
            closing = sum(self.data.count(b'"' + x) for x in (delimiter, b"\r", b"\n"))
            ends = opening + self.data.startswith(b'"'), closing + self.data.endswith(b'"')
            if ends != (pairs, pairs):
                return []
            skeleton = skeleton.replace(b'""', b"")
        row = delimiter * (self.width - 1)
        skeleton, count = skeleton.replace(b"\r\n", b"\n"), self.data.count(b"\n") + 1
        if len(skeleton) != count * self.width - 1 or skeleton + b"\n" != (row + b"\n") * count:
            return []
        if re.search(rb'\n[ "\t\r\xc2\xa0%b]*+(?:\n|\Z)' % re.escape(delimiter), self.data):
            return []  # a row of empty cells
        self.lines, self.has_commas = pd.RangeIndex(first, first + count), self.delimiter != ","
        last = cells.split(b"\n".join(self.data.rsplit(b"\n", 5)[-5:]), self.delimiter)
        return [(line, row) for line, (_, row) in zip(self.lines[-5:], last, strict=False)]

    def _rewrite(self, rows: Iterator[Row]) -> list[Row]:
        self.data, lines, last = b"", array.array("q"), collections.deque[Row](maxlen=5)
        with io.TextIOWrapper(buffer := io.BytesIO(), "utf-8", newline="") as file:
            writer = csv.writer(file, delimiter="\t", lineterminator="\n")
            for row in self.layout.data(rows):
                lines.append(row[0])
                writer.writerow(row[1])
                last.append(row)
            file.flush()
            self.data = buffer.getvalue()
        self.lines, self.delimiter = pd.Index(np.asarray(lines)), "\t"
        return list(last)

    def _parse(self, places: list[int], **options: object) -> pd.DataFrame:
        plain = {"header": None, "keep_default_na": False, "skip_blank_lines": False}
        file = io.BytesIO(self.data)
        return pd.read_csv(file, sep=self.delimiter, usecols=places, **plain, **options)

    def texts(self, places: list[int]) -> Iterator[pd.Series]:
        step = max(1, TEXTS_AT_ONCE // len(self.lines))
        for start in range(0, len(places), step):
            group, pieces, different = places[start : start + step], [], 0
            for piece in self._parse(group, dtype=object, na_filter=False, chunksize=1_000_000):
                pieces.append(piece)
                different += len(set(piece[group[0]])) if step == 1 else 0
                subject = f"column {group[0] + 1} is not plain numbers, and has at least"
                check_count(different, "different texts", self.max_bytes, subject)
            frame = pd.concat(pieces).set_axis(self.lines)
            del pieces, piece
            yield from (column for _, column in frame.items())
            del frame

    def numbers(self, places: list[int], gaps: bool) -> Numbers:
        """Those of these columns that hold only plain numbers, or with `gaps`, missing ones."""
        samples = {i: {row[i] for _, row in self.layout.sample} for i in places}
        proved = {i: marks_of(samples[i]) for i in places if any(map(is_number, samples[i]))}
        mark = self.decimal or ("," if {","} in proved.values() else ".")
        if not (places := [i for i in proved if proved[i] <= {mark}]):
            return
        options = {"decimal": mark, "na_filter": gaps, "low_memory": False}
        options["na_values"] = [f(x) for x in MISSING for f in (str, str.upper, str.title)]
        options["chunksize"] = max(50, 500_000 // self.width)
        if b"00000000" in self.data:  # pandas's quick parser counts zeros among its 17 digits
            options["float_precision"] = "round_trip"
        matrix, done = np.empty((len(places), len(self.lines))), 0
        numeric, whole = np.ones((2, len(places)), bool)
        for chunk in self._parse(places, **options):
            kinds = np.array([dtype.kind for dtype in chunk.dtypes])
            numeric &= np.isin(kinds, list("iuf"))
            whole &= kinds != "f"
            matrix[numeric, done : done + len(chunk)] = chunk.loc[:, numeric].to_numpy(float).T
            done += len(chunk)
        for row, i in itertools.compress(enumerate(places), numeric):
            settled = whole[row] or self.decimal or proved[i] or not self.has_commas
            if settled and _is_plain(matrix[row], gaps):
                self.marks |= proved[i]
                yield i, matrix[row]


def _is_plain(numbers: np.ndarray, gaps: bool) -> bool:
    """If not, the column is read as text, so that a message can quote the cell."""
    missing = np.isnan(numbers)
    return not (missing.all() if gaps else missing.any()) and not (abs(numbers) > LARGEST).any()
