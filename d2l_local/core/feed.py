"""Deal a loader's batches to the loop. The Feed alone moves the place in the data."""

from collections.abc import Iterator
from itertools import islice
from typing import Any

from d2l_local.core.arguments import arguments, size_of
from d2l_local.core.history import Place
from d2l_local.core.hooks import Hooks


class Feed:
    def __init__(self, batches: Any, place: Place, hooks: Hooks) -> None:
        self.loader, self.place, self.hooks = hooks.loader("batches", batches), place, hooks
        self.epoch: Iterator[Any] | None = None  # the one that is being read
        self.ahead: list[Any] = []  # a batch that has been read, until its step is counted
        self.used_up, self.just_begun = False, True

    def resume(self, steps_left: float) -> bool:
        """Go to the place. If the loader cannot, start its epoch again, and return False."""
        place, loader, used = self.place, self.loader, self.place.rows
        self.hooks.set_random_state(place.random)
        loader.prepare(place, steps_left, self.hooks.evaluating)
        place.rows, self.epoch = loader.resume()
        if self.epoch is not None:  # opening it may have drawn random numbers
            self.hooks.set_random_state(place.random)
        place.batch = place.batch if place.rows else 0
        place.length = loader.length or (None if loader.once else place.length)
        return bool(place.rows or not used)

    def rest_of_epoch(self) -> Iterator[tuple[Any, ...]]:
        """Each batch that is left, as a step's arguments. Call `count` after each step."""
        if self.epoch is None:
            self.epoch = self.loader.open()
        while self._read():
            self.hooks.before_step(self.place.steps)
            yield arguments(self.ahead[0])
        self.epoch = None

    def _read(self) -> bool:
        if not self.ahead and self.epoch is not None:
            self.ahead.extend(islice(self.epoch, 1))
        return bool(self.ahead)

    def count(self) -> None:
        place, size = self.place, size_of(self.ahead.pop())
        place.steps, place.examples = place.steps + 1, place.examples + size
        place.batch, place.rows = place.batch + 1, place.rows + size

    def end_epoch(self) -> bool:
        """If the epoch has no batch left, move on to the next and return True."""
        place, (used, whole) = self.place, self.loader.progress()
        if self.epoch is not None and (used != whole or self._read()):
            return False
        if not used and self.just_begun:  # its state may have been the very end of an epoch
            self.just_begun = False
            return False
        if not used:
            raise ValueError(f"the data is empty in epoch {place.epochs + 1}: can it be reread?")
        place.length, place.epochs = self.loader.length or place.batch, place.epochs + 1
        place.batch = place.rows = 0
        self.epoch, self.used_up, self.just_begun = None, self.loader.once, False
        return True

    def mark(self) -> None:
        """Complete the place, so that a run can be resumed from it."""
        self.place.random = self.hooks.random_state()
        self.place.order = self.loader.state(None if self.epoch is None else self.ahead)
