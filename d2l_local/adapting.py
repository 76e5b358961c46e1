"""What the three adapters use to tie the rest of the package to their frameworks."""

import inspect
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from typing import Any
from unittest.mock import patch

from d2l_local.core.arguments import numbers
from d2l_local.display.interrupts import shorten_tracebacks

import numpy as np
from numpy.typing import DTypeLike


def finish(package: str, **parts: Any) -> None:
    """Give an adapter's shared functions its parts, and list its public names in `__all__`.

    A function asks for a part by having a keyword-only parameter of that name.
    """
    shorten_tracebacks()
    names = vars(sys.modules[package])
    inside = {name.rpartition(".")[2] for name in sys.modules if name.startswith(f"{package}.")}
    names["__all__"] = [name for name in names if name[0] != "_" and name not in inside]
    for name in names["__all__"]:
        if asked := set(getattr(names[name], "__kwdefaults__", None) or ()) & set(parts):
            names[name] = _tie(names[name], {part: parts[part] for part in asked})
            names[name].__module__ = package  # where pickle will look for it


def _tie(fn: Callable[..., Any], parts: dict[str, Any]) -> Callable[..., Any]:
    @wraps(fn)
    def tied(*args: Any, **options: Any) -> Any:
        return fn(*args, **parts | options)

    signature = inspect.signature(fn)  # `help` leaves the parts out, except the track's name
    shown = [p for name, p in signature.parameters.items() if isinstance(parts.get(name, ""), str)]
    shown = [p.replace(default=parts.get(p.name, p.default)) for p in shown]
    vars(tied)["__signature__"] = signature.replace(parameters=shown)
    return tied


def to_tensor(
    values: Any, dtype: DTypeLike | None = np.float32, device: Any = None, *, kind: Any = None
) -> Any:
    """A copy of an array, a list, a DataFrame or any framework's tensor, as Batches makes them.

    Floating-point values are cast to the NumPy type `dtype`, unless it is None. Whole numbers,
    such as labels, keep their type.
    """
    tensor = kind.to_tensor(numbers(values, dtype).copy())
    return tensor if device is None else kind.to_device(tensor, device)


@contextmanager
def intercepted(owner: Any, name: str, instead: Callable[..., Any]) -> Iterator[None]:
    """For want of a hook: in this thread, `owner.name(...)` runs `instead(original, ...)`."""
    original, thread = getattr(owner, name), threading.get_ident()

    def replacement(*args: Any, **options: Any) -> Any:
        if threading.get_ident() != thread:
            return original(*args, **options)
        return instead(original, *args, **options)

    with patch.object(owner, name, replacement):
        yield
