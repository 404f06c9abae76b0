import math

import hypothesis
import numpy as np
import pytest
import scipy.linalg
import scipy.stats
from hypothesis import strategies as st

import compression
from compression import vectors
from compression.codecs import drive
from compression.transforms import draws
from compression.transforms.rotation import Blocks
from fed_core.errors import UserError
from fed_core.imports import tf

CNN = [(5, 5, 1, 32), (32,), (5, 5, 32, 64), (64,), (3136, 512), (512,), (512, 10), (10,)]


def gaussian(*shapes):
    rng = np.random.default_rng(0)
    return [np.asarray(rng.standard_normal(shape), np.float32) for shape in shapes]


def round_trip(codec, x, seed=0):
    return [t.numpy() for t in codec.decode(codec.encode(x, [0, seed]), x)]


@pytest.mark.parametrize("name", sorted(compression.METHODS))
def test_a_user_s_tf_function_gives_the_same_payload(name, caplog):
    codec = getattr(compression.build_aggregator(name, seed=0), "codec", None)
    codec = codec if isinstance(codec, compression.Codec) else compression.Uniform(5)
    x, seed = gaussian((37, 29)), tf.constant([0, 9], tf.int64)
    payload = tf.function(codec.encode)(list(map(tf.constant, x)), seed)
    np.testing.assert_array_equal(payload, codec.encode(x, seed))
    decoded = tf.function(lambda sent: codec.decode(sent, x))(payload)
    np.testing.assert_allclose(decoded[0], codec.decode(payload, x)[0], atol=1e-5)
    assert "AutoGraph" not in caplog.text


def error(codec, x):
    return sum(np.sum((a - b) ** 2) for a, b in zip(x, round_trip(codec, x))) / sum(
        np.sum(a**2) for a in x
    )


@pytest.mark.parametrize(
    ("codec", "values", "expected"),
    [
        (compression.Binary(), [0, 2, 2], [0, 2, 2]),
        (compression.TernGrad(), [0, 2, 2], [0, 2, 2]),
        (compression.TernGrad(), [4, 4, 4, 4], [4, 4, 4, 4]),
        (compression.TernGrad(), [100, -100] + [0] * 98, [35.355339, -35.355339] + [0] * 98),
        (compression.Uniform(3), [0, 2, 2, 4], [0, 2, 2, 4]),
        (compression.Uniform(4), [4, 4, 4, 4], [4, 4, 4, 4]),
        (compression.Uniform(3, bounds=(0, 2)), [-5, 1, 1e30], [0, 1, 2]),
        (compression.Qsgd(5), [3, 0, -4], [3, 0, -4]),
        (compression.TopK(0.5), [1, -5, 2, 4], [0, -5, 0, 4]),
        (compression.RandK(1), [1, -5, 2], [1, -5, 2]),
        (compression.ScaledSign(), [1, -2, 3], [2, -2, 2]),
        (compression.Float("bfloat16"), [1.001, np.inf, np.nan], [1, np.inf, np.nan]),
    ],
)
def test_known_answers(codec, values, expected):
    for seed in range(3):
        np.testing.assert_allclose(round_trip(codec, [np.float32(values)], seed)[0], expected, 1e-6)


def test_drive_after_the_rotation():
    scales, positive = drive.quantize(tf.constant([[1.0, -2, 3]]))
    np.testing.assert_allclose(np.where(positive, scales, -scales), [[7 / 3, -7 / 3, 7 / 3]])


EDEN = {0.25: 5.28, 0.5: 2.14, 1: 0.5708, 2: 0.1331, 3: 0.03578, 4: 0.009592, 5: 0.002511}
EDEN |= {6: 6.45e-4, 7: 1.64e-4, 8: 4.12e-5}


@pytest.mark.parametrize(
    ("codec", "published"),
    [(compression.Drive(), math.pi / 2 - 1), *((compression.Eden(b), c) for b, c in EDEN.items())],
)
def test_published_error(codec, published):
    assert error(codec, gaussian(300_000)) == pytest.approx(published, rel=0.05)


