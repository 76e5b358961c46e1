"""MobileNetV3 from Keras's layers."""

from typing import Any

from d2l_local.models.mobilenet import NORM_EPSILON, NORM_MEMORY, Block, Conv, Excite

import numpy as np
import tensorflow as tf

layers = tf.keras.layers


def make(blocks: list[Block], hidden: np.ndarray, scores: np.ndarray, dropout: float) -> Any:
    x = images = tf.keras.Input((None, None, 3))
    for block in blocks:
        shortcut = x
        for layer in block.layers:
            x = _excite(x, layer) if isinstance(layer, Excite) else _convolve(x, layer)
        x = x + shortcut if block.residual else x
    x = _dense(layers.GlobalAveragePooling2D()(x), hidden, "hard_swish")
    return tf.keras.Model(images, _dense(layers.Dropout(dropout)(x), scores, None))


def _convolve(x: Any, layer: Conv) -> Any:
    weight, stride, groups, activation = layer
    outputs, _, kernel, _ = weight.shape
    if stride > 1:  # where "same" would pad one side more than the other
        x = layers.ZeroPadding2D(kernel // 2)(x)
    options = {"strides": stride, "padding": "valid" if stride > 1 else "same", "use_bias": False}
    if groups == 1:
        conv, weight = layers.Conv2D(outputs, kernel, **options), weight.transpose(2, 3, 1, 0)
    else:
        conv, weight = layers.DepthwiseConv2D(kernel, **options), weight.transpose(2, 3, 0, 1)
    x = layers.BatchNormalization(momentum=NORM_MEMORY, epsilon=NORM_EPSILON)(conv(x))
    conv.kernel.assign(weight)
    return layers.Activation(activation)(x) if activation else x


def _excite(x: Any, layer: Excite) -> Any:
    means = layers.GlobalAveragePooling2D(keepdims=True)(x)
    return x * _dense(_dense(means, layer.squeeze, "relu"), layer.expand, "hard_sigmoid")


def _dense(x: Any, weight: np.ndarray, activation: str | None) -> Any:
    dense = layers.Dense(len(weight), activation, kernel_initializer="zeros")
    x = dense(x)
    dense.kernel.assign(weight.T)
    return x
