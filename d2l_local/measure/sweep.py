"""Time a step at several batch sizes, in shuffled rounds."""

import gc
import itertools
import os
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

from d2l_local.core.arguments import whole_number
from d2l_local.core.timer import Timer
from d2l_local.display.interrupts import end_cell
from d2l_local.display.live import status_line
from d2l_local.display.style import new_axes
from d2l_local.display.tables import Table, Tabular, file_format
from d2l_local.measure.benchmark import (
    Ratio,
    block_size,
    check_budget,
    fewest_samples,
    median_interval,
    time_block,
)
from d2l_local.measure.machine import describe_machine

import numpy as np
from matplotlib.axes import Axes

Step = Callable[[], object]
# How the frameworks say it, in the name or the text of an error.
OUT_OF_MEMORY = (
    "memoryerror|out of memory|resourceexhausted|can't allocate memory|not enough memory|bad_alloc"
    "|failed to allocate|trying to allocate is larger than"  # MXNet stops at 2**31 elements
)


@dataclass(repr=False)
class Sweep(Tabular):
    """`times[b]` holds the seconds that a step took at batch size b, one value for each round.

    `status` is "running", "finished", "interrupted" or "failed".
    """

    times: dict[int, list[float]]
    chosen_baseline: int | None
    confidence: float
    examples: int | None
    machine: dict[str, object]
    last_batches: dict[int, float] = field(default_factory=dict)
    out_of_memory: list[int] = field(default_factory=list)
    status: str = "running"

    @property
    def sizes(self) -> list[int]:
        """The batch sizes that did not run out of memory."""
        return [size for size in self.times if size not in self.out_of_memory]

    @property
    def baseline(self) -> int | None:
        """The size asked for or, failing that, the first that fits."""
        fits = self.chosen_baseline in self.sizes
        return self.chosen_baseline if fits else next(iter(self.sizes), None)

    def select(self, sizes: Iterable[int], baseline: int | None = None) -> "Sweep":
        """Some of the sizes, compared with `baseline` or else with the first of them."""
        sizes = list(sizes)
        if not sizes or not set(sizes) <= set(self.times) or baseline not in (None, *sizes):
            raise ValueError(f"choose sizes from {list(self.times)}, and a baseline among them")
        return replace(self, times={b: self.times[b] for b in sizes}, chosen_baseline=baseline)

    def step_seconds(self, size: int) -> float:
        """The median time of a step."""
        return float(np.median(self._times(size)))

    def throughput(self, size: int) -> tuple[float, float, float]:
        """Examples per second: the median, and its interval (NaN with too few rounds)."""
        low, high = median_interval(size / self._times(size), self.confidence)
        return size / self.step_seconds(size), low, high

    def ratio(self, size: int) -> Ratio:
        """Time per example over the baseline's, paired round by round."""
        ours, base = self._times(size), self.baseline or size
        theirs = np.array(self.times[base][: len(ours)])
        if not len(theirs):
            return Ratio(np.nan, np.nan, np.nan)
        return Ratio.of(ours[: len(theirs)] / size, theirs / base, self.confidence)

    def epoch_seconds(self, size: int) -> float:
        """The full batches of an epoch and its short last one; NaN if that was never timed."""
        if self.examples is None:
            raise ValueError("the time of an epoch needs its size: pass `examples=` to sweep")
        full, rest = divmod(self.examples, size)
        return full * self.step_seconds(size) + (rest and self.last_batches.get(rest, np.nan))

    def rows(self) -> list[dict[str, Any]]:
        """Every result, unrounded. What was not measured is None."""
        rows = []
        for size, times in self.times.items():
            row: dict[str, Any] = {"batch": size, "rounds": len(times)}
            if size in self.out_of_memory or not times:
                row["verdict"] = "out of memory" if size in self.out_of_memory else "not timed"
            else:
                row |= self._results(size)
            rows.append({name: None if x != x else x for name, x in row.items()})  # NaN
        return rows

    def table(self) -> Table:
        def span(row: dict[str, Any], name: str, style: str) -> str | None:
            value, low, high = (row.get(name + end) for end in ("", " low", " high"))
            interval = "" if low is None else f" ({low:{style}} to {high:{style}})"
            return None if value is None else f"{value:{style}}{interval}"

        level, rows = f"({self.confidence * 100:g}% interval)", []
        for row in self.rows():
            style = ",.0f" if row.get("examples/s", 0) >= 100 else ".3g"
            shown = {"batch": row["batch"], f"examples/s {level}": span(row, "examples/s", style)}
            if self.examples:
                shown["epoch (s)"] = span(row, "epoch (s)", ".3g")
            shown["time per example / baseline"] = span(row, "time ratio", ".2f")
            rows.append({**shown, "verdict": row["verdict"]})
        return Table(rows)

    def plot(self, ax: Axes | None = None, **style: Any) -> Axes:
        """Throughput with its interval, one place along the axis for each batch size."""
        ax = ax or new_axes()
        timed = [b for b in self.sizes if self.times[b]]
        rates = [self.throughput(b) if b in timed else (np.nan,) * 3 for b in self.times]
        rate, low, high = np.transpose(rates)
        places = range(len(self.times))
        ax.errorbar(places, rate, (rate - low, high - rate), **{"fmt": "o", "capsize": 3, **style})
        names = [f"{b}\nout of\nmemory" if b in self.out_of_memory else b for b in self.times]
        ax.set_xticks(places, map(str, names))
        ax.set(xlabel="batch size", ylabel="examples per second", xlim=(-0.5, len(places) - 0.5))
        ax.update_datalim([(0, 0)])
        ax.autoscale(axis="y")
        ax.set_ylim(bottom=0)
        ax.yaxis.set_major_formatter("{x:,.10g}")
        return ax

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write `rows` as a CSV file, each with the record of the machine."""
        about = {"confidence": self.confidence, "status": self.status, **self.machine}
        rows = self.rows()
        fullest = max(rows, key=len)
        columns = dict.fromkeys(fullest)
        Table({**columns, **row, **about} for row in rows).save(path)

    def _results(self, size: int) -> dict[str, Any]:
        rate, low, high = self.throughput(size)
        row: dict[str, Any] = {"step (s)": self.step_seconds(size), "examples/s": rate}
        row |= {"examples/s low": low, "examples/s high": high}
        if self.examples:
            epoch, in_full = self.epoch_seconds(size), self.examples // size * size
            row["epoch (s)"] = epoch
            row["epoch (s) low"] = epoch + in_full * (1 / high - 1 / rate)
            row["epoch (s) high"] = epoch + in_full * (1 / low - 1 / rate)
        ratio, verdict = Ratio(1.0, np.nan, np.nan), "baseline"
        if size != self.baseline:
            ratio = self.ratio(size)
            verdict = "too few rounds" if np.isnan(ratio.low) else ratio.verdict
        row |= {"time ratio": ratio.value, "time ratio low": ratio.low}
        return row | {"time ratio high": ratio.high, "verdict": verdict}

    def _times(self, size: int) -> np.ndarray:
        if size in self.out_of_memory:
            raise ValueError(f"batch size {size} ran out of memory, so it has no timing")
        if not self.times.get(size):
            raise ValueError(f"batch size {size} was not timed; the sweep has {list(self.times)}")
        return np.array(self.times[size])


def sweep(
    build_step: Callable[[int], Step],
    batch_sizes: Iterable[int],
    budget: float = 3.0,
    *,
    baseline: int | None = None,
    examples: int | None = None,
    confidence: float = 0.95,
    warmup: int = 1,
    min_repeats: int = 6,
    csv: str | os.PathLike[str] | None = None,
    timer: type[Timer] = Timer,
    about: Any = lambda: ("none", []),
) -> Sweep:
    """Measure the throughput of `build_step(b)()` at each batch size b.

    Building a step and its first `warmup` calls are not timed. Each round then times every
    size once, in a new random order, for `min_repeats` rounds and about `budget` seconds at
    least. Sizes are compared with `baseline`, by default the first. With `examples`, the size
    of a data set, each short last batch is timed too, to project the time of an epoch.

    A size that runs out of memory is recorded as such. In a notebook, Stop returns what has been
    timed, and ends the cell. An error, or Ctrl-C in a script, carries the timings as its `sweep`.
    The file `csv` is rewritten after every round. An earlier file is replaced only by a sweep that
    has finished a round.
    """
    if not callable(build_step) or not isinstance(batch_sizes, Iterable):
        raise TypeError("build_step must be a function of the size, and batch_sizes must be a list")
    sizes = [whole_number("a batch size", size) for size in batch_sizes]
    if not sizes or len(set(sizes)) < len(sizes):
        raise ValueError(f"batch_sizes must hold one size or more, each once, not {sizes}")
    if baseline is not None and baseline not in sizes:
        raise ValueError(f"baseline {baseline!r} is not one of {sizes}")
    if examples is not None:
        whole_number("examples", examples)
    check_budget(budget, warmup)
    least = max(whole_number("min_repeats", min_repeats), fewest_samples(confidence))
    if csv is not None:
        file_format(csv)
        if not os.path.isdir(folder := os.path.dirname(csv) or "."):
            raise FileNotFoundError(f"there is no folder {folder} to write the CSV file in")

    machine = describe_machine(about=about)
    result = Sweep({size: [] for size in sizes}, baseline, confidence, examples, machine)
    run = _Run(result, build_step, warmup, budget / len(sizes), timer())
    try:
        with status_line() as show:
            for done in itertools.count():
                if not result.sizes or (done >= least and run.seconds >= budget):
                    break
                for size in np.random.default_rng().permutation(result.sizes).tolist():
                    show(f"round {done + 1} of at least {least}: batch {size}")
                    run.time(size)
                if csv is not None:
                    result.save(csv)
            run.steps.clear()
            for size in result.sizes if examples else []:
                show(f"the short last batch at batch {size}")
                run.time_last_batch(size)
        result.status = "finished"
    except KeyboardInterrupt as error:
        result.status, vars(error)["sweep"] = "interrupted", result
        end_cell(error, "The sweep was interrupted. The timings so far are kept.")
    except Exception as error:
        result.status, vars(error)["sweep"] = "failed", result
        raise
    finally:
        tried = [size in result.out_of_memory or bool(result.times[size]) for size in sizes]
        if csv is not None and (all(tried) if os.path.exists(csv) else any(tried)):
            result.save(csv)
    return result


class _Run:
    """The steps of one sweep, each with the number of calls that makes one timing."""

    def __init__(
        self, result: Sweep, build: Callable[[int], Step], warmup: int, share: float, timer: Timer
    ) -> None:
        self.result, self.build, self.warmup, self.share = result, build, warmup, share
        self.timer, self.seconds = timer, 0.0
        self.steps: dict[int, tuple[Step, int]] = {}

    def time(self, size: int) -> None:
        with self._surviving_memory(size):
            if size in self.steps:
                step, calls = self.steps[size]
                per_call = time_block(step, calls, self.timer) / calls
            else:
                step = self._warm_step(size)
                calls, per_call = block_size(step, self.share, self.timer)
                self.steps[size] = step, calls
            self.seconds += self.timer.times[-1]
            self.result.times[size].append(per_call)

    def time_last_batch(self, size: int) -> None:
        rest, known = (self.result.examples or 0) % size, self.result.last_batches
        if rest and rest not in known:
            with self._surviving_memory(size):
                known[rest] = block_size(self._warm_step(rest), self.share, self.timer)[1]

    def _warm_step(self, size: int) -> Step:
        step = self.build(size)
        if not callable(step):
            advice = "It must return a function that takes one step: `return lambda: ...`"
            raise TypeError(f"build_step({size}) returned a {type(step).__name__}. {advice}")
        time_block(step, self.warmup, self.timer)
        return step

    @contextmanager
    def _surviving_memory(self, size: int) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if not re.search(OUT_OF_MEMORY, f"{type(error).__name__}: {error}".lower()):
                error.add_note(f"This happened at batch size {size}.")
                raise
            self.result.out_of_memory.append(size)
            self.steps.pop(size, None)
            error.__traceback__ = None  # its frames hold the step's tensors
            gc.collect()
