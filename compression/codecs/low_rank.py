"""Unbiased low-rank coding. The idea goes back to ATOMO, Wang et al. 2018.

An update to a layer is a sum of a few outer products, which a rotation throws away. Each matrix X
is split exactly as A·diag(1/s)·Bᵀ + R, with A = XV and B = V·s for its leading singular vectors V
and values s. All R and A form one stream and all B another, and `allocation` codes both without
bias. As the two draw independently, the product is unbiased too, whatever V and s are.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from compression import vectors
from compression.codec import MIN_BITS, SPARE_BITS, Codec
from compression.transforms import allocation, draws, lloyd_max
from compression.vectors import Shapes, Tensors
from compression.wire.payload import Reader
from fed_core.checks import check_range
from fed_core.imports import tf

_MAX_RANK = 128  # A rank is sent as one byte.
_PRICES = 48  # How many the grid has.


class _Matrix(NamedTuple):
    """A tensor as m × n with m ≥ n, and the highest rank to try: 0 if it is not worth factoring."""

    m: int
    n: int
    transposed: bool
    max_rank: int


@dataclasses.dataclass(frozen=True)
class LowRank(Codec):
    """Factors each matrix, and spends the bits where the energy is.

    Attributes:
        bits: The budget per coordinate, from 0.01 to 8. All side information is paid out of it.
        tolerance: Spends no more of the budget than brings the expected squared error down to about
            this many times the squared norm.
    """

    bits: float
    tolerance: float = 0.0
    unbiased = True
    needs_matrices = True
    payload_name = "LowRank"

    def __post_init__(self) -> None:
        check_range("bits", self.bits, MIN_BITS, lloyd_max.MAX_WIDTH)
        check_range("tolerance", self.tolerance, 0, 1e6)

    def write(self, tensors: Tensors, seed: tf.Tensor) -> Tensors:
        key, size = draws.key_of(seed), vectors.size(tensors)
        forms = [self._form(t.shape) for t in tensors]
        matrices = [vectors.as_matrix(t, f.m, f.n, f.transposed) for t, f in zip(tensors, forms)]
        factored = [i for i, form in enumerate(forms) if form.max_rank]
        budget = tf.constant(self.bits * size + SPARE_BITS, tf.float64)
        enough = self.tolerance * 2 * tf.add_n([tf.nn.l2_loss(x) for x in matrices])
        if not factored:
            return [key, *allocation.write([matrices], budget, enough, key)]

        # What is known of each component is a table with a row for each matrix, so that a deep
        # model adds few ops to the graph.
        bases, energy = _spectra(matrices, forms)
        price, ranks = self._ranks(matrices, energy)
        ranks, energy = tf.gather(ranks, factored), tf.gather(energy, factored)
        m, n = np.float32([forms[i][:2] for i in factored]).T[..., np.newaxis]
        a_weight, b_weight = _weights(m, n, energy / price)
        s = tf.cast(tf.sqrt(energy * a_weight * b_weight), tf.bfloat16)
        is_sent = tf.sequence_mask(ranks, energy.shape[1])
        columns = lambda table: tf.split(table[is_sent][:, tf.newaxis], ranks, num=len(factored))
        a_scales = columns(tf.sqrt(a_weight))
        b_scales = columns(tf.cast(s, tf.float32) / tf.sqrt(a_weight))

        lefts, rights, corner = [], [], tf.constant([0, 0])
        extents = tf.unstack(tf.stack([ranks, np.int32(n[:, 0])], 1))
        for i, basis, extent, a_scale, b_scale in zip(factored, bases, extents, a_scales, b_scales):
            v = tf.slice(basis, corner, extent)
            a = tf.matmul(v, matrices[i], transpose_b=True)
            matrices[i] -= tf.matmul(a, v, transpose_a=True)
            lefts.append(a * a_scale)
            rights.append(v * b_scale)
        heads = _heads(ranks, s)
        budget -= tf.cast(8 * tf.size(heads), tf.float64)
        return [key, heads, *allocation.write([matrices + lefts, rights], budget, enough, key)]

    def read(self, reader: Reader, shapes: Shapes) -> Tensors:
        key, forms = reader.take(tf.int32), [self._form(shape) for shape in shapes]
        factored = [i for i, form in enumerate(forms) if form.max_rank]
        whole = [tf.TensorShape(form[:2]) for form in forms]
        size = vectors.size(whole)
        if not factored:
            return vectors.split(allocation.read(reader, [size], key)[0], whole)

        m, n, _, max_ranks = np.int32([forms[i] for i in factored]).T
        ranks, s = _read_heads(reader, max_ranks)
        a_size, b_size = tf.reduce_sum(ranks * m), tf.reduce_sum(ranks * n)
        first, second = allocation.read(reader, [size + a_size, b_size], key)
        matrices = vectors.split(first, whole)
        lefts = _factors(first[size : size + a_size], ranks, m)
        rights = _factors(second[:b_size], ranks, n)
        values = tf.split(s[:, tf.newaxis], ranks, num=len(factored))
        for i, a, b, s in zip(factored, lefts, rights, values):
            matrices[i] += tf.matmul(a, b / s, transpose_a=True)
        return [tf.transpose(x) if f.transposed else x for x, f in zip(matrices, forms)]

    def _form(self, shape: tf.TensorShape) -> _Matrix:
        size = shape.num_elements()
        columns = shape[-1] if shape.rank else 1
        n, m = sorted([columns, size // columns])
        if n < 8 or self.bits * size < 1024:
            return _Matrix(size, 1, False, 0)
        # With side information at a quarter of the budget or less, a block of each stream fits.
        affordable = int(self.bits * size / 4 / (16 + (m + n) / allocation.BLOCK))
        return _Matrix(m, n, columns > n, min(n, _MAX_RANK, affordable))

    def _ranks(self, matrices: Tensors, table: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns the lowest price of a bit, on a grid, that meets the budget, and its ranks.

        `table` has the energies. No rank with zero energy is chosen, so it serves all the tensors.
        """
        size = vectors.size(matrices)
        totals = 2 * tf.stack([tf.nn.l2_loss(x) for x in matrices])[:, tf.newaxis]
        m, n = np.float32([x.shape for x in matrices]).T[..., np.newaxis]
        # From a price at which even noise costs less than the budget, downwards.
        least = MIN_BITS if self.tolerance else min(self.bits, 1)
        octaves = 3 - 2 * math.log2(least) - np.arange(_PRICES) * 0.625
        prices = np.float32(2**octaves) * (tf.reduce_sum(totals) / size)

        def bisect(step: tf.Tensor, choice: tf.Tensor, _: tf.Tensor) -> Tensors:
            """Tries a price further down the grid; last, with a step of 0, the one chosen."""
            tried = tf.minimum(choice + step, _PRICES - 1)
            ranks, bits, errors = _plan(m, n, totals, table, prices[tried])
            fits = tf.reduce_sum(bits) <= self.bits * size
            fits &= tf.reduce_sum(errors) >= self.tolerance * tf.reduce_sum(totals)
            return [step // 2, tf.where(fits, tried, choice), ranks]

        start = [tf.constant(32), tf.constant(0), tf.zeros([len(matrices)], tf.int32)]
        _, choice, ranks = tf.while_loop(lambda *_: True, bisect, start, maximum_iterations=7)
        return prices[choice], ranks


def _heads(ranks: tf.Tensor, s: tf.Tensor) -> tf.Tensor:
    """Returns as bytes each matrix's rank, followed by that many of its row of `s`."""
    values = tf.reshape(tf.bitcast(s, tf.uint8), [s.shape[0], -1])
    rows = tf.concat([tf.cast(ranks, tf.uint8)[:, tf.newaxis], values], 1)
    return rows[tf.sequence_mask(1 + 2 * ranks, rows.shape[1])]


def _read_heads(reader: Reader, max_ranks: np.ndarray) -> tuple[tf.Tensor, tf.Tensor]:
    """Undoes `_heads`. Returns the ranks, and the values of all matrices in one vector."""

    def take(ranks: tf.Tensor, values: tf.Tensor) -> Tensors:
        rank = tf.cast(reader.take(tf.uint8), tf.int32)
        rank = reader.expect(rank <= tf.gather(max_ranks, tf.size(ranks)), rank)
        s = tf.cast(reader.take(tf.bfloat16, rank), tf.float32)
        return [tf.concat([ranks, [rank]], 0), tf.concat([values, s], 0)]

    more = lambda ranks, _: tf.size(ranks) < len(max_ranks)
    ranks, values = reader.repeat(more, take, [tf.zeros([0], tf.int32), tf.zeros([0])])
    return tf.ensure_shape(ranks, max_ranks.shape), values


def _factors(values: tf.Tensor, ranks: tf.Tensor, widths: np.ndarray) -> Tensors:
    """Cuts a vector into matrices of these numbers of rows and columns."""
    parts = tf.split(values, ranks * widths, num=len(widths))
    return list(map(tf.reshape, parts, tf.unstack(tf.stack([ranks, widths], 1))))


def _spectra(matrices: Tensors, forms: list[_Matrix]) -> tuple[Tensors, tf.Tensor]:
    """Returns the bases of the matrices that are factored, and a row of energies for every one."""
    sketch = functools.cache(_sketch)
    found = [_spectrum(x, f.max_rank, sketch) for x, f in zip(matrices, forms) if f.max_rank]
    counts = np.array([form.max_rank for form in forms])
    is_tried = np.arange(counts.max()) < counts[:, np.newaxis]
    energies = tf.concat([energy for _, energy in found], 0)
    table = tf.scatter_nd(np.argwhere(is_tried), energies, is_tried.shape)
    # The floor keeps 1/s finite, and above the noise in the eigenvalues.
    floored = tf.maximum(table, 1e-8 * table[:, :1] + 1e-36)
    return [basis for basis, _ in found], tf.where(is_tried, floored, 0.0)


def _spectrum(x: tf.Tensor, count: int, sketch: Callable) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns the leading `count` right singular vectors, as rows, and their energies s²."""
    m, n = x.shape
    columns, q = min(2 * count + 8, _MAX_RANK), None
    if n > columns:  # A randomized range finder.
        q, _ = tf.linalg.qr(tf.transpose(sketch(columns, m) @ x))
        x = x @ q
    energy, basis = tf.linalg.eigh(tf.matmul(x, x, transpose_a=True))
    leading = tf.constant(np.arange(x.shape[1], dtype=np.int32)[::-1][:count])
    basis, energy = tf.gather(tf.transpose(basis), leading), tf.gather(energy, leading)
    return basis if q is None else tf.matmul(basis, q, transpose_b=True), energy


def _sketch(rows: int, columns: int) -> tf.Tensor:
    """No draw can cause a bias, so all clients and all matrices of a shape share one."""
    return draws.uniform(tf.constant(0), draws.Stream.SKETCH, [rows, columns]) - 0.5


def _weights(m: Any, n: Any, worth: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns how much the errors of A and of B count, for components of `worth` s²/λ.

    A's error is multiplied by 1 + ε_B and B's by 1 + ε_A, which matters once blocks are dropped;
    these are the two factors at their joint optimum. A and B are scaled by their roots, so that
    `allocation` sees what each is worth, and the s that is sent undoes it.
    """
    common = ((1 + lloyd_max.ERRORS[1]) / tf.maximum(worth, 1e-12) / (m * n)) ** (1 / 3)
    return tf.maximum(n * common, 1), tf.maximum(m * common, 1)


def _plan(
    m: Any, n: Any, totals: tf.Tensor, energy: tf.Tensor, price: tf.Tensor
) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    """Returns each matrix's rank of least error + price·bits, its bits and its error.

    All but the price have a row for each matrix.
    """
    up_to_rank = lambda values: tf.cumsum(tf.pad(values, [[0, 0], [1, 0]]), 1)
    tail = tf.maximum(totals - up_to_rank(energy), 0)
    rest_error, rest_bits = allocation.error_and_bits(tail / (m * n) / price)
    worth = energy / price
    a_weight, b_weight = _weights(m, n, worth)
    a_error, a_bits = allocation.error_and_bits(worth * a_weight / m)
    b_error, b_bits = allocation.error_and_bits(worth * b_weight / n)
    error = tail * rest_error + up_to_rank(energy * (a_error + b_error + a_error * b_error))
    bits = m * n * rest_bits + up_to_rank(m * a_bits + n * b_bits + 16)
    rank = tf.argmin(error + price * bits, 1, tf.int32)
    return rank, tf.gather(bits, rank, batch_dims=1), tf.gather(error, rank, batch_dims=1)
