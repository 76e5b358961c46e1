"""What `train` records on ordinary data: padded, ragged, sorted, or with a loss of the batch."""

from d2l_local.core.arguments import size_of
from d2l_local.seeding import Batches

import numpy as np
import pytest
from tqdm import tqdm

from tests.numpy_model import evaluate, train


def nothing(*batch):
    pass


def padded(dtype=np.int64):
    """Each token's loss, and its label. The short sequences are easy, and two are all padding."""
    rng, lengths = np.random.default_rng(0), np.repeat([0, 2, 30], [2, 6, 8])
    losses = rng.random((16, 30)) * lengths[:, None]
    labels = np.where(np.arange(30) < lengths[:, None], rng.integers(5, size=(16, 30)), -100)
    return losses.astype(np.float32), labels.astype(dtype), losses[labels != -100].mean()


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("size", [1, 2, 5, 8, 16])
@pytest.mark.parametrize("dtype", [np.int64, np.float32])
def test_padding_does_not_count_however_it_is_batched(d2l, size, dtype):
    X, y, want = padded(dtype)
    forms = {
        "mean": lambda X, y: d2l.to_numpy(X)[d2l.to_numpy(y) != -100].mean(),
        "real tokens": lambda X, y: d2l.to_numpy(X)[d2l.to_numpy(y) != -100],
    }
    batches = d2l.Batches(X, y, batch_size=size)
    history = d2l.train(
        nothing, batches, lambda X, y: X, validation=batches, metrics=forms, quiet=True
    )
    assert [curve[-1] for curve in history.curves().values()] == pytest.approx([want] * 6)


def test_the_labels_are_found_among_other_parts():
    X, y, want = padded()
    halves = [(X[i : i + 8], y[i : i + 8]) for i in (0, 8)]

    def mean(X, y):
        return X[y != -100].mean()

    with_lengths = [(X, (y >= 0).sum(1), y, y >= 0) for X, y in halves]
    assert evaluate(lambda X, _, y, mask: mean(X, y), with_lengths) == pytest.approx(want)
    named = [{"inputs": X, "labels": y} for X, y in halves]
    assert evaluate(lambda b: mean(b["inputs"], b["labels"]), named) == pytest.approx(want)
    named = [{"x": X, "y": y} for X, y in halves]
    assert evaluate(lambda b: mean(b["x"], b["y"]), named) == pytest.approx(want)
    shifted = evaluate(lambda X, y: (X * (y != -100))[:, 1:], halves)
    assert shifted == pytest.approx(mean(X[:, 1:], y[:, 1:]))


def test_unpadded_batches_of_different_lengths_count_by_their_tokens():
    batches = [(np.full((2, n), loss), np.ones((2, n), int)) for n, loss in ((1, 4.0), (3, 8.0))]
    assert evaluate(lambda X, y: X.mean(), batches) == 7


def test_a_target_of_minus_100_among_other_negatives_is_no_padding():
    y = np.array([-100, 3, -7, 4])
    assert evaluate(lambda X, y: y, Batches(y, y, batch_size=1)) == -25
    assert evaluate(lambda X, y: y, [(y, np.array([-100.0, 0, 100, 200]))]) == 50


def rows(*lengths):
    return [np.zeros((n, 3)) for n in lengths]


@pytest.mark.parametrize(
    "batch",
    [
        (rows(50, 4, 9, 9), np.zeros(4)),
        (rows(7, 7, 7, 7), np.zeros(4)),
        (rows(50, 4, 9, 9), rows(50, 4, 9, 9)),
        (tuple(rows(4, 4)), np.zeros(4)),
        (rows(4, 4), rows(4, 4)),
        (np.zeros((61, 3)), np.zeros(4)),
        (np.zeros((4, 5)), np.zeros(20)),
        ({"ids": np.zeros((4, 9)), "mask": np.zeros((4, 9))}, ["a", "b", "c", "d"]),
        {"text": ["a", "b", "c", "d"]},
    ],
)
def test_a_batch_of_four_in_any_form(batch):
    assert size_of(batch) == 4


class Stream:
    def __init__(self, batches):
        self.batches = batches

    def __iter__(self):
        return iter(self.batches)


def native(d2l, track, values):
    if track == "pytorch":
        from torch.utils.data import DataLoader, TensorDataset

        return DataLoader(TensorDataset(d2l.to_tensor(values)), 8)
    if track == "mxnet":
        from mxnet.gluon.data import DataLoader

        return DataLoader(values, 8)
    import tensorflow as tf

    return tf.data.Dataset.from_tensor_slices(values).batch(8)


@pytest.mark.parametrize("kind", ["native", "list", "stream"])
def test_the_loss_of_sorted_data_stands_for_all_of_it(d2l, track, kind):
    values = np.repeat(np.arange(10, dtype=np.float32), 960 if kind == "native" else 240)
    loader = native(d2l, track, values)
    loader = {"native": loader, "list": list(loader), "stream": Stream(list(loader))}[kind]
    history = d2l.train(nothing, loader, lambda X: X, steps=20, target=3, quiet=True)
    assert history.status == "finished"
    assert history.loss == pytest.approx([4.5] * len(history.loss), abs=0.25)


