"""Stock TFF programs on the current stack."""

import os
import subprocess
import sys

import numpy as np
import pytest

from fed_core.imports import keras, tf, tff

VECTOR = tff.TensorType(np.float32, [4])
UPDATES = [np.float32([0.1, 0, -0.1, 0.2]) * scale for scale in (1, 2, 3)]
aggregators = tff.aggregators
FACTORIES = {
    "robust": tff.learning.robust_aggregator,
    "compression": lambda: aggregators.MeanFactory(
        aggregators.EncodedSumFactory.quantize_above_threshold(16, 1)
    ),
    "fixed clip": lambda: aggregators.DifferentiallyPrivateFactory.gaussian_fixed(1e-5, 3, 1.0),
    "adaptive clip": lambda: aggregators.DifferentiallyPrivateFactory.gaussian_adaptive(
        1e-5, 3, 1.0
    ),
    "tree": lambda: aggregators.DifferentiallyPrivateFactory.tree_aggregation(
        1e-5, 3, 1.0, tf.TensorSpec([4]), noise_seed=0
    ),
}


@pytest.mark.parametrize("name", FACTORIES)
def test_tff_s_aggregators_give_the_mean(name, on_each_runtime):
    factory = FACTORIES[name]()
    weighted = isinstance(factory, aggregators.WeightedAggregationFactory)
    process = factory.create(VECTOR, *[tff.TensorType(np.float32)] * weighted)
    with on_each_runtime():
        output = process.next(process.initialize(), UPDATES, *[[1.0] * 3] * weighted)
    np.testing.assert_allclose(output.result, np.mean(UPDATES, 0), atol=1e-3)


def test_what_cannot_work_says_so_in_one_line():
    import tensorflow_privacy

    model = keras.Sequential([keras.Input([1]), keras.layers.Dense(1)])
    models = tff.learning.models
    tasks = tff.simulation.baselines
    emnist = tasks.emnist.create_character_recognition_task
    for use, message in [
        (lambda: models.from_keras_model(model, None, None), "takes Keras 2 only"),
        (lambda: models.functional_model_from_keras(keras_model=model), "takes Keras 2 only"),
        (lambda: models.ReconstructionModel.from_keras_model_and_layers(model), "Keras 2 only"),
        (lambda: emnist(tasks.ClientSpec(1, 1), use_synthetic_data=True), "takes Keras 2 only"),
        (lambda: tff.learning.metrics.create_functional_metric_fns(keras.metrics.Mean), "Keras 2"),
        (lambda: tff.jax.computation(lambda: 1), "needs JAX 0.4"),
        (lambda: tensorflow_privacy.DPKerasSGDOptimizer, "only its DP queries"),
    ]:
        with pytest.raises((NotImplementedError, AttributeError), match=message) as caught:
            use()
        assert "\n" not in str(caught.value)


KERAS_2_PROGRAM = """
import tensorflow_federated as tff
import numpy as np, tensorflow as tf

def keras_2():
    dense = tf.keras.layers.Dense(1, kernel_initializer="zeros", use_bias=False, input_shape=[1])
    return tf.keras.Sequential([dense])

spec, loss = (tf.TensorSpec([None, 1]),) * 2, tf.keras.losses.MeanSquaredError()
process = tff.learning.algorithms.build_weighted_fed_avg(
    lambda: tff.learning.models.from_keras_model(keras_2(), loss, spec),
    tff.learning.optimizers.build_sgdm(0.25),
)
data = [tf.data.Dataset.from_tensors(([[1.0]], [[y]])) for y in (1.0, 3.0)]

import fed_runtime, simple_fedavg
for context in (fed_runtime.set_local_context, fed_runtime.set_native_context):
    with context():
        state = process.next(process.initialize(), data).state
    print(state.global_model_weights.trainable[0].item())
try:
    simple_fedavg.build_fed_avg(keras_2, "mse", spec)
except ValueError as error:
    print(error)
"""


def test_a_keras_2_program_that_imports_tff_first_runs_on_both_runtimes(native_context):
    done = subprocess.run(
        [sys.executable, "-c", KERAS_2_PROGRAM],
        env=os.environ | {"TF_USE_LEGACY_KERAS": "1"},
        capture_output=True,
        text=True,
    )
    *weights, refusal = done.stdout.splitlines() or [done.stderr[-3000:]]
    assert weights == ["1.0", "1.0"], done.stderr[-3000:]
    assert "gave a Keras 2 model" in refusal and "import keras" in refusal
