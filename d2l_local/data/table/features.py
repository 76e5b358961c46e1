"""Decide which columns are features, say so, and make the arrays."""

import re

from d2l_local.data.table.limits import check_count
from d2l_local.data.table.loader import MOST_CATEGORIES
from d2l_local.data.table.sources import Frame, Options, Text
from d2l_local.data.table.values import Column, Tell, is_key

import numpy as np
import pandas as pd

Columns = dict[str, np.ndarray | pd.Categorical]  # float64 numbers, or text
UNNAMED = re.compile(r"column 1|Unnamed: 0(\.\d+)?")  # the second is pandas's own


class Reader:
    """Reads the usable columns, without any rows that `missing` drops."""

    def __init__(self, source: Text | Frame, goal: str, as_text: set[str], how: Options) -> None:
        self.source, self.goal, self.as_text, self.how = source, goal, as_text, how
        self.gaps, self.tell = how.gaps, how.tell
        self.columns: Columns = {}
        self.bad_rows, self.features = np.zeros(len(source.lines), bool), 0

    def read(self, wanted: list[str]) -> Columns:
        source, names = self.source, {self.source.places[name]: name for name in wanted}
        candidates = [i for i, name in names.items() if name not in self.as_text]
        for i, numbers in source.numbers(candidates, self.gaps):
            self._add_numbers(names.pop(i), numbers)

        marks, later = set(source.marks), []
        for cells in source.texts(list(names)):
            column = Column(cells.rename(names[cells.name]))
            if not self._is_usable(column):
                continue
            if column.kind != "number":
                self._add_text(column)
            elif not (self.how.decimal or column.marks()) and column.in_doubt().any():
                later.append(cells.name)  # the other columns may settle it
            else:
                marks |= column.marks()
                self._add_written_numbers(column, set())
            del column
        for cells in source.texts(later):
            self._add_written_numbers(Column(cells.rename(names[cells.name])), marks)

        if self.bad_rows.all():
            raise ValueError("every row has a missing value. Try drop= for the worst columns.")
        self._point_out_a_total()
        if bad := self.bad_rows.sum():
            lines = ", ".join(map(str, source.lines[np.flatnonzero(self.bad_rows)[:10]]))
            self.tell(f"{bad:,} rows with a missing value were left out, from lines {lines} on.")
            for name in self.columns:
                self.columns[name] = _without(self.columns[name], self.bad_rows)
        return {name: self.columns[name] for name in wanted if name in self.columns}

    def _is_usable(self, column: Column) -> bool:
        different, rows, is_goal = len(column.values), len(column.codes), column.name == self.goal
        problem = {"date": "holds dates or times", "empty": "is empty"}.get(column.kind)
        many = different > MOST_CATEGORIES and not (is_goal and 2 * different <= rows)
        if column.kind == "text" and (many or different == rows > 2):
            problem = f"has {different:,} different texts, like an identifier"
        if column.name in self.as_text:
            column.kind, problem = "chosen text", None
        if problem and is_goal:
            raise ValueError(f"the target, column {self.goal!r}, {problem}. Pass another target=.")
        if problem:
            self.tell(f"column {column.name!r} {problem}, so it was left out.")
        return not problem

    def _add_text(self, column: Column) -> None:
        self._check(column, column.has_no_class() & (column.name == self.goal), "a class")
        self._add(column.name, pd.Categorical.from_codes(column.codes, column.values))

    def _add_written_numbers(self, column: Column, elsewhere: set[str]) -> None:
        numbers = column.numbers(self.how.decimal, elsewhere, self.source.points_are_decimal)
        marks = ".," if elsewhere == {","} else ","
        if not (self.how.decimal or column.marks()) and (doubtful := column.in_doubt(marks)).any():
            self.tell(
                f"{column.place(doubtful)}, which was read as "
                f"{numbers[doubtful[column.codes].argmax()]:g}, going by the other columns. "
                "If that is wrong, pass decimal=."
            )
        self._check(column, np.isnan(numbers), "a number")
        self._add_numbers(column.name, numbers)

    def _check(self, column: Column, bad: np.ndarray, wanted: str) -> None:
        for doubt in column.doubts():
            self.tell(doubt)
        if bad.any() and not self.gaps:
            which = np.isin(np.arange(len(column.values)), column.codes[bad])
            raise ValueError(
                f"{column.place(which)}, where {wanted} should be ({bad.sum():,} of {len(bad):,} "
                "rows are like that). Mend it, or pass missing='drop' to leave out such rows, "
                f"skip=[{column.lines[bad.argmax()]}] for this one, or drop= or "
                f"categorical=[{column.name!r}] for the column."
            )
        self.bad_rows |= bad

    def _add_numbers(self, name: str, numbers: np.ndarray) -> None:
        parts = numbers[:9], numbers  # the first few settle most columns
        whole = name != self.goal and all(((x >= 0) & (x == np.floor(x))).all() for x in parts)
        unnamed = UNNAMED.fullmatch(name) and "column 2" not in self.source.places
        if whole and unnamed and len(numbers) > 2 and pd.Series(numbers).is_unique:
            self.tell(f"{name!r} has no name of its own, and numbers the rows, so it was left out.")
            return
        if whole and (unnamed or is_key(name, numbers)):
            self.tell(
                f"column {name!r} looks like an identifier or a date, but holds numbers, so it "
                f"was kept. To leave it out, pass drop=[{name!r}]."
            )
        self.bad_rows |= np.isnan(numbers)
        self._add(name, numbers)

    def _add(self, name: str, column: np.ndarray | pd.Categorical) -> None:
        self.columns[name], rows = column, len(column)
        if name != self.goal:
            self.features += 1 if isinstance(column, np.ndarray) else len(column.categories)
            subject = f"with column {name!r}, there are {self.features:,} features. That makes"
            check_count(self.features * rows, "values", self.how.max_bytes, subject)
        elif rows > 1 and (column == column[0]).all():
            self.tell(f"the target, column {name!r}, has one value only. Pass another target=.")

    def _point_out_a_total(self) -> None:
        numbers = [column for column in self.columns.values() if isinstance(column, np.ndarray)]
        filled = [x for x in numbers if np.count_nonzero(x) > 3]
        for row in (0, -1):
            sums = sum(abs(np.nansum(x) - 2 * x[row]) < 0.001 * abs(x[row]) for x in filled)
            if sums and 3 * sums >= len(numbers) and not self.bad_rows[row]:
                line = self.source.lines[row]
                self.tell(
                    f"line {line} holds the sums of the other rows, so it looks like a total. It "
                    f"was kept. To leave it out, pass skip=[{line}]."
                )


