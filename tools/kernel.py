"""Run a notebook in a new Jupyter kernel."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from d2l_local.checks import QUICK_VARIABLE

from nbclient import NotebookClient
from nbformat import NotebookNode
from traitlets.config import Config

CELL_TIMEOUT = 300  # seconds


@contextmanager
def private_sockets() -> Iterator[Config]:
    """Settings that keep a kernel's sockets in a private folder, where TCP would draw a warning."""
    with tempfile.TemporaryDirectory() as private:
        config = Config()
        if os.name == "posix":
            config.KernelManager.transport = "ipc"
            config.KernelManager.ip = os.path.join(private, "kernel")
        yield config


def run_in_kernel(notebook: NotebookNode, folder: Path) -> None:
    """Run every cell at the full size, in `folder`, and store the outputs in place."""
    with private_sockets() as config:
        client = NotebookClient(
            notebook,
            config=config,
            timeout=CELL_TIMEOUT,
            record_timing=False,
            coalesce_streams=True,
        )
        client.execute(cwd=str(folder), env={**os.environ, QUICK_VARIABLE: "0"})
