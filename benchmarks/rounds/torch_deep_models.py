"""The models of `keras_deep_models` in PyTorch, with the same starting weights."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import nn

import measure
import workloads

Draw = Callable[..., np.ndarray]
_EPSILON = 1e-3  # Keras's, in both norms.


def _started(layer: nn.Module, **weights: np.ndarray) -> Any:
    """Gives a layer these weights, and zeros for its others."""
    with torch.no_grad():
        for name, weight in layer.named_parameters(recurse=False):
            weight.copy_(torch.tensor(weights.get(name, 0.0)))
    return layer


def _dense(draw: Draw, inputs: int, units: int) -> nn.Linear:
    return _started(nn.Linear(inputs, units), weight=draw(inputs, units).T)


def _convolution(draw: Draw, inputs: int, filters: int, size: int, **options: Any) -> nn.Conv2d:
    kernel = draw(size, size, inputs, filters).transpose(3, 2, 0, 1)
    return _started(nn.Conv2d(inputs, filters, size, **options), weight=kernel)


def _embedding(draw: Draw, count: int, width: int) -> nn.Embedding:
    return _started(nn.Embedding(count, width), weight=10 * draw(count, width))


class _ChannelsLastFlatten(nn.Module):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x.permute(0, 2, 3, 1).flatten(1)


def pfl_cifar() -> nn.Module:
    """The CNN of pfl-research's CIFAR-10 benchmark. Pooling before the ReLU saves work."""
    draw = measure.kernel_source()
    return nn.Sequential(
        *(_convolution(draw, 3, 32, 3), nn.ReLU(inplace=True)),
        *(_convolution(draw, 32, 64, 3), nn.MaxPool2d(2), nn.ReLU(inplace=True)),
        *(_ChannelsLastFlatten(), nn.Dropout(0.25)),
        *(_dense(draw, 14 * 14 * 64, 128), nn.ReLU(inplace=True), nn.Dropout(0.5)),
        _dense(draw, 128, 10),
    )


def _normalized(draw: Draw, inputs: int, width: int, size: int, stride: int = 1) -> nn.Module:
    options = {"stride": stride, "padding": size // 2, "bias": False}
    convolution = _convolution(draw, inputs, width, size, **options)
    return nn.Sequential(convolution, nn.GroupNorm(2, width, _EPSILON))


class _Residual(nn.Module):
    def __init__(self, draw: Draw, inputs: int, width: int) -> None:
        super().__init__()
        stride = width // inputs
        self.first = _normalized(draw, inputs, width, 3, stride)
        self.second = _normalized(draw, width, width, 3)
        self.shortcut = _normalized(draw, inputs, width, 1, stride) if stride > 1 else nn.Identity()

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.second(self.first(x).relu_()).add_(self.shortcut(x)).relu_()


def resnet() -> nn.Module:
    """ResNet-20 with GroupNorm."""
    draw, widths = measure.kernel_source(), (16, 16, 16, 16, 32, 32, 32, 64, 64, 64)
    return nn.Sequential(
        *(_normalized(draw, 3, 16, 3), nn.ReLU(inplace=True)),
        *(_Residual(draw, inputs, width) for inputs, width in zip(widths, widths[1:])),
        *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), _dense(draw, 64, 10)),
    )


def _block(draw: Draw) -> nn.Module:
    options = {"layer_norm_eps": _EPSILON, "batch_first": True, "norm_first": True}
    block = nn.TransformerEncoderLayer(128, 4, 512, dropout=0.0, **options)
    _started(block.self_attn, in_proj_weight=np.vstack([draw(128, 128).T for _ in range(3)]))
    for layer in (block.self_attn.out_proj, block.linear1, block.linear2):
        _started(layer, weight=draw(layer.in_features, layer.out_features).T)
    return block


class _Transformer(nn.Module):
    """With `is_causal`, PyTorch runs its fused attention."""

    def __init__(self) -> None:
        super().__init__()
        draw, (tokens, length) = measure.kernel_source(), workloads.TEXTS["transformer"]
        self.embedding = _embedding(draw, tokens, 128)
        self.positions = nn.Parameter(torch.tensor(draw(length, 128)))
        self.blocks = nn.ModuleList(_block(draw) for _ in range(2))
        self.head = nn.Sequential(nn.LayerNorm(128, _EPSILON), _dense(draw, 128, tokens))
        self.mask = nn.Transformer.generate_square_subsequent_mask(length)

    def forward(self, text: torch.Tensor) -> torch.Tensor:
        x = self.embedding(text) + self.positions
        for block in self.blocks:
            x = block(x, self.mask, is_causal=True)
        return self.head(x)


class _Lstm(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        draw, (tokens, _) = measure.kernel_source(), workloads.TEXTS["lstm"]
        self.embedding = _embedding(draw, tokens, 8)
        sizes = {"ih_l0": 8, "hh_l0": 256, "ih_l1": 256, "hh_l1": 256}
        kernels = {f"weight_{name}": draw(size, 1024).T for name, size in sizes.items()}
        self.lstm = _started(nn.LSTM(8, 256, 2, batch_first=True), **kernels)
        for bias in (self.lstm.bias_hh_l0, self.lstm.bias_hh_l1):
            bias.requires_grad_(False)  # Keras has one bias, and two would learn twice as fast.
        self.head = _dense(draw, 256, tokens)

    def forward(self, text: torch.Tensor) -> torch.Tensor:
        return self.head(self.lstm(self.embedding(text))[0])


MODELS = {"pfl_cifar": pfl_cifar, "resnet": resnet, "transformer": _Transformer, "lstm": _Lstm}
