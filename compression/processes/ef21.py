"""EF21: Richtárik, Sokolov and Fatkhullin, A New, Simpler, Theoretically Better, and Practically
Faster Error Feedback, 2021."""

from typing import Any, NamedTuple

import numpy as np

from compression.processes.feedback import FeedbackFactory
from compression.processes.nests import Nest
from compression.processes.uplink import SCALAR_BYTES
from compression.vectors import Tensors
from fed_core import validity, weights
from fed_core.imports import tf, tff

_FIXED_BYTES = SCALAR_BYTES + 1  # A client's weight, and whether this is its first round.


class _ClientState(NamedTuple):
    estimate: Any  # gᵢ.
    weight: Any  # wᵢ, from the client's first round on; 0 before it.


class _ServerState(NamedTuple):
    round: Any
    total: Any  # Σ wᵢgᵢ.
    weight: Any  # Σ wᵢ.


class Ef21Factory(FeedbackFactory):
    """Client i sends C(Δᵢ - gᵢ) and adds it to gᵢ. The result is the weighted mean of all g.

    That mean is over every client that has taken part so far, with the weight of its first round.
    An absent client stays in it, and so does one that a sampler leaves out. A sampler therefore
    goes by ‖Δᵢ - gᵢ‖, and does not divide by the probability.

    The arguments are those of `CompressedMeanFactory`.
    """

    def create_screened(self, value_type: tff.Type) -> validity.Aggregation:
        nest = Nest(value_type)
        specs = _ClientState(nest.specs, tf.TensorSpec([], tf.float32))
        kept_type = tff.types.tensorflow_to_type(specs)

        @tff.tensorflow.computation
        def first_state() -> _ServerState:
            zeros = weights.zeros_like(nest.specs)
            return _ServerState(tf.zeros([], tf.int64), zeros, tf.zeros([], tf.float64))

        @tff.tensorflow.computation(nest.type, validity.VERDICT_TYPE, kept_type)
        def difference(value: Any, verdict: validity.Verdict, kept: _ClientState) -> Any:
            change = nest.restore(weights.subtract(nest.flatten(value), kept.estimate))
            weight = tf.where(verdict.valid & (kept.weight > 0), kept.weight, verdict.weight)
            verdict = self.judge(change, weight, verdict.key)
            return validity.zero_unless(verdict.valid, change), verdict

        @tff.tensorflow.computation(nest.type, validity.VERDICT_TYPE)
        def flatten(change: Any, verdict: validity.Verdict) -> Any:
            return nest.flatten(change), verdict

        @tff.tensorflow.computation(kept_type, nest.flat_type, np.float32)
        def remember(kept: _ClientState, delivered: Tensors, weight: tf.Tensor) -> Any:
            joined = tf.where(kept.weight > 0, 0.0, weight)
            kept = _ClientState(weights.add(kept.estimate, delivered), kept.weight + joined)
            return kept, tf.cast(joined, tf.float64)

        @tff.tensorflow.computation(first_state.type_signature.result, nest.flat_type, np.float64)
        def add_up(state: _ServerState, changes: Tensors, joined: tf.Tensor) -> Any:
            total, weight = weights.add(state.total, changes), state.weight + joined
            mean = nest.restore(weights.mean(total, weight))
            return _ServerState(state.round + 1, total, weight), mean

        def aggregate(state: tff.Value, change: tff.Value, verdict: tff.Value, kept: Any) -> Any:
            offers = tff.federated_map(flatten, (change, verdict))
            sent = self._exchange(nest, state.round, offers, _FIXED_BYTES)
            kept, joined = tff.federated_map(remember, (kept, sent.delivered, verdict.weight))
            state, mean = tff.federated_map(add_up, (state, sent.total, tff.federated_sum(joined)))
            return validity.Aggregated(state, mean, sent.traffic, sent.measurements, kept)

        initialize = tff.federated_computation(lambda: tff.federated_eval(first_state, tff.SERVER))
        return validity.Aggregation(
            initialize, aggregate, client_specs=specs, difference=difference
        )
