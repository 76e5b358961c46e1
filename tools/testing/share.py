"""Run chapters at the full size until the time is up, starting from the one whose turn it is."""

import argparse
import subprocess
import sys
import time

from tools.course import ROOT, chapter_sources

STRIDE = 5  # between the chapters of one turn, so that the next turn gets other ones


def in_turn(chapters: list[str], turn: int) -> list[str]:
    """Every chapter once. Each comes first once in any `len(chapters)` turns in a row."""
    first = turn % len(chapters)
    rotated = chapters[first:] + chapters[:first]
    return [chapter for start in range(STRIDE) for chapter in rotated[start::STRIDE]]


def passes(chapter: str) -> bool:
    command = ["make", "test", "FULL=1", f"CHAPTER={chapter}"]
    print(*command, flush=True)
    return subprocess.run(command, cwd=ROOT).returncode == 0


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--turn", type=int, required=True)
    parser.add_argument(
        "--seconds", type=float, required=True, help="start no second chapter later"
    )
    args = parser.parse_args(argv)
    end = time.monotonic() + args.seconds
    for chapter in in_turn([source.stem[:2] for source in chapter_sources()], args.turn):
        if not passes(chapter):
            return 1
        if time.monotonic() > end:
            break
    return 0


if __name__ == "__main__":
    sys.exit(main())
