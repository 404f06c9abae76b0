import math

import hypothesis
import numpy as np
import pytest
from hypothesis import strategies as st

import compression
from compression.wire import entropy, indexing, packing
from compression.wire.payload import Reader, join
from fed_core.imports import tf

RNG = np.random.default_rng(0)
N = 50_000
SYMBOLS = {
    "rare": RNG.random(N) < 0.01,
    "the worst for Rice codes": RNG.random(N) < 0.382,
    "mostly ones": RNG.random(N) < 0.9,
    "flat": RNG.integers(0, 11, N),
    "narrow": RNG.normal(5, 0.6, N).round(),
    "wide": RNG.normal(200, 30, N).round(),
    "two modes": RNG.normal(10, 2, N).round() + 90 * RNG.integers(0, 2, N),
    "heavy tail": RNG.zipf(2, N).clip(0, 255),
}


@hypothesis.given(st.integers(2, 20) | st.integers(2, 2**16), st.integers(0, 500))
def test_packing_is_lossless_and_tight(levels, count):
    random = np.random.default_rng(count).integers(0, levels, count)
    for symbols in (random, np.full(count, levels - 1)):
        data = packing.pack(tf.constant(symbols), levels)
        np.testing.assert_array_equal(packing.unpack(Reader(data), count, levels), symbols)
        assert len(data) <= 1.03 * count * math.log2(levels) / 8 + 7


@hypothesis.given(st.lists(st.integers(0, 2**25), max_size=60))
def test_running_sums_are_exact(values):
    sums = indexing.running_sum(tf.constant(values, tf.int32))
    np.testing.assert_array_equal(sums, np.cumsum(values))


@pytest.mark.parametrize("name", SYMBOLS)
def test_within_5_percent_of_the_entropy(name):
    symbols = np.int32(SYMBOLS[name])
    data = join(entropy.write(tf.constant(symbols)))
    np.testing.assert_array_equal(entropy.read(Reader(data), N), symbols)
    counts = np.unique(symbols, return_counts=True)[1]
    assert 8 * len(data) <= 1.05 * counts @ np.log2(N / counts)


def test_an_optimized_graph_codes_as_eager_execution_does():
    def there_and_back(symbols):
        data = join(entropy.write(symbols))
        return data, entropy.read(Reader(data), N)

    in_graph = tf.function(there_and_back, autograph=False)
    for symbols in (tf.constant(np.int32(each)) for each in SYMBOLS.values()):
        data, found = in_graph(symbols)
        np.testing.assert_array_equal(data, join(entropy.write(symbols)))
        np.testing.assert_array_equal(found, symbols)


@hypothesis.given(
    st.lists(st.just(0) | st.integers(-3, 3) | st.integers(-(2**24), 2**24), min_size=1)
)
def test_signed_integers_come_back(values):
    data = join(entropy.write_sparse(tf.constant(values, tf.float32)))
    np.testing.assert_array_equal(entropy.read_sparse(Reader(data), len(values)), values)


def test_entropy_coding_changes_only_the_length():
    x = [np.float32(np.random.default_rng(0).laplace(size=size)) for size in (9000, 5, 400)]
    codecs = [compression.Uniform(16, entropy_coding=coded) for coded in (False, True)]
    plain, coded = (codec.encode(x, [1, 2]) for codec in codecs)
    assert len(coded) < 0.7 * len(plain)
    for a, b in zip(codecs[0].decode(plain, x), codecs[1].decode(coded, x)):
        np.testing.assert_array_equal(a, b)


def test_arithmetic_coding_bound():
    assert compression.arithmetic_coding_bound([1, 2, 3, 4, 5]) == pytest.approx(89.82311)


@hypothesis.given(st.sets(st.integers(0, 299)))
def test_positions_come_back(chosen):
    rising = tf.constant(sorted(chosen), tf.int64)
    reader = Reader(join(compression.write_positions(rising, 300)))
    [found] = reader.finish([compression.read_positions(reader, 300)])
    assert found.numpy().tolist() == sorted(chosen)


@pytest.mark.parametrize("positions", [[3, 1], [1, 1], [-1], [5]])
def test_positions_that_would_come_back_otherwise_are_refused(positions):
    with pytest.raises(ValueError, match="must rise"):
        compression.write_positions(tf.constant(positions), 5)
