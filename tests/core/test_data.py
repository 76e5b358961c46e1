from d2l_local.data import airfoil, files
from d2l_local.data.airfoil import load_airfoil
from d2l_local.seeding import Batches, initial_weights, set_seed

import numpy as np
import pandas as pd
import pytest


def epoch(batches):
    return np.concatenate([batch[0] for batch in batches]).tolist()


def test_airfoil_has_its_known_optimum_and_curvature(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    X, y = load_airfoil()
    assert (X.shape, y.shape, X.dtype, y.dtype) == ((1500, 5), (1500,), np.float32, np.float32)
    A = np.column_stack([X, np.ones(1500)])
    assert np.linalg.lstsq(A, y, rcond=None)[1][0] / 3000 == pytest.approx(0.241688, abs=1e-6)
    assert np.linalg.eigvalsh(A.T @ A / 1500)[[0, -1]] == pytest.approx([0.1737, 2.0985], abs=1e-4)


def test_airfoil_as_measured():
    X, y = load_airfoil(1503, standardize=False)
    assert [*X[0], y[0]] == pytest.approx([800, 0, 0.3048, 71.3, 0.00266337, 126.201])
    with pytest.raises(ValueError, match="only 1503 rows"):
        load_airfoil(1504)


def test_a_damaged_airfoil_file_is_refused_but_crlf_is_not(tmp_path, monkeypatch):
    original, path = airfoil.airfoil_path().read_bytes(), tmp_path / "data" / airfoil.AIRFOIL_FILE
    monkeypatch.setattr(files, "PACKAGE", tmp_path / "d2l_local")
    path.parent.mkdir()
    with pytest.raises(FileNotFoundError, match="Restore"):
        load_airfoil()
    path.write_bytes(original[:-40])
    with pytest.raises(ValueError, match="checksum"):
        load_airfoil()
    path.write_bytes(original.replace(b"\n", b"\r\n"))
    assert len(load_airfoil()[1]) == 1500


@pytest.mark.parametrize("batch_size", [1, 7, 64, 127, 1499, 1500, 4000])
def test_each_epoch_is_a_new_permutation_with_the_short_batch_kept(batch_size):
    batches = Batches(np.arange(1500), -np.arange(1500), batch_size=batch_size, seed=3)
    rng = np.random.default_rng(3)
    assert [epoch(batches), epoch(batches)] == [rng.permutation(1500).tolist() for _ in range(2)]
    full, rest = divmod(1500, batch_size)
    sizes = [batch_size] * full + [rest] * (rest > 0)
    assert ([len(X) for X, _ in batches], len(batches)) == (sizes, len(sizes))
    assert all(np.array_equal(X, -y) for X, y in batches)


def test_sequential_and_replacement_orders():
    rows = np.arange(1000)
    assert epoch(Batches(rows, batch_size=7, order="sequential")) == rows.tolist()
    drawn = epoch(Batches(rows, batch_size=7, order="replacement", seed=0))
    assert len(drawn) == 1000
    assert len(set(drawn)) == pytest.approx(1000 * (1 - 1 / np.e), abs=50)


def test_set_seed_decides_orders_and_weights_independently():
    def draw(seed, weights_first):
        set_seed(seed)
        weights = initial_weights(3) if weights_first else None
        orders = [epoch(Batches(np.arange(20), batch_size=5)) for _ in range(2)]
        return orders, (weights if weights_first else initial_weights(3)).tolist()

    orders, weights = draw(1, True)
    assert draw(1, False) == (orders, weights)
    assert orders[0] != orders[1]
    assert all(a != b for a, b in zip(draw(2, True), (orders, weights), strict=True))


def test_a_step_that_changes_its_batch_cannot_change_the_data():
    data = np.ones(6, dtype=np.float32)
    for (X,) in Batches(data, batch_size=6, order="sequential"):
        X *= 0
    assert data.sum() == 6


def test_adapters_yield_native_tensors_and_accept_them(d2l, track):
    X, labels = np.arange(12.0).reshape(6, 2), np.arange(6)
    (batch,) = d2l.Batches(X, labels, batch_size=6, order="sequential")
    assert type(batch[0]).__module__.split(".")[0] == track.replace("pytorch", "torch")
    assert [d2l.to_numpy(part).dtype for part in batch] == [np.float32, labels.dtype]
    (again,) = d2l.Batches(*batch, batch_size=6, order="sequential")
    np.testing.assert_array_equal(d2l.to_numpy(again[0]), X)
    (wide,) = d2l.Batches(X, batch_size=6, dtype=None)
    assert d2l.to_numpy(wide[0]).dtype == np.float64


@pytest.mark.parametrize("track", ["tensorflow"])
def test_keras_variables_convert_too(d2l):
    import keras

    assert d2l.to_numpy(keras.Variable(np.ones(2))).tolist() == [1, 1]


@pytest.mark.parametrize(
    ("arrays", "options", "message"),
    [
        ([[1, 2]], {"batch_size": 0}, "batch_size must be at least 1"),
        ([[1, 2]], {"batch_size": -3}, "batch_size must be at least 1"),
        ([[1, 2]], {"batch_size": 2.5}, "batch_size must be a whole number"),
        ([[1, 2]], {"batch_size": True}, "batch_size must be a whole number"),
        ([[1, 2]], {"batch_size": 1, "order": "random"}, "order must be one of"),
        ([[1, 2]], {"batch_size": 1, "seed": -1}, "seed must be at least 0"),
        ([[], []], {"batch_size": 1}, "empty"),
        ([], {"batch_size": 1}, "empty"),
        ([[1, 2, 3], [1, 2]], {"batch_size": 1}, r"same length, but have \[3, 2\]"),
        ([["a", "b"]], {"batch_size": 1}, "must be numbers"),
        ([[1, 2], 5], {"batch_size": 1}, "one row per example"),
    ],
)
def test_bad_batches_are_refused_at_once(arrays, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        Batches(*arrays, **options)


def test_drop_last_leaves_out_a_different_short_batch_each_epoch():
    batches = Batches(np.arange(11), batch_size=4, drop_last=True, seed=0)
    assert len(batches) == 2 and [len(X) for (X,) in batches] == [4, 4]
    assert len({row for _ in range(9) for row in epoch(batches)}) == 11
    with pytest.raises(ValueError, match="no batch of 12"):
        Batches(np.arange(11), batch_size=12, drop_last=True)


def test_a_data_frame_may_have_boolean_columns():
    frame = pd.DataFrame(
        {"age": [30, 41], "town": ["a", "b"], "fee": pd.array([1.5, 2], "Float64")}
    )
    ((X,),) = Batches(pd.get_dummies(frame), batch_size=2, order="sequential")
    assert X.dtype == np.float32 and X.tolist() == [[30, 1.5, 1, 0], [41, 2, 0, 1]]
    with pytest.raises(TypeError, match=r"\['town'\] are not"):
        Batches(frame, batch_size=2)
    frame.loc[0, "fee"] = None
    with pytest.raises(ValueError, match=r"\['fee'\] have missing"):
        Batches(pd.get_dummies(frame), batch_size=2)
