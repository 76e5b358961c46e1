"""Timings that can be believed: warmed up, repeated, and given with their uncertainty."""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from d2l_local.core.arguments import whole_number
from d2l_local.core.timer import Timer
from d2l_local.display.tables import Table, Tabular, format_seconds

import numpy as np

WIDE_SPREAD = 0.25  # a spread above this share of the median is flagged
SAMPLES_WANTED = 30  # quick functions are called in blocks, to give about this many samples


@dataclass(frozen=True, repr=False)
class Measurement(Tabular):
    """Seconds per call, one value for each timed block of `calls` calls."""

    times: Sequence[float]
    calls: int

    @property
    def median(self) -> float:
        return float(np.median(self.times))

    @property
    def quartiles(self) -> tuple[float, float]:
        low, high = np.percentile(self.times, [25, 75])
        return float(low), float(high)

    @property
    def spread(self) -> float:
        """The interquartile range as a share of the median."""
        low, high = self.quartiles
        return (high - low) / self.median if self.median else 0.0

    def row(self) -> dict[str, str]:
        """The median and spread as text, for a row of a Table."""
        flag = " (wide)" if self.spread > WIDE_SPREAD else ""
        return {"median": format_seconds(self.median), "spread": f"{self.spread:.0%}{flag}"}

    def table(self) -> Table:
        return Table([{**self.row(), "samples": len(self.times), "calls each": self.calls}])


