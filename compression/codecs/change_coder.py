"""A transform coder of least error, for the change of a model since its start.

That change is of low rank, and nothing averages a download's error away, so a biased code of least
error serves better than an unbiased one. Each tensor has a step δ. A matrix X, m × n with m ≥ n,
keeps the right singular vectors v whose value s is above 0.4·δ·√m. It sends round(v·s/δ), and the
least-squares coefficients of X on those rounded directions, in steps of δ. Any other tensor is
rounded to δ as it is. All the whole numbers are entropy-coded together.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from compression.codec import MIN_BITS, SPARE_BITS, Codec, checked_specs
from compression.vectors import Shapes, Tensors, as_matrix
from compression.wire import entropy
from compression.wire import payload as payloads
from fed_core import packed
from fed_core.checks import check_range
from fed_core.imports import tf

_WEAKEST = 0.4  # The root mean square, in steps, below which a direction is not worth its bits.
_MAX_COLUMNS = 512  # A wider matrix is cut into strips: finding its spectrum takes n³.
_OCTAVES = -9.0, 7.0  # The range of log₂(step / root mean square) that is searched.
_BISECTIONS = 8
_LEAST_SHARE = 1 / 6  # Of the budget, under a tolerance.
_CODING_LOSS = 1.03  # The entropy coder's bits over the entropy, about.


class _Layout(NamedTuple):
    """A tensor as `rows` × `columns`. With no `strips` it is not factored."""

    rows: int
    columns: int
    transposed: bool = False
    strips: tuple[int, ...] = ()


@dataclasses.dataclass(frozen=True)
class ChangeCoder(Codec):
    """Rounds to the finest steps that the budget allows; small tensors get finer ones.

    Attributes:
        bits: The budget per coordinate, from 0.01 to 8. All side information is paid out of it.
        tolerance: Spends no more of the budget than brings the squared error down to about this
            share of each tensor's squared norm, in the mean over all values. It spends at least a
            sixth, as a few directions may hold most of the norm and little of the use.
    """

    bits: float
    tolerance: float = 0.0
    scale_free = False  # Each tensor is coded in units of its own step.
    payload_name = "ChangeCoder"

    def __post_init__(self) -> None:
        check_range("bits", self.bits, MIN_BITS, 8)
        check_range("tolerance", self.tolerance, 0, 1)

    def write(self, tensors: Tensors, seed: tf.Tensor) -> Tensors:
        sizes = [t.shape.num_elements() for t in tensors]
        scales = _root_mean_squares(tensors)
        fineness = tf.constant([max((size / max(sizes)) ** 0.25, 0.125) for size in sizes])
        quantize = self._quantizer(tensors, scales)
        budget = self.bits * sum(sizes) + SPARE_BITS
        nonzero = tf.reduce_sum(
            tf.sign(scales) * sizes
        )  # The squared norm, in units of the scales.

        def steps(octave: tf.Tensor) -> tf.Tensor:
            return tf.cast(scales * fineness * 2**octave, tf.bfloat16)

        def bisect(low: tf.Tensor, high: tf.Tensor) -> Tensors:
            middle = (low + high) / 2
            head, symbols, error = quantize(steps(middle))
            bits = 8 * tf.cast(tf.size(head), tf.float32) + _estimated_bits(symbols)
            is_coarse = (error >= self.tolerance * nonzero) | (bits <= _LEAST_SHARE * budget)
            fits = (bits <= budget) & is_coarse
            return [tf.where(fits, low, middle), tf.where(fits, middle, high)]

        def too_long(octave: tf.Tensor, body: tf.Tensor) -> tf.Tensor:
            length = 8 * tf.cast(tf.size(body), tf.float32)
            return tf.equal(length, 0) | ((length > budget) & (octave <= _OCTAVES[1]))

        def attempt(octave: tf.Tensor, _: tf.Tensor) -> Tensors:
            return [octave + 0.1, _body(*quantize(steps(octave))[:2])]

        bounds = list(map(tf.constant, _OCTAVES))
        _, octave = tf.while_loop(lambda *_: True, bisect, bounds, maximum_iterations=_BISECTIONS)
        return payloads.repeat(too_long, attempt, [octave, payloads.empty()])[1:]

    def read(self, reader: payloads.Reader, shapes: Shapes) -> Tensors:
        layouts = list(map(self._layout, shapes))
        steps = tf.unstack(tf.cast(reader.take(tf.bfloat16, len(shapes)), tf.float32), len(shapes))
        sizes, strips = [layout.rows for layout in layouts if not layout.strips], _Strips(layouts)
        ranks, unfactored = strips.read_ranks(reader), sum(sizes) + 1
        count = unfactored + tf.reduce_sum(strips.counts(ranks))
        symbols = tf.cast(entropy.read(reader, count), tf.float64)
        half = tf.math.ceil(symbols / 2)
        whole = tf.cast(tf.where(2 * half > symbols, half, -half), tf.float32)
        *pieces, _, factors = tf.split(whole, [*sizes, 1, -1])
        plain, products = iter(pieces), iter(strips.products(factors, ranks))

        def tensor(layout: _Layout) -> tf.Tensor:
            if not layout.strips:
                return next(plain)
            matrix = tf.concat([next(products) for _ in layout.strips], 1)
            return tf.transpose(matrix) if layout.transposed else matrix

        return [tensor(layout) * step for layout, step in zip(layouts, steps)]

    def as_fine_as(self, payload: tf.Tensor, specs: Sequence[tf.TensorSpec]) -> Codec:
        """Returns this codec at the steps of one of its payloads, and so at about its error.

        The payload must be of finite values that are not all zero. The budget does not apply.
        """
        specs = checked_specs(specs)
        reader = payloads.unseal(payload, self.signature(), specs)
        reader.take(tf.int8)
        filled = sum(bool(spec.shape.num_elements()) for spec in specs)
        return _AtSteps(self, reader.take(tf.bfloat16, filled))

    def _layout(self, shape: tf.TensorShape) -> _Layout:
        size = shape.num_elements()
        last = shape[-1] if shape.rank else 1
        n, m = sorted([last, size // last])
        # With many bits nearly every direction is kept, and sending the directions is then a loss.
        if n < 8 or size < 1024 or (self.bits > 2 and m < 4 * min(n, _MAX_COLUMNS)):
            return _Layout(size, 1)
        count = math.ceil(n / _MAX_COLUMNS)
        return _Layout(m, n, last > n, tuple((n + i) // count for i in range(count)))

    def _quantizer(self, tensors: Tensors, scales: tf.Tensor) -> Callable[[tf.Tensor], Tensors]:
        """Returns the function from the steps to a body's head, its symbols and its squared error.

        That error is in units of each tensor's scale.
        """
        layouts = [self._layout(t.shape) for t in tensors]
        units = [tf.math.divide_no_nan(t, scale) for t, scale in zip(tensors, tf.unstack(scales))]
        strips = _Strips(layouts)
        factor = strips.factoring([s for pair in zip(units, layouts) for s in _cut(*pair)])
        plain = [tf.reshape(x, [-1]) for x, layout in zip(units, layouts) if not layout.strips]
        plain, owners = tf.concat([*plain, [0.0]], 0), _owners(layouts)

        def quantize(steps: tf.Tensor) -> Tensors:
            inverses = tf.math.divide_no_nan(scales, tf.cast(steps, tf.float32))
            ranks, factors, errors = factor(inverses)
            own = tf.gather(inverses, owners)
            error = _squares(tf.math.divide_no_nan(_remainder(plain * own), own))
            flat = tf.concat([plain * own, factors], 0)
            whole = tf.round(tf.clip_by_value(flat, -(2.0**28), 2.0**28))
            symbols = 2 * tf.cast(tf.abs(whole), tf.int32) - tf.cast(whole > 0, tf.int32)
            head = payloads.join([steps, strips.rank_bytes(ranks)])
            return [head, symbols, error + tf.reduce_sum(errors)]

        return quantize


class _AtSteps(Codec):
    """Writes a `ChangeCoder`'s payloads at given steps."""

    scale_free = False

    def __init__(self, coder: ChangeCoder, steps: tf.Tensor) -> None:
        self._coder, self._steps = coder, steps

    def signature(self) -> str:
        return self._coder.signature()

    def write(self, tensors: Tensors, seed: tf.Tensor) -> Tensors:
        quantize = self._coder._quantizer(tensors, _root_mean_squares(tensors))
        return [_body(*quantize(self._steps)[:2])]


