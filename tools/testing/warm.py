"""For each track, a `python` that starts in a moment, because its framework is already imported."""

import os
import shlex
import socket
import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path

import pytest

from tools.course import ROOT
from tools.testing import standin

CAN_FORK = sys.platform == "linux"  # macOS's system libraries do not survive a fork
PYTHONS = pytest.StashKey[dict[str, str]]()


def start_servers(config: pytest.Config, tracks: list[str], now: bool) -> dict[str, str]:
    """The path of each track's `python`. The servers end with pytest."""
    if not CAN_FORK:
        return {}
    # Not in the user's temporary folder: a socket's path may have only 107 bytes.
    folder = tempfile.TemporaryDirectory(dir="/tmp")
    config.add_cleanup(folder.cleanup)
    return {track: _start(config, track, Path(folder.name, track), now) for track in tracks}


def _start(config: pytest.Config, track: str, python: Path, now: bool) -> str:
    address = f"{python}.socket"
    with socket.create_server(address, family=socket.AF_UNIX) as door:
        arguments = track, str(door.fileno()), "now" if now else "later"
        server = subprocess.Popen(
            [sys.executable, "-um", "tools.testing.forkserver", *arguments],
            cwd=ROOT,
            env=os.environ | standin.ONE_THREAD,
            pass_fds=[door.fileno()],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        )

    def stop() -> None:
        server.kill()
        server.communicate()

    config.add_cleanup(stop)
    command = shlex.join([sys.executable, "-IS", standin.__file__, address])
    python.write_text(f'#!/bin/sh\nexec {command} "$@"\n')
    python.chmod(0o700)
    return str(python)


@cache
def wait_for(python: str) -> None:
    """Until its server has imported the framework."""
    subprocess.run([python, "-c", ""], env=os.environ | standin.ONE_THREAD, check=True)
