"""Randomness that is the same in every framework, because it comes from NumPy."""

import random
from collections.abc import Callable
from typing import Any

from d2l_local.core import batches
from d2l_local.core.arguments import whole_number

import numpy as np

# One stream per purpose, so that drawing weights never changes a batch order.
_streams = {"order": np.random.SeedSequence(), "weights": np.random.SeedSequence()}


def set_seed(seed: int, *, seeder: Callable[[int], Any] = int) -> None:
    """Seed batch orders, initial weights, and Python's, NumPy's and the framework's generators."""
    seed = whole_number("seed", seed, least=0)
    np.random.seed(seed)
    random.seed(seed)
    seeder(seed)
    _streams["order"], _streams["weights"] = np.random.SeedSequence(seed).spawn(2)


def generator(purpose: str, seed: int | None) -> np.random.Generator:
    """`default_rng(seed)`, or without a seed the next generator that `set_seed` decided."""
    if seed is None:
        return np.random.default_rng(_streams[purpose].spawn(1)[0])
    return np.random.default_rng(whole_number("seed", seed, least=0))


def initial_weights(
    shape: int | tuple[int, ...], std: float = 0.01, seed: int | None = None
) -> np.ndarray:
    """Normal float32 weights with mean 0, as a NumPy array for any framework to copy."""
    return generator("weights", seed).normal(0, std, shape).astype(np.float32)


class Batches(batches.Batches):
    """Minibatches of NumPy arrays, whose order follows `set_seed`."""

    def generator(self, seed: int | None) -> np.random.Generator:
        return generator("order", seed)

    def as_in_the_book(self) -> Any:
        return self
