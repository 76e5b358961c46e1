"""Import a framework once, and fork a new Jupyter kernel for each line of input.

    python -m tools.testing.forkserver TRACK

A line is JSON: [connection file, working folder, variables]. The answer is a process id.
The framework is only imported, so a notebook can still configure it before its first operation.
The course's own adapter is left for the notebook to import.
"""

import gc
import importlib
import json
import os
import signal
import sys
from typing import NoReturn

from d2l_local import frameworks

import numpy as np
from ipykernel.kernelapp import IPKernelApp

# Slow to import, and used by most chapters. PyTorch imports its compiler with the first optimizer.
LIBRARIES = ["ipykernel.debugger", "matplotlib.pyplot", "pandas", "scipy.stats"]
LATE_PARTS = {"pytorch": ["torch._dynamo"]}
# Every figure is still drawn, but once: trimming its margins would lay it out a second time.
OPTIONS = [
    "--HistoryManager.enabled=False",
    "--InlineBackend.print_figure_kwargs={'bbox_inches': None}",
]


def become_kernel(connection_file: str, folder: str, variables: dict[str, str]) -> NoReturn:
    try:
        os.setsid()  # a group of its own, so that its children can be stopped with it
        nowhere = os.open(os.devnull, os.O_RDWR)
        for stream in (0, 1, 2):
            os.dup2(nowhere, stream)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        os.chdir(folder)
        os.environ.update(variables)
        np.random.seed()  # or every kernel would draw the same numbers
        IPKernelApp.launch_instance(["-f", connection_file, *OPTIONS], parent_handle=os.getppid())
    finally:
        os._exit(0)


def main(track: str) -> None:
    del sys.path[0]  # a kernel imports from its own folder, and not from the one we started in
    os.environ.setdefault("MPLBACKEND", "module://matplotlib_inline.backend_inline")
    frameworks.load(track)
    for name in LIBRARIES + LATE_PARTS.get(track, []):
        importlib.import_module(name)
    gc.freeze()  # a collection in a kernel would otherwise copy all of these pages
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # so that ended kernels leave no zombies
    for line in sys.stdin:
        if (pid := os.fork()) == 0:
            become_kernel(*json.loads(line))
        print(pid, flush=True)


if __name__ == "__main__":
    main(sys.argv[1])
