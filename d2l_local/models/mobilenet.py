"""MobileNetV3 (Howard et al., 2019) as a table of layers, which each adapter builds natively."""

from typing import Any, NamedTuple

from d2l_local.core.arguments import whole_number
from d2l_local.seeding import generator

import numpy as np

NORM_EPSILON = 1e-3
NORM_MEMORY = 0.99  # the share of a running statistic that each batch leaves in place

# Each widens, filters each channel alone, and narrows:
# (kernel, wide channels, narrow channels, squeeze and excite?, activation, stride)
BOTTLENECKS = {
    "small": (
        (3, 16, 16, True, "relu", 2),
        (3, 72, 24, False, "relu", 2),
        (3, 88, 24, False, "relu", 1),
        (5, 96, 40, True, "hard_swish", 2),
        (5, 240, 40, True, "hard_swish", 1),
        (5, 240, 40, True, "hard_swish", 1),
        (5, 120, 48, True, "hard_swish", 1),
        (5, 144, 48, True, "hard_swish", 1),
        (5, 288, 96, True, "hard_swish", 2),
        (5, 576, 96, True, "hard_swish", 1),
        (5, 576, 96, True, "hard_swish", 1),
    ),
    "large": (
        (3, 16, 16, False, "relu", 1),
        (3, 64, 24, False, "relu", 2),
        (3, 72, 24, False, "relu", 1),
        (5, 72, 40, True, "relu", 2),
        (5, 120, 40, True, "relu", 1),
        (5, 120, 40, True, "relu", 1),
        (3, 240, 80, False, "hard_swish", 2),
        (3, 200, 80, False, "hard_swish", 1),
        (3, 184, 80, False, "hard_swish", 1),
        (3, 184, 80, False, "hard_swish", 1),
        (3, 480, 112, True, "hard_swish", 1),
        (3, 672, 112, True, "hard_swish", 1),
        (5, 672, 160, True, "hard_swish", 2),
        (5, 960, 160, True, "hard_swish", 1),
        (5, 960, 160, True, "hard_swish", 1),
    ),
}
HIDDEN_UNITS = {"small": 1024, "large": 1280}


class Conv(NamedTuple):
    """A padded convolution without bias, batch normalisation, and an activation or None."""

    weight: np.ndarray  # (outputs, inputs / groups, height, width)
    stride: int
    groups: int
    activation: str | None


class Excite(NamedTuple):
    """Squeeze and excitation: two dense layers turn the channels' means into a gate for each."""

    squeeze: np.ndarray  # dense weights are (outputs, inputs), and their biases start at 0
    expand: np.ndarray


class Block(NamedTuple):
    layers: list[Conv | Excite]
    residual: bool


def mobilenet_v3(
    size: str = "small",
    classes: int = 1000,
    *,
    dropout: float = 0.2,
    seed: int | None = None,
    make_mobilenet: Any = lambda *plan: plan,
) -> Any:
    """An untrained "small" or "large" MobileNetV3. One seed gives one set of weights.

    Images are (n, 3, height, width), or in TensorFlow (n, height, width, 3).
    """
    if size not in BOTTLENECKS:
        raise ValueError(f"size must be one of {list(BOTTLENECKS)}, not {size!r}")
    classes, rng = whole_number("classes", classes), generator("weights", seed)

    def weight(*shape: int) -> np.ndarray:
        return rng.normal(0, np.prod(shape[1:]) ** -0.5, shape).astype(np.float32)

    channels = 16
    blocks = [Block([Conv(weight(channels, 3, 3, 3), 2, 1, "hard_swish")], False)]
    for kernel, wide, narrow, excite, activation, stride in BOTTLENECKS[size]:
        layers: list[Conv | Excite] = []
        if wide != channels:
            layers.append(Conv(weight(wide, channels, 1, 1), 1, 1, activation))
        layers.append(Conv(weight(wide, 1, kernel, kernel), stride, wide, activation))
        if excite:
            squeezed = (wide // 4 + 4) // 8 * 8  # the nearest multiple of 8, or the next
            squeezed += 8 * (squeezed < 0.9 * (wide // 4))  # if that would lose over a tenth
            layers.append(Excite(weight(squeezed, wide), weight(wide, squeezed)))
        layers.append(Conv(weight(narrow, wide, 1, 1), 1, 1, None))
        blocks.append(Block(layers, residual=stride == 1 and narrow == channels))
        channels = narrow
    blocks.append(Block([Conv(weight(6 * channels, channels, 1, 1), 1, 1, "hard_swish")], False))
    units = HIDDEN_UNITS[size]
    return make_mobilenet(blocks, weight(units, 6 * channels), weight(classes, units), dropout)
