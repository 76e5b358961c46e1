"""Stop ends a notebook's cell with one line, and loses nothing. In a script, Ctrl-C is raised."""

import _thread
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

GRACE = 2.0  # seconds that a step gets to finish, after Stop
RAISE = compile("raise KeyboardInterrupt", "<Stop>", "exec")

_pending: list[str] = []  # what to say, while a stopped cell finishes its statement


def notebook_shell() -> Any:
    """The IPython shell if this is a Jupyter kernel, otherwise None."""
    shell = sys.modules["IPython"].get_ipython() if sys.modules.get("IPython") else None
    return shell if hasattr(shell, "kernel") else None


def shorten_tracebacks() -> None:
    """In a notebook, show Stop as one line. `%tb` still tells where the cell had got to."""
    shell = notebook_shell()
    if shell is None or KeyboardInterrupt in shell.custom_exceptions:
        return
    theirs = shell.CustomTB  # the shell has room for one handler, and Colab has put its own there

    def show(shell: Any, kind: Any, error: Any, frames: Any, tb_offset: Any = None) -> Any:
        if issubclass(kind, KeyboardInterrupt):
            return _show_one_line(shell, error)
        return theirs(kind, error, frames, tb_offset=tb_offset)

    shell.set_custom_exc((KeyboardInterrupt, *shell.custom_exceptions), show)
    usual = sys.unraisablehook

    def insist(ignored: Any) -> None:
        # Python drops an exception that lands in a `__del__`, and MXNet runs one for each array.
        if ignored.exc_type is KeyboardInterrupt:
            threading.Timer(0.05, _interrupt).start()
        else:
            usual(ignored)

    sys.unraisablehook = insist


def _show_one_line(shell: Any, error: BaseException) -> None:
    sys.last_type, sys.last_value, sys.last_traceback = type(error), error, error.__traceback__
    said = _pending[0] if _pending else "This cell did not finish: run it again before going on."
    shell._showtraceback(type(error), error, [f"Stopped. {said}"])  # the kernel has no public call


def end_cell(stop: BaseException, message: str) -> None:
    """For a function that has caught Stop, and is about to return what it has.

    In a notebook, the caller's statement finishes, so that `history = train(...)` keeps its
    result. The cell then fails with `message`, which ends Run All. A script must not go on.
    """
    shell = notebook_shell()
    if shell is None:
        stop.add_note(message)
        raise stop
    _pending.append(message)
    run_statement = shell.run_code

    async def refuse_statement(code: Any, result: Any = None, **_: Any) -> Any:
        return await run_statement(RAISE, result)

    def after_cell(result: Any) -> None:
        shell.events.unregister("post_run_cell", after_cell)
        del shell.run_code
        if result is not None and result.success:  # there was no further statement to refuse
            result.error_in_exec = stop
            _show_one_line(shell, stop)
        _pending.clear()

    shell.run_code = refuse_statement
    shell.events.register("post_run_cell", after_cell)


def refuse_if_stopped() -> None:
    """Call before long work: the statement that `end_cell` lets finish may be a loop of runs."""
    if _pending:
        raise KeyboardInterrupt


@contextmanager
def deferred(on_stop: Callable[[], None]) -> Iterator[None]:
    """Hold Stop back until the block ends, so that it cannot leave an update half made.

    A second Stop gets through at once, and so does the first after GRACE seconds.
    """
    main = threading.current_thread() is threading.main_thread()
    if not main or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield
        return
    waiting: list[threading.Timer] = []

    def hold(*_: Any) -> None:
        if waiting:
            raise KeyboardInterrupt
        waiting.append(threading.Timer(GRACE, _interrupt))
        waiting[0].start()
        on_stop()

    signal.signal(signal.SIGINT, hold)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        if waiting:  # any other error is Stop's doing too: it kills a loader's worker processes
            waiting[0].cancel()
            raise KeyboardInterrupt from None


def _interrupt() -> None:
    if sys.platform == "win32":
        _thread.interrupt_main()
    else:  # a real signal also wakes a call that is asleep
        signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)
