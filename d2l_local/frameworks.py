"""Load a framework, or say why it cannot be loaded and what to do about it.

The set-up script uses this module before anything is installed, so it imports only the
standard library at the top.
"""

import gc
import importlib.util
import os
import platform
import sys

# The name of each track (its notebook folder and its extra), and the module that it imports.
TRACKS = {"pytorch": "torch", "mxnet": "mxnet", "tensorflow": "tensorflow"}
TITLES = {"pytorch": "PyTorch", "mxnet": "MXNet", "tensorflow": "TensorFlow"}


def macos_version() -> int | None:
    release = platform.mac_ver()[0] if sys.platform == "darwin" else ""
    return int(release.split(".")[0]) if release else None


def why_nothing_fits() -> str | None:
    """What to do, if the libraries that every track needs have no builds for this system."""
    if sys.version_info[:2] >= (3, 15):
        return "Use Python 3.11 to 3.14, as in `make setup PYTHON=python3.12`"
    if sys.maxsize < 2**32:
        return "Use a 64-bit Python"
    if sys.platform == "win32" and platform.machine() == "ARM64" and "AMD64" not in sys.version:
        return "On Arm Windows, use the x64 Python, which Windows emulates, or use WSL"
    if (macos_version() or 12) < 12:
        return "It needs macOS 12 or later"
    if sys.platform == "linux":
        library, release = platform.libc_ver()
        if library != "glibc" or tuple(map(int, release.split(".")[:2])) < (2, 28):
            return "It needs a Linux with glibc 2.28 or later, such as Ubuntu 20.04"
    return None


def why_unsupported(track: str) -> str | None:
    """Why the track cannot be installed on this Python and machine, or None if it can."""
    version = sys.version_info[:2]
    if reason := why_nothing_fits():
        reason = f"cannot be set up here. {reason}"
    elif track != "mxnet" and (sys.platform, platform.machine()) == ("darwin", "x86_64"):
        reason = "no longer has builds for Intel Macs (on Apple Silicon, use an arm64 Python)"
    elif track == "mxnet" and (sys.platform == "win32" or platform.machine() != "x86_64"):
        reason = "is retired, and its last release runs only on x86-64 Linux and macOS"
    elif track == "mxnet" and version >= (3, 13):
        reason = "needs NumPy 1, which stops at Python 3.12; use Python 3.11 or 3.12 for it"
    elif track == "tensorflow" and version >= (3, 14):
        reason = "has no build for this Python; use Python 3.11 to 3.13 for it"
    else:
        return None
    return (
        f"{TITLES[track]} {reason}. The notebooks in notebooks/{track} can still be read, "
        "with their stored outputs."
    )


def why_missing(track: str) -> str | None:
    """What to do about a track that is not installed, or None if it is. Imports nothing."""
    if importlib.util.find_spec(TRACKS[track]):
        return None
    return f"{TITLES[track]} is not installed. {_advice(track)}"


def load(track: str) -> None:
    """Import the track's framework. Any failure becomes an ImportError with advice."""
    module = TRACKS[track]
    if module not in sys.modules and (reason := why_missing(track)):
        raise ModuleNotFoundError(reason, name=module)
    try:
        if track == "mxnet":
            _prepare_numpy_for_mxnet()
        if track == "tensorflow":
            # Both silence start-up lines that look like errors. oneDNN's is a warning that it
            # reorders sums from run to run, and the course wants repeatable numbers.
            os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
            os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "0")
        _import_without_pauses(module)
    except Exception as error:
        cause = f"{type(error).__name__}: {error}"
        raise ImportError(f"{TITLES[track]} won't load ({cause}). {_advice(track)}") from error
    if "torch" in sys.modules and "tensorflow" in sys.modules:
        # PyTorch's CUDA builds load Triton when an optimizer is made, and loading it after
        # TensorFlow crashes the process. Marked as absent, it is done without.
        sys.modules.setdefault("triton", None)  # type: ignore[arg-type]


def _import_without_pauses(module: str) -> None:
    """An import makes many objects and little garbage, so looking for garbage only slows it."""
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        importlib.import_module(module)
    finally:
        if was_collecting:
            gc.enable()


def _advice(track: str) -> str:
    return why_unsupported(track) or (
        f"In the course folder, run `make setup FRAMEWORK={track}`, or "
        f'`pip install -c constraints.txt -e ".[{track}]"`, then restart Python.'
    )


def _prepare_numpy_for_mxnet() -> None:
    import numpy

    if int(numpy.__version__.split(".")[0]) >= 2:
        raise ImportError(f"it needs NumPy 1.26, and this is NumPy {numpy.__version__}")
    vars(numpy).setdefault("bool", bool)  # an alias that MXNet uses and NumPy 1.24 dropped
