"""Error feedback: Seide et al. 2014; Karimireddy et al., Error Feedback Fixes SignSGD, 2019."""

from typing import Any

from compression.codec import Codec
from compression.processes import round_counter
from compression.processes.feedback import FeedbackFactory
from compression.processes.nests import Nest
from compression.processes.uplink import SCALAR_BYTES
from compression.vectors import Tensors
from fed_core import delivery, validity, weights
from fed_core.checks import check_range
from fed_core.imports import tf, tff


class ErrorFeedbackFactory(FeedbackFactory):
    """Client i sends C(Δᵢ + β·eᵢ), and keeps what that left out as eᵢ. The server averages.

    Inside a sampler, a selected client has Δᵢ/pᵢ in place of Δᵢ. Any other sends nothing and leaves
    eᵢ as it is: the selected stand in for it, so keeping its update would count that twice.

    `decay` is β; SparseLoCo has 0.95. The other arguments are those of `CompressedMeanFactory`.
    """

    def __init__(
        self,
        codec: Codec,
        *,
        decay: float = 1.0,
        seed: int | None = None,
        measure_error: bool = False,
    ) -> None:
        super().__init__(codec, seed=seed, measure_error=measure_error)
        check_range("decay", decay, 0, 1)
        self._decay = decay

    @property
    def has_messages(self) -> bool:
        return type(self) is ErrorFeedbackFactory

    def create_screened(self, value_type: tff.Type) -> validity.Aggregation:
        return delivery.mean_of(self, value_type)

    def create_delivery(self, value_type: tff.Type) -> delivery.Delivery:
        nest = Nest(value_type)

        @tff.tensorflow.computation(nest.type, validity.VERDICT_TYPE, nest.flat_type)
        def add_error(value: Any, verdict: validity.Verdict, error: Tensors) -> Any:
            error = error if self._decay == 1 else weights.scale(error, self._decay)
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

        restore = tff.tensorflow.computation(nest.restore, nest.flat_type)

        def deliver(state: tff.Value, value: tff.Value, verdict: tff.Value, error: Any) -> Any:
            offers = tff.federated_map(add_error, (value, verdict, error))
            sent = self._exchange(nest, state, offers, fixed_bytes=SCALAR_BYTES)
            return delivery.Delivered(
                state=round_counter.advance(state),
                value=tff.federated_map(restore, sent.delivered),
                verdict=offers[1],
                traffic=sent.traffic,
                measurements=sent.measurements,
                client_state=tff.federated_map(keep_error, (offers, sent.delivered, error)),
                message=sent.message,
                sent_bytes=sent.sent_bytes,
            )

        def read(message: tuple[tf.Tensor, tf.Tensor]) -> Any:
            return nest.restore(weights.scale(self._decoded(nest, message[0]), message[1]))

        return delivery.Delivery(round_counter.initializer(), deliver, nest.specs, read)
