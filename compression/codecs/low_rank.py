"""Unbiased low-rank coding. The idea goes back to ATOMO, Wang et al. 2018.

An update to a layer is a sum of a few outer products, which a rotation throws away. Each matrix X
is split exactly as A·diag(1/s)·Bᵀ + R, with A = XV and B = V·s for its leading singular vectors V
and values s. All R and A form one stream and all B another, and `allocation` codes both without
bias. As the two draw independently, the product is unbiased too, whatever V and s are.
"""

import dataclasses
import math
from typing import Any, NamedTuple

import numpy as np

from compression import vectors
from compression.codec import MIN_BITS, SPARE_BITS, Codec
from compression.transforms import allocation, draws, lloyd_max
from compression.vectors import Shapes, Tensors
from compression.wire import packing
from compression.wire.payload import Reader
from fed_core.checks import check_range
from fed_core.imports import tf

_MAX_RANK = 128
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
    """

    bits: float
    unbiased = True
    needs_matrices = True
    payload_name = "LowRank"

    def __post_init__(self) -> None:
        check_range("bits", self.bits, MIN_BITS, lloyd_max.MAX_WIDTH)

    def write(self, tensors: Tensors, seed: tf.Tensor) -> Tensors:
        key, size = draws.key_of(seed), vectors.size(tensors)
        forms = [self._form(t.shape) for t in tensors]
        matrices = [vectors.as_matrix(t, f.m, f.n, f.transposed) for t, f in zip(tensors, forms)]
        spectra = {i: _spectrum(matrices[i], f.max_rank) for i, f in enumerate(forms) if f.max_rank}
        if spectra:
            price, ranks = self._ranks(matrices, {i: energy for i, (_, energy) in spectra.items()})

        fields, lefts, rights, budget = [key], [], [], self.bits * size + SPARE_BITS
        for i, (basis, energy) in spectra.items():
            v = basis[: ranks[i]]
            a = tf.matmul(v, matrices[i], transpose_b=True)
            matrices[i] -= tf.matmul(a, v, transpose_a=True)
            energy = energy[: ranks[i], tf.newaxis]
            a_weight, b_weight = _weights(forms[i].m, forms[i].n, energy / price)
            s = tf.cast(tf.sqrt(energy * a_weight * b_weight), tf.bfloat16)
            lefts.append(a * tf.sqrt(a_weight))
            rights.append(v * (tf.cast(s, tf.float32) / tf.sqrt(a_weight)))
            fields += [packing.pack_number(ranks[i], forms[i].max_rank), s]
            budget -= tf.cast(8 + 16 * ranks[i], tf.float64)
        streams = [parts for parts in (matrices + lefts, rights) if parts]
        return fields + allocation.write(streams, tf.convert_to_tensor(budget, tf.float64), key)

    def read(self, reader: Reader, shapes: Shapes) -> Tensors:
        key, forms = reader.take(tf.int32), [self._form(shape) for shape in shapes]
        values = {
            i: tf.cast(
                reader.take(tf.bfloat16, packing.unpack_number(reader, f.max_rank)), tf.float32
            )
            for i, f in enumerate(forms)
            if f.max_rank
        }
        first = [f.m * f.n for f in forms] + [tf.size(s) * forms[i].m for i, s in values.items()]
        second = [tf.size(s) * forms[i].n for i, s in values.items()]
        sizes = [part for part in (first, second) if part]
        streams = allocation.read(reader, [sum(part) for part in sizes], key)
        parts = [p for s, n in zip(streams, sizes) for p in tf.split(s, [*n, -1])[:-1]]

        matrices = [tf.reshape(part, [f.m, f.n]) for part, f in zip(parts, forms)]
        for (i, s), a, b in zip(values.items(), parts[len(forms) :], parts[len(first) :]):
            v = tf.reshape(b, [-1, forms[i].n]) / s[:, tf.newaxis]
            matrices[i] += tf.matmul(tf.reshape(a, [-1, forms[i].m]), v, transpose_a=True)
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

    def _ranks(self, matrices: Tensors, energies: dict[int, tf.Tensor]) -> tuple[tf.Tensor, Any]:
        """Returns the lowest price of a bit, on a grid, that meets the budget, and its ranks."""
        size, most = vectors.size(matrices), max(e.shape[0] for e in energies.values())
        totals = 2 * tf.stack([tf.nn.l2_loss(x) for x in matrices])[:, tf.newaxis]
        m, n = np.float32([x.shape for x in matrices]).T[..., np.newaxis]
        # No rank with zero energy is chosen, so one table serves all the tensors.
        padded = {i: tf.pad(e, [[0, most - e.shape[0]]]) for i, e in energies.items()}
        nothing = tf.zeros([most])
        table = tf.stack([padded.get(i, nothing) for i in range(len(matrices))])
        # From a price at which even noise costs less than the budget, downwards.
        octaves = 3 - 2 * math.log2(min(self.bits, 1)) - np.arange(_PRICES) * 0.625
        prices = np.float32(2**octaves) * (tf.reduce_sum(totals) / size)

        def bisect(step: tf.Tensor, choice: tf.Tensor, _: tf.Tensor) -> Tensors:
            """Tries a price further down the grid; last, with a step of 0, the one chosen."""
            tried = tf.minimum(choice + step, _PRICES - 1)
            ranks, bits = _plan(m, n, totals, table, prices[tried])
            choice = tf.where(tf.reduce_sum(bits) <= self.bits * size, tried, choice)
            return [step // 2, choice, ranks]

        start = [tf.constant(32), tf.constant(0), tf.zeros([len(matrices)], tf.int32)]
        _, choice, ranks = tf.while_loop(lambda *_: True, bisect, start, maximum_iterations=7)
        return prices[choice], tf.unstack(ranks)


def _spectrum(x: tf.Tensor, count: int) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns the leading `count` right singular vectors, as rows, and their energies s²."""
    m, n = x.shape
    columns, q = min(2 * count + 8, _MAX_RANK), None
    if n > columns:
        # A randomized range finder. No draw can cause a bias, so all clients share one.
        sketch = draws.uniform(tf.constant(0), draws.Stream.SKETCH, [columns, m]) - 0.5
        q, _ = tf.linalg.qr(tf.transpose(sketch @ x))
        x = x @ q
    energy, basis = tf.linalg.eigh(tf.matmul(x, x, transpose_a=True))
    leading = np.arange(x.shape[1], dtype=np.int32)[::-1][:count]
    basis, energy = tf.gather(tf.transpose(basis), leading), tf.gather(energy, leading)
    # The floor keeps 1/s finite, and above the noise in the eigenvalues.
    energy = tf.maximum(energy, 1e-8 * energy[0] + 1e-36)
    return basis if q is None else tf.matmul(basis, q, transpose_b=True), energy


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
) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns each matrix's rank of least error + price·bits, and its bits.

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
    return rank, tf.gather(bits, rank, batch_dims=1)