class _Strips:
    """The strips of all the tensors that are factored, in order.

    A loop in the graph goes over them, so that a deep model is traced as quickly as a shallow one.
    Their factors are one vector: each strip's coefficients, and then its directions.
    """

    def __init__(self, layouts: list[_Layout]) -> None:
        table = [(i, layout.rows, n) for i, layout in enumerate(layouts) for n in layout.strips]
        self._owners, self._rows, self._columns = np.array(table, np.int32).reshape(-1, 3).T
        self._matrices = packed.Matrices([(rows, n) for _, rows, n in table])
        # Of a rank's four bytes, those are sent that the number of columns needs.
        self._is_sent = self._columns[:, np.newaxis] >= 256 ** np.arange(4)

    def counts(self, ranks: tf.Tensor) -> tf.Tensor:
        """Returns how many values each strip's factors have."""
        return ranks * (self._rows + self._columns)

    def rank_bytes(self, ranks: tf.Tensor) -> tf.Tensor:
        """Returns the ranks as they are sent."""
        return tf.bitcast(ranks, tf.uint8)[self._is_sent]

    def read_ranks(self, reader: payloads.Reader) -> tf.Tensor:
        """Takes the ranks, and refuses impossible ones: so a payload cannot ask for much memory."""
        owners, places = np.nonzero(self._is_sent)
        digits = tf.cast(reader.take(tf.uint8, len(owners)), tf.int32) * np.int32(256**places)
        ranks = tf.math.unsorted_segment_sum(digits, owners, len(self._matrices))
        return reader.expect(tf.reduce_all(ranks <= self._columns), ranks)

    def factoring(self, strips: Tensors) -> Callable[[tf.Tensor], Tensors]:
        """Returns the function from the tensors' 1/step to strips' ranks, factors and errors."""
        if not strips:
            return lambda _: [tf.zeros([0], tf.int32), tf.zeros([0]), tf.zeros([0])]
        layout, joined = self._matrices, packed.join(strips)
        lines = packed.Matrices([(1, n) for n in self._columns])
        squares = packed.Matrices([(n, n) for n in self._columns])
        spectrum = lambda i: _spectrum(layout.take(joined, i))
        values, vectors = packed.for_each(len(strips), spectrum, [lines.size, squares.size])
        weakest = np.float32(_WEAKEST * np.sqrt(self._rows))

        def factor(inverses: tf.Tensor) -> Tensors:
            def of_strip(i: tf.Tensor) -> Tensors:
                inverse = tf.gather(inverses, tf.gather(self._owners, i))
                strong = lines.take(values, i)[0] * inverse
                rank = tf.reduce_sum(tf.cast(strong > tf.gather(weakest, i), tf.int32))
                exact = squares.take(vectors, i)[:rank] * strong[:rank, tf.newaxis]
                directions = tf.round(exact)
                coefficients = _coefficients(layout.take(joined, i), directions, inverse)
                lost = strong[rank:], exact - directions, _remainder(coefficients)
                error = tf.math.divide_no_nan(sum(map(_squares, lost)), inverse**2)
                return [tf.cast(rank, tf.float32), packed.join([coefficients, directions]), error]

            sizes = [len(strips), None, len(strips)]
            ranks, factors, errors = packed.for_each(len(strips), of_strip, sizes)
            return [tf.cast(ranks, tf.int32), factors, errors]

        return factor

    def products(self, factors: tf.Tensor, ranks: tf.Tensor) -> Tensors:
        """Returns the strips that the factors stand for."""
        if not (layout := self._matrices):
            return []
        starts = tf.cumsum(self.counts(ranks), exclusive=True)
        table = tf.stack([starts, ranks, self._rows, self._columns], 1)

        def product(i: tf.Tensor) -> Tensors:
            start, rank, rows, columns = tf.unstack(table[i])
            middle = start + rank * rows
            coefficients = tf.reshape(factors[start:middle], [rank, rows])
            directions = tf.reshape(factors[middle : middle + rank * columns], [rank, columns])
            return [tf.matmul(coefficients, _normalized(directions), transpose_a=True)]

        (joined,) = packed.for_each(len(layout), product, [layout.size])
        return packed.split(joined, list(map(tf.TensorShape, layout.shapes)))


