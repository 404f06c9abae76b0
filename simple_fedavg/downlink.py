"""The first part of a round: sending the model from the server to the clients."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from fed_core import distribution, measurements, weights
from fed_core.imports import tf, tff
from simple_fedavg.keras_model.pure_model import ModelWeights

Distributor: TypeAlias = (
    Callable[[tff.Type], tff.learning.templates.DistributionProcess] | distribution.SendsChange
)


class Sent(NamedTuple):
    """The server's side of the downlink, after the model has been sent."""

    state: Any
    measurements: Any
    sizes: Any  # The bytes of each client's message, where they may differ.


class Broadcast:
    """The plain downlink. Weights that training changes go in each round, and frozen ones once.

    Args:
        specs: Those of the weights that travel.
        statistics: The indices of the non-trainable ones that training assigns.

    Attributes:
        setup_bytes: What each client receives once, before its first round.
        client_specs: The specs of what each client keeps between rounds.
    """

    client_specs: Any = ()

    def __init__(self, specs: ModelWeights, statistics: Sequence[int]) -> None:
        self._trainable_type = tff.types.tensorflow_to_type(specs).trainable
        self._trainable_bytes = weights.num_bytes(specs.trainable)
        self._statistics_bytes = weights.num_bytes([specs.non_trainable[i] for i in statistics])
        self.setup_bytes = weights.num_bytes(specs.non_trainable) - self._statistics_bytes

    def initialize(self) -> tff.Value:
        """Returns the first state, at the server."""
        return tff.federated_value((), tff.SERVER)

    def send(
        self, state: tff.Value, outgoing: tff.Value, kept: tff.Value, uploads: tff.Value
    ) -> tuple[Any, Sent, Any]:
        """Returns the weights that the clients receive, the server's side, and what they keep.

        `uploads` is the run's uplink bytes so far, at the server.
        """
        return tff.federated_broadcast(outgoing), Sent(state, state, state), kept

    def after_upload(self, kept: tff.Value, sent_bytes: tff.Value | None) -> tff.Value:
        """Returns what the clients keep, once they have sent these bytes."""
        return kept

    def count_bytes(self, sent: Sent, clients: tf.Tensor) -> tf.Tensor | None:
        """Returns `int64[clients]`, the bytes that each received, or None if they are unknown."""
        return tf.ones([clients], tf.int64) * (self._trainable_bytes + self._statistics_bytes)


class Distribution(Broadcast):
    """Sends the trainable weights through a TFF distribution process, and the rest as they are."""

    def __init__(self, specs: ModelWeights, statistics: Sequence[int], distributor: Any) -> None:
        super().__init__(specs, statistics)
        self._process = distributor(self._trainable_type)

    def initialize(self) -> tff.Value:
        return self._process.initialize()

    def send(
        self, state: tff.Value, outgoing: tff.Value, kept: tff.Value, uploads: tff.Value
    ) -> tuple[Any, Sent, Any]:
        output = self._process.next(state, outgoing.trainable)
        received = ModelWeights(output.result, tff.federated_broadcast(outgoing.non_trainable))
        nothing = tff.federated_value((), tff.SERVER)
        return received, Sent(output.state, output.measurements, nothing), kept

    def count_bytes(self, sent: Sent, clients: tf.Tensor) -> tf.Tensor | None:
        measured = sent.measurements if isinstance(sent.measurements, Mapping) else {}
        coded = measured.get(measurements.DOWNLINK_BYTES)
        return (
            None if coded is None else measurements.spread(coded, clients) + self._statistics_bytes
        )


class ChangeDistribution(Broadcast):
    """Sends the trainable weights' change in a message for each client, and the rest as it is."""

    def __init__(self, specs: ModelWeights, statistics: Sequence[int], distributor: Any) -> None:
        super().__init__(specs, statistics)
        self._distribution = distributor.create(self._trainable_type)
        self.client_specs = self._distribution.client_specs

    def initialize(self) -> tff.Value:
        return self._distribution.initialize()

    def send(
        self, state: tff.Value, outgoing: tff.Value, kept: tff.Value, uploads: tff.Value
    ) -> tuple[Any, Sent, Any]:
        output = self._distribution.next(state, outgoing.trainable, kept)
        received = ModelWeights(output.result, tff.federated_broadcast(outgoing.non_trainable))
        return received, Sent(output.state, output.measurements, output.sizes), output.client_state

    def count_bytes(self, sent: Sent, clients: tf.Tensor) -> tf.Tensor:
        return sent.sizes + self._statistics_bytes


def choose(
    specs: ModelWeights, statistics: Sequence[int], distributor: Distributor | None
) -> Broadcast:
    """Returns the downlink for a `distributor` argument of `build_fed_avg`."""
    if distributor is None:
        return Broadcast(specs, statistics)
    kind = ChangeDistribution if isinstance(distributor, distribution.SendsChange) else Distribution
    return kind(specs, statistics, distributor)
