"""MobileNetV3 against the published counts, and against its own table run in NumPy."""

from d2l_local.models.mobilenet import NORM_EPSILON, Excite, mobilenet_v3

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

TRAINABLE = {
    "pytorch": lambda model: [p for p in model.parameters() if p.requires_grad],
    "mxnet": lambda model: [p for p in model.collect_params().values() if p.grad_req != "null"],
    "tensorflow": lambda model: model.trainable_variables,
}


@pytest.mark.parametrize(("size", "published"), [("small", 2_542_856), ("large", 5_483_032)])
def test_trainable_parameters(d2l, track, size, published):
    assert sum(np.prod(p.shape) for p in TRAINABLE[track](d2l.mobilenet_v3(size))) == published


def hard_sigmoid(x):
    return np.clip(x / 6 + 0.5, 0, 1)


ACTIVATIONS = {"relu": lambda x: x.clip(0), "hard_swish": lambda x: x * hard_sigmoid(x)}


def numpy_layer(x, layer):
    if isinstance(layer, Excite):
        gate = hard_sigmoid((x.mean(axis=(2, 3)) @ layer.squeeze.T).clip(0) @ layer.expand.T)
        return x * gate[:, :, None, None]
    weight, stride, groups, activation = layer
    k = weight.shape[-1]
    padded = np.pad(x, [(0, 0)] * 2 + [(k // 2, k // 2)] * 2)
    windows = sliding_window_view(padded, (k, k), (2, 3))[:, :, ::stride, ::stride]
    x = np.einsum("nchwij,ocij->nohw" if groups == 1 else "nchwij,cqij->nchw", windows, weight)
    x = (x - x.mean((0, 2, 3), keepdims=True)) / np.sqrt(
        x.var((0, 2, 3), keepdims=True) + NORM_EPSILON
    )
    return ACTIVATIONS[activation](x) if activation else x


def test_every_framework_computes_the_tables_network(d2l, track):
    x = images = np.random.default_rng(0).random((8, 3, 32, 40))
    blocks, hidden, last, _ = mobilenet_v3("small", 10, seed=3)
    for block in blocks:
        shortcut = x
        for layer in block.layers:
            x = numpy_layer(x, layer)
        x = x + shortcut if block.residual else x
    want = ACTIVATIONS["hard_swish"](x.mean(axis=(2, 3)) @ hidden.T) @ last.T

    model = d2l.mobilenet_v3("small", 10, dropout=0, seed=3)
    X = d2l.Batches.to_tensor(images.astype(np.float32))
    if track == "mxnet":
        with d2l.native.mx.autograd.train_mode():
            d2l.expect("the scores", model(X), want, atol=1e-3)
            model.hybridize()
            got = model(X)
    else:
        got = model(X) if track == "pytorch" else model(np.moveaxis(X, 1, 3), training=True)
    d2l.expect("the scores", got, want, atol=1e-3)


def test_an_unknown_size():
    with pytest.raises(ValueError, match=r"'small', 'large'.*'medium'"):
        mobilenet_v3("medium")
