"""Tell numbers from dates and other text, and read numbers in either decimal style."""

import operator
import re
import unicodedata
from collections.abc import Callable, Collection, Iterator
from typing import Any

import numpy as np
import pandas as pd

Tell = Callable[[str], None]  # takes a notice
Row = tuple[int, list[str]]  # a line number, and cells
MISSING = {"", "?", "-", "--", ".", "na", "n/a", "#n/a", "nan", "null", "none", "inf", "-inf"}
NO_CLASS = ["", "?", "na", "n/a", "#n/a", "nan"]
GAPS = " \u00a0\u202f\u2009'’"  # these can only separate thousands
UNITS = "%" + "".join(c for c in map(chr, range(0x20000)) if unicodedata.category(c) == "Sc")
LARGEST = np.finfo(np.float32).max


def _style(point: str, comma: str) -> str:
    groups = rf"[1-9]\d{{0,2}}(?:(?:{comma}\d\d)*(?:{comma}\d{{3}})+|(?:[{GAPS}]\d{{3}})+)"
    digits = rf"(?:(?:{groups}|\d+)(?:{point}\d*)?|{point}\d+)(?:[eE][-+]?\d+)?"
    unit = f"[{UNITS}]"
    signed = rf"(?:[-+−]?(?:{unit}\s?)?|{unit}\s?[-−]){digits}"
    accounting = rf"(?:{unit}\s?\(|\((?:{unit}\s?)?){digits}(?:\s?{unit})?\)"  # a negative
    return rf"(?:{signed}|{accounting})(?:\s?{unit})?".replace(r"\d", "[0-9]")


STYLES = {".": re.compile(_style(r"\.", ",")), ",": re.compile(_style(",", r"\."))}
MONTH = (
    "(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)(?:r?uary|ch|il|e|y|ust|t|t?ember|ober)?"
)
DATE = re.compile(
    rf"\d{{1,4}}([-/.])\d\d?\1\d{{1,4}}(?:[ T].*)?|\d{{4}}[-/]\d\d|\d\d?:\d\d.*"
    rf"|(?:\w+,? )?(?:\d\d?[-. ]+)?{MONTH}[-., ]+\d.*|\d\d?[-. ]+{MONTH}"
    r"|\d{2,4} ?[年년] ?\d\d? ?[月월].*|\d\d? ?[月월] ?\d\d? ?[日号일].*"
    r"|\d{1,4}\. \d\d?\. \d{1,4}\.?"
    r"|[0-3]?\d\.? (?:de )?[^\W\d]{3,12}\.? (?:de )?(?:19|20)\d\d\b.*",  # a month in any language
    re.IGNORECASE,
)
KEY_NAME = re.compile(r"(?:^|[\W_])(?i:id|date|timestamp)(?:$|[\W_])|[a-z](?:Id|ID|Date)$")
LABEL = re.compile(r"\(\d\d?\)")  # by itself, (2) is more likely a name than a negative number
FEW_ROWS = 10  # in fewer, a column may count up by chance


class Stored(str):
    """A number that a workbook or a DataFrame holds as one, so that its mark is not in doubt."""


def as_text(value: Any, decimal: str | None = None) -> str:
    if isinstance(value, Stored):
        return value
    if not isinstance(value, float | np.floating):
        return "" if value is None else str(value).strip()
    if float(value).is_integer() and abs(float(value)) < 1e16:
        return str(int(value))
    return Stored(str(value).replace(".", decimal or "."))


def is_number(cell: str) -> bool:
    return any(style.fullmatch(cell) for style in STYLES.values()) and not LABEL.fullmatch(cell)


def marks_of(cells: Collection[str]) -> set[str]:
    """The decimal marks without which one of these cells makes no sense."""
    fitting = ({mark for mark in ".," if STYLES[mark].fullmatch(cell)} for cell in cells)
    return {mark for marks in fitting if len(marks) == 1 for mark in marks}


def is_key(name: str, whole_numbers: np.ndarray) -> bool:
    """Whether they count the rows, or are named as an identifier or a date."""
    counts = len(whole_numbers) >= FEW_ROWS and (np.diff(whole_numbers) == 1).all()
    return bool(counts or KEY_NAME.search(name))


