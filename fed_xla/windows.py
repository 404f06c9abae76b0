"""Convolutions and pooling, in the forms that are fast when each lane has its own weights."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

MAX_SHIFTS = 64  # A larger window would make too large a program of shifted slices.


class Window(NamedTuple):
    """XLA's description of a sliding window, with an entry for each axis that it slides along."""

    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    padding: tuple[tuple[int, int], ...]
    input_dilation: tuple[int, ...]
    dilation: tuple[int, ...]

    def positions(self, shape: Sequence[int]) -> list[int]:
        """Returns how often it fits along each axis of an input."""
        return [
            ((length - 1) * gap + low + high - (size - 1) * dilation) // stride + 1
            for length, (size, stride, (low, high), gap, dilation) in zip(shape, zip(*self))
        ]


def reduce(value: jax.Array, combiner: str, window: Window) -> jax.Array:
    """Returns the sum ("add") or the "maximum" of each window."""
    start, combine = {"add": (0, lax.add), "maximum": (-np.inf, lax.max)}[combiner]
    return lax.reduce_window(value, np.array(start, value.dtype), combine, *window)


def max_pool_gradient(value: jax.Array, gradient: jax.Array, window: Window) -> jax.Array:
    """Gives each window's gradient to its first maximum.

    XLA's own op scatters, which on a GPU is either slow or not repeatable.
    """
    pooled, backward = jax.vjp(lambda x: reduce(x, "maximum", window), value)
    if math.prod(window.sizes) > MAX_SHIFTS:
        return backward(gradient)[0]
    axes = range(value.ndim)
    padded = _padded(value, window, axes, -np.inf)
    total, taken = jnp.zeros_like(value), jnp.zeros(gradient.shape, bool)
    for offset in np.ndindex(window.sizes):
        is_maximum = _shifted(padded, axes, offset, gradient.shape, window.strides) == pooled
        share = jnp.where(is_maximum & ~taken, gradient, 0)
        taken |= is_maximum
        edges = [
            (shift - low, length - (shift - low) - (count - 1) * stride - 1, stride - 1)
            for shift, (low, _), length, count, stride in zip(
                offset, window.padding, value.shape, gradient.shape, window.strides
            )
        ]
        total += lax.pad(share, np.array(0, share.dtype), edges)
    return total


def convolve(
    value: jax.Array,
    kernel: jax.Array,
    window: Window,
    layout: lax.ConvDimensionNumbers,
    groups: tuple[int, int],
) -> jax.Array:
    """XLA's convolution.

    With a kernel for each lane it would become a grouped convolution. Shifted slices and one
    batched product are faster than that.
    """

    def plain(value: jax.Array, kernel: jax.Array) -> jax.Array:
        return lax.conv_general_dilated(value, kernel, *window[1:], layout, *groups)

    positions = window.positions([value.shape[axis] for axis in layout.lhs_spec[2:]])
    shifts = min(math.prod(window.sizes), math.prod(positions))
    if groups != (1, 1) or shifts > MAX_SHIFTS:
        return plain(value, kernel)
    convolution = jax.custom_batching.custom_vmap(plain)

    @convolution.def_vmap
    def in_lanes(lanes: int, differ: list[bool], *operands: jax.Array) -> tuple[jax.Array, bool]:
        by_product = functools.partial(_by_product, window, layout, positions)
        axes = [0 if differs else None for differs in differ]
        return jax.vmap(by_product if differ[1] else plain, axes)(*operands), True

    return convolution(value, kernel)


def _by_product(
    window: Window, layout: Any, positions: list[int], value: jax.Array, kernel: jax.Array
) -> jax.Array:
    """Convolves by one matrix product, with whichever shifted copies take the least memory."""
    (batch, feature, *axes), (outputs, inputs, *taps) = layout.lhs_spec, layout.rhs_spec
    dilated = lambda offset, steps: [shift * step for shift, step in zip(offset, steps)]
    offsets = [dilated(offset, window.dilation) for offset in np.ndindex(window.sizes)]
    kernel = kernel.transpose(*taps, inputs, outputs)
    to_front = lambda patches: patches.transpose(batch, *axes, feature)

    if math.prod(window.sizes) > math.prod(positions):  # As for a kernel's gradient.
        padded = _padded(value, window, axes, 0)
        starts = [dilated(position, window.strides) for position in np.ndindex(*positions)]
        slices = [_shifted(padded, axes, start, window.sizes, window.dilation) for start in starts]
        contracted = [*axes, feature], list(range(kernel.ndim - 1))
        result = lax.dot_general(jnp.concatenate(slices, batch), kernel, (contracted, ((), ())))
        result = jnp.moveaxis(result.reshape(*positions, value.shape[batch], -1), -2, 0)
    elif kernel.shape[-1] * math.prod(window.strides) < kernel.shape[-2] * math.prod(window.input_dilation):
        # As for an input's gradient: multiply first, and add the shifted products.
        products = to_front(value) @ jnp.moveaxis(kernel, -2, 0).reshape(kernel.shape[-2], -1)
        spatial = range(1, len(axes) + 1)
        parts = [_padded(p, window, spatial, 0) for p in jnp.split(products, len(offsets), -1)]
        shifted = [_shifted(p, spatial, o, positions, window.strides) for p, o in zip(parts, offsets)]
        result = functools.reduce(jnp.add, shifted)
    else:
        padded = _padded(value, window, axes, 0)
        slices = [_shifted(padded, axes, offset, positions, window.strides) for offset in offsets]
        result = to_front(jnp.concatenate(slices, feature)) @ kernel.reshape(-1, kernel.shape[-1])
    out_batch, out_feature, *out_axes = layout.out_spec
    return result.transpose(np.argsort([out_batch, *out_axes, out_feature]))


def _padded(value: jax.Array, window: Window, axes: Sequence[int], fill: float) -> jax.Array:
    edges = [(0, 0, 0)] * value.ndim
    for axis, (low, high), gap in zip(axes, window.padding, window.input_dilation):
        edges[axis] = low, high, gap - 1
    return lax.pad(value, np.array(fill, value.dtype), edges)


def _shifted(
    value: jax.Array,
    axes: Sequence[int],
    starts: Sequence[int],
    counts: Sequence[int],
    strides: Sequence[int],
) -> jax.Array:
    bounds = [(0, length, 1) for length in value.shape]
    for axis, start, count, stride in zip(axes, starts, counts, strides):
        bounds[axis] = start, start + (count - 1) * stride + 1, stride
    return lax.slice(value, *zip(*bounds))
