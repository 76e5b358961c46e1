"""A pickle names the module of its class. These are the names in formats 1 and 2."""

import importlib
import sys
from types import ModuleType
from typing import Any

HOMES = {"History": "display.history", "Place": "core.history", "Sweep": "measure.sweep"}


class OldModule(ModuleType):
    def __getattr__(self, name: str) -> Any:
        if name not in HOMES:
            raise AttributeError(name)
        return getattr(importlib.import_module(f"d2l_local.{HOMES[name]}"), name)


for old in ("history", "throughput", "training", "training.history", "measure.sweep_result"):
    sys.modules[f"d2l_local.{old}"] = OldModule(f"d2l_local.{old}")
