"""Convolutions and pooling, in the forms that are fast when each lane has its own weights."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

_MAX_SHIFTS = 64  # A larger window would make too large a program of shifted slices.


class Window(NamedTuple):
    """XLA's description of a sliding window, with an entry for each axis that it slides along."""

    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    padding: tuple[tuple[int, int], ...]
    input_dilation: tuple[int, ...]
    dilation: tuple[int, ...]

    def positions(self, shape: Sequence[int]) -> list[int]:
        """Returns the number of window positions along each axis of an input."""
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
    if math.prod(window.sizes) > _MAX_SHIFTS:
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
    return lax.optimization_barrier(total)  # Fused into a bias's sum, it would run on few threads.


def convolve(
    value: jax.Array,
    kernel: jax.Array,
    window: Window,
    layout: lax.ConvDimensionNumbers,
    groups: tuple[int, int],
) -> jax.Array:
    """Computes XLA's convolution op, in a form that stays fast under `jax.vmap`.

    With a kernel for each lane it would become a grouped convolution. Shifted slices and one
    batched product are faster than that.
    """

    def plain(value: jax.Array, kernel: jax.Array) -> jax.Array:
        return lax.conv_general_dilated(value, kernel, *window[1:], layout, *groups)

    positions = window.positions([value.shape[axis] for axis in layout.lhs_spec[2:]])
    if groups != (1, 1):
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
    narrows = kernel.shape[outputs] * math.prod(window.strides)
    if math.prod(window.sizes) > math.prod(positions):
        value, kernel = (
            value.transpose(feature, *axes, batch),
            kernel.transpose(inputs, *taps, outputs),
        )
        result = _by_position(window, positions, value, kernel)
    else:
        value, kernel = (
            value.transpose(batch, *axes, feature),
            kernel.transpose(*taps, inputs, outputs),
        )
        is_narrower = narrows < kernel.shape[-2] * math.prod(window.input_dilation)
        is_narrower &= math.prod(window.sizes) <= _MAX_SHIFTS
        result = (_product_first if is_narrower else _patches_first)(
            window, positions, value, kernel
        )
    out_batch, out_feature, *out_axes = layout.out_spec
    return result.transpose(np.argsort([out_batch, *out_axes, out_feature]))


def _patches_first(window: Window, positions: list[int], value: Any, kernel: Any) -> jax.Array:
    """Convolves by gathering the input's patches (im2col), and multiplying by the kernel."""
    patches = _patches(value, window, (window.sizes, window.dilation), (positions, window.strides))
    return patches @ kernel.reshape(-1, kernel.shape[-1])


def _product_first(window: Window, positions: list[int], value: Any, kernel: Any) -> jax.Array:
    """Suits an input's gradient: multiplies by every tap at once, and adds the shifted products."""
    products = value @ jnp.moveaxis(kernel, -2, 0).reshape(kernel.shape[-2], -1)
    axes, offsets = range(1, value.ndim - 1), _offsets(window.sizes, window.dilation)
    shifted = [
        _shifted(_padded(product, window, axes, 0), axes, offset, positions, window.strides)
        for product, offset in zip(jnp.split(products, len(offsets), -1), offsets)
    ]
    return functools.reduce(jnp.add, shifted)


def _by_position(window: Window, positions: list[int], value: Any, kernel: Any) -> jax.Array:
    """Suits a kernel's gradient, in which the examples are the features, and come first.

    Its patches are those of the forward pass, so XLA makes them once.
    """
    patches = _patches(value, window, (positions, window.strides), (window.sizes, window.dilation))
    # A small result of a long sum would leave most of a GPU idle, so each example gets its own.
    parts = len(value) if 2 * kernel.shape[-1] <= math.prod(window.sizes) else 1
    left, right = (each.reshape(parts, -1, each.shape[-1]) for each in (patches, kernel))
    result = jnp.einsum("pni,pno->pio", left, right).sum(0)
    return jnp.moveaxis(result.reshape(*positions, value.shape[-1], -1), -2, 0)


def _offsets(counts: Sequence[int], steps: Sequence[int]) -> list[list[int]]:
    return [[n * step for n, step in zip(index, steps)] for index in np.ndindex(*counts)]


def _patches(value: jax.Array, window: Window, shifts: Any, each: Any) -> jax.Array:
    """Joins shifted copies along the last axis. Both `shifts` and `each` are (counts, steps).

    One gather is several times faster than joining slices.
    """
    padded = _padded(value, window, range(1, value.ndim - 1), 0)
    flat = lambda grid: np.ravel_multi_index(np.transpose(_offsets(*grid)), padded.shape[1:-1])
    places = np.add.outer(flat(each), flat(shifts)).astype(np.int32)
    pixels = padded.reshape(len(value), -1, value.shape[-1])
    return pixels.at[:, places].get(mode="promise_in_bounds").reshape(len(value), *each[0], -1)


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