@pytest.mark.parametrize(
    ("codec", "nominal"),
    [
        (compression.Float("float16"), 16),
        (compression.Binary(), 1),
        (compression.Uniform(5), math.log2(5)),
        (compression.RotatedUniform(2), 1),
        (compression.Drive(), 1),
        (compression.TernGrad(), math.log2(3)),
        (compression.Eden(0.5), 0.5),
        (compression.LowRank(0.5), 0.5),
        (compression.ScaledSign(), 1),
    ],
)
def test_real_bits_on_the_cnn(codec, nominal):
    x = [tf.constant(t) for t in gaussian(*CNN)]
    assert 8 * len(codec.encode(x, [0, 0])) / vectors.size(x) == pytest.approx(nominal, rel=0.05)


@hypothesis.given(
    st.sampled_from([compression.Eden, compression.LowRank]),
    st.floats(0.01, 8),
    st.lists(st.lists(st.integers(1, 150), max_size=2), min_size=1, max_size=3),
    st.integers(0, 6),
)
def test_budget_is_never_exceeded(kind, bits, shapes, power):
    x = [np.asarray(t**power) for t in gaussian(*shapes)]
    payload = kind(bits).encode(x, [0, power])
    assert len(payload) <= bits * sum(t.size for t in x) / 8 + 64
    assert all(np.isfinite(t).all() for t in kind(bits).decode(payload, x))


@pytest.mark.parametrize("shape", [(400, 150), (150, 400)])
def test_low_rank_gains_on_outer_products_and_loses_little_on_noise(shape):
    left, right, noise = gaussian((shape[0], 10), (10, shape[1]), shape)
    low_rank, eden = compression.LowRank(1), compression.Eden(1)
    assert 500 * error(low_rank, [left @ right]) < error(eden, [left @ right])
    assert error(low_rank, [noise]) < 1.3 * error(eden, [noise])


@hypothesis.given(st.integers(1, 20_000), st.sampled_from([256, 1024, 4096]))
def test_rotation_keeps_norms_and_can_be_undone(size, target):
    blocks, key = Blocks.covering(size, target), tf.constant(size)
    assert size <= blocks.size <= 1.07 * size
    [x] = gaussian((blocks.count, blocks.width))
    y = blocks.rotate(x, key)
    np.testing.assert_allclose(np.linalg.norm(y, axis=1), np.linalg.norm(x, axis=1), 1e-4)
    np.testing.assert_allclose(blocks.restore(y, key), x, atol=1e-4)


@pytest.mark.parametrize("shape", [(3, 32, 32), (131, 32, 32), (112, 32, 32), (60, 64, 16)])
def test_rotation_is_the_stated_matrix_in_any_chunks(shape):
    blocks, key = Blocks(*shape), tf.constant(7)
    [x] = gaussian((blocks.count, blocks.width))
    first, second = draws.signs(key, draws.Stream.ROTATION, [2, blocks.width]).numpy()
    second = second.reshape(blocks.b, blocks.a).T.ravel()
    mix = scipy.linalg.hadamard(blocks.width) / np.sqrt(blocks.width)
    expected = ((x * first) @ mix * second) @ mix
    in_graph = tf.function(blocks.rotate, autograph=False)
    for y in (blocks.rotate(x, key), in_graph(x, key)):
        np.testing.assert_allclose(y, expected, atol=1e-4)
    np.testing.assert_allclose(blocks.restore(y, key), x, atol=1e-4)


@pytest.mark.parametrize(
    ("dtype", "factor"), [(np.float64, 1e100), (np.float16, 1), (np.float32, 1e37)]
)
def test_other_dtypes_and_ranges(dtype, factor):
    x = np.float64(gaussian(500)[0])
    [y] = round_trip(compression.Eden(8), [dtype(x * factor)])
    assert y.dtype == dtype
    np.testing.assert_allclose(y / factor, x, atol=0.05)


