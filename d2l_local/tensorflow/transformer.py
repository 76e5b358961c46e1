"""A small GPT from Keras's layers. Chapter 17 shows these definitions as they stand here."""

from typing import Any

from d2l_local.models.gpt import layer_at

import keras
import tensorflow as tf


def attend(q: tf.Tensor, k: tf.Tensor, v: tf.Tensor) -> tf.Tensor:
    """Causal attention. Each argument is (batch, heads, length, size), and so is the result."""
    scores = tf.matmul(q * q.shape[-1] ** -0.5, k, transpose_b=True)
    places = tf.range(tf.shape(q)[2])
    mask = tf.where(places[None, :] > places[:, None], float("-inf"), 0.0)
    weights = tf.nn.softmax(scores + tf.cast(mask, q.dtype))
    return weights @ v


class Attention(keras.Layer):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads, self.size, self.attend = heads, width // heads, attend
        self.qkv = keras.layers.Dense(3 * width, use_bias=False)
        self.mix = keras.layers.Dense(width, use_bias=False)

    def call(self, x: tf.Tensor) -> tf.Tensor:
        batch, length = tf.shape(x)[0], tf.shape(x)[1]
        parts = tf.reshape(self.qkv(x), (batch, length, 3 * self.heads, self.size))
        parts = tf.transpose(parts, (0, 2, 1, 3))  # (batch, 3 * heads, length, size)
        q, k, v = tf.split(parts, 3, axis=1)  # each (batch, heads, length, size)
        found = tf.transpose(self.attend(q, k, v), (0, 2, 1, 3))  # (batch, length, heads, size)
        side_by_side = tf.reshape(found, (batch, length, self.heads * self.size))
        return self.mix(side_by_side)


class Block(keras.Layer):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.norm1 = keras.layers.LayerNormalization(epsilon=1e-5)
        self.attention = Attention(width, heads)
        self.norm2 = keras.layers.LayerNormalization(epsilon=1e-5)
        self.widen = keras.layers.Dense(4 * width, use_bias=False)
        self.narrow = keras.layers.Dense(width, use_bias=False)

    def call(self, x: tf.Tensor) -> tf.Tensor:
        x = x + self.attention(self.norm1(x))
        hidden = tf.nn.gelu(self.widen(self.norm2(x)))
        return x + self.narrow(hidden)


class GPT(keras.Model):
    def __init__(self, vocabulary: int, width: int, layers: int, heads: int, context: int) -> None:
        super().__init__()
        self.context = context
        self.tokens = keras.layers.Embedding(vocabulary, width)
        self.positions = keras.layers.Embedding(context, width)
        self.blocks = [Block(width, heads) for _ in range(layers)]
        self.norm = keras.layers.LayerNormalization(epsilon=1e-5)
        self.scores = keras.layers.Dense(vocabulary, use_bias=False)

    def call(self, tokens: tf.Tensor) -> tf.Tensor:
        if (tokens.shape[1] or 0) > self.context:
            raise ValueError(
                f"{tokens.shape[1]} tokens are more than the context of {self.context}"
            )
        x = self.tokens(tokens) + self.positions(tf.range(tf.shape(tokens)[1]))
        for block in self.blocks:
            x = block(x)
        return self.scores(self.norm(x))


def make_gpt(matrices: dict[str, Any], *sizes: int) -> GPT:
    model = GPT(*sizes)
    model(tf.zeros((1, 1), tf.int64))  # Keras makes its variables at the first call
    for path, matrix in matrices.items():
        layer = layer_at(model, path)
        layer.set_weights([matrix.T if isinstance(layer, keras.layers.Dense) else matrix])
    return model
