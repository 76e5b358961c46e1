"""The record of a training run."""

import copy
import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields
from typing import Any


@dataclass
class Place:
    """Where a run has got to, which may be past its last record, and what it needs to go on."""

    steps: int = 0
    examples: int = 0
    seconds: float = 0.0
    epochs: int = 0  # finished ones
    batch: int = 0  # batches used of the current epoch
    rows: int = 0  # and the examples in them
    length: int | None = None  # of an epoch in batches, once that is known
    order: dict[str, Any] = field(default_factory=dict, repr=False)  # the loader's own state
    random: dict[str, Any] = field(default_factory=dict, repr=False)  # the generators' states


@dataclass
class History:
    """The loss at each evaluation, and how much training had been done by then.

    Every list has one entry per evaluation, starting before the first step. `metrics` holds
    further lists, such as "validation loss". `status` is "running", "finished", "reached" (the
    target), "diverged", "interrupted" or "failed".
    """

    loss: list[float] = field(default_factory=list)
    steps: list[int] = field(default_factory=list)
    examples: list[int] = field(default_factory=list)
    epochs: list[float] = field(default_factory=list)
    seconds: list[float] = field(default_factory=list)
    status: str = "running"
    metrics: dict[str, list[float]] = field(default_factory=dict)
    place: Place = field(default_factory=Place, compare=False)

    def __post_init__(self) -> None:
        known = self.steps and self.examples and self.epochs and self.seconds
        if known and self.place == Place():  # only the lists were given
            epochs = math.ceil(self.epochs[-1])
            self.place = Place(self.steps[-1], self.examples[-1], self.seconds[-1], epochs)

    def __getstate__(self) -> dict[str, Any]:
        """What is saved. During a run, `mark` first brings the place up to date."""
        state = dict(vars(self))
        state.pop("mark", lambda: None)()
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({"metrics": {}, "place": Place()} | state)  # format 1 had neither
        self.__post_init__()

    @property
    def diverged(self) -> bool:
        return self.status == "diverged"

    @property
    def interrupted(self) -> bool:
        return self.status == "interrupted"

    def add(self, values: Mapping[str, float], epochs: float) -> None:
        """Record a "loss" and metrics at the current place. A metric's gaps are NaN."""
        count, place = len(self.steps), self.place
        for name in values:
            if name != "loss":
                self.metrics.setdefault(name, [math.nan] * count)
        for name, curve in self.curves().items():
            curve[count:] = [values.get(name, math.nan)]  # over whatever an interrupt left there
        self.examples[count:], self.seconds[count:] = [place.examples], [place.seconds]
        self.epochs[count:] = [float(max([epochs, *self.epochs[-1:]]))]  # one may start again
        self.steps.append(place.steps)

    def curves(self) -> dict[str, list[float]]:
        """The loss and the metrics, by name."""
        return {"loss": self.loss, **self.metrics}

    def state_dict(self) -> dict[str, Any]:
        """A copy of everything, in lists, dicts, numbers and text."""
        return asdict(copy.copy(self))  # copying calls __getstate__

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Become the history that `state` came from, ready for `train(..., history=)`."""
        if not isinstance(state, Mapping) or set(state) != {each.name for each in fields(self)}:
            raise ValueError("this is not a History's state: pass what its state_dict() returned")
        state = copy.deepcopy(dict(state))
        place = {each.name: state["place"][each.name] for each in fields(Place)}
        vars(self).update(state, place=Place(**place))
