"""With a tolerance, a codec's size follows from what it is given."""

import numpy as np
import pytest

import compression
from fed_core.imports import tf

RNG = np.random.default_rng(0)
NOISE = np.float32(RNG.standard_normal((400, 64)))
# Its singular values fall as 1/rank, as those of a trained layer's change about do.
DECAYING = np.float32((NOISE / np.arange(1, 65)) @ np.linalg.qr(RNG.standard_normal((64, 64)))[0])


def coded(codec, matrix, draws=1):
    """Returns the bits for each value, and the decoded matrix for each of some seeds."""

    @tf.function(autograph=False)
    def once(seed):
        payload = codec.encode([matrix], seed)
        return tf.size(payload), codec.decode(payload, [matrix])[0]

    sizes, found = zip(*(once(tf.constant([0, seed])) for seed in range(draws)))
    return 8 * np.mean(sizes) / matrix.size, np.array(found)


def error(found, matrix):
    return np.sum((found - matrix) ** 2) / np.sum(matrix**2) / len(found)


@pytest.mark.parametrize(
    "codec", [compression.ChangeCoder(2, 0.2), compression.LowRank(4, 0.3)], ids=str
)
def test_the_error_is_the_tolerance_and_a_simple_matrix_costs_less(codec):
    (noise_bits, noise), (bits, found) = (coded(codec, x, 4) for x in (NOISE, DECAYING))
    assert error(noise, NOISE) == pytest.approx(codec.tolerance, rel=0.3)
    assert error(found, DECAYING) < 1.3 * codec.tolerance
    assert bits < noise_bits / 2


@pytest.mark.parametrize("kind", [compression.ChangeCoder, compression.LowRank])
def test_the_bits_are_still_the_most(kind):
    assert 0.8 < coded(kind(1, 1e-4), NOISE)[0] <= 1 + 8 * 64 / NOISE.size


def test_the_change_keeps_a_sixth_of_its_bits_beside_one_strong_direction():
    lopsided = NOISE + 100 * np.outer(NOISE[:, 0], NOISE[0])
    assert coded(compression.ChangeCoder(2, 0.2), lopsided)[0] == pytest.approx(2 / 6, rel=0.25)


def test_low_rank_stays_unbiased():
    _, found = coded(compression.LowRank(4, 1), DECAYING, draws := 100)
    # The mean of unbiased draws has their error over their number, and 25,600 values pin that down.
    assert error(found.mean(0, keepdims=True), DECAYING) < 1.3 * error(found, DECAYING) / draws
