"""The book's small helpers: naming and reading data, running totals, and timing a block."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Self

from d2l_local.core.arguments import to_numpy, whole_number
from d2l_local.core.timer import Timer
from d2l_local.data.airfoil import AIRFOIL_FILE, airfoil_path, load_airfoil
from d2l_local.seeding import Batches

import numpy as np

# The book's code registers the airfoil file here before it asks `download` for it.
DATA_URL = ""
DATA_HUB: dict[str, tuple[str, str]] = {}


def download(url: str, folder: str = "../data", sha1_hash: str | None = None) -> str:
    """The path of the bundled airfoil file. Nothing is fetched, and nothing is written."""
    if url != "airfoil" and not url.endswith(AIRFOIL_FILE):
        raise ValueError(f"{url!r} is not bundled: download() serves only 'airfoil'")
    return str(airfoil_path())


def get_data_ch11(batch_size: int = 10, n: int = 1500, *, kind: Any = Batches) -> tuple[Any, int]:
    """Shuffled batches of the standardised airfoil data, and the number of features."""
    features, targets = load_airfoil(min(whole_number("n", n), 1503))
    return load_array((features, targets), batch_size, kind=kind), features.shape[1]


def load_array(
    data_arrays: Sequence[Any], batch_size: int, is_train: bool = True, *, kind: Any = Batches
) -> Any:
    """Batches of the arrays in their own dtypes, reshuffled each epoch if `is_train`."""
    order = "shuffle" if is_train else "sequential"
    return kind(*data_arrays, batch_size=batch_size, order=order, dtype=None).as_in_the_book()


def as_batches(data_iter: Iterable[Sequence[Any]], kind: type[Batches]) -> Any:
    """The Batches behind `data_iter`, or a stand-in that runs a reader's own loader."""
    batches = getattr(data_iter, "d2l_batches", data_iter)
    return batches if isinstance(batches, kind) else _Loader(data_iter, kind)


class _Loader:
    """Any loader, with its first pass kept: it tells what the examples are, and is epoch 1."""

    def __init__(self, loader: Iterable[Sequence[Any]], kind: type[Batches]) -> None:
        if isinstance(loader, Iterator):
            raise TypeError("data_iter can be read only once: pass a loader, or a list of batches")
        self._loader, self._kind = loader, kind
        self._first = [[to_numpy(part) for part in batch] for batch in loader]
        arrays = [np.concatenate(parts) for parts in zip(*self._first, strict=True)]
        whole = kind(*arrays, batch_size=1, order="sequential", dtype=None)
        self.arrays, self.in_order = whole.arrays, whole.in_order

    def __iter__(self) -> Iterator[tuple[Any, ...]]:
        epoch, self._first = self._first or self._loader, []
        for batch in epoch:
            yield tuple(self._kind.to_tensor(to_numpy(part)) for part in batch)


class Benchmark:
    """Prints how long its `with` block took.

    It does not wait for queued work, since the book uses it to show that work is queued.
    """

    def __init__(self, description: str = "Done") -> None:
        self.description = description

    def __enter__(self) -> Self:
        self.timer = Timer()
        return self

    def __exit__(self, *args: object) -> None:
        seconds = self.timer.stop()
        print(f"{self.description}: {seconds:.4f} sec")


class Accumulator:
    """Running totals of `n` quantities."""

    def __init__(self, n: int) -> None:
        self.data = [0.0] * n

    def add(self, *args: Any) -> None:
        if len(args) != len(self.data):
            raise ValueError(f"expected {len(self.data)} values to add, got {len(args)}")
        for i, value in enumerate(args):
            self.data[i] += float(to_numpy(value).item())

    def reset(self) -> None:
        self.data = [0.0 for _ in self.data]

    def __getitem__(self, idx: int) -> float:
        return self.data[idx]
