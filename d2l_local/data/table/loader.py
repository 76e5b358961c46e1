"""`load_table`: from a file or a DataFrame to features and targets."""

import os
import sys
import zipfile
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from d2l_local.data.table.limits import MAX_BYTES, check_size

import numpy as np

if TYPE_CHECKING:  # pandas is slow to import, so that waits for the first call
    import pandas as pd

MOST_CATEGORIES = 30
Key = str | int


@dataclass(frozen=True, repr=False)
class LoadedTable:
    """`features` is (rows, len(feature_names)). `targets` indexes `classes`, if any."""

    features: np.ndarray
    targets: np.ndarray
    feature_names: list[str]
    target_name: str
    classes: list[str] | None
    notices: list[str]

    def __repr__(self) -> str:
        kind = f"{len(self.classes)} classes" if self.classes else "a number"
        rows, features = self.features.shape
        return f"{rows:,} rows of {features} features; the target {self.target_name!r} is {kind}"


def load_table(
    path: "str | os.PathLike[str] | pd.DataFrame",
    target: Key | None = None,
    standardize: bool = True,
    *,
    drop: Key | Collection[Key] = (),
    categorical: Key | Collection[Key] = (),
    missing: str = "error",
    skip: Collection[int] = (),
    header: bool | None = None,
    names: Sequence[str] | None = None,
    delimiter: str | None = None,
    decimal: str | None = None,
    encoding: str | None = None,
    sheet: Key | None = None,
    max_bytes: int = MAX_BYTES,
    quotes: bool = True,
) -> LoadedTable:
    """Read a text or xlsx table, or a DataFrame. The last column is the target, unless named.

    A column is named in any letter case, or given by its index. Text with a few values, and
    any column in `categorical`, is one-hot encoded; as the target it becomes class labels.
    Dates, other text, and the columns in `drop` are left out. `standardize` scales the number
    columns, to mean 0 and variance 1: the target too, unless it may be class labels.

    What was left out or assumed is printed. What cannot be read for certain is a ValueError
    that names the line, the column and the option that settles it. `missing="drop"` leaves out
    rows with a bad number, and `skip` the lines with those numbers, counted from 1.
    """
    from d2l_local.data.table import features, sources

    import pandas as pd

    if missing not in ("error", "drop") or decimal not in (None, ".", ","):
        raise ValueError("missing must be 'error' or 'drop', and decimal '.' or ','")
    if not isinstance(header, bool | None) or (delimiter is not None and len(delimiter) != 1):
        raise ValueError("header must be True or False, and delimiter a single character")
    if not isinstance(skip, Collection) or isinstance(names, str):
        raise TypeError("skip and names must be lists, as in skip=[1, 2]")
    notices: list[str] = []
    gaps, tell = missing == "drop", notices.append
    how = sources.Options(
        set(skip), header, names, delimiter, quotes, decimal, encoding, sheet, max_bytes, gaps, tell
    )
    file = None if isinstance(path, pd.DataFrame) else Path(path).expanduser()
    if file and not file.is_file():
        raise FileNotFoundError(f"there is no file {file} (the current folder is {Path.cwd()})")
    title = file.name if file else "the DataFrame"
    try:
        if file:
            check_size(file.stat().st_size, max_bytes, "is")
            opener = sources.from_workbook if zipfile.is_zipfile(file) else sources.Text
            source = opener(file, how)
        else:
            source = sources.from_frame(path, how)
        known = list(source.places)
        goal = _find(-1 if target is None else target, known)
        dropped, as_text = _find_all(drop, known), _find_all(categorical, known)
        if goal in dropped and target is None and len(dropped) < len(known):
            goal = [name for name in known if name not in dropped][-1]
        wanted = [name for name in known if name == goal or name not in dropped]
        reader = features.Reader(source, goal, as_text, how)
        columns = reader.read(wanted)
        del source, reader  # they hold the file's text
        parts = features.encode(columns, goal, standardize, tell)
    except ValueError as error:
        notes = "".join(f" (Note: {notice})" for notice in notices)
        raise ValueError(f"{title}: {error}{notes}") from None
    printable = getattr(sys.stdout, "encoding", None) or "utf-8"
    for notice in notices:
        print(f"{title}: {notice}".encode(printable, "backslashreplace").decode(printable))
    return LoadedTable(*parts, notices)


def _find(key: Key, names: list[str]) -> str:
    if isinstance(key, int | np.integer) and -len(names) <= key < len(names):
        return names[key]
    wanted = str(key).strip()
    alike = [name for name in names if name.casefold() == wanted.casefold()]
    found = [wanted] if wanted in alike else alike
    if len(found) != 1:
        problem = "could be several columns" if found else "is not a column"
        raise ValueError(f"{key!r} {problem}. Give one of {found or names[:50]}, or its index.")
    return found[0]


def _find_all(keys: Key | Collection[Key] | None, names: list[str]) -> set[str]:
    listed = [keys] if isinstance(keys, str | int | np.integer) else keys
    return set() if listed is None else {_find(key, names) for key in listed}
