"""Time `load_table` beside `pandas.read_csv`, each in a new process: `make bench-table`."""

import argparse
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from d2l_local.display.tables import Table

import numpy as np

# Imports are left out of both figures. It prints the seconds and the rise in peak memory.
ONE_RUN = """
import sys, time, pandas, psutil, d2l_local.data.table.features
from d2l_local import load_table
from d2l_local.measure.machine import peak_memory
read = {"pandas": pandas.read_csv, "load_table": load_table}[sys.argv[1]]
before, start = psutil.Process().memory_info().rss, time.perf_counter()
peak = peak_memory(lambda: read(sys.argv[2]))
print(time.perf_counter() - start, peak - before)
"""


def measure(reader: str, path: Path) -> list[float]:
    command = [sys.executable, "-c", ONE_RUN, reader, str(path)]
    output = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    return [float(number) for number in output.splitlines()[-1].split()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=5)
    repeats, table = parser.parse_args().repeats, []
    for rows, cell in [(1_000_000, "%.6f"), (3_000_000, "%.6f"), (1_000_000, '"%.6f"')]:
        with tempfile.TemporaryDirectory() as folder:
            path, numbers = Path(folder, "t.csv"), np.random.default_rng(0).normal(size=(rows, 6))
            np.savetxt(path, numbers, cell, ",", header="a,b,c,d,e,y", comments="")
            runs = [
                [*measure("pandas", path), *measure("load_table", path)] for _ in range(repeats)
            ]
        its_time, its_memory, time, memory = map(statistics.median, zip(*runs, strict=True))
        row = {"rows": f"{rows:,}", "quoted": '"' in cell, "seconds": time, "MB": memory / 1e6}
        table.append(row | {"time / pandas": time / its_time, "MB / pandas": memory / its_memory})
    print(Table(table))


if __name__ == "__main__":
    main()
