"""Start local workers, watch them, and stop them all. They never talk through this module."""

import builtins
import inspect
import json
import math
import os
import pickle
import signal
import subprocess
import sys
import time
import warnings
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from tempfile import TemporaryDirectory, gettempdir
from typing import Any

from d2l_local.core.arguments import whole_number
from d2l_local.display.live import status_line
from d2l_local.workers.engines import roles
from d2l_local.workers.script import script_of

THREADS = ["OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"]
THREADS += ["VECLIB_MAXIMUM_THREADS", "TF_NUM_INTRAOP_THREADS"]
GRACE = 5  # seconds that workers get to exit, once all have their results
POLL = 0.02  # seconds between looks at the workers
SERVE = "from d2l_local import frameworks\nframeworks.load('mxnet')  # which takes up the role\n"


class WorkerError(RuntimeError):
    """A worker raised, died or missed the deadline. The first line says which, and how."""


def launch(
    worker: Callable[..., Any],
    workers: int = 2,
    *,
    engine: str | None = None,
    timeout: float = 120,
    threads: int | None = None,
    **arguments: Any,
) -> list[Any]:
    """Run `worker(**arguments)` in `workers` new processes, and return what each returns.

    Each gets a copy of the worker and of what it uses, and has RANK and WORLD_SIZE in its
    environment. They share out the cores, unless `threads` says how many each may use. What they
    print, and their warnings, are shown at the end. If one raises or dies, or `timeout` seconds
    pass, all are stopped and WorkerError says why. No other machine can reach them.

    With `engine=None` they only run side by side. Otherwise they join by PyTorch's
    `init_process_group("gloo", os.environ["INIT_METHOD"], ...)`, MXNet's
    `mx.kv.create("dist_sync")` or TensorFlow's `MultiWorkerMirroredStrategy()`.
    """
    import joblib

    workers = whole_number("workers", workers)
    if not 0 < timeout < math.inf:
        raise ValueError(f"timeout must be a positive number of seconds, not {timeout}")
    if threads is None and workers > 1:
        threads = max(1, joblib.cpu_count() // workers)  # those that we are allowed to use
    limits = {} if threads is None else {x: f"{whole_number('threads', threads)}" for x in THREADS}

    with ExitStack() as stack:
        # PyTorch takes its meeting place from a URL, in which these would end the path.
        home = "/tmp" if sys.platform != "win32" and set("?#") & set(gettempdir()) else None
        folder = Path(stack.enter_context(TemporaryDirectory(dir=home, ignore_cleanup_errors=True)))
        script = _program(worker, arguments, folder)
        team: list[_Process] = []
        for name, variables in roles(engine, workers, folder).items():
            code = script if len(team) < workers else SERVE
            team.append(_Process(name, code, folder / f"{len(team)}", variables | limits, timeout))
            stack.callback(team[-1].stop)
        try:
            _watch(team, team[:workers], timeout)
        finally:
            for member in team[:workers]:
                for line in member.read("stdout").splitlines():
                    if not line.startswith("[Gloo] Rank"):  # some releases log each connection
                        print(f"{member.name}: {line}")
        _pass_on_remarks(team[:workers])
        return [pickle.loads((member.folder / "result").read_bytes()) for member in team[:workers]]


def _program(worker: Callable[..., Any], arguments: dict[str, Any], folder: Path) -> str:
    """A script if that is faithful, or else a pickle, which a worker's own children cannot use."""
    from d2l_local.workers.parcel import pack

    if not callable(worker):
        raise TypeError(f"the worker must be a function, not {worker!r}")
    with suppress(ValueError):  # some built-in functions have no signature
        inspect.signature(worker, follow_wrapped=False).bind(**arguments)
    try:
        return script_of(worker, **arguments)
    except (TypeError, ValueError) as refusal:
        try:
            (folder / "call").write_bytes(pack(worker, arguments))
        except (pickle.PickleError, TypeError, ValueError, RuntimeError, AttributeError) as error:
            raise TypeError(
                f"the worker uses something that cannot be sent to another process ({error}). "
                f"Make, load or define it inside the worker. It may be this: {refusal}"
            ) from None
    return f"from d2l_local.workers.parcel import call\nresult = call({str(folder / 'call')!r})\n"


def _pass_on_remarks(workers: list["_Process"]) -> None:
    """A warning that several workers gave is given once."""
    givers: dict[tuple[str, str], dict[str, None]] = {}
    for member in workers:
        for line in member.read("remarks").splitlines():
            print(f"{member.name}: {line}", file=sys.stderr)
        for kind, message in member.warnings():
            givers.setdefault((kind, message), {})[member.name] = None
    for (kind, message), names in givers.items():
        warnings.warn(f"{' and '.join(names)}: {message}", getattr(builtins, kind), stacklevel=3)


def _watch(team: list["_Process"], workers: list["_Process"], timeout: float) -> None:
    start = time.monotonic()
    with status_line() as show:
        while waiting := [member for member in workers if not member.has("result")]:
            # One failure makes the others fail, so report a death, or else the first error.
            if failed := [member for member in team if member.failed(member in workers)]:
                time.sleep(POLL)
                failed = [member for member in team if member.failed(member in workers)]
                raise WorkerError(min(failed, key=_Process.time_of_error).cause())
            if (seconds := time.monotonic() - start) > timeout:
                names = " and ".join(member.name for member in waiting)
                stacks = "".join(f"\n{m.name} was at:\n{m.read('stack')}" for m in waiting)
                raise WorkerError(f"{names} had not finished after {timeout:g} s{stacks}")
            show(f"waiting for {len(waiting)} of {len(workers)} workers: {seconds:.0f} s")
            time.sleep(POLL)
    (workers[0].folder.parent / "finished").touch()  # now they may exit
    end = time.monotonic() + GRACE
    while time.monotonic() < end and any(member.process.poll() is None for member in workers):
        time.sleep(POLL)


class _Process:
    """One child, with a folder for its script, its output and its outcome."""

    def __init__(
        self, name: str, code: str, folder: Path, variables: Mapping[str, str], timeout: float
    ) -> None:
        self.name, self.folder = name, folder
        folder.mkdir()
        (script := folder / "worker.py").write_text(code, encoding="utf-8")
        path = os.pathsep.join(filter(None, sys.path))  # it can import whatever we can
        arguments = script, folder, time.time() + 0.9 * timeout, os.getpid()
        with (folder / "stdout").open("w") as stdout, (folder / "stderr").open("w") as stderr:
            self.process = subprocess.Popen(
                [sys.executable, "-um", "d2l_local.workers.child", *map(str, arguments)],
                env={**os.environ, "PYTHONPATH": path, "PYTHONUTF8": "1", **variables},
                stdin=subprocess.DEVNULL,
                stdout=stdout,
                stderr=stderr,
                start_new_session=True,  # a group of its own, with any children that it starts
            )

    def has(self, name: str) -> bool:
        return (self.folder / name).exists()

    def read(self, name: str) -> str:
        return (self.folder / name).read_text("utf-8", "replace") if self.has(name) else ""

    def warnings(self) -> list[list[str]]:
        return [json.loads(line) for line in self.read("warnings").split("\n")[:-1]]

    def last_words(self) -> str:
        warned = "".join(f"{kind}: {message}\n" for kind, message in self.warnings())
        return self.read("stderr")[-2000:] + warned[-1000:] + self.read("remarks")[-2000:].rstrip()

    def failed(self, is_worker: bool) -> bool:
        status = self.process.poll()
        return status is not None and not self.has("result") and (is_worker or status != 0)

    def time_of_error(self) -> int:
        return (self.folder / "error").stat().st_mtime_ns if self.has("error") else 0

    def cause(self) -> str:
        if trace := self.read("error"):
            lines = trace.splitlines()
            last_frame = max((i for i, x in enumerate(lines) if x.startswith("  File ")), default=0)
            summary = next((x for x in lines[last_frame:] if x[:1].strip()), lines[-1])
            return f"{self.name} raised {summary}\n\n{trace}{self.last_words()}"
        status = self.process.returncode
        how = f"exited with status {status}, before it had a result"
        if status < 0:
            how = f"was killed by {signal.Signals(-status).name}"
        return f"{self.name} {how}\n{self.last_words()}".strip()

    def stop(self) -> None:
        if sys.platform != "win32":  # there, the child's job takes its own children along
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self.process.pid, signal.SIGKILL)
        self.process.kill()
        self.process.communicate()
