"""`train` on any loader: how much it reads, where it stops, and how it goes on."""

import itertools
import json
import math
import pickle
import weakref

from d2l_local.book.images import accuracy
from d2l_local.data.airfoil import load_airfoil
from d2l_local.data.loaders import SlowBatches
from d2l_local.display.history import History, plot_histories
from d2l_local.seeding import Batches, set_seed

import numpy as np
import pytest

from tests.numpy_model import Model, evaluate, train

X, y = load_airfoil()


class Unsized:
    """Shuffles with NumPy's global generator, as Gluon's loader does, and has no length."""

    def __init__(self, n=100, size=8):
        self.n, self.size, self.read, self.alive, self.most_alive = n, size, 0, 0, 0

    def __iter__(self):
        order = np.random.permutation(self.n) % len(y)
        for start in range(0, self.n, self.size):
            rows = order[start : start + self.size]
            batch = X[rows], y[rows]
            self.read, self.alive = self.read + 1, self.alive + 1
            self.most_alive = max(self.most_alive, self.alive)
            weakref.finalize(batch[0], self.forget)
            yield batch

    def forget(self):
        self.alive -= 1


class Sized(Unsized):
    def __len__(self):
        return math.ceil(self.n / self.size)


LOADERS = {
    "Batches": lambda: Batches(X[:100], y[:100], batch_size=8),
    "replacement": lambda: Batches(X[:100], y[:100], batch_size=8, order="replacement"),
    "drop_last": lambda: Batches(X[:107], y[:107], batch_size=8, drop_last=True),
    "list": lambda: list(Sized()),
    "slow": lambda: SlowBatches(X[:100], y[:100], batch_size=8, delay=0),
    "sized": Sized,
    "unsized": Unsized,
}


def start(kind):
    set_seed(0)
    return Model(5, 0.05), LOADERS[kind]()


def run(model, loader, **options):
    return train(model.step, loader, model.loss, **{"plot": False} | options)


@pytest.mark.parametrize("kind", LOADERS)
def test_every_loader_trains_as_a_plain_loop_does(kind):
    plain, loader = start(kind)
    for _ in range(3):
        for batch in loader:
            plain.step(*batch)
    model, loader = start(kind)
    history = run(model, loader, epochs=3)
    assert model.w.tolist() == plain.w.tolist()
    assert (history.steps[-1], history.epochs[-1], history.status) == (39, 3, "finished")
    assert history.epochs == pytest.approx(np.array(history.steps) / 13, abs=0.04)
    if kind != "drop_last":  # whose loss leaves out three examples, as an epoch does
        assert history.loss[-1] == pytest.approx(model.loss(X[:100], y[:100]).mean())


STOPS = itertools.product(
    list(LOADERS)[:-2], [1, 5, 13, 14, 26, 30], ["steps", "error", "interrupt"]
)


# The last two have no state to give, so they are exact only from the end of an epoch.
@pytest.mark.parametrize(
    ("kind", "stop", "how"), [*STOPS, ("sized", 26, "steps"), ("unsized", 26, "steps")]
)
def test_a_resumed_run_is_one_run(kind, stop, how):
    def halve(epochs, _):
        model.lr /= 2

    model, loader = start(kind)
    one_run, want = run(model, loader, epochs=3, after_epoch=halve), model.w

    model, loader = start(kind)
    calls, history = itertools.count(), History()

    def step(*batch):
        if next(calls) == stop:
            raise {"error": ZeroDivisionError, "interrupt": KeyboardInterrupt}[how]
        model.step(*batch)

    options = {"history": history, "after_epoch": halve, "quiet": True}
    if how == "steps":
        train(step, loader, model.loss, steps=stop, **options)
    else:
        with pytest.raises((ZeroDivisionError, KeyboardInterrupt)) as caught:
            train(step, loader, model.loss, 3, **options)
        assert caught.value.history is history
        assert history.status == {"error": "failed", "interrupt": "interrupted"}[how]
    saved = json.dumps(history.state_dict())

    loader, history = start(kind)[1], History()
    history.load_state_dict(json.loads(saved))
    assert run(model, loader, epochs=3, after_epoch=halve, history=history) is history
    assert model.w.tolist() == want.tolist()
    assert (history.steps[-1], history.examples[-1]) == (39, one_run.examples[-1])
    assert history.steps == sorted(set(history.steps))
    assert history.epochs == sorted(history.epochs) and history.epochs[-1] == 3
    assert history.seconds == sorted(history.seconds)


@pytest.mark.parametrize("stop", [5, 13])
def test_batches_alone_carry_their_place(stop):
    model, loader = start("Batches")
    run(model, loader, steps=30)
    other, loader = start("Batches")
    run(other, loader, steps=stop)
    fresh = Batches(X[:100], y[:100], batch_size=8, seed=99)
    fresh.load_state_dict(json.loads(json.dumps(loader.state_dict())))
    run(other, fresh, steps=30 - stop)
    assert other.w.tolist() == model.w.tolist()


def test_without_a_history_each_run_starts_a_whole_epoch():
    model, loader = start("Batches")
    run(model, loader, steps=5)
    assert run(model, loader).examples[-1] == 100


def test_a_run_can_go_on_with_other_batches():
    model, loader = start("Batches")
    history = run(model, loader, steps=5)
    run(model, Batches(X[:100], y[:100], batch_size=30), epochs=1, history=history)
    assert (history.steps[-1], history.examples[-1]) == (7, 100)
    run(model, Sized(), steps=9, history=history)
    run(model, Sized(40), epochs=3, history=history)
    assert history.steps[-1] == 19 and history.epochs == sorted(history.epochs)


