"""Time the four airfoil runs in a Jupyter kernel, plots on, beside d2l 1.0.3 and a bare loop."""

import argparse
import json
import platform
import sys
from statistics import median

from d2l_local import frameworks
from d2l_local.display.tables import Table

import joblib
from nbformat import v4

from tools import reference
from tools.course import ROOT, CourseError, add_choices, chapter_sources, tracks
from tools.kernel import run_in_kernel
from tools.sources import assemble, code_cells
from tools.workloads import RUNS

D2L, BARE, OURS, CHAPTER = "d2l 1.0.3", "bare loop", "ours, book's calls", "ours, chapter 03's step"
TRAINED = 0.3  # the loss starts at 0.49, and cannot go below 0.24


def contenders(track: str) -> dict[str, tuple[str, str]]:
    """For each: code to run before the clock starts, and a call that is given a run's settings."""
    chapter = assemble(chapter_sources(chapter="03")[0], track)
    return {
        D2L: (
            f"from tools import reference; d2l = reference.load({track!r})",
            "book_run(d2l, workload, {})",
        ),
        BARE: ("", "bare_run(workload, {})"),
        OURS: (
            f"from d2l_local import {frameworks.TRACKS[track]} as d2l",
            "book_run(d2l, workload, {})",
        ),
        CHAPTER: (
            "\n".join(cell.source for cell in code_cells(chapter, "setup")),
            "run(d2l.load_airfoil(), {}, seed=0).loss[-1]",
        ),
    }


def time_runs(track: str, setup: str, call: str) -> float:
    """Seconds for the four runs, a cell each, in a new kernel. Imports are not timed."""
    cells = [
        f"from d2l_local import frameworks; frameworks.load({track!r})",
        f"from tools.workloads import bare_run, book_run, {track} as workload",
        setup,
        "import time; losses = []; began = time.perf_counter()",
        *(f"losses.append({call.format(', '.join(map(str, run)))})" for run in RUNS),
        "print([time.perf_counter() - began, *map(float, losses)])",
    ]
    notebook = v4.new_notebook(cells=[v4.new_code_cell(cell) for cell in cells])
    run_in_kernel(notebook, ROOT)
    seconds, *losses = json.loads(notebook.cells[-1].outputs[0].text)
    for cell, loss in zip(notebook.cells[-1 - len(RUNS) : -1], losses, strict=True):
        kinds = [kind for output in cell.outputs for kind in output.get("data", {})]
        if not loss < TRAINED or not any(kind.startswith("image/") for kind in kinds):
            raise CourseError(f"{cell.source} did not both train and draw (loss {loss})")
    return seconds


def measure(track: str, repeats: int) -> Table:
    code = contenders(track)
    times: dict[str, list[float]] = {name: [] for name in code}
    for repeat in range(1, repeats + 1):  # in rounds, so that drift affects all alike
        for name in code:
            times[name].append(time_runs(track, *code[name]))
            print(f"  {track}, round {repeat}: {name}, {times[name][-1]:.1f} s", file=sys.stderr)
    rows = [
        {
            frameworks.TITLES[track]: name,
            "median (s)": median(seconds),
            "range (s)": f"{min(seconds):.2f} to {max(seconds):.2f}",
            "times as fast as d2l": median(times[D2L]) / median(seconds),
            "time / bare loop": median(seconds) / median(times[BARE]),
        }
        for name, seconds in times.items()
    ]
    return Table(
        rows, {"median (s)": ".2f", "times as fast as d2l": ".1f", "time / bare loop": ".2f"}
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add_choices(parser.add_argument, chapters=False)
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    if args.repeats < 1:
        parser.error("--repeats must be at least 1")
    print(f"{joblib.cpu_count()} cores, {platform.machine()}, Python {platform.python_version()}")
    try:
        if not reference.installed():
            raise CourseError(reference.MISSING)
        for track in tracks(args.framework):
            print(frameworks.why_missing(track) or measure(track, args.repeats), end="\n\n")
    except CourseError as error:
        print(error, file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