def _without(column: np.ndarray | pd.Categorical, rows: np.ndarray) -> np.ndarray | pd.Categorical:
    if not isinstance(column, np.ndarray):
        return column[~rows].remove_unused_categories()
    kept = column[~rows]
    column[: len(kept)] = kept  # in place, as the columns may share one large array
    return column[: len(kept)]


def _may_be_labels(target: np.ndarray) -> bool:
    """Whole numbers that repeat: a few of them, or all those from 0 or 1 up."""
    count = len(pd.unique(target)) if (target == np.floor(target)).all() else 0
    numbered = 2 * count <= len(target) and target.min() in (0, 1) and np.ptp(target) < count
    return 1 < count < len(target) and bool(count <= MOST_CATEGORIES or numbered)


def encode(
    columns: Columns, goal: str, standardize: bool, tell: Tell
) -> tuple[np.ndarray, np.ndarray, list[str], str, list[str] | None]:
    """The features, the targets, the names of both, and the classes."""

    def scaled(name: str, x: np.ndarray) -> np.ndarray:
        if standardize:  # a constant's deviation may be rounding error, and not zero
            return (x - x.mean()) / x.std() if np.ptp(x) else np.zeros_like(x)
        step = np.spacing(np.float32(abs(x).max()))  # between neighbours in float32
        if step > min(1, 0.001 * x.std()):
            before, after = len(pd.unique(x)), len(pd.unique(x.astype(np.float32)))
            if after < before:
                tell(
                    f"column {name!r} has {before:,} different values, and float32 keeps only "
                    f"{after:,} apart. Subtract {x.min():.15g} from it, or pass standardize=True."
                )
        return x

    for name, column in columns.items():
        if not isinstance(column, np.ndarray):
            columns[name] = column.reorder_categories(sorted(column.categories))
    target = columns.pop(goal)
    if not columns:
        raise ValueError(f"no column is left to predict {goal!r} from.")
    width = sum(1 if isinstance(x, np.ndarray) else len(x.categories) for x in columns.values())
    matrix, names = np.empty((len(target), width), np.float32), list[str]()
    for name, column in columns.items():
        if isinstance(column, np.ndarray):
            matrix[:, len(names)] = scaled(name, column)
            names.append(name)
        else:
            matrix[:, len(names) : len(names) + len(column.categories)] = pd.get_dummies(column)
            names += [f"{name}: {value or '(empty)'}" for value in column.categories]
    if isinstance(target, np.ndarray) and standardize and _may_be_labels(target):
        standardize, advice = False, f"For classes, pass categorical=[{goal!r}]."
        tell(f"the target {goal!r} may hold class labels, so it was not standardised. {advice}")
    if isinstance(target, np.ndarray):
        return matrix, scaled(goal, target).astype(np.float32), names, goal, None
    return matrix, target.codes.astype(np.int64), names, goal, list(map(str, target.categories))
