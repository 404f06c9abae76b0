"""How the shared trainable weights are represented in transit: as they are, or as a change."""

import collections
from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np

from fed_core import distribution, weights
from fed_core.imports import tf, tff
from fed_core.weights import Weights
from simple_fedavg.keras_model.pure_model import ModelWeights
from simple_fedavg.keras_model.shared_weights import SharedWeights, is_pretrained

Tensors: TypeAlias = tuple[tf.Tensor, ...]
Work: TypeAlias = Mapping[str, Any]  # The `client_work` field of the server's state.


class Coordinates:
    """The default representation: the weights themselves. Methods on `Tensors` run in a graph.

    Attributes:
        specs: The specs of what the downlink, the aggregator and the server optimizer see.
        seed_bytes: What each download costs for the seed that it depends on.
    """

    seed_bytes = 0

    def __init__(self, shared: SharedWeights) -> None:
        self._shared, self.specs = shared, shared.weight_specs.trainable

    def initialize(self) -> dict[str, Any]:
        """Returns what this part adds to the server's `Work`."""
        return {}

    def setup_bytes(self, work: Work) -> Any:
        """Returns the bytes of pretrained initial weights, which each client receives once."""
        return 0

    def outgoing(self, shared_weights: tff.Value, work: tff.Value) -> tff.Value:
        """Returns what the downlink is to send, at the server."""
        return shared_weights

    def arrived(self, received: Any, work: tff.Value) -> Any:
        """Returns each client's shared weights, from what the downlink gave it."""
        return received

    def upload(self, update: Weights) -> Weights:
        """Returns what a client sends of its update."""
        return update

    def step(
        self, optimizer: Any, work: Work, state: Any, trainable: Tensors, mean: Tensors
    ) -> tuple[Any, Tensors]:
        """Returns the server optimizer's state and the weights, after a step by the mean upload."""
        return optimizer.next(state, trainable, mean)

    def from_stepped(self, stepped: Tensors, work: Work) -> Tensors:
        """Converts the tensors that the server optimizer updates back to model weights."""
        return stepped

    def with_weights(self, trainable: Tensors, work: Work) -> Work:
        """Returns the `Work` after a user has set the weights with `set_model_weights`."""
        return work


class Change(Coordinates):
    """The downlink sends w - w₀. A client generates w₀ from the seed, or gets it as set-up.

    Args:
        shared: The weights that travel.
        reseeded: The whole model's weights under another seed, to tell which are pretrained.
    """

    seed_bytes = distribution.SEED_BYTES

    def __init__(self, shared: SharedWeights, reseeded: ModelWeights) -> None:
        super().__init__(shared)
        pairs = zip(shared.initial_weights.trainable, shared.of(reseeded).trainable, strict=True)
        self._pretrained = [is_pretrained(*pair) for pair in pairs]

    def initialize(self) -> dict[str, Any]:
        start = tuple(map(tf.constant, self._shared.initial_weights.trainable))
        return {"start": start, "pretrained": tf.constant(np.bool_(self._pretrained))}

    def setup_bytes(self, work: Work) -> tf.Tensor:
        sizes = np.int64(list(map(weights.num_bytes, work["start"])))
        return tf.reduce_sum(tf.cast(work["pretrained"], tf.int64) * sizes)

    def outgoing(self, shared_weights: tff.Value, work: tff.Value) -> tff.Value:
        @tff.tensorflow.computation
        def change(given: ModelWeights, start: Tensors) -> ModelWeights:
            return given._replace(trainable=self._change(given.trainable, start))

        return tff.federated_map(change, (shared_weights, work["start"]))

    def arrived(self, received: Any, work: tff.Value) -> tff.Value:
        @tff.tensorflow.computation
        def rebuilt(given: ModelWeights, start: Tensors) -> ModelWeights:
            return given._replace(trainable=self._weights(given.trainable, start))

        # This broadcast simulates each client generating w₀ itself, so no bytes are counted.
        return tff.federated_map(rebuilt, (received, tff.federated_broadcast(work["start"])))

    def with_weights(self, trainable: Tensors, work: Work) -> Work:
        """Before the first round the weights become w₀. Later, w₀ stays as it is."""
        is_first = tf.equal(work["round"], 0)
        pairs = list(zip(trainable, work["start"]))
        differ = tf.stack([tf.reduce_any(tf.not_equal(new, old)) for new, old in pairs])
        return collections.OrderedDict(
            work,
            start=tuple(tf.where(is_first, new, old) for new, old in pairs),
            pretrained=work["pretrained"] | (is_first & differ),
        )

    def _change(self, trainable: Tensors, start: Tensors) -> Tensors:
        return tuple(weights.subtract(trainable, start))

    def _weights(self, change: Tensors, start: Tensors) -> Tensors:
        return tuple(weights.add(start, change))
