"""The book's names, held against the installed d2l 1.0.3."""

import inspect
import types

import matplotlib.pyplot as plt
import numpy as np
import pytest

NAMES = """Timer Animator Accumulator plot set_figsize load_array linreg squared_loss
evaluate_loss get_data_ch11 train_ch11 train_concise_ch11 train_2d show_trace_2d try_gpu
use_svg_display""".split()  # noqa: SIM905


def signature(fn):
    return [(p.name, p.kind, p.default) for p in inspect.signature(fn).parameters.values()]


def table(d2l, batches):
    return np.vstack([np.column_stack([d2l.to_numpy(part) for part in b]) for b in batches])


def test_signatures(d2l, book):
    for name in NAMES:
        assert signature(getattr(d2l, name)) == signature(getattr(book, name)), name


def test_the_same_rows_in_the_same_shapes(d2l, book):
    (ours, width), (theirs, book_width) = d2l.get_data_ch11(64, 700), book.get_data_ch11(64, 700)
    assert (width, len(ours)) == (book_width, len(theirs))
    for a, b in zip(next(iter(ours)), next(iter(theirs)), strict=True):
        assert (type(a), a.shape, a.dtype) == (type(b), b.shape, b.dtype)
    a, b = table(d2l, ours), table(d2l, theirs)
    # The book standardises in float32, so its columns are off by a few parts in 100,000.
    np.testing.assert_allclose(a[np.lexsort(a.T)], b[np.lexsort(b.T)], atol=1e-4)


def test_model_loss_and_evaluation(d2l, book):
    X, y = d2l.load_airfoil(100)
    ((X, y),) = d2l.load_array((X, y), 100, is_train=False)
    w, b = X[:5, :1], y[:1]
    d2l.expect("linreg", d2l.linreg(X, w, b), book.linreg(X, w, b), atol=1e-6)
    d2l.expect("loss", d2l.squared_loss(X[:, :1], y), book.squared_loss(X[:, :1], y))
    ours, theirs = (
        lib.evaluate_loss(
            lambda X: d2l.linreg(X, w, b), lib.load_array((X, y), 7), lib.squared_loss
        )
        for lib in (d2l, book)
    )
    assert ours == pytest.approx(theirs, rel=1e-5)


def test_evaluate_loss_leaves_the_shuffling_alone(d2l):
    def first_epoch(evaluate):
        d2l.set_seed(0)
        batches, _ = d2l.get_data_ch11(50, 100)
        if evaluate:
            d2l.evaluate_loss(lambda X: X[:, :1], batches, d2l.squared_loss)
        return table(d2l, batches).tolist()

    assert first_epoch(True) == first_epoch(False)


def on_our_helpers(d2l, fn):
    """A function of the book's, as if typed into a notebook that imports our adapter as d2l."""
    names = {**fn.__globals__, "d2l": d2l}
    return types.FunctionType(fn.__code__, names, fn.__name__, fn.__defaults__)


def test_the_books_own_definitions_run_on_our_helpers(d2l, book, workload, capsys):
    d2l.DATA_HUB["airfoil"] = (d2l.DATA_URL + "airfoil_self_noise.dat", "a checksum")
    get_data, train = (on_our_helpers(d2l, fn) for fn in (book.get_data_ch11, book.train_ch11))
    results = []
    for load, fit in ((get_data, train), (d2l.get_data_ch11, d2l.train_ch11)):
        d2l.set_seed(0)
        results.append(fit(workload.sgd, None, {"lr": 0.4}, *load(100)))
    theirs, ours = results
    assert len(theirs[0]) == len(ours[0]) == 15
    # The batches are the same, and the different initial weights fade.
    np.testing.assert_allclose(ours[1][5:], theirs[1][5:], atol=5e-4)
    assert capsys.readouterr().out.count(f"loss: {ours[1][-1]:.3f}, ") == 2
    d2l.set_figsize([6, 3])
    d2l.plot(*map(list, zip(*results, strict=True)), "time", "loss", legend=["a", "b"])
    assert [list(line.get_ydata()) for line in d2l.plt.gca().lines] == [theirs[1], ours[1]]


