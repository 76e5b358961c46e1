"""Kernels for nbval that start in a moment, because their framework is already imported."""

import json
import os
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any
from unittest.mock import patch

import psutil
import pytest
from jupyter_client.blocking import BlockingKernelClient
from nbval.kernel import CURRENT_ENV_KERNEL_NAME, RunningKernel

from tools.course import ROOT, CourseError

CAN_FORK = sys.platform == "linux"  # macOS's system libraries do not survive a fork


class ForkServers:
    """One process for each track, started when it is first needed."""

    def __init__(self) -> None:
        self._servers: dict[str, subprocess.Popen[str]] = {}
        self._variables = dict(os.environ)  # as they are before any test changes them

    def fork(self, track: str, *request: Any) -> psutil.Process:
        if track not in self._servers or self._servers[track].poll() is not None:
            command = [sys.executable, "-m", "tools.testing.forkserver", track]
            pipe = subprocess.PIPE
            self._servers[track] = subprocess.Popen(
                command, cwd=ROOT, env=self._variables, stdin=pipe, stdout=pipe, text=True
            )
        server = self._servers[track]
        assert server.stdin and server.stdout
        print(json.dumps(request), file=server.stdin, flush=True)
        if not (pid := server.stdout.readline()):
            raise CourseError(f"no kernel could be started for {track}: its error follows")
        return psutil.Process(int(pid))

    def stop(self) -> None:
        for server in self._servers.values():
            server.kill()
            server.communicate()


SERVERS = pytest.StashKey[ForkServers]()


class ForkedKernel(RunningKernel):
    """A kernel in a process of its own, which shares nothing with an earlier notebook's."""

    def __init__(self, servers: ForkServers, track: str, folder: Path, **variables: str) -> None:
        self._private = tempfile.TemporaryDirectory()
        place = Path(self._private.name)
        self.kc = BlockingKernelClient(transport="ipc", ip=str(place / "kernel"))
        self.kc.connection_file = str(place / "kernel.json")
        self.kc.write_connection_file()
        self.process = servers.fork(track, self.kc.connection_file, str(folder), variables)
        self.kc.start_channels(hb=False)
        self._ensure_iopub_up()

    def is_alive(self) -> bool:
        return bool(self.process.is_running())

    def interrupt(self) -> None:
        os.killpg(self.process.pid, signal.SIGINT)

    def stop(self) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.kc.stop_channels()
        self._private.cleanup()


def new_kernel(
    config: pytest.Config, track: str | None, folder: Path, **variables: str
) -> RunningKernel:
    """Forked from the track's server where that is possible. With no track, started from cold."""
    if track and CAN_FORK:
        return ForkedKernel(config.stash[SERVERS], track, folder, **variables)
    with patch.dict(os.environ, variables):
        return RunningKernel(CURRENT_ENV_KERNEL_NAME, cwd=str(folder))
