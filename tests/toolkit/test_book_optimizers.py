"""The calls made by the book's sections from gradient descent to Adam, beside d2l 1.0.3."""

import importlib

import matplotlib.pyplot as plt
import numpy as np
import pytest
from nbformat import v4

from tools.course import ROOT
from tools.kernel import run_in_kernel


def bowl(x1, x2):
    return 0.1 * x1**2 + 2 * x2**2


def bowl_gradient(x1, x2):
    return 0.2 * x1, 4 * x2


def rolling(x1, x2, v1, v2, gradient=bowl_gradient):
    v1, v2 = (0.5 * v + g for v, g in zip((v1, v2), gradient(x1, x2), strict=True))
    return x1 - 0.4 * v1, x2 - 0.4 * v2, v1, v2


@pytest.mark.parametrize("options", [{}, {"steps": 7, "f_grad": lambda x1, x2: (x1, x2)}])
def test_train_2d_and_its_trace(d2l, book, options, capsys):
    results = []
    for lib in (d2l, book):
        plt.figure()
        points = lib.train_2d(rolling, **options)
        lib.show_trace_2d(bowl, points)
        ax = plt.gca()
        drawn = ax.lines[0].get_xydata().tolist(), ax.get_xlabel(), len(ax.collections)
        results.append((points, capsys.readouterr().out, drawn))
    assert results[0] == results[1]


def test_a_trace_of_tensors_on_a_function_of_tensors(d2l, track):
    def nudged(x1, x2, s1, s2):  # as noise from the framework does, it makes tensors of one element
        return x1 + d2l.tensor([1.0]), x2 + d2l.tensor([0.5]), s1, s2

    cos = np.cos if track == "mxnet" else d2l.cos
    d2l.show_trace_2d(lambda x1, x2: cos(x1) + x2, d2l.train_2d(nudged, steps=2))
    assert plt.gca().lines[0].get_xydata().tolist() == [[-5, -2], [-4, -1.5], [-3, -1]]


def test_plot_takes_tensors_and_lists_that_mix_them_with_numbers(d2l):
    line, c = d2l.arange(-1.0, 1.0, 0.25), d2l.tensor(0.5)
    visited = [1.0, 2 * c, c]
    heights = [[x * d2l.cos(c * x) for x in xs] for xs in (line, visited)]
    d2l.plot([line, visited], heights, "x", "f(x)", fmts=["-", "-o"])
    for drawn, x in zip(plt.gca().lines, (np.arange(-1, 1, 0.25), [1, 1, 0.5]), strict=True):
        d2l.expect("a curve", drawn.get_data(), [x, x * np.cos(np.multiply(x, 0.5))], atol=1e-6)
    d2l.plot(line, d2l.cosh(line))
    d2l.expect("cosh", plt.gca().lines[0].get_ydata(), np.cosh(d2l.numpy(line)))


def test_aliases_and_devices_are_the_books(d2l, book):
    for name in ("arange", "cos", "cosh", "meshgrid", "normal", "sin", "sinh", "tensor", "zeros"):
        assert getattr(d2l, name) is getattr(book, name), name
    for i in (0, 99):
        ours, theirs = d2l.try_gpu(i), book.try_gpu(i)
        assert getattr(ours, "_device_name", ours) == getattr(theirs, "_device_name", theirs)


def test_svg_display_in_a_notebook():
    code = "from d2l_local.book.plotting import *; use_svg_display(); plot([1, 2])"
    notebook = v4.new_notebook(cells=[v4.new_code_cell(code)])
    run_in_kernel(notebook, ROOT)
    assert "image/svg+xml" in notebook.cells[0].outputs[0].data


def adam_for(d2l, track, first_weights):
    """Adam in the book's calling convention, with its step count in `hyperparams`."""

    def update(params, *rest):
        *grads, states, hyperparams = rest
        first_weights.append(d2l.to_numpy(params[0]).copy())
        t = hyperparams["t"]
        for i, param in enumerate(params):
            grad = grads[0][i] if grads else param.grad
            m, s = states[i] = 0.9 * states[i][0] + 0.1 * grad, 0.99 * states[i][1] + 0.01 * grad**2
            step = hyperparams["lr"] * m / (1 - 0.9**t) / ((s / (1 - 0.99**t)) ** 0.5 + 1e-6)
            if track == "tensorflow":
                param[:].assign(param - step)
            elif track == "mxnet":
                param[:] -= step
            else:
                param.data -= step
                param.grad.data.zero_()
        hyperparams["t"] += 1

    return update


def test_a_stateful_update_gives_the_books_losses(d2l, book, track, monkeypatch):
    ((X, y),) = d2l.load_array(d2l.load_airfoil(400), 400, is_train=False)
    weights, losses = [], []
    monkeypatch.setattr("d2l_local.book.regression.initial_weights", lambda shape: weights[0])
    for lib in (book, d2l):  # ours starts from the weights that the book drew
        states = [(d2l.zeros((5, 1)),) * 2, (d2l.zeros(1),) * 2]
        hyperparams, batches = {"lr": 0.01, "t": 1}, lib.load_array((X, y), 50, is_train=False)
        _, curve = lib.train_ch11(adam_for(d2l, track, weights), states, hyperparams, batches, 5)
        assert hyperparams["t"] == 17
        losses.append(curve)
    np.testing.assert_allclose(*losses, rtol=0, atol=1e-5)


# The optimizers of the sections' concise versions, each as its framework names it.
CONCISE = {
    "pytorch": {
        "SGD": {"lr": 0.02, "momentum": 0.9},
        "Adagrad": {"lr": 0.1},
        "RMSprop": {"lr": 0.01, "alpha": 0.9},
        "Adadelta": {"rho": 0.9},
        "Adam": {"lr": 0.01},
    },
    "mxnet": {
        "sgd": {"learning_rate": 0.02, "momentum": 0.9},
        "adagrad": {"learning_rate": 0.1},
        "rmsprop": {"learning_rate": 0.01, "gamma1": 0.9},
        "adadelta": {"rho": 0.9},
        "adam": {"learning_rate": 0.01},
    },
    "tensorflow": {
        "SGD": {"learning_rate": 0.02, "momentum": 0.9},
        "Adagrad": {"learning_rate": 0.1},
        "RMSprop": {"learning_rate": 0.01, "rho": 0.9},
        "Adadelta": {"learning_rate": 5.0, "rho": 0.9},
        "Adam": {"learning_rate": 0.01},
    },
}


def optimizer(track, name):
    modules = {"pytorch": "torch.optim", "tensorflow": "keras.optimizers"}
    return getattr(importlib.import_module(modules[track]), name) if track in modules else name


def test_every_concise_optimizer_trains(d2l, track, capsys):
    d2l.set_seed(0)
    for name, hyperparams in CONCISE[track].items():
        d2l.train_concise_ch11(optimizer(track, name), hyperparams, d2l.get_data_ch11(20)[0])
        assert 0.241 < float(capsys.readouterr().out.split()[1].rstrip(",")) < 0.28, name


@pytest.mark.parametrize("unknown", ["momentun", "decay"])
def test_an_unknown_hyperparameter_is_an_error(d2l, track, unknown):
    for name, hyperparams in CONCISE[track].items():
        with pytest.raises((TypeError, ValueError), match=unknown):
            settings = hyperparams | {unknown: 0.5}
            d2l.train_concise_ch11(optimizer(track, name), settings, d2l.get_data_ch11()[0])
