"""Load d2l 1.0.3, the reference for tests and the benchmark, so that it never downloads."""

import importlib
import sys
from types import ModuleType
from typing import Any
from unittest.mock import MagicMock, patch

from d2l_local import frameworks
from d2l_local.book.helpers import download

from tools.course import REFERENCE

MISSING = (
    "d2l 1.0.3 is not installed: run `make setup`, or "
    "`pip install --no-deps --target .reference d2l==1.0.3`"
)


def installed() -> bool:
    return (REFERENCE / "d2l").is_dir()


def load(track: str) -> ModuleType:
    """The reference's module for the track, reading the bundled airfoil file."""
    if not installed():
        raise ModuleNotFoundError(MISSING)
    frameworks.load(track)
    # d2l.torch imports torchvision, which its optimization helpers never use.
    sys.modules["torchvision"] = MagicMock()
    try:
        with patch.object(sys, "path", [*sys.path, str(REFERENCE)]):
            module: Any = importlib.import_module(f"d2l.{frameworks.TRACKS[track]}")
    finally:
        del sys.modules["torchvision"]
    # Its own function would fetch the file. This one has the same signature, and cannot.
    module.download = download
    return module
