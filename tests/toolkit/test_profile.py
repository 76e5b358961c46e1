"""`profile` counts calls and bytes. Its times are only held to add up."""

import os

from d2l_local.measure.profile import OUTSIDE, Profile

import numpy as np
import pytest

from tests.cnn import CLASSIFIERS

MEMORY = """
import importlib, numpy as np
d2l = importlib.import_module({adapter!r})
held = [d2l.to_tensor(np.ones(3_000_000))]
x = d2l.to_tensor(np.ones(1_000_000))
def three_at_once():
    held.append([x + 1, x + 2, x + 3])
    d2l.synchronize()
    held.pop()
for _ in range(2):
    print(d2l.profile(three_at_once).peak_bytes)
"""


def test_operators_are_counted_after_the_warm_up(d2l):
    x, calls = d2l.to_tensor(np.ones((4, 4))), []

    def fn():
        calls.append([d2l.sin(x) for _ in range(7)])

    for warmup in (0, 2):
        result = d2l.profile(fn, warmup=warmup)
        assert [n for name, (n, _) in result.operators.items() if "sin" in name.lower()] == [7]
    assert len(calls) == 4 and result.layers == {}
    with pytest.raises(ValueError, match="pass the model"):
        result.table("layer")


def test_no_file_is_deleted_or_made(d2l, tmp_path, monkeypatch):
    """MXNet's profiler deletes the file that it is to write, and root can delete /dev/null."""
    files = {tmp_path / "null", tmp_path / "profile.json"}
    for file in files:
        file.touch()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os, "devnull", str(tmp_path / "null"))
    d2l.profile(lambda: None)
    assert set(tmp_path.iterdir()) == files


def test_the_peak_is_what_the_call_adds(d2l, fresh):
    said = fresh(MEMORY.format(adapter=d2l.__name__), TF_CPU_ALLOCATOR_USE_BFC="true")
    # TensorFlow's allocator does not split a free block that is only a little too large.
    assert [12e6 <= int(peak) < 13e6 for peak in said.split()] == [True, True]


def test_a_training_step_is_traced_to_its_layers(d2l, track, capfd):
    net = CLASSIFIERS[track](d2l, n=32)
    batch = next(iter(net.loader))
    result = d2l.profile(lambda: net.step(*batch), net.model)
    assert capfd.readouterr() == ("", "")
    for kind in ("conv2d", "batchnorm", "dropout"):
        (passes,) = (p for name, p in result.layers.items() if f"({kind}" in name.lower())
        assert passes[0] > 0 and (passes[1] > 0) == (track != "mxnet")
    assert OUTSIDE in result.layers
    for by in ("operator", "layer"):
        assert sum(result.table(by)["share"]) == pytest.approx(1)
    assert ("backward pass" in repr(result)) == (track == "mxnet")
    assert (result.peak_bytes is None) == ("no peak memory" in repr(result))
    assert [ax.get_title() for ax in result.plot().figure.axes] == ["by operator", "by layer"]

    forward = d2l.profile(lambda: net.true_scores(batch[0]), net.model)
    assert any("conv2d" in name.lower() for name in forward.layers)
    assert not any(back for _, back in forward.layers.values())


def test_an_error_leaves_the_profiler_ready(d2l, track):
    net = CLASSIFIERS[track](d2l, n=32)
    X, _ = next(iter(net.loader))
    with pytest.raises(ZeroDivisionError):
        d2l.profile(lambda: (net.model(X), 1 / 0), net.model, warmup=0)
    with pytest.raises(TypeError, match="lambda"):
        d2l.profile(X)
    assert d2l.profile(lambda: None).operators == {}
    assert d2l.profile(lambda: net.model(X)).operators


def test_the_slowest_come_first_and_the_rest_are_added_up():
    result = Profile({f"<op{i}>": (i, float(i)) for i in range(1, 6)})
    table = result.table(top=2)
    assert table["operator"] == ["<op5>", "<op4>", "3 others"]
    assert (table["calls"], table["share"]) == ([5, 4, 6], [5 / 15, 4 / 15, 6 / 15])
    assert "<op" not in result._repr_html_()
    assert not Profile().plot().patches and "0 operator calls" in repr(Profile())