def test_the_training_loader_is_measured_whole_when_asked(d2l, track):
    values = np.random.default_rng(0).normal(size=800).astype(np.float32) ** 2
    loader = native(d2l, track, values)
    history = d2l.train(nothing, loader, lambda X: X, steps=2, eval_batches=loader, quiet=True)
    assert history.loss == pytest.approx([values.mean()] * len(history.loss))


@pytest.mark.parametrize("track", ["pytorch"])
@pytest.mark.parametrize("wrap", [iter, lambda x: tqdm(iter(list(x)), total=100, disable=True)])
def test_a_single_pass_that_has_a_length_loses_nothing(d2l, track, wrap):
    seen, values = [], np.arange(800)
    d2l.train(lambda X: seen.extend(X.tolist()), wrap(native(d2l, track, values)), len, quiet=True)
    assert seen == values.tolist()


def test_a_generators_sample_grows_with_what_it_has_given():
    batches = (np.full(4, i / 100) for i in range(900))
    assert train(nothing, batches, lambda X: X, quiet=True).loss[-1] == pytest.approx(4.5, abs=0.2)


@pytest.mark.parametrize("options", [{}, {"steps": 9}, {"record_every": 64}])
def test_a_loss_that_depends_on_the_batch_gets_the_readers_own(d2l, options):
    batches = d2l.Batches(np.arange(3000), batch_size=16, drop_last=True)
    assert set(d2l.train(nothing, batches, len, quiet=True, **options).loss) == {16}


def test_shuffled_batches_are_evaluated_shuffled():
    batches = Batches(np.repeat([0, 1], 512), batch_size=64, seed=0)
    assert train(nothing, batches, np.std, quiet=True).loss[0] == pytest.approx(0.5, abs=0.02)


@pytest.mark.parametrize("listed", [False, True])
@pytest.mark.parametrize("held_out", [0, 256, 2000])
def test_evaluation_adds_about_a_third(listed, held_out):
    def loss(X):
        evaluated.append(len(X))
        return X

    evaluated, batches = [], Batches(np.arange(6400), batch_size=64)
    validation = Batches(np.arange(held_out), batch_size=64) if held_out else None
    data = list(batches) if listed else batches
    history = train(nothing, data, loss, 4, validation=validation, quiet=True)
    ends = 2 * ((2048 if listed else 6400) + held_out)
    assert 0 < sum(evaluated) - ends <= 25_600 / 3
    assert listed or history.loss[0] == history.loss[-1] == 3199.5


def test_a_lucky_sample_does_not_reach_the_target():
    batches = Batches(np.arange(6400.0), batch_size=64)
    brief, whole = train(nothing, batches, lambda X: X, 4, quiet=True).loss[1], 3199.5
    sign = np.sign(whole - brief)
    target = sign * (brief + whole) / 2
    history = train(nothing, batches, lambda X: sign * X, 4, target=target, quiet=True)
    assert sign and history.status == "finished"


def slope_of_a_cube(d2l, track):
    """A loss that takes a derivative, the way that each framework's step would call it."""
    if track == "pytorch":
        import torch

        return lambda X: torch.autograd.grad(X.requires_grad_().pow(3).sum(), X)[0]
    if track == "mxnet":
        from mxnet import autograd

        return lambda X: X.attach_grad() or autograd.grad(X * X * X, [X])[0]
    import tensorflow as tf

    return tf.function(lambda X: tf.gradients(X**3, X)[0], autograph=False)


def test_a_loss_may_take_a_derivative(d2l, track):
    batches = d2l.Batches([1.0, 3.0], batch_size=1)
    assert d2l.train(nothing, batches, slope_of_a_cube(d2l, track), quiet=True).loss == [15] * 3


@pytest.mark.parametrize("track", ["pytorch"])
def test_a_loss_that_calls_backward_leaves_the_gradients_alone(d2l):
    import torch

    def loss(X):
        model(X.requires_grad_()).sum().backward()
        return X.grad

    model = torch.nn.Linear(1, 1)
    model.weight.grad = torch.ones(1, 1)
    d2l.train(nothing, d2l.Batches([[1.0], [3.0]], batch_size=1), loss, quiet=True)
    assert (model.weight.grad.item(), model.bias.grad) == (1, None)


@pytest.mark.parametrize("track", ["tensorflow"])
def test_a_graph_traced_for_training_leaves_batchnorm_alone(d2l, capsys):
    import keras
    import tensorflow as tf

    norm = keras.Sequential([keras.Input((1,)), keras.layers.BatchNormalization()])
    traced = tf.function(lambda X: norm(X, training=True), autograph=False)
    graph = traced.get_concrete_function(tf.TensorSpec((None, 1)))
    d2l.train(nothing, d2l.Batches([[1.0], [3.0]], batch_size=2), lambda X: graph(X), plot=False)
    assert [w.tolist() for w in norm.get_weights()[2:]] == [[0], [1]]
    assert capsys.readouterr().out.count("traced for training") == 1


def test_a_device_that_is_not_there_is_refused(d2l, track):
    absent = {"pytorch": "cuda:99", "tensorflow": "GPU:99"}.get(track)
    if track == "mxnet":
        import mxnet as mx

        absent = mx.gpu(99)
    with pytest.raises(Exception, match=r"GPU|CUDA|NVIDIA"):
        d2l.Batches([1.0], batch_size=1, device=absent)
