import time

from d2l_local.core.timer import Timer
from d2l_local.display.tables import Table, format_seconds
from d2l_local.measure import machine
from d2l_local.measure.benchmark import (
    Measurement,
    benchmark,
    compare,
    fewest_samples,
    median_interval,
)

import numpy as np
import pytest


def test_timer_keeps_laps_and_ignores_the_time_of_day(clock, monkeypatch):
    timer = Timer()
    monkeypatch.setattr(time, "time", lambda: 0.0)
    clock.advance(1)
    assert timer.stop() == 1
    clock.advance(100)
    with timer as same:
        clock.advance(3)
    assert same is timer
    assert (timer.times, timer.sum(), timer.avg(), timer.cumsum()) == ([1, 3], 4, 2, [1, 4])


def test_timer_without_laps_says_so():
    with pytest.raises(ValueError, match="no laps"):
        Timer().avg()


def test_each_adapter_times_its_own_queued_work_and_not_earlier_work(d2l, clock, monkeypatch):
    queue = [50]

    def drain():
        clock.advance(sum(queue))
        queue.clear()

    monkeypatch.setattr(d2l.native, "synchronize", drain)
    with d2l.Timer() as timer:
        queue.append(2)
    assert timer.times == [2]
    assert d2l.benchmark(lambda: queue.append(1), budget=10).median == 1
    race = d2l.compare({"a": lambda: queue.append(1), "b": lambda: queue.append(3)}, budget=10)
    assert race.ratios["b"].value == 3
    batches = d2l.Batches(np.ones(4), batch_size=1)
    history = d2l.train(lambda X: queue.append(1), batches, lambda X: 0, quiet=True)
    assert history.seconds[-1] == 4


@pytest.mark.parametrize("track", ["mxnet"])
def test_mxnet_timer_really_waits_for_the_engine(d2l):
    import mxnet as mx

    # The engine finds this fault only when it runs the operation, so only a wait reports it.
    with pytest.raises(ValueError, match="scale"), d2l.Timer():
        mx.np.random.normal(0, mx.np.array([-1.0]))


def test_benchmark_drops_the_cold_call_and_keeps_to_its_budget(clock):
    costs = iter([30.0])
    result = benchmark(lambda: clock.advance(next(costs, 1e-4)), budget=1)
    assert result.times == pytest.approx([1e-4] * len(result.times))
    assert result.calls > 1
    assert len(result.times) >= 20
    assert 1 <= clock.now - 30 < 1.1


def test_a_slow_function_still_gets_its_repeats(clock):
    assert benchmark(lambda: clock.advance(9), budget=1, min_repeats=4).times == [9] * 4


def test_median_and_spread_shrug_off_an_outlier_and_flag_a_wide_one():
    steady = Measurement([0.9, 0.95, 1.0, 1.05, 50], calls=1)
    assert (steady.median, steady.spread) == (1.0, pytest.approx(0.1))
    assert "wide" not in repr(steady)
    assert "(wide)" in Measurement([1, 1, 2, 3, 3], calls=1)._repr_html_()


def noisy(clock, rng, cost):
    """Work with 5% noise, on a machine that steadily slows down."""
    return lambda: clock.advance(cost * rng.lognormal(0, 0.05) * (1 + clock.now / 5000))


def test_compare_finds_a_planted_gap_despite_drift(clock):
    rng = np.random.default_rng(0)
    costs = {"base": 1.0, "slow": 1.2, "fast": 0.5}
    result = compare({name: noisy(clock, rng, cost) for name, cost in costs.items()}, budget=9000)
    assert clock.now / 5000 > 1  # the machine ended at under half its speed
    assert result.ratios["slow"].value == pytest.approx(1.2, rel=0.03)
    assert result.ratios["fast"].value == pytest.approx(0.5, rel=0.03)
    assert result.table()["verdict"] == ["baseline", "slower", "faster"]


