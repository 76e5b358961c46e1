"""Cut arrays into minibatches."""

import copy
from collections.abc import Iterator, Mapping
from typing import Any, Self

from d2l_local.core.arguments import numbers, whole_number

import numpy as np
from numpy.typing import DTypeLike

ORDERS = ("shuffle", "sequential", "replacement")


class Batches:
    """Minibatches of one or more arrays. Each `for` loop over it is one epoch."""

    sample_size: int | None = None  # if set, `train` takes its loss on only this many examples
    dealt = 0  # examples handed out so far in the current epoch
    resuming = False  # whether the next loop finishes that epoch, or starts another

    def __init__(
        self,
        *arrays: Any,
        batch_size: int,
        order: str = "shuffle",
        seed: int | None = None,
        dtype: DTypeLike | None = np.float32,
        drop_last: bool = False,
        device: Any = None,
    ) -> None:
        """Take arrays, tensors or DataFrames with one row for each example.

        `order` is "shuffle" (a new permutation each epoch), "sequential", or "replacement"
        (independent draws). The orders come from `numpy.random.default_rng(seed)`, or follow
        `set_seed` if there is no seed. An epoch has as many examples as the arrays have rows, so
        its last batch may be short, unless `drop_last` leaves that out.

        Floating-point arrays are cast to `dtype`, unless it is None. Others keep their type.
        The arrays stay on the CPU, and each batch is sent to `device` if there is one.
        """
        self.batch_size = whole_number("batch_size", batch_size)
        if order not in ORDERS:
            raise ValueError(f"order must be one of {ORDERS}, not {order!r}")
        self.order, self.drop_last, self.device = order, bool(drop_last), device
        self.arrays = tuple(numbers(array, dtype) for array in arrays)
        if lone := [array for array in self.arrays if array.ndim == 0]:
            raise TypeError(f"expected an array with one row per example, not {lone[0]}")
        lengths = [len(array) for array in self.arrays]
        if len(set(lengths)) > 1:
            raise ValueError(f"the arrays must be of the same length, but have {lengths} rows")
        if not any(lengths):
            raise ValueError("the data is empty: there are no examples to make batches of")
        self.num_examples = lengths[0]
        if drop_last and self.num_examples < batch_size:
            raise ValueError(f"drop_last leaves no batch of {batch_size} from {lengths[0]} rows")
        if device is not None:  # a device that is not there fails now, and not in mid-run
            self.to_device(self.to_tensor(np.zeros(1, np.float32)), device)
        # A sequential pass draws nothing, so it must not use up one of set_seed's streams.
        self._rng = self.generator(0 if order == "sequential" else seed)

    # An adapter's subclass replaces these three.
    def generator(self, seed: int | None) -> np.random.Generator:
        return np.random.default_rng(seed)

    @staticmethod
    def to_tensor(array: np.ndarray) -> Any:
        return array

    @staticmethod
    def to_device(tensor: Any, device: Any) -> Any:
        raise TypeError("NumPy arrays have no device: use the Batches of a framework's adapter")

    def __len__(self) -> int:
        full, rest = divmod(self.num_examples, self.batch_size)
        return full + (rest > 0 and not self.drop_last)

    def __iter__(self) -> Iterator[tuple[Any, ...]]:
        n, first = self.num_examples, self.dealt if self.resuming else 0
        self._epoch_start, self.resuming = self._rng.bit_generator.state, False
        if self.order == "shuffle":
            epoch = self._rng.permutation(n)
        elif self.order == "replacement":
            epoch = self._rng.integers(n, size=n)
        else:
            epoch = np.arange(n)
        for start in range(first, n, self.batch_size):
            if self.ends_at(start):
                break
            rows = epoch[start : start + self.batch_size]
            # take() copies, so a step that changes its batch cannot change the data.
            batch = [self.to_tensor(array.take(rows, axis=0)) for array in self.arrays]
            if self.device is not None:
                batch = [self.to_device(tensor, self.device) for tensor in batch]
            self.dealt = start + len(rows)
            yield tuple(batch)

    def ends_at(self, dealt: int) -> bool:
        """Whether an epoch has no batch left after that many examples."""
        return self.num_examples - dealt < (self.batch_size if self.drop_last else 1)

    def state_dict(self) -> dict[str, Any]:
        """Where the order has got to, in plain values. The data is not included."""
        inside = self.dealt > 0 and not self.ends_at(self.dealt)
        rng = self._epoch_start if inside else self._rng.bit_generator.state
        place = {"generator": copy.deepcopy(rng), "dealt": self.dealt if inside else 0}
        return {"examples": self.num_examples, "order": self.order, **place}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next `for` loop go on from `state`: it gives the rest of that epoch."""
        if not isinstance(state, Mapping) or set(state) != set(self.state_dict()):
            raise ValueError("this is not the state of Batches: pass what state_dict() returned")
        if (state["examples"], state["order"]) != (self.num_examples, self.order):
            raise ValueError(f"the state is for {state['examples']} examples ({state['order']})")
        self._rng.bit_generator.state = self._epoch_start = state["generator"]
        self.dealt, self.resuming = state["dealt"], True

    def in_order(self, batch_size: int, at_most: int | None = None) -> Self:
        """A copy that gives the examples in sequence, or a fixed sample of `at_most` of them."""
        other = copy.copy(self)
        other.batch_size = whole_number("batch_size", batch_size)
        other.order, other.drop_last, other._rng = "sequential", False, np.random.default_rng(0)
        other.dealt, other.resuming = 0, False
        if at_most is not None and at_most < self.num_examples:
            rows = other._rng.choice(self.num_examples, at_most, replace=False)
            other.arrays, other.num_examples = tuple(a[rows] for a in self.arrays), at_most
        return other

    def __repr__(self) -> str:
        about = f"{self.num_examples} examples, batch_size={self.batch_size}, order={self.order!r}"
        return f"Batches({about}{', drop_last=True' if self.drop_last else ''})"