def test_a_large_loader_is_surveyed_once_and_is_not_held():
    model, loader = Model(5, 0.01), Sized(n=40_000)
    history = run(model, loader, steps=1000)
    assert (history.steps[-1], loader.read) == (1000, 5000 + 1000)
    assert loader.most_alive <= 3

    rows = []
    large = Batches(np.arange(200_000), batch_size=100)
    train(len, large, lambda X: rows.append(len(X)) or 0, steps=10, record_every=10**6, quiet=True)
    assert (sum(rows), max(rows)) == (2 * 10_000, 100)


def test_an_endless_generator_loses_no_batch():
    seen, numbers = [], (np.full(4, i) for i in itertools.count())

    def go(**options):
        return train(lambda X: seen.append(X[0]), numbers, lambda X: 9 - len(seen), **options)

    history = go(steps=100, target=-1)
    assert (history.status, history.steps) == ("reached", [0, 10])
    go(steps=50, history=history)
    assert seen == list(range(50))
    assert history.plot().get_xlabel() == "steps"


def test_what_fell_short_is_said(capsys):
    model, loader = start("list")
    run(model, iter(loader), steps=20)
    history = run(model, loader, target=0.01)
    assert history.status == "finished"
    run(model, loader, steps=5, history=history)
    ran_out, missed, nothing = capsys.readouterr().out.splitlines()
    assert "ran out after 13 of the 20 steps" in ran_out
    assert "target of 0.01 was not reached in 13 steps" in missed
    assert nothing.startswith("Nothing was left to train") and history.steps[-1] == 13


def test_the_target_is_on_the_validation_loss():
    level = [10.0]

    def step(X):
        level[0] -= 1

    held_out = [np.full(3, 4.0)]
    options = {"validation": held_out, "target": 7, "record_every": 1, "quiet": True}
    history = train(step, Batches(np.zeros(50), batch_size=1), lambda X: X + level[0], **options)
    assert (history.status, history.steps[-1], history.cost_to_reach(7)) == ("reached", 7, 7)


def test_metrics_are_recorded_and_their_gaps_are_nan():
    model, loader = start("Batches")
    history = run(model, loader, steps=2)
    held_out = Batches(X[100:150], y[100:150], batch_size=16, drop_last=True)
    error = {"error": lambda X, y: abs(model.errors(X, y)).mean()}
    run(model, loader, steps=4, validation=held_out, metrics=error, history=history)
    frame = history.to_frame()
    assert list(frame)[4:] == ["loss", "training error", "validation loss", "validation error"]
    assert frame["validation error"].isna().tolist() == [True] * 3 + [False] * 2
    want = abs(model.errors(X[100:150], y[100:150])).mean()
    assert history.table()["validation error"] == [pytest.approx(want)]
    assert plot_histories({"a": history}, y="validation error").get_ylabel() == "validation error"
    assert pickle.loads(pickle.dumps(history)).place == history.place


def test_a_loss_per_token_is_a_mean_over_tokens():
    batches = [(np.ones((3, 3)),) * 2, (np.full((1, 7), 5.0),) * 2]
    for loss in (lambda X, y: X, lambda X, y: X.ravel()):
        assert evaluate(loss, batches) == (9 + 35) / 16


def test_a_batch_may_be_a_dict_and_may_be_changed_in_place():
    def doubled(batch):
        batch["x"] *= 2
        return batch["x"]

    fresh = ({"x": np.ones(4)} for _ in range(5))
    history = train(doubled, fresh, doubled, steps=5, quiet=True)
    assert (history.loss, history.examples[-1]) == ([2] * 6, 20)


def test_an_error_in_the_step_says_where_the_history_is():
    model, loader = start("sized")
    steps = iter([model.step] * 4 + [None])
    with pytest.raises(TypeError) as caught:
        train(lambda *batch: next(steps)(*batch), loader, model.loss, plot=False)
    assert caught.value.history.steps == [0, 2, 3, 4]
    assert "after step 4" in caught.value.__notes__[0]


class Once:
    def __init__(self):
        self.batches = iter(Sized())

    def __iter__(self):
        return self.batches


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda: {"batches": X}, "a ndarray does not"),
        (lambda: {"batches": [X, y]}, "list of whole arrays"),
        (lambda: {"batches": []}, "empty"),
        (lambda: {"batches": iter(Sized()), "epochs": 2}, "only once"),
        (lambda: {"batches": Once(), "epochs": 2}, "empty in epoch 2"),
        (lambda: {"batches": [(X[0], y[0])]}, "single examples"),
        (lambda: {"validation": (X, y)}, "validation must give batches"),
        (lambda: {"validation": iter(Sized())}, "validation can be read only once"),
        (lambda: {"steps": 0}, "steps must be at least 1"),
        (lambda: {"target": "0.3"}, "target must be a number"),
        (lambda: {"metrics": [len]}, "dict of names"),
        (lambda: {"metrics": {"loss": len}}, "another name"),
        (lambda: {"metrics": {"error": 3}}, "error must be a function"),
        (lambda: {"metrics": {"hits": lambda X, y: accuracy(y, y)}}, "returned a count"),
        (lambda: {"history": History().state_dict()}, "load_state_dict"),
    ],
)
def test_bad_arguments_are_named(change, message):
    model, loader = start("sized")
    with pytest.raises((TypeError, ValueError), match=message):
        train(model.step, **{"batches": loader, "loss": model.loss, "plot": False} | change())


def test_a_state_of_the_wrong_kind_is_refused():
    batches = Batches(X, batch_size=8)
    with pytest.raises(ValueError, match="not a History's state"):
        History().load_state_dict(batches.state_dict())
    with pytest.raises(ValueError, match="not the state of Batches"):
        batches.load_state_dict(History().state_dict())
    with pytest.raises(ValueError, match="is for 1500 examples"):
        Batches(X[:9], batch_size=8).load_state_dict(batches.state_dict())
