"""Stand in for `python`, and let a fork server run the program with our files and variables.

    python -IS standin.py SOCKET [Python's arguments]

Whoever started us sees an ordinary process: its output, its exit status, and its end when killed.
What a fork could not do faithfully is left to a real Python.
"""

import marshal
import os
import signal
import socket
import sys

# Libraries read these as they are imported, which the server has done already.
ONE_THREAD = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "MKL_NUM_THREADS": "1"}


def program_of(arguments: list[str]) -> list[str] | None:
    """The arguments without the options that make no difference, or None if one does."""
    while arguments[:1] in (["-u"], ["-B"]):
        arguments = arguments[1:]
    first = arguments[0].replace("-um", "-m") if arguments else "-"
    return [first, *arguments[1:]] if first in ("-m", "-c") or first[0] != "-" else None


def delegate(address: str, program: list[str]) -> None:
    """Returns only if the server has not started the program."""
    listed = map(int, os.listdir("/proc/self/fd"))
    numbers = [number for number in listed if os.path.lexists(f"/proc/self/fd/{number}")]
    line = socket.socket(socket.AF_UNIX)
    answers = line.makefile("rb")
    try:
        line.connect(address)
        socket.send_fds(line, [b"!"], numbers)
        line.sendall(marshal.dumps((program, os.getcwd(), dict(os.environ), numbers)))
        pid = int(answers.readline())
    except (OSError, ValueError):  # as when the framework won't load: a real Python will say why
        return
    for number in numbers:
        os.close(number)  # so that a pipe ends when the program closes it
    for passed_on in (signal.SIGINT, signal.SIGTERM):
        signal.signal(passed_on, lambda which, _: os.kill(pid, which))
    status = int(answers.readline())
    if status < 0:
        if -status != signal.SIGKILL:
            signal.signal(-status, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    os._exit(status)


if __name__ == "__main__":
    address, *arguments = sys.argv[1:]
    if (program := program_of(arguments)) and ONE_THREAD.items() <= os.environ.items():
        delegate(address, program)
    os.execv(sys.executable, [sys.executable, *arguments])
