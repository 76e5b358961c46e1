"""A text file as rows of cells, each with its line number."""

import csv
import io
import itertools
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from d2l_local.data.table.limits import BINARY, LONGEST_LINE
from d2l_local.data.table.values import Row, Tell, is_number

import chardet

SAMPLE = 200  # rows from which the layout is guessed
DOS_END = "\x1a"  # marks the end of a file
ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]
ENCODINGS += ["cp1252", "gb18030"]


def read_text(path: Path, encoding: str | None, tell: Tell) -> str:
    content, advice = path.read_bytes(), "Name the encoding, as in encoding='cp1250'"
    choices: dict[str, Any] = {"include_encodings": ENCODINGS, "no_match_encoding": "utf-8"}
    choices["max_bytes"] = len(content) + 1  # the only accent may be on the last line
    if int(chardet.__version__.split(".")[0]) < 7:  # Colab's, which cannot guess among ENCODINGS
        encoding = encoding or "utf-8"
    name = encoding or chardet.detect(content.rstrip(DOS_END.encode()), **choices)["encoding"]
    if not name:
        raise ValueError(f"it has control characters, such as zero bytes: perhaps {BINARY}")
    try:
        text = content.decode(name)
    except LookupError:
        raise ValueError(f"there is no encoding {name!r}. Western Windows is 'cp1252'.") from None
    except UnicodeDecodeError as error:
        line = len((content[: error.start] + b".").splitlines())
        raise ValueError(f"line {line} is not {name} text. {advice}.") from None
    if odd := re.search("[\0-\x08\x0e-\x19]", text if "\0" in text else text[:4096]):
        line = text.count("\n", 0, odd.start()) + 1
        raise ValueError(f"line {line} has the control character {odd[0]!r}: perhaps {BINARY}")
    if not (encoding or name.lower().startswith("utf")) and (odd := re.search("[^\0-\x7f]", text)):
        example = text[max(0, odd.start() - 8) : odd.end() + 8]
        tell(f"it is not Unicode, and was read as {name}. {advice}, if {example!r} is wrong.")
    return text.removeprefix("\ufeff").rstrip(DOS_END)


def lines_of(text: str | bytes) -> io.TextIOWrapper:
    """With any line end as "\\n". Bytes are UTF-8, which takes a quarter of StringIO's memory."""
    return io.TextIOWrapper(io.BytesIO(text.encode() if isinstance(text, str) else text), "utf-8")


def without(text: str, skip: Collection[int]) -> str:
    """The text with these lines blank, so that the others keep their numbers."""
    if not skip:
        return text
    kept = io.BytesIO()
    kept.writelines(b"\n" if n in skip else x.encode() for n, x in enumerate(lines_of(text), 1))
    return kept.getvalue().decode()


def split(text: str | bytes, delimiter: str, quotes: bool = True) -> Iterator[Row]:
    """The rows that are not empty. A delimiter of " " means any run of spaces and tabs."""
    csv.field_size_limit(max(csv.field_size_limit(), LONGEST_LINE))
    padding = re.compile(f'" +(?=[{re.escape(delimiter)}\n])')  # after a closing quote

    def tidied() -> Iterator[str]:
        for number, line in enumerate(lines_of(text), 1):
            if len(line) > LONGEST_LINE:
                raise ValueError(f"line {number} is over the limit of {LONGEST_LINE:,} characters.")
            if delimiter == " ":
                yield line.replace("\t", " ").strip() + "\n"
            else:
                yield padding.sub('"', line) if quotes and '" ' in line else line

    quoting: Any = csv.QUOTE_MINIMAL if quotes else csv.QUOTE_NONE
    reader = csv.reader(
        tidied(), delimiter=delimiter, quoting=quoting, skipinitialspace=True, strict=True
    )
    line = 1
    try:
        for cells in reader:
            if reader.line_num > line and _swallowed_rows(cells, delimiter):
                raise csv.Error(f"it would take in the rows down to line {reader.line_num}")
            if any(cells := list(map(str.strip, cells))):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise ValueError(
            f"line {line} has a quotation mark that is not closed where its cell ends ({error}). "
            "Mend it, pass quotes=False if such marks are ordinary characters here, or pass "
            "delimiter= if the columns are separated by something else."
        ) from None


def _swallowed_rows(cells: list[str], delimiter: str) -> bool:
    """Whether most lines of this row would be rows of the same kind, but for two stray quotes."""

    def kinds(row: list[str]) -> list[bool]:
        return [is_number(cell.strip()) for cell in row]

    lines, own = delimiter.join(cells).split("\n"), kinds(cells)
    alike = sum(kinds(line.split(delimiter)) == own for line in lines)
    return alike > max(len(lines) / 2, 1 if any(own) or delimiter == "\t" else 4)


def sample_of(rows: Iterable[Row]) -> list[Row]:
    """The first rows, and fewer if they are very wide."""
    sample, size = [], 0
    for row in itertools.islice(rows, SAMPLE):
        sample.append(row)
        if (size := size + len(row[1])) > 2_000_000:
            break
    return sample


def usual_width(rows: list[Row]) -> int:
    counts = Counter(len(cells) for _, cells in rows[:SAMPLE])
    return max(counts, key=lambda width: (counts[width], width), default=0)


def guess_delimiter(text: str, tell: Tell, quotes: bool = True) -> str:
    """The one that gives the most even rows, and the most numbers. A tie goes to the earlier."""
    scores, evens = {}, {}
    for delimiter in "\t;|, ":
        rows: list[Row] = []
        with suppress(ValueError):  # a stray quote is reported by the real reading
            rows.extend(itertools.islice(split(text[:2_000_000], delimiter, quotes), SAMPLE))
        if (width := usual_width(rows)) > 1:
            even = evens[delimiter] = [cells for _, cells in rows if len(cells) == width]
            filled = [cell for cells in even for cell in cells if cell]
            scores[delimiter] = len(even) * (0.5 + sum(map(is_number, filled)) / len(filled))
    if scores.keys() & set("\t;|"):  # beside those, spaces are inside the cells
        scores.pop(" ", None)
    best = max(scores, key=scores.__getitem__, default=",")
    if best == " " and len(evens.get(",", [])) >= len(evens[" "]):
        first = evens[","][0]
        if not all(a[-1:].isdigit() and b[:1].isdigit() for a, b in itertools.pairwise(first)):
            return ","  # these commas are not inside numbers
        tell("the columns were split at spaces. If they end at the commas, pass delimiter=','.")
    return best
