"""Read someone else's loader for `train`: a sample that stands for it, and its own state."""

import math
import time
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice
from typing import Any

from d2l_local.core import loaders
from d2l_local.core.arguments import arguments, copy_of, size_of
from d2l_local.core.history import Place
from d2l_local.seeding import Batches

import numpy as np

SAMPLE = 32  # batches that stand for a loader's data
SURVEY = 1000  # batches that are read to choose them, if the length is unknown
LARGE = 32_000_000  # numbers: beyond this many, fewer batches are held
PARTS = ("dataset", "sampler", "batch_sampler")  # of a loader

_unused: list[Any] = [None, ()]  # the latest generator, and batches that it cannot take back


class Loader(loaders.Loader):
    """An adapter's subclass knows more about its framework's own loaders."""

    def __init__(self, name: str, data: Any) -> None:
        parts = data if isinstance(data, tuple | list) else ()
        bare = bool(parts) and all(hasattr(part, "shape") for part in parts)
        pair = bare and (isinstance(parts, tuple) or len(parts[0].shape) != len(parts[-1].shape))
        other = isinstance(data, str | Mapping) or not isinstance(data, Iterable)
        if pair or other or hasattr(data, "shape"):
            raise TypeError(
                f"{name} must give batches, as a data loader or Batches(X, y, batch_size=...) "
                f"does, and a {type(data).__name__}{' of whole arrays' if pair else ''} does not"
            )
        super().__init__(name, data)
        self.once |= isinstance(getattr(data, "iterable", None), Iterator)  # under a progress bar
        self.kept = Sample()
        self.begun: Iterator[Any] | None = None
        self.early = deque(_unused[1] if _unused[0] is data else ())  # batches, and their seconds

    def survey(self) -> Iterable[Any]:
        """A pass over the data or, better, over just a few batches from all through it."""
        if isinstance(self.data, Sequence):
            return [self.data[i] for i in spread(len(self.data))]
        return self.data

    def prepare(self, place: Place, steps_left: float, evaluating: Any) -> None:
        # A sampler that shuffles by the epoch's number has to be told. It may be ahead of us.
        parts: list[Any] = [self.data, *(getattr(self.data, name, None) for name in PARTS)]
        parts = [*parts, getattr(parts[-1], "sampler", None)]
        parts = [part for part in parts if hasattr(part, "set_epoch")]
        self.samplers = [(part, getattr(part, "epoch", 0)) for part in parts]
        self.place, self.first_epoch = place, place.epochs
        with evaluating():
            survey = self.survey()
            state = self.state(None) if survey is self.data else {}
            if not self.once and (self.length is not None or state):
                for batch in islice(survey, self.length or SURVEY):
                    self.kept.offer(batch)
                self.restore(state)
                return
        # A stream may not come again, so what is read of it now is held for the first steps.
        stream, held = self.begin(), 0
        for i in range(int(min(SAMPLE, steps_left)) if self.once else SURVEY):
            if i == len(self.early):
                start, batch = time.perf_counter(), next(stream, None)
                if batch is None:
                    break
                self.early.append((copy_of(batch), time.perf_counter() - start))
            self.kept.offer(self.early[i][0])
            if (held := held + _numbers_in(self.early[i][0])) > LARGE:
                break

    def sample(self, at_most: int | None) -> Iterable[Any]:
        if self.kept:
            self.size = max(self.length or 0, self.kept.seen) * size_of(self.kept[0])
        return self.kept

    def whole(self, training: loaders.Loader) -> Iterable[Any]:
        """A loader with a state has one pass at a time, and a second would end the epoch."""
        single = hasattr(self.data, "state_dict") or getattr(self.data, "persistent_workers", False)
        return training.sample(None) if single and self.data is training.data else self.data

    def begin(self) -> Iterator[Any]:
        """The next epoch, which waits for `open`."""
        if self.begun is None:
            for part, own in self.samplers:
                part.set_epoch(self.place.epochs + max(0, own - self.first_epoch))
            self.begun = iter(self.data)
        return self.begun

    def open(self) -> Iterator[Any]:
        epoch, self.begun, used = self.begin(), None, len(self.early)
        while self.early:
            batch, seconds = self.early.popleft()
            self.owed += seconds
            yield batch
        for i, batch in enumerate(epoch, used):
            if (
                self.once or self.length is None
            ) and i == self.kept.seen > 0:  # beyond what was surveyed
                self.kept.offer(batch)
            yield batch

    def state(self, ahead: list[Any] | None) -> dict[str, Any]:
        if self.once:
            _unused[:] = self.data, [*((batch, 0) for batch in ahead or ()), *self.early]
        able = hasattr(self.data, "state_dict") and not ahead
        return {"loader": self.data.state_dict()} if able else {}

    def restore(self, state: Mapping[str, Any]) -> bool:
        """Make the next epoch go on from `state`, if the loader can."""
        if able := "loader" in state and hasattr(self.data, "load_state_dict"):
            self.data.load_state_dict(state["loader"])
        return able

    def resume(self) -> tuple[int, Iterator[Any] | None]:
        place, same = self.place, self.length in (None, self.place.length)
        if same and place.rows and isinstance(self.data, Sequence):
            return place.rows, islice(self.data, place.batch, None)
        if same and self.restore(place.order) and place.rows:
            self.begin()
            return place.rows, self.open()
        return place.rows if self.once else 0, None


def spread(count: int) -> list[int]:
    """All of a few places, or else one at random from each of SAMPLE equal stretches."""
    if count <= 2 * SAMPLE:
        return list(range(count))
    edges = np.arange(SAMPLE + 1) * count // SAMPLE
    return np.random.default_rng(0).integers(edges[:-1], edges[1:]).tolist()


def _numbers_in(batch: Any) -> int:
    if isinstance(batch, tuple | list | Mapping):
        return sum(map(_numbers_in, batch.values() if isinstance(batch, Mapping) else batch))
    return math.prod(side or 1 for side in getattr(batch, "shape", ()))


class Sample(list[Any]):
    """Copies of SAMPLE batches, or up to twice that: one at random from each equal stretch."""

    def __init__(self) -> None:
        self.seen, self.stretch, self.rng = 0, 1, np.random.default_rng(0)

    def offer(self, batch: Any) -> None:
        parts = arguments(batch)
        if len(parts) == 2 and getattr(parts[1], "shape", None) == ():  # one label
            raise TypeError("the data gives single examples, not batches: batch it first")
        if (into := self.seen % self.stretch) == 0:
            if len(self) == 2 * SAMPLE or (len(self) in (16, 32) and _numbers_in(self) > LARGE):
                self[:] = [self[i + self.rng.integers(2)] for i in range(0, len(self), 2)]
                self.stretch *= 2
            self.append(copy_of(batch))
        elif self.rng.integers(into + 1) == 0:
            self[-1] = copy_of(batch)
        self.seen += 1


class SlowBatches(Sequence[Any]):
    """A sequence of batches of NumPy arrays, each of which takes `delay` seconds to fetch."""

    def __init__(self, *arrays: Any, batch_size: int, delay: float) -> None:
        if not delay >= 0:
            raise ValueError(f"delay must be a number of seconds, 0 or more, not {delay}")
        self.batches = list(Batches(*arrays, batch_size=batch_size, order="sequential"))
        self.delay = delay

    def __len__(self) -> int:
        return len(self.batches)

    def __getitem__(self, index: Any) -> Any:
        batch = self.batches[index]
        time.sleep(self.delay)
        return batch
