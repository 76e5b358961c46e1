"""The course's saved utilities. The adapter for your framework gives the whole toolkit::

    from d2l_local import torch as d2l  # or mxnet, or tensorflow

Start reading in core/. Only the adapters import a framework.
"""

import importlib
from typing import TYPE_CHECKING, Any

from d2l_local import migration as migration

if TYPE_CHECKING:
    from d2l_local.data.table.loader import load_table as load_table


def __getattr__(name: str) -> Any:
    """It is fetched on first use, because set-up imports this file with no NumPy."""
    if name == "load_table":
        return importlib.import_module("d2l_local.data.table.loader").load_table
    raise AttributeError(f"module 'd2l_local' has no attribute {name!r}")
