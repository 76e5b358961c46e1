"""Average a loss and metrics over batches."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

from d2l_local.core.arguments import arguments, copy_of, size_of, to_numpy
from d2l_local.core.feed import Feed
from d2l_local.core.loaders import BatchesLoader

import numpy as np

PADDING = -100  # the label of a token that does not count
MOST, SMALL, FEWEST = 10_000, 2048, 512  # examples in a sample of Batches


class Count(float):
    """A total over a batch. Taken for a mean, it would be wrong by the size of the batch."""


def means(
    functions: Mapping[str, Callable[..., Any]], batches: Iterable[Any]
) -> tuple[dict[str, float], int]:
    """The mean of each function, and the number of examples.

    A batch's mean counts once for each label that is not padding or, without labels, for each
    example. Only the whole pass shows which part holds labels, so each that may has its own sums.
    """
    sums: dict[Any, np.ndarray] = defaultdict(lambda: np.zeros(2))  # a total, and its weight
    examples, could_be_labels, cannot_be = 0, set[Any](), set[Any]()
    for batch in batches:
        parts = batch if isinstance(batch, Mapping) else dict(enumerate(arguments(batch)[1:]))
        real = {key: mask for key in parts if (mask := _unpadded(parts[key])) is not None}
        is_y = {"labels", 0} if len(parts) == 1 else {"labels"}
        could_be_labels |= {key for key, mask in real.items() if key in is_y or not mask.all()}
        cannot_be |= parts.keys() - real.keys()
        examples += (size := size_of(batch))
        for name, fn in functions.items():
            values = _values(name, fn(*arguments(copy_of(batch))), batch)
            for key, mask in [(None, np.ones(size, bool)), *real.items()]:
                sums[key, name] += _total(values, mask)
    labels = max(could_be_labels - cannot_be, default=None)
    if not all(sums[labels, name][1] for name in functions):
        raise ValueError("the data is empty: there are no examples to evaluate the loss on")
    return {name: float(np.divide(*sums[labels, name])) for name in functions}, examples


def _total(values: np.ndarray, real: np.ndarray) -> tuple[float, int]:
    """The sum of a batch's losses, and how many of them count."""
    if values.size == 1:  # a mean, which is NaN if all is padding
        return (float(values[0]) * real.sum(), real.sum()) if real.any() else (0, 0)
    if values.size == real[..., 1:].size and not values[~real[..., 1:].ravel()].any():
        real = real[..., 1:]  # a language model's loss, which predicts each label but the first
    kept = values[real.ravel()] if values.size == real.size else values
    return kept.sum(dtype=float), kept.size


def _unpadded(part: Any) -> np.ndarray | None:
    """If this part of a batch could be classes or tokens, which of them are not padding."""
    dense = all(getattr(part, "shape", [None])) and "sparse" not in str(getattr(part, "layout", ""))
    if not dense or (x := to_numpy(part)).dtype.kind not in ("iuf" if x.ndim > 1 else "iu"):
        return None
    return x != PADDING if x.ndim and (x == x.round()).all() and all(x[x < 0] == PADDING) else None


def _values(name: str, result: Any, batch: Any) -> np.ndarray:
    if result is None:
        raise TypeError(f"the {name} function returned None: it must return the {name}")
    if isinstance(result, Count):
        raise TypeError(f"the {name} function returned a count: divide it by len(y)")
    values, size = to_numpy(result), size_of(batch)
    if values.dtype.kind not in "biuf" and values.dtype.name != "bfloat16":
        raise TypeError(f"the {name} function must return numbers, not {result!r:.80}")
    one_target_each = tuple(getattr(arguments(batch)[-1], "shape", ())) in ((size,), (size, 1))
    if size > 1 and values.shape == (size, size) and one_target_each:  # a column minus a row
        raise ValueError(
            f"the {name} of a batch of {size} has shape {values.shape}, not one value per "
            "example or their mean. Do predictions and targets have the same shape?"
        )
    return values.ravel()


class Evaluator:
    """All that one record of a run measures."""

    def __init__(
        self, loss: Any, metrics: Any, validation: Any, eval_batches: Any, feed: Feed, steps: Any
    ) -> None:
        if not isinstance(metrics, Mapping | None):
            raise TypeError('metrics must be a dict of names and functions: {"accuracy": fn}')
        if "loss" in (metrics or {}):
            raise ValueError('the loss is always recorded: give the metric "loss" another name')
        self.feed, self.functions = feed, {}
        for name, fn in {"loss": loss, **(metrics or {})}.items():
            if not callable(fn):
                raise TypeError(f"{name} must be a function of (X, y), not {type(fn).__name__}")
            self.functions[name] = partial(feed.hooks.evaluate, fn)
        self.validation = self._loader("validation", validation)
        self.training = self._loader("eval_batches", eval_batches)
        self.most = MOST if self.validation or steps else None
        self.fewer, self.wait = FEWEST if self.validation else SMALL, 0

    def _loader(self, name: str, data: Any) -> Any:
        loader = None if data is None else self.feed.hooks.loader(name, data)
        if loader and loader.once:
            raise TypeError(f"{name} can be read only once: pass a loader, or a list of batches")
        if loader and loader.endless:
            raise ValueError(f"{name} repeats for ever: leave out repeat(), or add take(n)")
        return loader

    def measure(self, brief: bool) -> dict[str, float]:
        """The loss, and each metric as "training accuracy", "validation accuracy" and so on.

        It sets `wait`: the examples to train on, so that the next record adds about a third.
        The lone curve of a small data set is cheap, and does not wait.
        """
        own, held_out, extra = self.feed.loader, dict[str, float](), 0
        at_most = self.fewer if brief else self.most
        with self.feed.hooks.evaluating():
            batches = self.training.whole(own) if self.training else own.sample(at_most)
            training, examples = means(self.functions, batches)
            if self.validation:
                held_out, extra = means(self.functions, self.validation.whole(own))
        if self.validation or max(examples, 0 if self.training else own.size) > SMALL:
            smaller = isinstance(own, BatchesLoader) and not (self.training or brief)
            examples = min(examples, self.fewer) if smaller else examples
            self.wait = 3 * (examples + extra)
        values = {"loss": training.pop("loss")}
        values |= {f"training {name}": value for name, value in training.items()}
        return values | {f"validation {name}": value for name, value in held_out.items()}
