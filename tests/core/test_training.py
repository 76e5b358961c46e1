import math

from d2l_local.data.airfoil import load_airfoil
from d2l_local.display.history import History
from d2l_local.seeding import Batches, set_seed

import numpy as np
import pytest

from tests.numpy_model import Model, evaluate, train

X, y = load_airfoil()


def fit(batch_size, lr=0.01, epochs=2, n=1500, **options):
    set_seed(0)
    model = Model(5, lr)
    batches = Batches(X[:n], y[:n], batch_size=batch_size)
    return model, train(model.step, batches, model.loss, epochs, plot=False, **options)


@pytest.mark.parametrize("n", [1, 13, 199, 1500])
@pytest.mark.parametrize("batch_size", [1, 7, 64, 127, 1499, 4000])
@pytest.mark.parametrize("record_every", [None, 200])
def test_the_history_is_right_at_every_size(n, batch_size, record_every):
    model, history = fit(batch_size, epochs=3, n=n, record_every=record_every)
    per_epoch = math.ceil(n / batch_size)
    assert history.status == "finished"
    assert (history.steps[0], history.examples[0], history.seconds[0]) == (0, 0, 0)
    assert (history.steps[-1], history.epochs[-1]) == (3 * per_epoch, 3)
    assert history.steps == sorted(set(history.steps))
    seen = [step // per_epoch * n + step % per_epoch * batch_size for step in history.steps]
    assert (history.examples, history.epochs) == (seen, [count / n for count in seen])
    assert max(np.diff(seen)) < (record_every or n / 10) + batch_size
    assert history.loss[-1] == pytest.approx(model.loss(X[:n], y[:n]).mean())
    set_seed(0)
    assert history.loss[0] == pytest.approx(Model(5, 0).loss(X[:n], y[:n]).mean())


def test_evaluation_weights_a_short_batch_by_its_size():
    batches = Batches(np.array([0.0, 0, 0, 8]), batch_size=3, order="sequential")
    assert evaluate(lambda values: values, batches) == 2
    assert evaluate(lambda values: values.mean(), batches) == 2


def test_evaluation_never_disturbs_the_batch_order():
    assert fit(64, record_every=1)[1].loss[-1] == fit(64, record_every=10**6)[1].loss[-1]
    seen, batches = [], Batches(np.arange(9), batch_size=9, seed=0)
    train(seen.append, batches, lambda X: 0, 2, eval_batches=batches, quiet=True)
    rng = np.random.default_rng(0)
    np.testing.assert_array_equal(seen, [rng.permutation(9), rng.permutation(9)])


def test_the_loss_can_be_taken_on_other_data():
    held_out = Batches(X[1000:], y[1000:], batch_size=77)
    model, history = fit(10, n=1000, eval_batches=held_out)
    assert history.loss[-1] == pytest.approx(model.loss(X[1000:], y[1000:]).mean())


def test_only_steps_are_on_the_clock(clock, monkeypatch):
    def slow(*_):
        clock.advance(100)
        return 0.5

    monkeypatch.setattr("d2l_local.display.live.LiveFigure.changed", slow)
    batches = Batches(np.arange(25), batch_size=2)
    history = train(lambda X: clock.advance(1), batches, slow, 3, record_every=7, after_epoch=slow)
    assert history.seconds == history.steps
    assert clock.now == 39 + (13 + 1) * 100 * len(history.loss) + 300


def test_the_hook_follows_each_epoch_and_sees_its_last_loss():
    calls = []
    fit(7, epochs=3, record_every=10**6, after_epoch=lambda e, h: calls.append((e, h.epochs[-1])))
    assert calls == [(1, 1), (2, 2), (3, 3)]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(("batch_size", "lr"), [(1500, 1.5), (1, 50), (10, 1e30)])
def test_divergence_stops_the_run_and_says_where(batch_size, lr, capsys):
    _, history = fit(batch_size, lr, epochs=100)
    message = capsys.readouterr().out
    assert history.diverged
    assert history.epochs[-1] < 20
    assert f"diverged at step {history.steps[-1]}:" in message
    assert "smaller learning rate" in message


def test_a_stable_rate_near_the_limit_is_not_called_divergent():
    assert fit(1500, 0.95, epochs=200)[1].status == "finished"


def interrupting(fn, on_call):
    calls = iter(range(1, 10**9))

    def wrapped(*batch):
        if next(calls) == on_call:
            raise KeyboardInterrupt
        return fn(*batch)

    return wrapped


@pytest.mark.parametrize(("where", "on_call", "steps"), [("step", 38, 37), ("loss", 301, 30)])
def test_an_interrupt_keeps_the_history(where, on_call, steps):
    model = Model(5, 0.01)
    parts = {"step": model.step, "loss": model.loss}
    parts[where] = interrupting(parts[where], on_call)
    with pytest.raises(KeyboardInterrupt) as caught:
        train(batches=Batches(X, y, batch_size=10), epochs=5, **parts)
    history = caught.value.history
    assert history.interrupted
    assert history.steps[-1] == steps
    assert history.loss[-1] == pytest.approx(model.loss(X, y).mean())
    assert f"interrupted. The history is kept up to step {steps}" in caught.value.__notes__[0]


def test_an_interrupt_stops_a_quiet_sweep_and_carries_the_history():
    model = Model(5, 0.01)
    with pytest.raises(KeyboardInterrupt) as caught:
        train(interrupting(model.step, 5), Batches(X, y, batch_size=10), model.loss, quiet=True)
    assert caught.value.history.steps == [0, 4]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"epochs": 0}, "epochs must be at least 1"),
        ({"epochs": 1.5}, "epochs must be a whole number"),
        ({"record_every": 0}, "record_every"),
        ({"batches": (X, y)}, r"Batches\(X, y"),
        ({"loss": 2}, "loss must be a function"),
        ({"loss": lambda X, y: None}, "returned None"),
        ({"loss": lambda X, y: X[:, :1] - y}, r"shape \(10, 10\)"),
        ({"loss": lambda X, y: np.nan}, "before the first step"),
        ({"eval_batches": []}, "empty"),
        ({"eval_batches": iter([(X, y)])}, "only once"),
    ],
)
def test_bad_training_arguments_are_named(change, message):
    model = Model(5, 0.01)
    good = {"step": model.step, "batches": Batches(X, y, batch_size=10), "loss": model.loss}
    with pytest.raises((TypeError, ValueError), match=message):
        train(**good | change, plot=False)


def test_cost_to_reach_is_the_first_crossing():
    history = History([4, 1, 3, 0.5], [0, 1, 2, 3], [0, 8, 16, 24], [0, 1, 2, 3], [0, 2, 4, 6])
    assert history.cost_to_reach(1, "examples") == 8
    assert history.cost_to_reach(0.1) is None
    with pytest.raises(ValueError, match="x must be one of"):
        history.cost_to_reach(1, "loss")
