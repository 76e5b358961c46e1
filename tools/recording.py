"""Write a recorded run, for `d2l.load_recorded` to read."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from d2l_local.display.tables import Table


def save_recorded(
    name: str,
    rows: Iterable[Mapping[str, Any]],
    framework: str,
    machine: Mapping[str, object],
    folder: str | os.PathLike[str],
) -> Path:
    """Write `rows`, with the machine on each. The earlier record stays until this one is whole."""
    where = "{processor}, {logical cores} cores, GPUs: {GPUs}, {framework}".format_map(machine)
    table = Table({**row, "machine": where} for row in rows)
    if not table.rows:
        raise ValueError(f"the run {name} gave no rows to record")
    path = Path(folder, f"{name}.{framework}.csv")
    path.parent.mkdir(parents=True, exist_ok=True)
    table.save(path)
    return path
