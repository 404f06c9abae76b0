"""Error feedback: Seide et al. 2014; Karimireddy et al., Error Feedback Fixes SignSGD, 2019."""

from typing import Any

import numpy as np

from compression.processes import round_counter
from compression.processes.feedback import FeedbackFactory
from compression.processes.nests import Nest
from compression.processes.uplink import SCALAR_BYTES
from compression.vectors import Tensors
from fed_core import validity, weights
from fed_core.imports import tf, tff


class ErrorFeedbackFactory(FeedbackFactory):
    """Client i sends C(Δᵢ + eᵢ), and keeps what that left out as eᵢ. The server averages.

    Inside a sampler, a selected client has Δᵢ/pᵢ in place of Δᵢ. Any other sends nothing and leaves
    eᵢ as it is: the selected stand in for it, so keeping its update would count that twice.

    The arguments are those of `CompressedMeanFactory`.
    """

    def create_screened(self, value_type: tff.Type) -> validity.Aggregation:
        nest = Nest(value_type)

        @tff.tensorflow.computation(nest.type, validity.VERDICT_TYPE, nest.flat_type)
        def add_error(value: Any, verdict: validity.Verdict, error: Tensors) -> Any:
            total = weights.add(nest.flatten(value), error)
            norm = tf.where(verdict.norm > 0, weights.norm(total), 0)
            verdict = self.judge(total, verdict.weight, verdict.key, norm)
            return validity.zero_unless(verdict.norm > 0, total), verdict

        @tff.tensorflow.computation(add_error.type_signature.result, nest.flat_type, nest.flat_type)
        def keep_error(offer: Any, delivered: Tensors, error: Tensors) -> Tensors:
            total, verdict = offer
            return tf.cond(
                verdict.norm > 0, lambda: weights.subtract(total, delivered), lambda: error
            )

        @tff.tensorflow.computation(nest.flat_type, np.float32)
        def divide(total: Tensors, weight: tf.Tensor) -> Any:
            return nest.restore(weights.mean(total, weight))

        def aggregate(state: tff.Value, value: tff.Value, verdict: tff.Value, error: Any) -> Any:
            offers = tff.federated_map(add_error, (value, verdict, error))
            sent = self._exchange(nest, state, offers, fixed_bytes=SCALAR_BYTES)
            return validity.Aggregated(
                state=round_counter.advance(state),
                result=tff.federated_map(divide, (sent.total, tff.federated_sum(offers[1].weight))),
                traffic=sent.traffic,
                measurements=sent.measurements,
                client_state=tff.federated_map(keep_error, (offers, sent.delivered, error)),
            )

        return validity.Aggregation(round_counter.initializer(), aggregate, client_specs=nest.specs)
