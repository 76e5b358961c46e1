"""Kernels for nbval that start in a moment, because their framework is already imported."""

import os
import signal
import subprocess
import tempfile
from pathlib import Path
from unittest.mock import patch

import pytest
from jupyter_client.blocking import BlockingKernelClient
from nbval.kernel import CURRENT_ENV_KERNEL_NAME, RunningKernel

from tools.testing.standin import ONE_THREAD
from tools.testing.warm import PYTHONS, wait_for

# Every figure is still drawn, but once: trimming its margins would lay it out a second time.
OPTIONS = [
    "--HistoryManager.enabled=False",
    "--InlineBackend.print_figure_kwargs={'bbox_inches': None}",
]
INLINE = {"MPLBACKEND": "module://matplotlib_inline.backend_inline"}


class ForkedKernel(RunningKernel):
    """A kernel in a process of its own, which shares nothing with an earlier notebook's."""

    def __init__(self, python: str, folder: Path, **variables: str) -> None:
        wait_for(python)  # nbval gives a kernel only ten seconds to answer
        self._private = tempfile.TemporaryDirectory(dir=Path(python).parent)
        place = Path(self._private.name)
        self.kc = BlockingKernelClient(transport="ipc", ip=str(place / "kernel"))
        self.kc.connection_file = str(place / "kernel.json")
        self.kc.write_connection_file()
        self.process = subprocess.Popen(
            [python, "-m", "ipykernel_launcher", "-f", self.kc.connection_file, *OPTIONS],
            cwd=folder,
            env=os.environ | ONE_THREAD | INLINE | variables,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        )
        self.kc.start_channels(hb=False)
        self._ensure_iopub_up()

    def is_alive(self) -> bool:
        return self.process.poll() is None

    def interrupt(self) -> None:
        self.process.send_signal(signal.SIGINT)

    def stop(self) -> None:
        self.process.kill()
        self.process.wait()
        self.kc.stop_channels()
        self._private.cleanup()


def new_kernel(
    config: pytest.Config, track: str | None, folder: Path, **variables: str
) -> RunningKernel:
    """Forked from the track's server where that is possible. With no track, started from cold."""
    if track in config.stash[PYTHONS]:
        return ForkedKernel(config.stash[PYTHONS][track], folder, **variables)
    with patch.dict(os.environ, variables):
        return RunningKernel(CURRENT_ENV_KERNEL_NAME, cwd=str(folder))
