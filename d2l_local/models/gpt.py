"""The GPT's sizes and initial weights, the same for every framework. Each adapter builds it."""

from typing import Any

from d2l_local.core.arguments import whole_number
from d2l_local.seeding import generator

import numpy as np


def gpt(
    vocabulary: int = 81,
    width: int = 128,
    layers: int = 4,
    heads: int = 4,
    context: int = 64,
    *,
    seed: int | None = None,
    make_gpt: Any = lambda matrices, *sizes: matrices,
) -> Any:
    """An untrained GPT, which turns tokens (batch, length) into scores (batch, length, vocabulary).

    One seed gives the same weights in every framework. Chapter 17 explains each part.
    """
    sizes = {"vocabulary": vocabulary, "width": width, "layers": layers, "heads": heads}
    for name, size in (sizes := sizes | {"context": context}).items():
        whole_number(name, size)
    if width % heads:
        raise ValueError(f"the heads share the width equally, and {heads} do not divide {width}")
    rng = generator("weights", seed)

    def normal(rows: int, columns: int, std: float) -> np.ndarray:
        return rng.normal(0, std, (rows, columns)).astype(np.float32)

    # A dense layer has a row for each output, and keeps the size of its input. Those that add to
    # the residual stream start smaller. The scores start near zero, as a blind guess.
    matrices = {"tokens": normal(vocabulary, width, 1), "positions": normal(context, width, 1)}
    quiet = (2 * layers) ** -0.5
    for i in range(layers):
        matrices[f"blocks.{i}.attention.qkv"] = normal(3 * width, width, width**-0.5)
        matrices[f"blocks.{i}.attention.mix"] = normal(width, width, quiet * width**-0.5)
        matrices[f"blocks.{i}.widen"] = normal(4 * width, width, width**-0.5)
        matrices[f"blocks.{i}.narrow"] = normal(width, 4 * width, quiet * (4 * width) ** -0.5)
    return make_gpt(matrices | {"scores": normal(vocabulary, width, 1 / width)}, *sizes.values())


def layer_at(model: Any, path: str) -> Any:
    for part in path.split("."):
        model = model[int(part)] if part.isdigit() else getattr(model, part)
    return model
