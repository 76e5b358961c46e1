"""NASA's Airfoil Self-Noise measurements."""

from pathlib import Path

from d2l_local.core.arguments import whole_number
from d2l_local.data.files import bundled

import numpy as np

AIRFOIL_FILE = "airfoil_self_noise.dat"
AIRFOIL_SHA1 = "d9dfd00ed1ff52487b87aceb5ff20462d8e0801c"
AIRFOIL_COLUMNS = (
    "frequency (Hz)", "angle of attack (degrees)", "chord length (m)", "air speed (m/s)",
    "displacement thickness (m)", "sound pressure level (dB)",
)  # fmt: skip


def airfoil_path() -> Path:
    """The bundled airfoil file, after checking that it is whole."""
    return bundled(AIRFOIL_FILE, AIRFOIL_SHA1, text=True)


def load_airfoil(n: int = 1500, standardize: bool = True) -> tuple[np.ndarray, np.ndarray]:
    """The first `n` of NASA's 1,503 airfoil measurements, in float32.

    Returns features of shape (n, 5) and targets of shape (n,). With `standardize`, each
    column is scaled to mean 0 and variance 1 over all 1,503 rows, whatever `n` is.
    """
    table = np.loadtxt(airfoil_path())
    if whole_number("n", n) > len(table):
        raise ValueError(f"n is {n}, but the airfoil data has only {len(table)} rows")
    if standardize:
        table = (table - table.mean(axis=0)) / table.std(axis=0)
    return table[:n, :-1].astype(np.float32), table[:n, -1].astype(np.float32)
