"""Make the recorded runs again: each cell tagged `record`, after its chapter's `setup` cells."""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from d2l_local import frameworks
from d2l_local.checks import QUICK_VARIABLE
from d2l_local.data.files import recorded_folder

from tools.cells import read_cells, tags_of
from tools.course import NOTEBOOKS, ROOT, CourseError, add_choices, chapter_sources, tracks

# What a `record` cell calls with its results.
RECORD = """
def record(name, rows):
    import sys

    sys.path.append({root!r})
    from tools.recording import save_recorded

    print("Wrote", save_recorded(name, rows, {track!r}, d2l.describe_machine(), {folder!r}))
"""


def scripts(source: Path, track: str, folder: Path) -> list[str]:
    """A program for each recorded run of a chapter, which writes its CSV file into `folder`."""
    cells = read_cells(source, track)
    start = [cell.source for cell in cells if "setup" in tags_of(cell)]
    start.append(RECORD.format(track=track, folder=str(folder), root=str(ROOT)))
    return ["\n\n".join([*start, cell.source]) for cell in cells if "record" in tags_of(cell)]


def run(script: str) -> bool:
    with tempfile.TemporaryDirectory() as place:
        Path(place, "recording.py").write_text(script, encoding="utf-8")
        env = {**os.environ, "MPLBACKEND": "agg", QUICK_VARIABLE: "0"}
        return subprocess.run([sys.executable, "recording.py"], cwd=place, env=env).returncode == 0


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add_choices(parser.add_argument)
    parser.add_argument("--notebooks", type=Path, default=NOTEBOOKS)
    parser.add_argument("--folder", type=Path, default=recorded_folder())
    args = parser.parse_args(argv)
    try:
        jobs = [
            (source, track, script)
            for source in chapter_sources(args.notebooks, args.chapter)
            for track in tracks(args.framework)
            for script in scripts(source, track, args.folder.resolve())
        ]
    except CourseError as error:
        parser.error(str(error))
    failed = 0
    for number, (source, track, script) in enumerate(jobs, 1):
        print(f"Recording {number} of {len(jobs)}: {track}/{source.stem}", flush=True)
        if (reason := frameworks.why_missing(track)) or not run(script):
            print(reason or "It failed, and its earlier record was kept.", file=sys.stderr)
            failed += 1
    if not jobs:
        print("These chapters have no recorded runs.")
    elif failed < len(jobs):
        print("To show the new figures, run `make notebooks RERUN=1` for these chapters.")
    return int(failed > 0)


if __name__ == "__main__":
    sys.exit(main())
