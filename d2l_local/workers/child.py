"""What each launched process runs: `python -m d2l_local.workers.child SCRIPT FOLDER TIME PID`.

It leaves the script's `result`, or its traceback, in the folder. It does not outlive the launcher,
whose process id is PID. If it is still at work at TIME, by `time.time()`, it notes where.
"""

import ctypes
import gc
import json
import os
import runpy
import signal
import sys
import threading
import time
import traceback
import warnings
from contextlib import suppress
from pathlib import Path
from typing import Any

from d2l_local.workers import network

import cloudpickle
import psutil


def _die_with(pid: int) -> None:
    # It polls, because on Windows a thread that waits on a pipe deadlocks NumPy's import.
    with suppress(psutil.NoSuchProcess):
        launcher = psutil.Process(pid)
        while launcher.is_running() and launcher.status() != psutil.STATUS_ZOMBIE:
            time.sleep(0.2)
    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            child.kill()
    if sys.platform != "win32":
        os.killpg(0, signal.SIGKILL)
    os._exit(1)


def _take_children_along() -> None:
    """Windows has no process groups. The members of a *job* die when its last handle closes."""
    if sys.platform == "win32":
        system = ctypes.windll.kernel32
        system.CreateJobObjectW.restype = ctypes.c_void_p
        job = ctypes.c_void_p(system.CreateJobObjectW(None, None))
        limits = (ctypes.c_uint32 * 36)()  # JOBOBJECT_EXTENDED_LIMIT_INFORMATION
        limits[4] = 0x2000  # JOB_OBJECT_LIMIT_KILL_ON_JOB_CLOSE
        system.SetInformationJobObject(job, 9, limits, ctypes.sizeof(limits))
        system.AssignProcessToJobObject(job, ctypes.c_void_p(-1))  # -1 is this process


def _leave(path: Path, content: bytes) -> None:
    sys.stdout.flush()
    path.with_suffix(".part").write_bytes(content)
    path.with_suffix(".part").replace(path)


def _note_where_we_are(folder: Path) -> None:
    """Not with faulthandler, which reads frames as they change and can crash the worker."""
    frame = sys._current_frames()[threading.main_thread().ident or 0]
    _leave(folder / "stack", "".join(traceback.format_stack(frame)).encode())


def main(script: str, folder: Path, deadline: float, launcher: int) -> None:
    near_the_deadline = threading.Timer(deadline - time.time(), _note_where_we_are, [folder])
    near_the_deadline.daemon = True
    try:
        if note := os.environ.pop("D2L_LOCAL_NETWORK", ""):  # before there is a second thread
            network.enter(Path(note), os.environ["RANK"] == "0", deadline)
        threading.Thread(target=_die_with, args=[launcher], daemon=True).start()
        near_the_deadline.start()
        result = runpy.run_path(script, run_name="__main__")["result"]
        _leave(folder / "result", cloudpickle.dumps(result))
    except Exception as error:
        frames = error.__traceback__
        while frames and frames.tb_frame.f_code.co_filename != script:
            frames = frames.tb_next
        lines = traceback.format_exception(type(error), error, frames)
        _leave(folder / "error", "".join(lines).encode())
        os._exit(1)  # an engine's own farewell would wait for the other workers
    finally:
        near_the_deadline.cancel()


def _keep_remarks(folder: Path) -> None:
    """Keep Python's warnings and messages apart from the engines' own logs."""

    def keep(message: Any, category: type, *_: Any, **__: Any) -> None:
        kind = next(each for each in category.__mro__ if each.__module__ == "builtins")
        with (folder / "warnings").open("a", encoding="utf-8") as file:
            print(json.dumps([kind.__name__, str(message)]), file=file)

    warnings.showwarning = keep
    sys.stderr = (folder / "remarks").open("w", 1, "utf-8", "backslashreplace")


def _wait_for_the_rest(folder: Path) -> None:
    """An engine's farewell can wait for ever, and Python has stopped our threads by then."""
    while not (folder.parent / "finished").exists():
        time.sleep(0.02)
    if sys.platform != "win32":
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(10)


if __name__ == "__main__":
    _take_children_along()
    _keep_remarks(Path(sys.argv[2]))
    main(sys.argv[1], Path(sys.argv[2]), float(sys.argv[3]), int(sys.argv[4]))
    _wait_for_the_rest(Path(sys.argv[2]))
    gc.freeze()  # or Python would search a whole framework for garbage as it exits
