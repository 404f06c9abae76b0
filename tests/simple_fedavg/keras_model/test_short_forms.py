"""The shorter forms of Keras's norms, cells and products, against the layers as they come."""

import numpy as np
import pytest

from fed_core.imports import keras, tf
from simple_fedavg.keras_model import keras_setup

layers = keras.layers
rng = np.random.default_rng(0)
normal = lambda *shape: rng.normal(size=shape).astype("f")


def results(layer, x, traced=False, **options):
    def run(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = layer(x, **options)
            loss = tf.reduce_sum(tf.sin(tf.cast(y, tf.float32)))
        return [y, *tape.gradient(loss, [x, *layer.trainable_weights])]

    if not traced:
        return run(tf.constant(x)), None
    spec = tf.TensorSpec([None, None, *x.shape[2:]] if x.ndim > 2 else [None, x.shape[1]])
    function = tf.function(run, autograph=False).get_concrete_function(spec)
    return function(tf.constant(x)), function.graph.as_graph_def()


def assert_same(layer, x, error=1e-4, **options):
    layer(x, **options)
    layer.set_weights([normal(*w.shape) / 2 for w in layer.weights])
    expected, _ = results(layer, x, **options)
    with keras_setup.adapted(layer):
        found, graph = results(layer, x, traced=True, **options)
    for a, b in zip(found, expected, strict=True):
        assert a.dtype == b.dtype
        a, b = np.float32(a), np.float32(b)
        np.testing.assert_allclose(a, b, atol=error * np.abs(b).max())
    functions = (function.node_def for function in graph.library.function)
    return {node.op for nodes in [graph.node, *functions] for node in nodes}


@pytest.mark.parametrize(
    "layer, shape",
    [
        (layers.GroupNormalization(2), (3, 4, 5, 6)),
        (layers.GroupNormalization(-1, scale=False), (3, 4, 6)),
        (layers.GroupNormalization(1, center=False, epsilon=0.3), (2, 3, 2, 2, 4)),
        (layers.LayerNormalization(), (3, 4, 6)),
        (layers.LayerNormalization(center=False, scale=False, epsilon=0.3), (3, 6)),
    ],
)
def test_norms(layer, shape):
    ops = assert_same(layer, 20 + normal(*shape))
    assert not ops & {"FusedBatchNormV3", "SquaredDifference"}


def test_a_norm_in_mixed_precision():
    layer = layers.LayerNormalization(dtype="mixed_bfloat16")
    assert_same(layer, normal(3, 4, 6), error=0.05)


@pytest.mark.parametrize(
    "options, error",
    [
        ({"bias_axes": "d", "activation": "tanh"}, 1e-4),
        ({"lora_rank": 2}, 1e-4),
        ({"bias_axes": "d", "dtype": "mixed_bfloat16"}, 0.05),
    ],
)
def test_a_kernel_s_gradient_is_one_product(options, error):
    layer = layers.EinsumDense("abc,cd->abd", (None, 5), **options)
    ops = assert_same(layer, normal(3, 4, 6), error)
    assert "Einsum" in ops and "BatchMatMulV2" not in ops


def test_what_the_short_norms_do_not_cover_is_left_to_keras():
    assert_same(layers.GroupNormalization(2, axis=2), normal(3, 4, 6, 5))
    assert_same(layers.GroupNormalization(2), normal(3, 6))
    assert_same(layers.LayerNormalization([2, 3]), normal(3, 4, 2, 5))
    assert_same(layers.LayerNormalization(rms_scaling=True), normal(3, 6))


@pytest.mark.parametrize(
    "layer",
    [
        layers.LSTM(3, return_sequences=True),
        layers.GRU(3, activation="relu", reset_after=False),
        layers.GRU(3),
    ],
)
def test_cells_ask_for_no_broadcasts(layer):
    ops = assert_same(layer, normal(2, 4, 5))
    assert "BroadcastGradientArgs" not in ops


def test_a_cell_with_a_given_first_state_still_asks():
    options = {"initial_state": tf.constant(normal(2, 3))}
    layer = layers.GRU(3)
    ops = assert_same(layer, normal(2, 4, 5), **options)
    assert "BroadcastGradientArgs" in ops


def test_a_wrapper_still_passes_its_mask_on():
    inner, mask = layers.GRU(2), tf.constant(rng.random((2, 3, 4)) < 0.6)
    assert_same(layers.TimeDistributed(inner), normal(2, 3, 4, 5), mask=mask)


@pytest.mark.parametrize("steps", [2, 5])
def test_a_wrapper_takes_every_step_of_a_sequence_of_any_length(steps):
    assert_same(layers.TimeDistributed(layers.Dense(2)), normal(3, steps, 4))
