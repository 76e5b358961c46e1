"""The sweep, on a fake clock."""

import csv

from d2l_local.display.tables import Table
from d2l_local.measure.sweep import sweep

import numpy as np
import pytest


def costing(clock, seconds):
    """A build_step whose steps take `seconds(b)`."""
    return lambda b: lambda: clock.advance(seconds(b))


def read(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


@pytest.fixture(autouse=True)
def seeded_order(monkeypatch):
    shared, seeded = np.random.default_rng(0), np.random.default_rng
    monkeypatch.setattr(np.random, "default_rng", lambda *s: seeded(*s) if s else shared)


def quick(build, sizes, **options):
    return sweep(build, sizes, 0.001, **options)


def test_building_and_warming_up_are_not_timed_and_rounds_are_shuffled(clock):
    calls = []

    def build(b):
        clock.advance(100)

        def step():
            clock.advance(1 + b / 10 if b in calls else 50)
            calls.append(b)

        return step

    result = quick(build, [10, 30, 90], baseline=30)
    assert [result.throughput(b)[0] for b in result.sizes] == [5, 7.5, 9]
    assert result.throughput(10) == (5, 5, 5)
    assert result.table()["verdict"] == ["slower", "baseline", "faster"]
    assert result.ratio(10).value == pytest.approx(1.5)
    assert result.select([90, 30]).table()["verdict"] == ["baseline", "slower"]
    rounds = np.reshape(calls[6:], (5, 3))
    assert (np.sort(rounds) == [10, 30, 90]).all() and len(np.unique(rounds, axis=0)) > 1


def test_a_larger_budget_buys_more_rounds(clock):
    assert len(sweep(costing(clock, lambda b: 1), [1, 2], budget=24).times[1]) == 12


@pytest.mark.parametrize(("examples", "seconds"), [(250, 2 * 11 + 6), (200, 22), (30, 4)])
def test_an_epoch_includes_its_short_last_batch(clock, examples, seconds):
    result = quick(costing(clock, lambda b: 1 + b / 10), [100], examples=examples)
    assert result.epoch_seconds(100) == seconds


def test_an_epochs_interval_follows_that_of_its_full_steps(clock):
    times = iter([9, 1, 2, 3, 4, 5, 6, 9, 0.5])  # each size's first call is its warm-up
    (row,) = quick(costing(clock, lambda b: next(times)), [10], examples=25).rows()
    epoch = [row[f"epoch (s){end}"] for end in (" low", "", " high")]
    assert epoch == pytest.approx([2.5, 7.5, 12.5])


def verdicts(clock, gap, trials, **options):
    """Skewed noise, rare stalls, and a machine that slows down as it runs."""
    noise = np.random.default_rng(1)

    def seconds(b):
        stall = 3 if noise.random() < 0.02 else 1
        return b * (1 + gap * (b == 129)) * noise.lognormal(0, 0.03) * stall * (1 + clock.now / 2e4)

    for _ in range(trials):
        clock.now = 0
        yield quick(costing(clock, seconds), [128, 129], **options).ratio(129).verdict


@pytest.mark.parametrize(
    ("confidence", "rounds"),
    [(0.8, 10), *(pytest.param(0.95, rounds, marks=pytest.mark.full) for rounds in (6, 15))],
)
def test_equal_candidates_are_called_different_no_more_often_than_stated(clock, confidence, rounds):
    said = list(verdicts(clock, 0, 1500, confidence=confidence, min_repeats=rounds))
    assert 0 < 1 - said.count("not distinguishable") / len(said) <= 1 - confidence


def test_a_planted_gap_of_a_tenth_is_found(clock):
    said = list(verdicts(clock, 0.1, 200, min_repeats=15))
    assert said.count("slower") >= 195 and "faster" not in said


@pytest.mark.parametrize("calls_that_fit", [0, 4])
def test_a_size_that_runs_out_of_memory_is_recorded_and_the_rest_go_on(
    clock, tmp_path, calls_that_fit
):
    left = [calls_that_fit]

    def seconds(b):
        left[0] -= b == 512
        if left[0] < 0 and b == 512:
            raise RuntimeError("CUDA out of memory. Tried to allocate 2 GiB")
        return 1

    result = quick(costing(clock, seconds), [512, 100, 200], csv=tmp_path / "s.csv", examples=900)
    rows = read(tmp_path / "s.csv")
    assert [row["verdict"] for row in rows] == ["out of memory", "baseline", "faster"]
    assert [row["examples/s"] for row in rows] == ["", "100.0", "200.0"]
    assert "out of\nmemory" in result.plot().get_xticklabels()[0].get_text()
    with pytest.raises(ValueError, match="512 ran out of memory"):
        result.throughput(512)


def test_each_frameworks_own_refusal_of_memory_is_recognised(d2l, track, fresh):
    ones = {"pytorch": "torch.ones", "mxnet": "mx.np.ones", "tensorflow": "tf.ones"}[track]
    # Two to the 58th bytes: no address space has room, so nothing is really taken.
    code = f"""
import {d2l.__name__} as d2l
result = d2l.sweep(lambda b: lambda: d2l.native.{ones}((b, b)), [4, 2**28], 0.01)
assert result.table()["verdict"] == ["baseline", "out of memory"]
print(result.machine["framework"].lower())
"""
    # The allocator that measures memory would retry for ten seconds.
    assert track in fresh(code, TF_CPU_ALLOCATOR_USE_BFC="false")


def test_nothing_fits(clock):
    def build(b):
        raise MemoryError

    assert quick(build, [1, 2]).table()["verdict"] == ["out of memory"] * 2


@pytest.mark.parametrize(("calls", "verdict"), [(3, "too few rounds"), (20, "faster")])
@pytest.mark.parametrize("stop", [KeyboardInterrupt, ZeroDivisionError])
def test_finished_rows_outlive_an_interrupt_or_an_error(clock, tmp_path, stop, calls, verdict):
    def seconds(b):
        if clock.now > calls:
            raise stop
        return 1

    with pytest.raises(stop) as caught:
        quick(costing(clock, seconds), [1, 2], min_repeats=50, csv=tmp_path / "s.csv")
    result, (note,) = caught.value.sweep, caught.value.__notes__
    assert ("interrupted" if stop is KeyboardInterrupt else "at batch size") in note
    assert result.table()["verdict"] == ["baseline", verdict]
    assert len(result.plot().get_xticks()) == 2
    saved = read(tmp_path / "s.csv")
    assert [row["examples/s"] for row in saved] == ["1.0", "2.0"]
    assert saved[0]["status"] == ("interrupted" if stop is KeyboardInterrupt else "failed")


@pytest.mark.parametrize("stop", [KeyboardInterrupt, ZeroDivisionError])
def test_half_a_round_does_not_replace_a_whole_file(clock, tmp_path, stop):
    quick(costing(clock, lambda b: 1), [1, 2], csv=tmp_path / "s.csv")
    whole, builds = (tmp_path / "s.csv").read_bytes(), []

    def build(b):
        builds.append(b)
        if len(builds) == 2:
            raise stop
        return lambda: clock.advance(1)

    with pytest.raises(stop):
        quick(build, [1, 2], csv=tmp_path / "s.csv")
    assert len(builds) == 2 and (tmp_path / "s.csv").read_bytes() == whole


def test_the_file_holds_intervals_and_the_machine(clock, tmp_path):
    sweep(costing(clock, lambda b: 0.5), [8], csv=tmp_path / "s.csv")
    (row,) = read(tmp_path / "s.csv")
    assert row["examples/s low"] == row["examples/s high"] == "16.0"
    assert row["NumPy"] == np.__version__ and int(row["logical cores"]) > 0 and row["processor"]


def test_saved_text_cannot_become_a_formula(tmp_path):
    Table([{"=name": "=1+1", "µ": -2.5, "c": "a,b"}]).save(tmp_path / "t.csv")
    assert read(tmp_path / "t.csv") == [{"'=name": "'=1+1", "µ": "-2.5", "c": "a,b"}]
    assert [path.name for path in tmp_path.iterdir()] == ["t.csv"]


def test_a_table_is_saved_in_the_format_that_its_name_asks_for(tmp_path):
    table = Table([{"name": r"[a] 5% & \input{x}", "loss": 1 / 3}, {"name": "b"}], {"loss": ".2f"})
    for name in ("t.TEX", "t.tsv"):
        table.save(tmp_path / name)
    latex = (tmp_path / "t.TEX").read_text()
    assert latex.startswith(r"\begin{tabular}")
    assert r"{}[a] 5\% \& \textbackslash{}input\{x\} &" in latex and "0.33 " in latex
    assert (tmp_path / "t.tsv").read_text("utf-8-sig").startswith("name\tloss\n")
    with pytest.raises(ValueError, match="to_frame"):
        table.save(tmp_path / "t.xlsx")
    assert table.to_frame()["loss"].fillna(-1).tolist() == [1 / 3, -1]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"batch_sizes": []}, "one size or more"),
        ({"batch_sizes": [4, 4]}, "each once"),
        ({"batch_sizes": [0]}, "at least 1"),
        ({"batch_sizes": 32}, "must be a list"),
        ({"baseline": 5}, "baseline 5"),
        ({"confidence": 95}, "between 0 and 1"),
        ({"csv": "nowhere/s.csv"}, "no folder nowhere"),
        ({"csv": "s.xlsx"}, "not as .xlsx"),
        ({"build_step": lambda b: 3.0}, "must return a function"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises((TypeError, ValueError, FileNotFoundError), match=message):
        sweep(**{"build_step": lambda b: dict, "batch_sizes": [4], **arguments})
