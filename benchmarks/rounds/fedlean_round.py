"""Times fedlean through its public Python interface."""

from typing import Any

import fed_runtime
import simple_fedavg
from fed_core.imports import tff

# isort: split
import keras_cases
import measure
import tff_round


def build(case: keras_cases.Case, **options: Any) -> tff.learning.templates.LearningProcess:
    """Returns a workload's FedAvg; `options` go to `build_fed_avg`."""
    build_optimizer = getattr(tff.learning.optimizers, f"build_{case.optimizer}")
    return simple_fedavg.build_fed_avg(
        case.model_fn,
        keras_cases.loss(),
        case.input_spec,
        client_optimizer=build_optimizer(case.workload.learning_rate),
        **options,
    )


def main() -> None:
    parser = measure.parser(__doc__, keras_cases.NAMES)
    parser.add_argument(
        "--stock", action="store_true", help="TFF's own FedAvg; set TF_USE_LEGACY_KERAS=1"
    )
    parser.add_argument("--ray", action="store_true")
    args = parser.parse_args()
    watch = measure.Stopwatch()
    case = keras_cases.load(args.workload)

    with fed_runtime.set_ray_context() if args.ray else fed_runtime.set_local_context():
        if args.stock:
            process, batches = tff_round.build(case), tff_round.batches
        else:
            process, batches = build(case), fed_runtime.batched
        weights = case.train(process, batches, args.rounds, watch)
    watch.report("fedlean", args.workload, case.accuracy(weights))


if __name__ == "__main__":
    main()