def _root_mean_squares(tensors: Tensors) -> tf.Tensor:
    """In float64, where no square of a float32 overflows or vanishes."""
    halves = tf.stack([tf.nn.l2_loss(tf.cast(t, tf.float64)) for t in tensors])
    return tf.cast(tf.sqrt(halves * [2 / t.shape.num_elements() for t in tensors]), tf.float32)


def _owners(layouts: list[_Layout]) -> tf.Tensor:
    """Returns the tensor of each value that is not factored, and of a zero that follows them.

    That zero keeps the symbols from being none.
    """
    runs = [tf.fill([layout.rows], i) for i, layout in enumerate(layouts) if not layout.strips]
    return tf.concat([*runs, [0]], 0)


def _cut(tensor: tf.Tensor, layout: _Layout) -> Tensors:
    if not layout.strips:
        return []
    matrix = as_matrix(tensor, layout.rows, layout.columns, layout.transposed)
    return tf.split(matrix, layout.strips, 1)


def _spectrum(matrix: tf.Tensor) -> Tensors:
    """Returns the singular values, falling, and the right singular vectors, as rows."""
    energies, columns = tf.linalg.eigh(tf.matmul(matrix, matrix, transpose_a=True))
    return [tf.sqrt(tf.maximum(energies[::-1], 0)), tf.transpose(columns)[::-1]]