@dataclass(frozen=True)
class Ratio:
    """A candidate's time divided by the baseline's, with its confidence interval."""

    value: float
    low: float
    high: float

    @classmethod
    def of(cls, ours: Any, theirs: Any, confidence: float) -> Self:
        """From each round's two times.

        A median cannot see a cost that falls on a few rounds. So if the ratio of the total times
        lies on the other side of 1, the interval is stretched to it, and there is no verdict. The
        exception is a small shift that comes from the slowest round or two: the machine's stalls.
        """
        paired, total = np.divide(ours, theirs), float(np.sum(ours) / np.sum(theirs))
        low, high = median_interval(paired, confidence)
        kept = len(paired) - max(len(paired) // 20, min(2, len(paired) // 6))
        calm = float(np.sort(ours)[:kept].sum() / np.sort(theirs)[:kept].sum())
        mean = calm if 1 / 1.5 < total / np.median(paired) < 1.5 else total
        if high < 1 <= mean or mean <= 1 < low:
            low, high = min(low, mean, total), max(high, mean, total)
        return cls(float(np.median(paired)), low, high)

    @property
    def verdict(self) -> str:
        if self.low > 1:
            return "slower"
        return "faster" if self.high < 1 else "not distinguishable"


@dataclass(frozen=True, repr=False)
class Comparison(Tabular):
    """Each candidate's Measurement, and the Ratio to the baseline of all the others."""

    measurements: dict[str, Measurement]
    ratios: dict[str, Ratio]
    baseline: str
    confidence: float

    def table(self) -> Table:
        rows = []
        for name, measurement in self.measurements.items():
            ratio = self.ratios.get(name)
            interval = ratio and f"{ratio.low:.3g} to {ratio.high:.3g}"
            rows.append(
                {
                    "candidate": name,
                    **measurement.row(),
                    "time / baseline": ratio.value if ratio else 1.0,
                    f"{self.confidence * 100:g}% interval": interval,
                    "verdict": ratio.verdict if ratio else "baseline",
                }
            )
        return Table(rows, {"time / baseline": ".3g"})


def benchmark(
    fn: Callable[[], Any],
    budget: float = 0.5,
    *,
    warmup: int = 1,
    min_repeats: int = 5,
    timer: type[Timer] = Timer,
) -> Measurement:
    """Time `fn()`: `warmup` discarded calls, then repeats for about `budget` seconds.

    A slow function overruns the budget to give `min_repeats` samples.
    """
    return _sample({"fn": fn}, budget, warmup, min_repeats, timer())["fn"]


def compare(
    candidates: Mapping[str, Callable[[], Any]],
    budget: float = 1.0,
    *,
    baseline: str | None = None,
    confidence: float = 0.95,
    warmup: int = 1,
    min_repeats: int = 6,
    timer: type[Timer] = Timer,
) -> Comparison:
    """Time named functions against `baseline` (the first by default), in `budget` seconds.

    Each round times every candidate once, in a new random order, so that a machine that
    drifts affects all alike. A ratio is the median of the rounds' ratios. Its interval holds
    for that one pair, and assumes only that rounds are independent. There is a verdict only if
    the total times agree with it.
    """
    if not isinstance(candidates, Mapping) or len(candidates) < 2:
        raise ValueError("compare needs a dict of two or more functions, keyed by name")
    baseline = next(iter(candidates)) if baseline is None else baseline
    if baseline not in candidates:
        raise ValueError(f"baseline {baseline!r} is not one of {list(candidates)}")
    rounds = max(whole_number("min_repeats", min_repeats), fewest_samples(confidence))
    measurements = _sample(candidates, budget, warmup, rounds, timer())
    base, others = measurements[baseline].times, [name for name in candidates if name != baseline]
    ratios = {name: Ratio.of(measurements[name].times, base, confidence) for name in others}
    return Comparison(measurements, ratios, baseline, confidence)


def _sample(
    candidates: Mapping[str, Any], budget: float, warmup: int, min_repeats: int, timer: Timer
) -> dict[str, Measurement]:
    """Warm every candidate up, then time them in shuffled rounds until the budget is spent."""
    check_budget(budget, warmup)
    for fn in candidates.values():
        if not callable(fn):
            raise TypeError(f"expected a function, got a {type(fn).__name__}: write `lambda: ...`")
        time_block(fn, warmup, timer)
    timer.times.clear()

    share = budget / len(candidates)
    calls = {name: block_size(fn, share, timer)[0] for name, fn in candidates.items()}
    times: dict[str, list[float]] = {name: [] for name in candidates}
    names, rng, rounds = list(candidates), np.random.default_rng(), 0
    while rounds < whole_number("min_repeats", min_repeats) or timer.sum() < budget:
        rng.shuffle(names)
        for name in names:
            times[name].append(time_block(candidates[name], calls[name], timer) / calls[name])
        rounds += 1
    return {name: Measurement(times[name], calls[name]) for name in candidates}


def check_budget(budget: float, warmup: int) -> None:
    if not 0 < budget < math.inf:
        raise ValueError(f"budget must be a positive number of seconds, not {budget}")
    whole_number("warmup", warmup, least=0)


def time_block(fn: Callable[[], Any], calls: int, timer: Timer) -> float:
    with timer:
        for _ in range(calls):
            fn()
    return timer.times[-1]


def block_size(fn: Callable[[], Any], budget: float, timer: Timer) -> tuple[int, float]:
    """How many calls make one sample of the budget, and the seconds that a call just took."""
    calls, seconds = 1, budget / SAMPLES_WANTED
    while (taken := time_block(fn, calls, timer)) < seconds / 4:
        calls *= 4
    return max(1, round(calls * seconds / taken)), taken / calls


def fewest_samples(confidence: float) -> int:
    """The smallest n whose least and greatest values enclose the median more surely than that."""
    if not 0 < confidence < 1:
        raise ValueError(f"confidence must lie between 0 and 1, not {confidence}")
    return math.floor(2 - math.log2(1 - confidence))


def median_interval(values: np.ndarray, confidence: float) -> tuple[float, float]:
    """The sign test's interval for a median. It is NaN with fewer than `fewest_samples` values."""
    n, ordered = len(values), np.sort(values)
    tails = itertools.accumulate(math.comb(n, below) / 2**n for below in range(n // 2))
    rank = sum(tail < (1 - confidence) / 2 for tail in tails)
    return (float(ordered[rank - 1]), float(ordered[-rank])) if rank else (math.nan, math.nan)
