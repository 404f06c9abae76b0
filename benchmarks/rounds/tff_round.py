"""Times stock TFF's weighted FedAvg on its native executor.

Its worker listens on every interface, and its models are Keras 2's. So run this in a network
namespace and with TF_USE_LEGACY_KERAS=1, as compare.py does.
"""

from typing import Any

import psutil
import tensorflow as tf
import tensorflow_federated as tff

import keras_cases
import measure


def build(case: keras_cases.Case) -> tff.learning.templates.LearningProcess:
    """Returns stock FedAvg for a workload."""
    wrap, loss = tff.learning.models.from_keras_model, keras_cases.loss
    build_optimizer = getattr(tff.learning.optimizers, f"build_{case.optimizer}")
    return tff.learning.algorithms.build_weighted_fed_avg(
        lambda: wrap(case.model_fn(), loss(), case.input_spec),
        build_optimizer(case.workload.learning_rate),
    )


def batches(arrays: Any, batch_size: int) -> tf.data.Dataset:
    """Returns a client's data as TFF's users give it."""
    return tf.data.Dataset.from_tensor_slices(arrays).batch(batch_size)


def main() -> None:
    args = measure.parser(__doc__, keras_cases.NAMES).parse_args()
    watch = measure.Stopwatch()
    case = keras_cases.load(args.workload)
    process = build(case)
    tff.backends.native.set_sync_local_cpp_execution_context(max_concurrent_computation_calls=4)
    try:
        weights = case.train(process, batches, args.rounds, watch)
    finally:
        for worker in psutil.Process().children():  # TFF leaves its worker running.
            worker.kill()
    watch.report("tff 0.87 native", args.workload, case.accuracy(weights))


if __name__ == "__main__":
    main()