@pytest.mark.parametrize("values", [[1, 7e4], [1e-30], [np.nan, 1e30]])
def test_float_refuses_what_it_cannot_hold(values):
    with pytest.raises(UserError, match="float16 cannot hold"):
        compression.Float(tf.float16).encode([np.float32(values)], [0, 0])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: compression.Uniform(1), "num_levels"),
        (lambda: compression.RotatedUniform(2.5), "whole number"),
        (lambda: compression.Binary(bounds=(1, 1)), "bounds"),
        (lambda: compression.Eden(9), "bits"),
        (lambda: compression.LowRank(math.nan), "bits"),
        (lambda: compression.Float("int8"), "bfloat16"),
        (lambda: compression.SharedStepFactory(0), "density"),
        (lambda: compression.CompressedMeanFactory(compression.Drive), r"Drive\(\)"),
        (lambda: compression.Drive().encode(np.ones(3), [0, 0]), "list"),
        (lambda: compression.Drive().encode([np.arange(3)], [0, 0]), "float"),
        (lambda: compression.Drive().encode([np.ones(3)], 0), "two integers"),
        (lambda: compression.Drive().decode(b"", [tf.TensorSpec([2**40])]), "at most"),
        (lambda: compression.build_aggregator("zip"), "drive, terngrad"),
        (lambda: compression.build_aggregator("drive", bits=2), "eden, lowrank"),
        (lambda: compression.build_downlink(0), "downlink_bits"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(UserError, match=message):
        call()


@hypothesis.given(
    st.lists(st.integers(-3, 3), min_size=20, max_size=20), st.sampled_from([0.01, 0.3, 1])
)
def test_top_k_keeps_the_largest_and_of_equals_the_first(values, density):
    x = np.float32(values)
    kept = np.argsort(-np.abs(x), kind="stable")[: max(1, round(density * 20))]
    codec = compression.TopK(density)
    [decoded] = codec.decode(codec.encode([x], [0, 0]), [x])
    np.testing.assert_array_equal(decoded, np.where(np.isin(range(20), kept), x, 0))


@pytest.mark.parametrize("layout", ["random", "all in the sample", "none in the sample", "ties"])
def test_top_k_is_exact_however_its_sample_misleads(layout):
    [x] = gaussian(37 * 400)
    x[::37] *= {"all in the sample": 1000, "none in the sample": 0}.get(layout, 1)
    x = x.round() if layout == "ties" else x
    kept = np.argsort(-np.abs(x), kind="stable")[:296]
    [decoded] = round_trip(compression.TopK(0.02), [x])
    np.testing.assert_array_equal(decoded, np.where(np.isin(range(len(x)), kept), x, 0))


def test_distinct_draws_make_every_pair_equally_likely():
    pair = lambda key: tf.sort(draws.distinct(key, draws.Stream.SELECTION, 2, 8))
    pairs = tf.function(lambda: tf.map_fn(pair, tf.range(2800)), autograph=False)().numpy()
    found, counts = np.unique(pairs, axis=0, return_counts=True)
    assert found.tolist() == [[i, j] for i in range(8) for j in range(i + 1, 8)]
    assert scipy.stats.chisquare(counts).pvalue > 1e-3


def test_a_random_k_payload_cannot_pass_for_the_other_layout():
    codec, x = compression.RandK(0.1), gaussian(500)
    payload = codec.encode(x, [0, 0]).numpy().tobytes()
    assert payload[0] == 2
    with pytest.raises(UserError, match="not made by"):
        codec.decode(b"\1" + payload[1:], x)
    with pytest.raises(UserError, match="version 1 or 2"):
        codec.decode(b"\3" + payload[1:], x)


def test_renaming_a_codec_s_class_changes_no_signature():
    for name in compression.METHODS.keys() - {"powersgd"}:  # It sends plain floats.
        codec = compression.build_aggregator(name).codec
        kind, before = type(codec), codec.signature()
        own, kind.__name__ = kind.__name__, "Renamed"
        after, kind.__name__ = codec.signature(), own
        assert after == before

    class Mine(compression.Drive):
        pass

    assert Mine().signature() == "Mine()"
