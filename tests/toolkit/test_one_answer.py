"""One seed gives one loss curve, in every framework and in NumPy's double precision."""

from d2l_local import seeding
from d2l_local.data.airfoil import load_airfoil

import matplotlib.pyplot as plt
import numpy as np
import pytest

from tests.numpy_model import Model

TOLERANCE = 1e-5


def reference_curve(X, y, batch_size, lr, epochs, seed):
    """The loss against examples, by a loop that shares only its seeding with the package."""
    seeding.set_seed(seed)
    model, rng = Model(X.shape[1], lr), seeding.generator("order", None)
    curve, seen = {0: model.loss(X, y).mean()}, 0
    for _ in range(epochs):
        for rows in np.split(rng.permutation(len(y)), range(batch_size, len(y), batch_size)):
            model.step(X[rows], y[rows])
            seen += len(rows)
            curve[seen] = model.loss(X, y).mean()
    return curve


def assert_drawn_curve_is(curve, n):
    epochs, losses = plt.gca().lines[0].get_data()
    examples = [round(epoch * n) for epoch in epochs]
    assert (examples[0], examples[-1]) == (0, max(curve))
    np.testing.assert_allclose(losses, [curve[count] for count in examples], rtol=0, atol=TOLERANCE)


def train_concise(d2l, track, lr, batches, epochs):
    if track == "pytorch":
        import torch

        return d2l.train_concise_ch11(torch.optim.SGD, {"lr": lr}, batches, epochs)
    if track == "mxnet":
        return d2l.train_concise_ch11("sgd", {"learning_rate": lr}, batches, epochs)
    import keras

    return d2l.train_concise_ch11(keras.optimizers.SGD, {"learning_rate": lr}, batches, epochs)


@pytest.mark.parametrize(
    ("batch_size", "lr", "epochs"),
    [(1, 0.005, 1), (7, 0.03, 2), (64, 0.2, 2), (127, 0.4, 2), (1499, 0.1, 3), (4000, 0.8, 10)],
)
def test_train_ch11(d2l, workload, batch_size, lr, epochs):
    curve = reference_curve(*load_airfoil(), batch_size, lr, epochs, seed=5)
    d2l.set_seed(5)
    batches, width = d2l.get_data_ch11(batch_size)
    times, losses = d2l.train_ch11(workload.sgd, None, {"lr": lr}, batches, width, epochs)
    assert_drawn_curve_is(curve, 1500)
    assert losses == list(plt.gca().lines[0].get_ydata()[1:])
    assert len(times) == len(losses)
    assert (np.diff([0, *times]) > 0).all()


def test_train_with_a_native_step(d2l, workload):
    X, y = load_airfoil()
    curve = reference_curve(X, y, 64, 0.2, 2, seed=6)
    d2l.set_seed(6)
    step, loss = workload.bare_model(d2l.initial_weights(5), 0.2)

    def on_numpy(fn):
        return lambda X, y: fn(d2l.to_numpy(X), d2l.to_numpy(y))

    d2l.train(on_numpy(step), d2l.Batches(X, y, batch_size=64), on_numpy(loss), 2)
    assert_drawn_curve_is(curve, 1500)


@pytest.mark.parametrize("concise", [False, True])
@pytest.mark.parametrize(("width", "column"), [(1, False), (5, True), (12, False)])
def test_both_trainers_on_float64_data_of_any_width(d2l, track, workload, concise, width, column):
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(333, width)), rng.normal(size=333)
    curve = reference_curve(X, y, 32, 0.1, 2, seed=7)
    d2l.set_seed(7)
    batches = d2l.load_array((X, y[:, None] if column else y), 32)
    if concise:
        assert train_concise(d2l, track, 0.1, batches, 2) is None
    else:
        d2l.train_ch11(workload.sgd, None, {"lr": 0.1}, batches, width)
    assert_drawn_curve_is(curve, 333)


def test_set_seed_seeds_the_framework_too(d2l, track):
    def draw(seed):
        d2l.set_seed(seed)
        module = __import__(track.replace("pytorch", "torch"))
        if track == "pytorch":
            return module.rand(3).tolist()
        random = (
            module.np.random.uniform(size=3) if track == "mxnet" else module.random.uniform([3])
        )
        return d2l.to_numpy(random).tolist()

    assert draw(1) == draw(1) != draw(2)
