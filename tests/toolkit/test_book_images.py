"""The names that the book's scheduler, compiler and asynchrony sections use."""

import re

from d2l_local.data import fashion_mnist

import numpy as np
import pytest

from tests.toolkit.test_book import signature

REPORT = r"loss (\S+), train acc (\S+), test acc (\S+)\n[\d.]+ examples/sec on \S+\n$"


@pytest.fixture(autouse=True)
def empty_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("D2L_LOCAL_CACHE", str(tmp_path))


def linear(track):
    if track == "pytorch":
        from torch import nn

        return nn.Sequential(nn.Flatten(), nn.Dropout(0.1), nn.Linear(784, 10))
    if track == "mxnet":
        from mxnet.gluon import nn

        return nn.Dense(10)
    import keras

    return lambda: keras.Sequential([keras.layers.Flatten(), keras.layers.Dense(10)])


def test_signatures(d2l, book):
    names = ["load_data_fashion_mnist", "accuracy", "train_ch6", "Benchmark"]
    for name in [
        *names,
        "TrainCallback" if hasattr(book, "TrainCallback") else "evaluate_accuracy_gpu",
    ]:
        assert signature(getattr(d2l, name)) == signature(getattr(book, name)), name


def test_accuracy_is_the_books_count(d2l, book):
    scores, labels = d2l.to_tensor(np.eye(4)), d2l.to_tensor(np.int32([0, 1, 2, 0]))
    for guesses, right in ((scores, 3), (d2l.to_tensor([0.0, 1, 1, 1]), 2)):
        assert d2l.accuracy(guesses, labels) == book.accuracy(guesses, labels) == right
    assert d2l.accuracy(d2l.to_tensor([[0.0], [1], [1], [1]]), labels) == 2
    with pytest.raises(ValueError, match="4 predictions for 2 labels"):
        d2l.accuracy(scores, labels[:2])


@pytest.mark.parametrize("resize", [None, 56])
def test_images_have_the_books_layout(d2l, track, resize, capsys):
    train, test = d2l.load_data_fashion_mnist(256, resize)
    assert "bundled 10,000" in capsys.readouterr().out
    assert (len(train), len(test)) == (40, 8)
    X, y = map(d2l.to_numpy, next(iter(test)))
    side, images, labels = resize or 28, *d2l.load_fashion_mnist()[1]
    assert X.shape == ((256, side, side, 1) if track == "tensorflow" else (256, 1, side, side))
    assert (X.dtype, y.dtype) == (np.float32, np.int64 if track == "pytorch" else np.int32)
    assert y.tolist() == labels[:256].tolist()
    means = X.reshape(256, -1).mean(1)
    np.testing.assert_allclose(means, images[:256].mean((1, 2)), rtol=1e-5)
    first, second = (d2l.to_numpy(next(iter(train))[1]).tolist() for _ in range(2))
    assert first != second


@pytest.mark.parametrize("track", ["pytorch"])
def test_resizing_is_bilinear(d2l):
    import torch

    plain, large = (next(iter(d2l.load_data_fashion_mnist(8, r)[1]))[0] for r in (None, (96, 40)))
    want = torch.nn.functional.interpolate(plain, (96, 40), mode="bilinear")
    d2l.expect("resized", large, want, atol=1e-5)


def test_the_whole_set_is_found_in_the_cache(tmp_path):
    (folder := tmp_path / "fashion-mnist").mkdir()
    for name in fashion_mnist.FILES:
        assert fashion_mnist.downloaded() is None
        (folder / f"{name}.gz").touch()
    assert fashion_mnist.downloaded() == folder


@pytest.mark.filterwarnings("ignore:`shuffle=True`")
def test_train_ch6_learns_and_reports_as_the_book_does(d2l, book, track, capsys):
    _, test = d2l.load_data_fashion_mnist(200)  # unshuffled, so that both get the same batches
    reports = []
    for lib in (book, d2l):
        d2l.set_seed(0)
        net = linear(track)
        net = lib.train_ch6(net, test, test, 2, 0.1, d2l.try_gpu()) or net
        reports.append([float(x) for x in re.search(REPORT, capsys.readouterr().out).groups()])
    assert reports[1] == pytest.approx(reports[0], abs=0.0011)  # three decimals are printed
    assert reports[1][2] == pytest.approx(d2l.evaluate_accuracy_gpu(net, test), abs=6e-4)
    assert reports[1][2] > 0.5


def test_benchmark_prints_and_does_not_wait(d2l, clock, monkeypatch, capsys):
    monkeypatch.setattr(d2l.Timer, "wait", lambda _: clock.advance(100))
    with d2l.Benchmark("queued"):
        clock.advance(0.25)
    assert capsys.readouterr().out == "queued: 0.2500 sec\n"