@pytest.mark.parametrize(("every", "usual"), [(3, 0.56), (4, 0.56), (10, 0.56), (4, 0.9), (5, 0.9)])
def test_a_cost_on_every_few_calls_is_not_called_faster(clock, every, usual):
    def uneven():
        calls.append(1)
        clock.advance(usual + (1.3 - usual) * every * (len(calls) % every == 0))  # 1.3 on average

    calls = []
    ratio = compare({"even": lambda: clock.advance(1), "uneven": uneven}, 60).ratios["uneven"]
    assert ratio.verdict != "faster" and ratio.high > 1.1


def test_compare_seldom_tells_equals_apart(clock):
    rng, verdicts = np.random.default_rng(0), []
    for _ in range(600):
        equals = {name: noisy(clock, rng, 1) for name in "ab"}
        verdicts.append(compare(equals, budget=1, min_repeats=17).ratios["b"].verdict)
        clock.now = 0
    # 17 rounds give a true rate of 4.9%. These bounds are over four standard errors away.
    assert 0.01 < 1 - verdicts.count("not distinguishable") / 600 < 0.095


@pytest.mark.parametrize(("n", "ranks"), [(6, (1, 6)), (9, (2, 8)), (20, (6, 15)), (100, (40, 61))])
def test_interval_uses_the_sign_test_ranks(n, ranks):
    assert median_interval(np.arange(n, 0, -1), 0.95) == ranks


@pytest.mark.parametrize("confidence", [0.5, 0.75, 0.875, 0.9, 0.95, 0.99])
def test_the_fewest_samples_are_just_enough_for_an_interval(confidence):
    n = fewest_samples(confidence)
    assert median_interval(np.arange(n), confidence) == (0, n - 1)
    assert np.isnan(median_interval(np.arange(n - 1), confidence)).any()


def test_a_higher_confidence_takes_more_rounds(clock):
    both = dict.fromkeys("ab", lambda: clock.advance(9))
    assert len(compare(both, confidence=0.99).measurements["a"].times) == 8


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: benchmark(np.ones(3)), "lambda"),
        (lambda: benchmark(list, budget=0), "budget"),
        (lambda: benchmark(list, warmup=-1), "warmup"),
        (lambda: compare({"a": list}), "two or more"),
        (lambda: compare([list, list]), "dict"),
        (lambda: compare({"a": list, "b": list}, baseline="c"), "'c' is not one of"),
        (lambda: compare({"a": list, "b": list}, confidence=95), "between 0 and 1"),
    ],
)
def test_bad_timing_arguments_are_named(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


def test_table_formats_for_display_and_keeps_the_values():
    table = Table([{"a": 1 / 3, "b": "<i>"}, {"a": 2.0, "c": np.float32(0.1)}], {"a": ".2f"})
    assert repr(table).split()[6:] == ["0.33", "<i>", "2.00", "0.1"]
    assert "&lt;i&gt;" in table._repr_html_()
    assert table["a"] == [1 / 3, 2.0]
    with pytest.raises(ValueError, match="'z'"):
        Table([{"a": 1}], {"z": ".2f"})


def test_durations_pick_their_unit_after_rounding():
    durations = [1234, 0.9996, 0.0123, 4.56e-6, 7e-8]
    assert [*map(format_seconds, durations)] == ["1230 s", "1 s", "12.3 ms", "4.56 µs", "70 ns"]


def test_cache_sizes_are_the_data_caches_or_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(machine, "LINUX_CACHES", tmp_path)
    monkeypatch.setattr(machine.sys, "platform", "linux")
    assert machine.cache_sizes() == {}
    for i, cache in enumerate(["Data 1 48K", "Instruction 1 32K", "Unified 2 2048K"]):
        (tmp_path / f"index{i}").mkdir()
        for name, text in zip(("type", "level", "size"), cache.split(), strict=True):
            (tmp_path / f"index{i}" / name).write_text(text + "\n")
    assert machine.cache_sizes() == {"L1": 48 * 1024, "L2": 2 * 1024**2}
    (tmp_path / "index0" / "size").unlink()
    assert machine.cache_sizes() == {}