def _coefficients(matrix: tf.Tensor, directions: tf.Tensor, inverse_step: tf.Tensor) -> tf.Tensor:
    """Returns the least-squares coefficients on the directions, in steps, with a row for each."""
    basis = tf.cast(_normalized(directions), tf.float64)
    # Rounding can make two directions alike, or one zero.
    gram = tf.matmul(basis, basis, transpose_b=True) + 1e-6 * tf.eye(
        tf.shape(basis)[0], dtype=tf.float64
    )
    dual = tf.cast(tf.linalg.solve(gram, basis), tf.float32) * inverse_step
    return tf.matmul(dual, matrix, transpose_b=True)


def _remainder(values: tf.Tensor) -> tf.Tensor:
    return values - tf.round(values)


def _squares(values: tf.Tensor) -> tf.Tensor:
    return 2 * tf.nn.l2_loss(values)


def _normalized(rows: tf.Tensor) -> tf.Tensor:
    return tf.math.divide_no_nan(rows, tf.norm(rows, axis=1, keepdims=True))


def _body(head: tf.Tensor, symbols: tf.Tensor) -> tf.Tensor:
    return payloads.join([head, *entropy.write(symbols)])


def _estimated_bits(symbols: tf.Tensor) -> tf.Tensor:
    """Returns about what `entropy.write` takes, far sooner."""
    bins = 2**13
    counts = tf.raw_ops.DenseBincount(
        input=tf.minimum(symbols, bins - 1), size=bins, weights=tf.zeros([0])
    )
    information = -tf.reduce_sum(tf.math.xlogy(counts, counts / tf.reduce_sum(counts)))
    return _CODING_LOSS * information / math.log(2) + 12 * tf.reduce_sum(tf.sign(counts)) + 64
