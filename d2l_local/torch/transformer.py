"""A small GPT from PyTorch's layers. Chapter 17 shows these definitions as they stand here."""

from typing import Any

from d2l_local.models.gpt import layer_at

import torch
from torch import Tensor, nn


def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Causal attention. Each argument is (batch, heads, length, size), and so is the result."""
    length, size = q.shape[-2:]
    scores = (q * size**-0.5) @ k.transpose(-1, -2)
    # triu(1) keeps what is above the diagonal, and puts zeros elsewhere.
    mask = torch.full((length, length), -torch.inf, device=q.device).triu(1)
    weights = torch.softmax(scores + mask.to(q.dtype), dim=-1)
    return weights @ v


class Attention(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads, self.attend = heads, attend
        self.qkv = nn.Linear(width, 3 * width, bias=False)
        self.mix = nn.Linear(width, width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        batch, length, _ = x.shape
        parts = self.qkv(x).view(batch, length, 3 * self.heads, -1)  # -1 becomes the size
        parts = parts.transpose(1, 2)  # (batch, 3 * heads, length, size)
        q, k, v = parts.chunk(3, dim=1)  # each (batch, heads, length, size)
        found = self.attend(q, k, v)
        side_by_side = found.transpose(1, 2).reshape(batch, length, -1)  # (batch, length, width)
        return self.mix(side_by_side)


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.attention = Attention(width, heads)
        self.widen = nn.Linear(width, 4 * width, bias=False)
        self.narrow = nn.Linear(4 * width, width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.attention(self.norm1(x))
        hidden = nn.functional.gelu(self.widen(self.norm2(x)))
        return x + self.narrow(hidden)


class GPT(nn.Module):
    def __init__(self, vocabulary: int, width: int, layers: int, heads: int, context: int) -> None:
        super().__init__()
        self.context = context
        self.tokens = nn.Embedding(vocabulary, width)
        self.positions = nn.Embedding(context, width)
        self.blocks = nn.Sequential(*(Block(width, heads) for _ in range(layers)))
        self.norm = nn.LayerNorm(width)
        self.scores = nn.Linear(width, vocabulary, bias=False)

    def forward(self, tokens: Tensor) -> Tensor:
        length = tokens.shape[1]
        if length > self.context:
            raise ValueError(f"{length} tokens are more than the context of {self.context}")
        x = self.tokens(tokens) + self.positions(torch.arange(length, device=tokens.device))
        return self.scores(self.norm(self.blocks(x)))


def make_gpt(matrices: dict[str, Any], *sizes: int) -> GPT:
    model = GPT(*sizes)
    for path, matrix in matrices.items():
        layer_at(model, path).weight = nn.Parameter(torch.from_numpy(matrix))
    return model
