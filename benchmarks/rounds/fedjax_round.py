"""Times FedJAX's fed_avg.

Its batching fills a client's last batch by wrapping round to the first examples, so it takes
the workload's number of steps but not quite the same steps.
"""

import fedjax
import jax

import jax_models
import measure
import workloads

# FedJAX 0.0.17 calls this alias, which JAX 0.6.0 removed; it runs faster on a newer JAX.
jax.tree_map = jax.tree.map


def main() -> None:
    parser = measure.parser(__doc__)
    parser.add_argument("--pool", choices=["window", "reshape"], default="reshape")
    args = parser.parse_args()
    workload = workloads.WORKLOADS[args.workload]
    watch = measure.Stopwatch()

    def losses(params: jax_models.Params, batch: fedjax.BatchExample, rng: jax.Array) -> jax.Array:
        return jax_models.losses(params, batch["x"], batch["y"], args.pool)

    clients = [fedjax.ClientDataset({"x": x, "y": y}) for x, y in workloads.clients(workload)]
    algorithm = fedjax.algorithms.fed_avg.federated_averaging(
        fedjax.grad(losses),
        client_optimizer=fedjax.optimizers.sgd(workload.learning_rate),
        server_optimizer=fedjax.optimizers.sgd(1.0),
        client_batch_hparams=fedjax.ShuffleRepeatBatchHParams(
            batch_size=workload.batch_size, num_epochs=1, seed=0, skip_shuffle=True
        ),
    )
    state = algorithm.init(jax_models.initial_params(workload.model))
    key = jax.random.PRNGKey(0)  # The models draw no random numbers, so one key serves all.
    for round_num in range(args.rounds + 1):
        cohort = [(b"%d" % i, clients[i], key) for i in workloads.cohort(workload, round_num)]
        state, _ = algorithm.apply(state, cohort)
        jax.block_until_ready(state.params)
        watch.end_round()
    watch.stop()
    system = f"fedjax (jax {jax.__version__})"
    system += f" {args.pool}" * (workload.model == "cnn")
    watch.report(system, args.workload, jax_models.accuracy(state.params))


if __name__ == "__main__":
    main()
