"""A small GPT from Gluon's layers. Chapter 17 shows these definitions as they stand here."""

from typing import Any

from d2l_local.models.gpt import layer_at

import mxnet as mx
from mxnet.gluon import nn


def attend(F: Any, q: Any, k: Any, v: Any, size: int) -> Any:
    """Causal attention. q, k and v are (batch, heads, length, size), and so is the result."""
    scores = F.npx.batch_dot(q * size**-0.5, k, transpose_b=True)
    places = F.npx.arange_like(q, axis=2)
    ahead = F.npx.relu(places.reshape(1, -1) - places.reshape(-1, 1))  # positive in the future
    weights = F.npx.softmax(scores - 1e9 * ahead, axis=-1)
    return F.npx.batch_dot(weights, v)


def dense(inputs: int, outputs: int) -> nn.Dense:
    return nn.Dense(outputs, in_units=inputs, use_bias=False, flatten=False)


class Attention(nn.HybridBlock):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads, self.size, self.attend = heads, width // heads, attend
        self.qkv = dense(width, 3 * width)
        self.mix = dense(width, width)

    def hybrid_forward(self, F: Any, x: Any) -> Any:
        # x is (batch, length, width). In a new shape, -2 keeps an axis and -1 takes what is left.
        parts = F.npx.reshape(self.qkv(x), (-2, -2, 3 * self.heads, -1))
        parts = parts.transpose(0, 2, 1, 3)  # (batch, 3 * heads, length, size)
        q, k, v = F.np.split(parts, 3, axis=1)  # each (batch, heads, length, size)
        found = self.attend(F, q, k, v, self.size)
        side_by_side = F.npx.reshape(found.transpose(0, 2, 1, 3), (-2, -2, -1))  # shaped like x
        return self.mix(side_by_side)


class Block(nn.HybridBlock):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(in_channels=width), nn.LayerNorm(in_channels=width)
        self.attention = Attention(width, heads)
        self.widen = dense(width, 4 * width)
        self.narrow = dense(4 * width, width)

    def hybrid_forward(self, F: Any, x: Any) -> Any:
        x = x + self.attention(self.norm1(x))
        hidden = F.npx.leaky_relu(self.widen(self.norm2(x)), act_type="gelu")  # MXNet's GELU
        return x + self.narrow(hidden)


class GPT(nn.HybridBlock):
    def __init__(self, vocabulary: int, width: int, layers: int, heads: int, context: int) -> None:
        super().__init__()
        self.context = context
        self.tokens = nn.Embedding(vocabulary, width)
        self.positions = nn.Embedding(context, width)
        self.blocks = nn.HybridSequential()
        self.blocks.add(*(Block(width, heads) for _ in range(layers)))
        self.norm = nn.LayerNorm(in_channels=width)
        self.scores = dense(width, vocabulary)

    def forward(self, tokens: Any) -> Any:
        if isinstance(tokens, mx.np.ndarray) and tokens.shape[1] > self.context:
            raise ValueError(
                f"{tokens.shape[1]} tokens are more than the context of {self.context}"
            )
        return super().forward(tokens)

    def hybrid_forward(self, F: Any, tokens: Any) -> Any:
        x = self.tokens(tokens) + self.positions(F.npx.arange_like(tokens, axis=1))
        return self.scores(self.norm(self.blocks(x)))


def make_gpt(matrices: dict[str, Any], *sizes: int) -> GPT:
    model = GPT(*sizes)
    model.initialize()
    for path, matrix in matrices.items():
        layer_at(model, path).weight.set_data(mx.np.array(matrix))
    return model
