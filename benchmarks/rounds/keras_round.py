"""Times Keras's own `fit`, an epoch to a round, on a workload's first client."""

import keras
import tensorflow_federated as tff

import keras_cases
import measure


def main() -> None:
    args = measure.parser(__doc__, ["one_client"]).parse_args()
    watch = measure.Stopwatch()
    case = keras_cases.load(args.workload)
    model = case.model_fn()
    model.compile(keras.optimizers.SGD(case.workload.learning_rate), keras_cases.loss())
    clock = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: watch.end_round())
    options = {"epochs": args.rounds + 1, "shuffle": False, "verbose": 0, "callbacks": [clock]}
    model.fit(*case.clients[0], case.workload.batch_size, **options)
    watch.stop()
    weights = tff.learning.models.ModelWeights.from_model(model)
    watch.report("keras fit", args.workload, case.accuracy(weights))


if __name__ == "__main__":
    main()
