import numpy as np
import pytest
import scipy.stats

from fed_core import random_ops
from fed_core.errors import UserError
from fed_core.imports import tf

N = 2000
GENERATOR = tf.random.Generator.from_seed(0)
raw = tf.raw_ops


def boxes():
    draw = lambda _: tf.image.sample_distorted_bounding_box(
        [40, 40, 1], [[[0, 0, 1, 1.0]]], area_range=[0.2, 0.4]
    )[1][:2]
    return tf.map_fn(draw, tf.range(200))


# Each gives draws along the first axis. Where there are two columns, their distributions differ.
DRAWS = {
    "Multinomial": lambda: tf.transpose(tf.random.categorical([[0, 1.0], [2, 0]], N, tf.int32)),
    "NonDeterministicInts": lambda: raw.NonDeterministicInts(shape=[N], dtype=tf.int32),
    "ParameterizedTruncatedNormal": lambda: tf.transpose(
        raw.ParameterizedTruncatedNormal(
            shape=[2, N], means=[0, 5.0], stdevs=[1, 2.0], minvals=[-1, 4.0], maxvals=[3, 9.0]
        )
    ),
    "RandomGamma": lambda: tf.random.gamma([N], [0.5, 4.0], 2.0),
    "RandomPoissonV2": lambda: tf.random.poisson([N], [0.5, 20.0], tf.int32),
    "RandomShuffle": lambda: tf.random.shuffle(tf.range(2 * N))[:N],
    "RandomStandardNormal": lambda: tf.random.normal([N], dtype=tf.float64, seed=1),
    "RandomUniform": lambda: tf.random.uniform([N], dtype=tf.float16),
    "RandomUniformInt": lambda: tf.random.uniform([N], 3, 9, tf.int64),
    "RngReadAndSkip": lambda: GENERATOR.normal([N]),
    "SampleDistortedBoundingBoxV2": boxes,
    "StatefulRandomBinomial": lambda: GENERATOR.binomial([N, 2], [5.0, 50.0], [0.2, 0.7]),
    "TruncatedNormal": lambda: tf.random.truncated_normal([N]),
}


def from_seed(fn):
    def run(seed):
        with random_ops.seeded(seed):
            return fn()

    return tf.function(run, [tf.TensorSpec([2], tf.int64)], autograph=False)


@pytest.mark.parametrize("op", random_ops.OPS)
def test_each_op_follows_the_seed_and_keeps_its_distribution(op):
    tf.random.set_seed(0)
    stateful = tf.function(DRAWS[op], autograph=False).get_concrete_function()
    assert f'op: "{op}"' in str(stateful.graph.as_graph_def())
    seeded, plain = from_seed(DRAWS[op]), stateful().numpy()
    first, again, other = (seeded([0, k]).numpy() for k in (1, 1, 2))
    assert np.array_equal(first, again) and not np.array_equal(first, other)
    assert (first.shape, first.dtype) == (plain.shape, plain.dtype)
    for ours, theirs in zip(first.reshape(len(first), -1).T, plain.reshape(len(plain), -1).T):
        assert scipy.stats.ks_2samp(ours, theirs, method="asymp").pvalue > 1e-6


def test_a_gamma_draw_keeps_its_gradient():
    def slope():
        alpha = tf.constant(3.0)
        with tf.GradientTape() as tape:
            tape.watch(alpha)
            mean = tf.reduce_mean(tf.random.gamma([N], alpha))
        return tape.gradient(mean, alpha)

    seeded = from_seed(slope)
    assert seeded([0, 1]).numpy() == seeded([0, 1]).numpy() == pytest.approx(1, abs=0.04)


@pytest.mark.parametrize(
    ("op", "fn"),
    [
        ("FractionalMaxPool", lambda: tf.nn.fractional_max_pool(tf.ones([1, 4, 4, 1]), 1.5)),
        (
            "LogUniformCandidateSampler",
            lambda: tf.random.log_uniform_candidate_sampler([[0]], 1, 2, True, 9),
        ),
        (
            "StatefulUniform",
            lambda: raw.StatefulUniform(resource=GENERATOR.state.handle, algorithm=1, shape=[]),
        ),
    ],
)
def test_a_random_op_that_is_not_listed_is_refused(op, fn):
    with pytest.raises(UserError, match=op):
        from_seed(fn)([0, 1])


def test_ops_that_only_look_random_are_not():
    ops = "StatelessRandomGetAlg StatefulPartitionedCall RandomGammaGrad SnapshotDataset a_function"
    assert not any(map(random_ops.is_random, ops.split()))
