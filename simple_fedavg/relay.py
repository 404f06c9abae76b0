"""A downlink that passes on what the other clients uploaded, as SparseLoCo's peers do.

From the payloads since its last visit, a client takes the server's steps itself. So it has the
exact weights, and only the count of bytes differs from the plain downlink's.
"""

from typing import Any, NamedTuple

from fed_core import measurements
from fed_core.imports import tf, tff
from simple_fedavg.downlink import Broadcast, Sent
from simple_fedavg.keras_model.pure_model import ModelWeights


class Relay:
    """The `distributor` that sends the others' uploads since a client's last visit.

    It sends the model where that is shorter. If the server's optimizer has a memory, such as
    momentum, a client that took the model lacks it, and must take the model from then on.
    """


class _Known(NamedTuple):
    uploads: tf.Tensor  # The bytes of the run's uploads that the client has seen, or sent.
    took_model: tf.Tensor


class Relaying(Broadcast):
    """The part of a round that a `Relay` stands for."""

    client_specs = _Known(tf.TensorSpec([], tf.int64), tf.TensorSpec([], tf.bool))

    def __init__(
        self, specs: ModelWeights, statistics: list[int], server: tff.learning.optimizers.Optimizer
    ) -> None:
        super().__init__(specs, statistics)
        state = server.initialize((tf.TensorSpec([2, 2]),))
        while hasattr(state, "average"):  # An average of the weights changes no step.
            state = state.inner
        self._has_memory = any(map(tf.rank, tf.nest.flatten(state)))

    def send(
        self, state: tff.Value, outgoing: tff.Value, kept: tff.Value, uploads: tff.Value
    ) -> tuple[Any, Sent, Any]:
        @tff.tensorflow.computation
        def choose(uploads: tf.Tensor, known: _Known) -> tuple[tf.Tensor, _Known]:
            missed, model = uploads - known.uploads, self._trainable_bytes + self._statistics_bytes
            takes_model = (missed > model) | (known.took_model & self._has_memory)
            return tf.where(takes_model, tf.cast(model, tf.int64), missed), _Known(
                uploads, takes_model
            )

        sizes, kept = tff.federated_map(choose, (tff.federated_broadcast(uploads), kept))
        return (
            tff.federated_broadcast(outgoing),
            Sent(state, state, measurements.collect(sizes)),
            kept,
        )

    def after_upload(self, kept: tff.Value, sent_bytes: tff.Value | None) -> tff.Value:
        @tff.tensorflow.computation
        def add_own(known: _Known, own: tf.Tensor) -> _Known:
            return known._replace(uploads=known.uploads + own)

        return tff.federated_map(add_own, (kept, sent_bytes))

    def count_bytes(self, sent: Sent, clients: tf.Tensor) -> tf.Tensor:
        return sent.sizes