class Column:
    """One column of text cells, indexed by line. Each different cell is examined once."""

    def __init__(self, cells: pd.Series) -> None:
        self.name, self.lines = cells.name, cells.index
        self.codes, self.values = pd.factorize(cells.to_numpy())
        # A cell may be padded, and an accent can be stored in two ways.
        tidy = [x if x.isascii() and x == x.strip() else _tidied(x) for x in self.values]
        if not all(map(operator.is_, tidy, self.values)):
            merged, self.values = pd.factorize(np.array(tidy, dtype=object))
            self.codes = merged[self.codes]
        self.stored = self._where(lambda text: isinstance(text, Stored) and is_number(text))
        self.fits = {mark: self._where(x.fullmatch) | self.stored for mark, x in STYLES.items()}
        self.is_number = self.fits["."] | self.fits[","]
        if all(map(LABEL.fullmatch, self.values[self.is_number])):
            self.is_number[:] = False
        missing = ~self.is_number
        missing[~self.is_number] = [text.casefold() in MISSING for text in self.values[missing]]
        numbers, known = self.is_number[self.codes].sum(), (~missing)[self.codes].sum()
        if 2 * numbers >= known and numbers:
            self.kind = "number"
        elif 2 * self._where(DATE.fullmatch)[self.codes].sum() > known:
            self.kind = "date"
        else:
            self.kind = "text" if any(self.values) else "empty"

    def _where(self, test: Callable[[str], object]) -> np.ndarray:
        return np.fromiter(map(bool, map(test, self.values)), bool, len(self.values))

    def place(self, which: np.ndarray) -> str:
        """Where the first of these values is, and what it is."""
        row = which[self.codes].argmax()
        value = self.values[self.codes[row]]
        return f"line {self.lines[row]}, column {self.name!r}, " + (
            f"has {value[:40]!r}" if value else "is empty"
        )

    def doubts(self) -> Iterator[str]:
        """What is odd about the column, though it can be read."""
        if self.kind == "number":
            percent = self._where(lambda text: "%" in text)
            if percent.any() and (plain := self.is_number & ~percent).any():
                yield f"{self.place(plain)} among percentages, which were divided by 100."
            signs = {sign for text in self.values[self.is_number] for sign in text}
            if len(signs := signs & set(UNITS) - {"%"}) > 1:
                yield f"column {self.name!r} mixes {sorted(signs)}, which were not converted."
        elif self.kind == "text":
            if self.is_number.any():
                yield f"{self.place(self.is_number)}, but most of it is not numbers: read as text."
            if alike := self._look_alikes():
                yield f"column {self.name!r} has {alike[:6]}, which look alike and are kept apart."

    def has_no_class(self) -> np.ndarray:
        marks = [""] if self.kind == "chosen text" else NO_CLASS
        return self._where(lambda text: text.casefold() in marks)[self.codes]

    def _look_alikes(self) -> list[str]:
        """Values that differ from another only in case, spacing, a final stop or letter width."""
        plain = [unicodedata.normalize("NFKC", x).casefold().rstrip(".") for x in self.values]
        repeated = pd.Series([text.replace(" ", "") for text in plain]).duplicated(keep=False)
        return list(self.values[repeated.to_numpy()])

    def marks(self) -> set[str]:
        """The decimal marks without which some cell here makes no sense."""
        return {mark for mark, other in (".,", ",.") if (self.fits[mark] & ~self.fits[other]).any()}

    def in_doubt(self, marks: str = ".,") -> np.ndarray:
        """The values in which one of these marks could start decimals, or separate thousands."""
        either = self.fits["."] & self.fits[","] & ~self.stored
        return either & self._where(re.compile(f"[{marks}]").search)

    def numbers(self, decimal: str | None, elsewhere: set[str], commas_delimit: bool) -> np.ndarray:
        """A float for each row, or NaN. `elsewhere` holds the marks that other columns need."""
        own = {decimal} if decimal else self.marks()
        if len(own) == 2:
            needs = sorted((self.fits[a] & ~self.fits[b] for a, b in (".,", ",.")), key=np.sum)
            raise ValueError(
                f"{self.place(needs[0])}, but {self.place(needs[1])}. They use different decimal "
                "marks. Mend one, or pass decimal='.' or decimal=',' with missing='drop'."
            )
        # Another column's "1,2" may be a list. So it settles nothing where commas end the cells,
        # or where this column also has whole numbers, as one with thousands would.
        listed = elsewhere == {","} and (commas_delimit or self._where(str.isdecimal).any())
        if not own and (len(elsewhere) != 1 or listed):
            doubtful = self.in_doubt("," if commas_delimit or listed else ".,")
            if doubtful.any():
                raise ValueError(
                    f"{self.place(doubtful)}, where the mark may start decimals or separate "
                    "thousands. Say which mark is the decimal one: decimal='.' or decimal=','."
                )
        (mark,) = own or (elsewhere if len(elsewhere) == 1 else ".")
        clean = str.maketrans({"−": "-", "(": "-", **dict.fromkeys(f".,){GAPS}{UNITS}"), mark: "."})

        def read(text: str) -> float:
            if isinstance(text, Stored):
                return float(text.replace(",", "."))
            return float(text.translate(clean)) / (100 if "%" in text else 1)

        numbers = np.full(len(self.values), np.nan)
        numbers[self.fits[mark]] = np.fromiter(map(read, self.values[self.fits[mark]]), float)
        return np.where(np.abs(numbers) <= LARGEST, numbers, np.nan)[self.codes]


def _tidied(text: str) -> str:
    return unicodedata.normalize("NFC", text.strip())
