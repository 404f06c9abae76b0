"""Personal models: the part of a round that gives each client its own. See docs/algorithms.md."""

import itertools
from collections.abc import Collection, Iterable, Iterator
from typing import Any, NamedTuple

from fed_core import weights
from fed_core.errors import UserError
from fed_core.imports import tf, tff
from simple_fedavg.clients.local_training import ClientOutput
from simple_fedavg.keras_model.pure_model import ModelWeights, PureModel
from simple_fedavg.keras_model.shared_weights import SharedWeights

_GROUP_BYTES, _GROUP_CLIENTS = 100_000_000, 1000  # Limits on a group that is held at once.


class Own(NamedTuple):
    """The weights that a client keeps to itself."""

    weights: Any
    rounds: Any  # How many rounds have trained them. Until the first, they are not yet set.


class Personal:
    """The base class of personalization. Here every client's model is the global one.

    Attributes:
        shared: The weights that travel.
        client_specs: The specs of what each client keeps between rounds.
    """

    client_specs: Any = ()

    def __init__(self, model: PureModel) -> None:
        self.shared = SharedWeights(model)

    def setup_bytes(self, assigned: Collection[int]) -> int:
        """Returns the bytes that each client receives once, to initialize its own weights.

        Args:
            assigned: The indices of the non-trainable weights that training changes.
        """
        return 0

    def outgoing(self, model_weights: tff.Value) -> tff.Value:
        """Returns those of the server's weights that are sent to the clients."""
        return model_weights

    def start(self, received: Any, model_weights: tff.Value, kept: tff.Value) -> Any:
        """Returns the whole model that each client trains, from the shared weights it received."""
        return received

    def next(
        self, start: Any, instructions: Any, kept: Any, data: Any, trained: ClientOutput
    ) -> tff.Value:
        """Returns what each client keeps after the round. All the arguments are at the clients."""
        return kept

    def weights(self, global_weights: ModelWeights, kept: Any) -> ModelWeights:
        """Returns one client's own model, outside a computation."""
        return global_weights


def own_specs(specs: ModelWeights) -> Own:
    """Returns the specs of an `Own` whose weights have these specs."""
    return Own(specs, tf.TensorSpec([], tf.int32))


def own_or(kept: Own, first: ModelWeights) -> ModelWeights:
    """Returns a client's own weights, or `first` if it has none yet."""
    return _chosen(kept.rounds > 0, kept.weights, first)


def renewed(kept: Own, trained: ModelWeights, valid: tf.Tensor) -> Own:
    """Returns the newly trained weights if they are valid and finite, or else `kept`."""
    floats = [tensor for tensor in tf.nest.flatten(trained) if tensor.dtype.is_floating]
    valid &= tf.math.is_finite(weights.norm(floats))
    return _chosen(valid, Own(trained, kept.rounds + 1), kept)


def in_groups(
    model: PureModel, models: Iterable[ModelWeights], client_data: Iterable[Any]
) -> Iterator[tuple[list[ModelWeights], list[Any]]]:
    """Yields the clients' weights and their data, for as many at a time as memory allows."""
    size = min(_GROUP_CLIENTS, 1 + _GROUP_BYTES // max(weights.num_bytes(model.weight_specs), 1))
    models = iter(models)
    mismatch = "Give one model's weights for each client's data; the counts differ."
    for data in data_groups(client_data, size):
        if len(own := list(itertools.islice(models, len(data)))) != len(data):
            raise UserError(mismatch)
        yield own, data
    if next(models, None) is not None:
        raise UserError(mismatch)


def data_groups(client_data: Iterable[Any], size: int = _GROUP_CLIENTS) -> Iterator[list[Any]]:
    """Yields up to `size` clients' batches at a time, and fewer where their arrays are large."""
    group, held = [], 0
    for data in client_data:
        group.append(data)
        held += sum(leaf.nbytes for leaf in getattr(data, "leaves", ()))
        if len(group) == size or held >= _GROUP_BYTES:
            yield group
            group, held = [], 0
    if group:
        yield group


def _chosen(condition: tf.Tensor, first: Any, second: Any) -> Any:
    pairs = zip(tf.nest.flatten(first), tf.nest.flatten(second))
    return tf.nest.pack_sequence_as(first, [tf.where(condition, *pair) for pair in pairs])
