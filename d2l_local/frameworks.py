"""Load a framework, or say why it cannot be loaded and what to do about it."""

import importlib.util  # and only the standard library, because set-up uses this module
import os
import platform
import re
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

# The name of each track (its notebook folder and its extra), and the module that it imports.
TRACKS = {"pytorch": "torch", "mxnet": "mxnet", "tensorflow": "tensorflow"}
TITLES = {"pytorch": "PyTorch", "mxnet": "MXNet", "tensorflow": "TensorFlow"}


def why_unsupported(track: str) -> str | None:
    """Why the track cannot be installed on this Python and machine, or None if it can."""
    version = sys.version_info[:2]
    if track != "mxnet" and (sys.platform, platform.machine()) == ("darwin", "x86_64"):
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
            numpy = importlib.import_module("numpy")
            if not numpy.__version__.startswith("1."):
                raise ImportError(f"it needs NumPy 1.26, and this is NumPy {numpy.__version__}")
            vars(numpy).setdefault("bool", bool)  # an alias that MXNet uses and NumPy 1.24 dropped
        if track == "tensorflow":
            os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")  # start-up lines look like errors
            os.environ["KERAS_BACKEND"] = "tensorflow"
        noise = b"absl::InitializeLog|oneDNN custom operations are on"
        with without_log(noise) if track == "tensorflow" else nullcontext():
            importlib.import_module(module)
    except Exception as error:
        cause = f"{type(error).__name__}: {error}"
        raise ImportError(f"{TITLES[track]} won't load ({cause}). {_advice(track)}") from error
    keras = sys.modules.get("keras") if track == "tensorflow" else None
    if keras and (backend := keras.config.backend()) != "tensorflow":
        advice = "Restart Python, and import the adapter before Keras."
        raise ImportError(f"Keras is already loaded with KERAS_BACKEND={backend}. {advice}")
    if "torch" in sys.modules and "tensorflow" in sys.modules:
        # PyTorch's CUDA builds load Triton when an optimizer is made, and loading it after
        # TensorFlow crashes the process. Marked as absent, it is done without.
        sys.modules.setdefault("triton", None)  # type: ignore[arg-type]


@contextmanager
def without_log(pattern: bytes) -> Iterator[None]:
    """Drop these lines from what C++ writes as errors. The rest is shown when the block ends."""
    with tempfile.TemporaryFile() as log, open(os.dup(2), "wb") as stderr:
        os.dup2(log.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(stderr.fileno(), 2)
            log.seek(0)
            stderr.writelines(line for line in log if not re.search(pattern, line))


def _advice(track: str) -> str:
    return why_unsupported(track) or (
        f"In the course folder, run `make setup FRAMEWORK={track}`, or "
        f'`pip install -c constraints.txt -e ".[{track}]"`, then restart Python.'
    )
