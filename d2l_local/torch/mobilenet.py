"""MobileNetV3 from PyTorch's layers."""

from d2l_local.models.mobilenet import NORM_EPSILON, NORM_MEMORY, Block, Conv, Excite

import numpy as np
import torch
from torch import nn

ACTIVATIONS = {"relu": nn.ReLU, "hard_swish": nn.Hardswish, None: nn.Identity}


def make(blocks: list[Block], hidden: np.ndarray, scores: np.ndarray, dropout: float) -> nn.Module:
    body = [(Residual if b.residual else nn.Sequential)(*map(_layer, b.layers)) for b in blocks]
    head = [_dense(hidden), nn.Hardswish(), nn.Dropout(dropout), _dense(scores)]
    return nn.Sequential(*body, nn.AdaptiveAvgPool2d(1), nn.Flatten(), *head)


class Residual(nn.Sequential):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + super().forward(x)


class Gate(nn.Sequential):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x * super().forward(x.mean(dim=(2, 3)))[:, :, None, None]


def _layer(layer: Conv | Excite) -> nn.Module:
    if isinstance(layer, Excite):
        return Gate(_dense(layer.squeeze), nn.ReLU(), _dense(layer.expand), nn.Hardsigmoid())
    weight, stride, groups, activation = layer
    outputs, inputs, kernel, _ = weight.shape
    conv = nn.Conv2d(
        inputs * groups, outputs, kernel, stride, kernel // 2, groups=groups, bias=False
    )
    conv.weight = nn.Parameter(torch.from_numpy(weight))
    norm = nn.BatchNorm2d(outputs, NORM_EPSILON, momentum=1 - NORM_MEMORY)
    return nn.Sequential(conv, norm, ACTIVATIONS[activation]())


def _dense(weight: np.ndarray) -> nn.Module:
    dense = nn.Linear(weight.shape[1], len(weight))
    dense.weight = nn.Parameter(torch.from_numpy(weight))
    nn.init.zeros_(dense.bias)
    return dense
