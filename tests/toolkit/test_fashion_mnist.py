"""The bundled subset, a reader's folder, and downloads from a server on loopback."""

import gzip
import hashlib
import socket

from d2l_local.data import fashion_mnist
from d2l_local.data.fashion_mnist import load_fashion_mnist

import numpy as np
import pytest

from tools.fashion_subset import balanced_rows

RNG = np.random.default_rng(0)
SHAPES = [(6, 28, 28), (6,), (3, 28, 28), (3,)]
PARTS = [RNG.integers(256 if len(s) > 1 else 10, size=s, dtype=np.uint8) for s in SHAPES]
RAW = {
    name: bytes([0, 0, 8, part.ndim]) + np.array(part.shape, ">u4").tobytes() + part.tobytes()
    for name, part in zip(fashion_mnist.FILES, PARTS, strict=True)
}
PACKED = {f"{name}.gz": gzip.compress(raw) for name, raw in RAW.items()}
FIRST, _, THIRD, _ = PACKED


@pytest.fixture(autouse=True)
def server(site, monkeypatch):
    """Stands in for the official site in every test here, with a tiny data set."""
    site.files, site.flaky, site.cache = PACKED, THIRD, site.cache / "fashion-mnist"
    sums = {
        name: (hashlib.md5(PACKED[f"{name}.gz"]).hexdigest(), hashlib.sha1(raw).hexdigest())
        for name, raw in RAW.items()
    }
    monkeypatch.setattr(fashion_mnist, "FILES", sums)
    monkeypatch.setattr(fashion_mnist, "URL", site.url)
    return site


def assert_is_the_tiny_set(loaded):
    for (images, labels), (pixels, classes) in zip(loaded, (PARTS[:2], PARTS[2:]), strict=True):
        np.testing.assert_allclose(images, pixels / 255, atol=1e-7)
        np.testing.assert_array_equal(labels, classes)


def test_the_subset_is_balanced_and_needs_no_network(server):
    train, test = load_fashion_mnist()
    for (images, labels), per_class in ((train, 1000), (test, 200)):
        assert images.shape == (10 * per_class, 28, 28)
        assert (images.dtype, labels.dtype) == (np.float32, np.int64)
        assert (images.min(), images.max()) == (0, 1)
        assert np.bincount(labels).tolist() == [per_class] * 10
    assert server.asked == []


def test_the_subsets_labels_belong_to_its_images():
    (images, labels), (test_images, test_labels) = load_fashion_mnist()
    means = np.array([images[labels == label].mean(axis=0) for label in range(10)])
    nearest = ((test_images[:, None] - means) ** 2).sum(axis=(2, 3)).argmin(axis=1)
    assert (nearest == test_labels).mean() > 0.6  # chance is 0.1


def test_the_subset_takes_the_first_of_each_class():
    assert balanced_rows(np.array([1, 1, 1, 0, 1, 0, 0]), 2).tolist() == [0, 1, 3, 5]


def test_a_download_shows_progress_is_cached_and_mends_itself(server, capsys):
    assert_is_the_tiny_set(load_fashion_mnist(full=True))
    assert "100%" in capsys.readouterr().err
    (server.cache / FIRST).write_bytes(PACKED[FIRST][:50])
    assert_is_the_tiny_set(load_fashion_mnist(full=True))
    assert server.asked == [*PACKED, FIRST]


@pytest.mark.parametrize(
    ("fault", "message"),
    [("cut", "cut short"), ("short", "truncated"), ("page", "error page"), ("gone", "404")],
)
def test_a_failed_download_says_why_and_leaves_nothing_broken(server, fault, message):
    server.fault = fault
    with pytest.raises(OSError, match=f"{THIRD}: .*{message}"):
        load_fashion_mnist(full=True)
    kept = {path.name: path.read_bytes() for path in server.cache.iterdir()}
    assert kept == dict(list(PACKED.items())[:2])
    server.fault = None
    assert_is_the_tiny_set(load_fashion_mnist(full=True))


def test_no_network(server, monkeypatch):
    with socket.socket() as silent:  # bound, and not listening
        silent.bind(("127.0.0.1", 0))
        monkeypatch.setattr(fashion_mnist, "URL", f"http://127.0.0.1:{silent.getsockname()[1]}")
        with pytest.raises(OSError, match=r"no network.*folder="):
            load_fashion_mnist(full=True)
    assert list(server.cache.glob("*")) == []


def test_a_cache_that_cannot_be_written(server):
    server.cache.parent.write_text("a file is in the way")
    with pytest.raises(OSError, match="D2L_LOCAL_CACHE"):
        load_fashion_mnist(full=True)


@pytest.mark.parametrize(
    "files",
    [
        PACKED,
        RAW,
        {f"{name}.gz": raw for name, raw in RAW.items()},
        {f"{name}.gz": gzip.compress(raw, 1, mtime=7) for name, raw in RAW.items()},
    ],
    ids=["official", "unpacked", "unpacked under the old name", "packed again"],
)
def test_a_readers_folder(server, tmp_path, files):
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
    assert_is_the_tiny_set(load_fashion_mnist(full=True, folder=tmp_path))
    first = tmp_path / next(iter(files))
    for damaged in (first.read_bytes()[:200], b"<html>", b""):
        first.write_bytes(damaged)
        with pytest.raises(ValueError, match=f"{first.name} is truncated"):
            load_fashion_mnist(full=True, folder=str(tmp_path))
        assert first.read_bytes() == damaged
    first.unlink()
    with pytest.raises(FileNotFoundError, match=f"does not hold {FIRST}"):
        load_fashion_mnist(full=True, folder=tmp_path)
    assert server.asked == []


def test_a_misplaced_folder_is_not_ignored(server, tmp_path):
    with pytest.raises(ValueError, match="full=True"):
        load_fashion_mnist(folder=tmp_path)
    with pytest.raises(TypeError, match="folder="):
        load_fashion_mnist(tmp_path)
    assert server.asked == []
