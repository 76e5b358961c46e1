"""Import a framework once, and fork a new Python for each request of `standin.py`.

    python -m tools.testing.forkserver TRACK DESCRIPTOR now|later

DESCRIPTOR is a listening socket. With `later`, the import waits for the first request.
The framework is only imported, so a program can still configure it before its first operation.
The course's own adapter is left for the program to import.
"""

import atexit
import fcntl
import gc
import importlib
import io
import marshal
import multiprocessing
import os
import runpy
import select
import signal
import socket
import sys
import tempfile
import threading
import traceback
from contextlib import suppress
from types import ModuleType
from typing import NoReturn

from d2l_local import frameworks

# Slow to import, and used by most chapters. PyTorch imports its compiler with the first optimizer.
LIBRARIES = ["tools.testing.startup", "ipykernel.kernelapp", "ipykernel.debugger"]
LIBRARIES += ["matplotlib.pyplot", "pandas", "scipy.stats", "cloudpickle", "psutil", "tabulate"]
LIBRARIES += ["joblib", "tqdm", "unittest.mock"]
LATE_PARTS = {"pytorch": ["torch._dynamo"], "tensorflow": ["keras"]}
SET_BY_IMPORTS: dict[str, str] = {}  # environment variables


def warm_up(track: str) -> None:
    gc.disable()
    before = dict(os.environ)
    frameworks.load(track)
    for name in LIBRARIES + LATE_PARTS.get(track, []):
        importlib.import_module(name)
    figure = sys.modules["matplotlib.figure"].Figure(figsize=(2, 1))
    figure.add_subplot(xscale="log")  # its labels need the parser of formulas
    figure.savefig(io.BytesIO())
    SET_BY_IMPORTS.update(os.environ.items() - before.items())
    gc.freeze()  # a collection in a child would otherwise copy all of these pages
    gc.enable()


def take_over(numbers: list[int], descriptors: list[int]) -> None:
    """Have the stand-in's open files, each under the number that it had there."""
    apart = [
        fcntl.fcntl(each, fcntl.F_DUPFD, max(numbers + descriptors) + 1) for each in descriptors
    ]
    for each in descriptors:
        os.close(each)
    for number, each in zip(numbers, apart, strict=True):
        os.dup2(each, number)
        os.close(each)


def repeat_what_imports_decide(track: str) -> None:
    """Workers that drew the same random weights would agree without ever being synchronized."""
    tempfile.tempdir = None
    sys.modules["numpy"].random.seed()
    if backend := os.environ.get("MPLBACKEND"):
        sys.modules["matplotlib"].rcParams["backend"] = backend
    if track == "pytorch":
        sys.modules["torch"].default_generator.seed()
    if track == "mxnet":  # a server or a scheduler takes up its role, and ends there
        sys.modules["mxnet.kvstore.kvstore_server"]._init_kvstore_server_module()


def run(program: list[str]) -> None:
    """As Python does with `-m module`, `-c code` or a script, and their arguments."""
    is_script = program[0] not in ("-m", "-c")
    here = os.path.dirname(os.path.abspath(program[0])) if is_script else os.getcwd()
    sys.path[:1] = [here, *filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))]
    sys.argv = program if is_script else [program[0], *program[2:]]
    if is_script:
        runpy.run_path(program[0], run_name="__main__")
    elif program[0] == "-m":
        runpy.run_module(program[1], run_name="__main__", alter_sys=True)
    else:
        sys.modules["__main__"] = ModuleType("__main__")
        exec(program[1], vars(sys.modules["__main__"]))


def become(track: str, program: list[str]) -> NoReturn:
    """It ends as Python does, except that it leaves the framework's objects to the system."""
    status = 0
    try:
        repeat_what_imports_decide(track)
        run(program)
    except SystemExit as stop:
        status = stop.code if isinstance(stop.code, int) else int(stop.code is not None)
        if not isinstance(stop.code, int | None):
            print(stop.code, file=sys.stderr)
    except BaseException:
        status = 1
        traceback.print_exc()
    threading._shutdown()  # type: ignore[attr-defined]
    atexit._run_exitfuncs()
    os._exit(status)


def attend(track: str, line: socket.socket) -> None:
    """Start the program, and report how it ends. If the stand-in is killed, so is the program."""
    _, descriptors, _, _ = socket.recv_fds(line, 1, 250)
    with line.makefile("rb") as file:
        program, folder, variables, numbers = marshal.load(file)
    if (pid := os.fork()) == 0:
        line.close()
        os.setsid()  # a group of its own, so that its children can be stopped with it
        take_over(numbers, descriptors)
        os.chdir(folder)
        os.environ.clear()
        os.environ.update(SET_BY_IMPORTS | variables)
        become(track, program)
    for each in descriptors:
        os.close(each)
    watch = threading.Thread(target=lambda: end_with(line, pid), daemon=True)
    watch.start()
    line.sendall(b"%d\n" % pid)
    status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    line.sendall(b"%d\n" % status)
    watch.join()


def end_with(line: socket.socket, group: int) -> None:
    with suppress(OSError):
        line.recv(1)
    with suppress(ProcessLookupError):
        os.killpg(group, signal.SIGKILL)


def main(track: str, descriptor: str, when: str) -> None:
    door = socket.socket(fileno=int(descriptor))

    def asked() -> bool:
        """The input closes when pytest ends, however it ends."""
        return sys.stdin not in select.select([door, sys.stdin], [], [])[0]

    if when == "now" or asked():
        warm_up(track)
    sys.executable = door.getsockname().removesuffix(".socket")  # workers are forked in their turn
    multiprocessing.set_executable(sys.executable)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # so that ended children leave no zombies
    while asked():
        with door.accept()[0] as line:
            if os.fork() == 0:
                try:
                    door.close()
                    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                    attend(track, line)
                finally:
                    os._exit(1)


if __name__ == "__main__":
    main(*sys.argv[1:])
