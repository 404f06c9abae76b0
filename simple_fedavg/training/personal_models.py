"""Each client's own model, from the server's state and the clients'."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from fed_core import averages
from fed_core.imports import tf
from simple_fedavg.keras_model.pure_model import ModelWeights
from simple_fedavg.process import StatefulProcess


def personal_weights(
    process: Any, state: Any, client_states: Mapping[Any, Any], ids: Iterable[Any]
) -> Iterator[ModelWeights]:
    """Yields the weights of these clients' own models; the server's, for one that has none yet.

    Args:
        process: What `build_fed_avg` returned.
        state: Its state, or the `ModelWeights` to use as the server's.
        client_states: The clients' states by id, such as a trainer's `client_states`.
        ids: The clients.
    """
    server = averages.final_weights(state, process)
    for id_ in ids:
        kept = client_states.get(id_) if isinstance(process, StatefulProcess) else None
        yield server if kept is None else process.personal.weights(server, kept.personal)


def with_mean_local_layers(
    process: StatefulProcess,
    state: Any,
    client_states: Mapping[Any, Any],
    sizes: Mapping[Any, float],
) -> ModelWeights:
    """Returns one global model: the shared layers, and the mean of the clients' local ones.

    No server could compute it without one upload of those layers. The mean is over the clients
    that have trained them, weighted by `sizes`; the other arguments are as for `personal_weights`.
    """
    server, shared = averages.final_weights(state, process), process.personal.shared
    first = shared.local(server)
    sums, total = [np.zeros(np.shape(leaf)) for leaf in tf.nest.flatten(first)], 0.0
    for id_, size in sizes.items() if sums else ():
        if (kept := client_states.get(id_)) and kept.personal.rounds:
            total += size
            for running, leaf in zip(sums, tf.nest.flatten(kept.personal.weights)):
                running += float(size) * leaf.astype(float)
    if not total:
        return server
    means = [(s / total).astype(leaf.dtype) for s, leaf in zip(sums, tf.nest.flatten(first))]
    return shared.joined(shared.of(server), tf.nest.pack_sequence_as(first, means))