def test_train_ch11_runs_the_frameworks_own_loader(d2l, book, workload):
    ((X, y),) = d2l.load_array(d2l.load_airfoil(450), 450, is_train=False)
    curves = []
    for lib in (d2l, book):
        d2l.set_seed(0)
        loader = lib.load_array((X, y), 64, is_train=False)
        curves.append(d2l.train_ch11(workload.sgd, None, {"lr": 0.1}, loader, 5, 3)[1])
    assert curves[0] == curves[1]


def test_the_update_runs_eagerly_at_every_step(d2l, workload):
    def counting(*arguments):
        arguments[-1]["t"] += 1
        workload.sgd(*arguments)

    hyperparams = {"lr": 0.1, "t": 0}
    d2l.train_ch11(counting, None, hyperparams, *d2l.get_data_ch11(127))
    assert hyperparams["t"] == 24


def test_the_trainer_reports_divergence_and_bad_data(d2l, workload, capsys):
    batches, width = d2l.get_data_ch11(100)
    d2l.train_ch11(workload.sgd, None, {"lr": 5}, batches, width)
    assert "diverged at step" in capsys.readouterr().out
    for data, feature_dim, message in [
        (batches, 4, "feature_dim is 4, but there are 5"),
        (iter(batches), 5, "only once"),
        ([], 5, "empty"),
        (d2l.load_array((np.ones((4, 5)), np.ones((4, 2))), 2), 5, "targets of shape"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            d2l.train_ch11(workload.sgd, None, {"lr": 0.1}, data, feature_dim)
    with pytest.raises(ValueError, match="not bundled"):
        d2l.download("kaggle_house_train")


def test_accumulator_and_animator_hold_the_same_values(d2l, book):
    held = []
    for lib in (d2l, book):
        totals, animator = lib.Accumulator(2), lib.Animator(legend=["a", "b"])
        for x, y in [(1, (2.0, None)), (2, (3.0, 4.0)), ([3, 4], [5.0, 6.0])]:
            totals.add(y[0], 1)
            animator.add(x, y)
        held.append((totals[0], totals.data, animator.X, animator.Y))
        totals.reset()
        assert totals.data == [0, 0]
    assert held[0] == held[1]


@pytest.mark.parametrize(
    "series",
    [
        ([1, 2, 4],),
        ([[1, 2], [3, 4, 5]],),
        (np.arange(3), [np.ones(3), np.arange(3)]),
        ([[0, 1], [0, 1, 2]], [[1, 2], [3, 4, 5]]),
    ],
)
def test_plot_draws_the_same_lines(d2l, book, series):
    drawn = []
    for lib in (d2l, book):
        lib.plot(*series, xlabel="x", ylim=[0, 9])
        ax = plt.gca()
        drawn.append(([line.get_xydata().tolist() for line in ax.lines], ax.get_ylim()))
    assert drawn[0] == drawn[1]


@pytest.mark.parametrize("track", ["pytorch"])
def test_pytorch_gradients_pile_up_unless_cleared(d2l):
    def gradients_seen(clear):
        seen = []

        def look(params, states, hyperparams):
            seen.append(params[0].grad.clone())
            if clear:
                params[0].grad = None

        d2l.set_seed(0)
        d2l.train_ch11(look, None, {}, *d2l.get_data_ch11(1500))
        return seen

    for clear, factor in ((True, 1), (False, 2)):
        first, second = gradients_seen(clear)
        d2l.expect("the second gradient", second, factor * first, atol=1e-6)


@pytest.mark.parametrize("track", ["pytorch"])
def test_a_readers_gradient_hook_fires(d2l, workload):
    seen = []

    def hooking(params, states, hyperparams):
        if not states:
            states.append(params[0].register_hook(seen.append))
        workload.sgd(params, states, hyperparams)

    d2l.train_ch11(hooking, [], {"lr": 0.1}, *d2l.get_data_ch11(500))
    assert len(seen) == 5  # every step after the first
