"""nbval's notebooks and cells, at the chosen size, and under the names that a reader knows."""

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from d2l_local.checks import QUICK_VARIABLE
from d2l_local.frameworks import TITLES

from nbval.plugin import IPyNbCell, IPyNbFile

from tools.testing.kernels import new_kernel


def track_of(path: Path) -> str | None:
    """The track whose folder a notebook, or a notebook of solutions, is in."""
    folder = path.parents[path.parent.name == "solutions"]
    return folder.name if path.suffix == ".ipynb" and folder.name in TITLES else None


def title_of(path: Path) -> str:
    """As "solutions to chapter 03 (minibatch sgd), PyTorch". Any other file keeps its name."""
    track, name = track_of(path), re.fullmatch(r"(\d\d)_(.*)", path.stem)
    if not (track and name):
        return path.name
    kind = "solutions to chapter" if path.parent.name == "solutions" else "chapter"
    return f"{kind} {name[1]} ({name[2].replace('_', ' ')}), {TITLES[track]}"


def left_something_out(said: str, in_ci: bool) -> bool:
    """A chapter goes on if it cannot compile. Only a missing compiler excuses that, outside CI."""
    wanting = ("There is no C++ compiler", "Inductor cannot run here") if in_ci else ()
    return any(words in said for words in ("It did not compile", *wanting))


class Cell(IPyNbCell):
    def runtest(self) -> None:
        super().runtest()
        said = "".join(output.get("text", "") for output in self.test_outputs or [])
        if left_something_out(said, bool(os.environ.get("CI"))):
            self.raise_cell_error(f"The cell left out its compiled code:\n{said}")

    def reportinfo(self) -> tuple[Path, int, str]:
        return self.path, 0, f"{title_of(self.path)}, cell [{self.cell_num}]"


class Notebook(IPyNbFile):
    def collect(self) -> Iterator[Cell]:
        # Another version of a library may warn, without changing a notebook's results.
        self.skip_compare: tuple[str, ...] = (*self.skip_compare, "stderr")
        # nbval counts from 0. After Run All, JupyterLab shows [1] beside the first cell.
        for number, found in enumerate(super().collect(), 1):
            if "full-size" in found.cell.metadata.get("tags", []) and not self.full:
                found.options["check"] = False
            about: dict[str, Any] = {"cell": found.cell, "options": found.options}
            yield Cell.from_parent(self, name=f"cell {number}", cell_num=number, **about)

    @property
    def full(self) -> bool:
        return bool(self.config.getoption("--full"))

    def setup(self) -> None:
        # At the full size a kernel starts from cold, as a reader's does.
        track, quick = (None, "0") if self.full else (track_of(self.path), "1")
        self.kernel = new_kernel(self.config, track, self.path.parent, **{QUICK_VARIABLE: quick})
        self.setup_sanitize_files()
