"""One call of `train`: when it records, and when it stops."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from numbers import Real
from typing import Any

from d2l_local.core.arguments import whole_number
from d2l_local.core.evaluation import Evaluator

RECORDS_PER_EPOCH = 10
BLOW_UP = 1000  # a loss this many times the first (or times 1, if that is more) has diverged


class Run:
    def __init__(
        self, history: Any, evaluator: Evaluator, epochs: Any, steps: Any, target: Any, every: Any
    ) -> None:
        self.history, self.evaluator, self.feed = history, evaluator, evaluator.feed
        self.place, self.hooks, self.timer = history.place, self.feed.hooks, self.feed.hooks.timer()
        self.steps = math.inf if steps is None else whole_number("steps", steps)
        self.epochs = math.inf if steps else 1
        self.epochs = self.epochs if epochs is None else whole_number("epochs", epochs)
        self.every = None if every is None else whole_number("record_every", every)
        self.target, self.watched = target, "validation loss" if evaluator.validation else "loss"
        if target is not None and (not isinstance(target, Real) or math.isnan(target)):
            raise TypeError(f"target must be a number, the loss to stop at, not {target!r}")
        if self.feed.loader.once and 1 < self.epochs - self.place.epochs < math.inf:
            raise TypeError("a generator can be read only once: pass a loader, or give steps=")
        if self.feed.loader.endless and steps is None and target is None:
            raise ValueError("the data repeats for ever, so no epoch would end: give steps=")

    @contextmanager
    def resumable(self) -> Iterator[None]:
        """Around the loop. Whenever the history is saved, a run can go on from it."""
        if not self.feed.resume(max(0, self.steps - self.place.steps)):
            self.hooks.warn("This loader cannot return to its place, so its epoch starts again.")
        self.history.status, self.history.mark = "running", self.feed.mark
        try:
            yield
        finally:
            del self.history.mark
            self.feed.mark()
        if self.history.status == "running":
            self.history.status = "finished"

    @contextmanager
    def on_the_clock(self) -> Iterator[None]:
        self.timer.start()
        try:
            yield
        finally:
            self.place.seconds += self.timer.stop() + self.feed.loader.owed
            self.feed.loader.owed = 0

    def is_complete(self) -> bool:
        return self.place.steps >= self.steps or self.place.epochs >= self.epochs

    def goes_on(self) -> bool:
        stopped = self.history.status != "running" or self.hooks.stop_pressed
        return not (stopped or self.is_complete() or self.feed.used_up)

    def _ticks(self) -> float:
        """A count that changes whenever a record may fall due."""
        place, (used, whole) = self.place, self.feed.loader.progress()
        if self.every:
            return place.examples // self.every
        if whole and self.steps >= place.length:
            return (place.epochs * whole + used) * RECORDS_PER_EPOCH // whole
        apart = self.steps / RECORDS_PER_EPOCH  # a run shorter than an epoch gets ten as well
        return place.steps // max(1, int(apart if whole else min(apart, 100)))

    def record_is_due(self) -> bool:
        trained = self.place.examples - self.history.examples[-1]
        return self._ticks() != self.ticks and bool(self.every or trained >= self.evaluator.wait)

    def record(self) -> None:
        """Evaluate, unless this step has been recorded, and judge the result."""
        history, place, self.ticks = self.history, self.place, self._ticks()
        if place.epochs and not any(history.epochs):  # only now is an epoch's length known
            history.epochs[:] = [min(step / place.length, 1.0) for step in history.steps]
        if not history.steps or history.steps[-1] != place.steps:
            brief = bool(history.steps) and self.goes_on() and not self.every
            values = self.evaluator.measure(brief)
            if brief and self.watched == "loss" and self._reaches(values["loss"]):
                values = self.evaluator.measure(brief=False)  # a small sample is not enough
            if not history.steps and not math.isfinite(values["loss"]):
                raise ValueError(
                    f"the loss is {values['loss']} before the first step: look for NaN or "
                    "infinite values in the data and the initial weights"
                )
            used, whole = self.feed.loader.progress()
            history.add(values, (place.epochs * whole + used) / whole if whole else place.epochs)
            loss, first = history.loss[-1], history.loss[0]
            if not math.isfinite(loss) or loss > BLOW_UP * max(abs(first), 1):
                history.status = "diverged"
            self.hooks.recorded(history)
        if not history.diverged and self._reaches(self.watched_loss()):
            history.status = "reached"

    def watched_loss(self) -> float:
        return self.history.curves().get(self.watched, [math.nan])[-1]

    def _reaches(self, loss: float) -> bool:
        return self.target is not None and loss <= self.target
