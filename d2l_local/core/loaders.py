"""What the loop asks of a loader. Those that know other people's loaders are handed in."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

from d2l_local.core.history import Place


class Loader:
    """Any iterable. It is measured whole, and has no way back into an epoch."""

    endless, size, owed = False, 0, 0.0  # size is in examples; owed is time that the clock missed

    def __init__(self, name: str, data: Any) -> None:
        self.data, self.once, self.length = data, isinstance(data, Iterator), None
        with suppress(TypeError, NotImplementedError):
            self.length = len(data)

    def prepare(self, place: Place, steps_left: float, evaluating: Any) -> None:
        self.place = place

    def sample(self, at_most: int | None) -> Iterable[Any]:
        """Batches that stand for all of the data."""
        return self.data

    def whole(self, training: "Loader") -> Iterable[Any]:
        return self.data  # for evaluation, perhaps in the middle of an epoch of `training`

    def open(self) -> Iterator[Any]:
        return iter(self.data)

    def progress(self) -> tuple[int, int | None]:
        """How much of this epoch has been used, and of how much, if that is known."""
        return self.place.batch, self.place.length

    def state(self, ahead: list[Any] | None) -> dict[str, Any]:
        """Where the loader is. `ahead` is None between epochs, or else what is read but unused."""
        return {}

    def resume(self) -> tuple[int, Iterator[Any] | None]:
        """Go back to the place: the examples of the epoch that stay used, and perhaps its rest."""
        return 0, None


class BatchesLoader(Loader):
    """Batches count in examples, so a run can go on at another batch size."""

    def sample(self, at_most: int | None) -> Iterable[Any]:
        batches = self.data  # made up as in training, since a loss may depend on the batch
        self.size, size = batches.num_examples, batches.batch_size
        other = batches.in_order(size, batches.sample_size or (at_most and max(at_most, size)))
        other.order = batches.order.replace("replacement", "shuffle")
        other.drop_last = batches.drop_last and other.num_examples >= size
        return other

    def whole(self, training: Loader) -> Iterable[Any]:
        return self.data.in_order(self.data.batch_size)

    def open(self) -> Iterator[Any]:
        self.start = self.data.state_dict()
        return iter(self.data)

    def progress(self) -> tuple[int, int | None]:
        short = (self.data.num_examples - self.place.rows) % self.data.batch_size
        return self.place.rows, self.data.num_examples - (short if self.data.drop_last else 0)

    def state(self, ahead: list[Any] | None) -> dict[str, Any]:
        return self.data.state_dict() if ahead is None else self.start | {"dealt": self.place.rows}

    def resume(self) -> tuple[int, Iterator[Any] | None]:
        with suppress(ValueError):  # the state is of other data
            self.data.load_state_dict(self.place.order)
        self.data.dealt = self.data.dealt if self.data.resuming else 0
        return self.data.dealt, None
