"""Majority vote: Bernstein et al., signSGD with Majority Vote, 2019."""

from typing import Any

import numpy as np

from fed_core import delivery, distribution, measurements, seeds, validity, weights
from fed_core.imports import tf, tff
from simple_fedavg.aggregation.robust import sign_bits, vectors
from simple_fedavg.aggregation.robust.median import Median
from simple_fedavg.aggregation.robust.rule import RobustRule, Votes
from simple_fedavg.aggregation.robust.sign_steps import SignSteps


class MajorityVote(RobustRule):
    """The sign, +1 or -1, that most clients' updates have in each coordinate.

    Every weight thus moves by the server's learning rate. One bit cannot encode 0, so a tie gives
    +1 in even rounds and -1 in odd ones, and a client sends a random sign where its own value is 0.
    """

    takes_codec = False
    server_rate = 0.003

    def combine(self, votes: Votes) -> tf.Tensor:
        margin = tf.reduce_sum(tf.sign(votes.rows), 0)
        tie = tf.cast(1 - 2 * (votes.round % 2), margin.dtype)
        return tf.where(tf.equal(margin, 0), tie, tf.sign(margin))

    def uplink(self, seed: int | None) -> delivery.Uplink:
        return SignUplink(seed)

    def downlink(self) -> distribution.SendsChange:
        return SignSteps()

    def for_statistics(self) -> RobustRule:
        return Median()


class SignUplink:
    """Each client sends its weight and one sign bit per value; a zero update sends no bits."""

    def __init__(self, seed: int | None) -> None:
        self._seed = seed

    @property
    def uses_keys(self) -> bool:
        return self._seed is not None

    def can_send(self, value: Any, norm: tf.Tensor) -> tf.Tensor:
        return tf.constant(True)

    def create_delivery(self, value_type: tff.Type) -> delivery.Delivery:
        @tff.tensorflow.computation(value_type, validity.VERDICT_TYPE, np.int64)
        def send(value: Any, verdict: validity.Verdict, number: tf.Tensor) -> Any:
            vector, sends = vectors.join(value), verdict.norm > 0
            seed = seeds.derive(self._seed, "signs", number, verdict.key)
            coins = tf.random.stateless_uniform(vector.shape, seed, alg="philox") < 0.5
            payload = sign_bits.pack((vector > 0) | (tf.equal(vector, 0) & coins))
            signs = validity.zero_unless(sends, sign_bits.unpack(payload, value))
            sent = tf.where(sends, tf.size(payload, tf.int64), 0)
            counts = sent + weights.num_bytes(verdict.weight), sends, verdict.valid
            return signs, verdict._replace(norm=weights.norm(signs)), counts

        def deliver(state: tff.Value, value: tff.Value, verdict: tff.Value, _: Any) -> Any:
            number = tff.federated_broadcast(state)
            signs, verdict, counts = tff.federated_map(send, (value, verdict, number))
            traffic = measurements.traffic(*counts)
            state = tff.federated_map(tff.tensorflow.computation(lambda done: done + 1), state)
            measured = measurements.of_traffic(traffic)
            return delivery.Delivered(state, signs, verdict, traffic, measured)

        first = tff.federated_computation(lambda: tff.federated_value(np.int64(0), tff.SERVER))
        return delivery.Delivery(first, deliver)
