"""Reads and writes records on the device; `records` has their layout."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax

from fed_xla.records import WORD_BYTES, Layout


def unpack(layout: Layout, record: jax.Array) -> list[jax.Array]:
    """Returns the tensors of one record."""
    tensors = []
    for dtype, shape, first, end in layout.fields:
        words = record[first:end]
        if dtype.itemsize > WORD_BYTES:
            words = words.reshape(-1, dtype.itemsize // WORD_BYTES)
        flat = lax.bitcast_convert_type(words, jnp.uint8 if dtype.kind == "b" else dtype).ravel()
        tensors.append(flat[: math.prod(shape)].astype(dtype).reshape(shape))
    return tensors


def pack(tensors: Sequence[jax.Array]) -> jax.Array:
    """Returns the record of some tensors."""
    parts = [jnp.zeros(0, jnp.uint32)]
    for tensor in tensors:
        flat = tensor.ravel().astype(jnp.uint8 if tensor.dtype.kind == "b" else tensor.dtype)
        if (per_word := WORD_BYTES // flat.dtype.itemsize) > 1:
            flat = jnp.pad(flat, (0, -flat.size % per_word)).reshape(-1, per_word)
        parts.append(lax.bitcast_convert_type(flat, jnp.uint32).ravel())
    return jnp.concatenate(parts)
