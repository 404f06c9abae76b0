"""The step of a round in which attackers replace their honest updates, before any compression."""

from typing import Any, NamedTuple

import numpy as np

from fed_core import seeds, validity, weights
from fed_core.imports import tf, tff
from simple_fedavg.attacks.kinds import Attack, Knowledge
from simple_fedavg.clients.local_training import ClientOutput


class Forging(NamedTuple):
    """Attackers forge their update, and in the same way their change to BatchNorm's statistics.

    They keep their true weight and loss, and ignore `clip_norm`, which clients apply themselves.

    Attributes:
        attack: Computes what they send.
        aggregator: Checks a forged update for validity, as it does any other.
        statistics: The indices of the statistics among the shared non-trainable weights.
        seed: Fixes the attackers' random draws.
    """

    attack: Attack
    aggregator: validity.ScreeningFactory
    statistics: list[int]
    seed: int | None

    def apply(
        self, trained: tff.Value, others: tff.Value, number: tff.Value, attacker: tff.Value
    ) -> tff.Value:
        """Returns the clients' `ClientOutput`s as they are sent. All arguments are at the clients.

        Args:
            trained: The `ClientOutput`s of their training.
            others: The shared non-trainable weights that they began with.
            number: The round.
            attacker: An attacker's own number, from 1; 0 for an honest client.
        """
        own = trained.type_signature.member, others.type_signature.member
        moments = tff.federated_value((), tff.SERVER)
        if self.attack.sees_others:
            terms = tff.tensorflow.computation(self._honest_terms, *own, np.int64)
            totals = tff.federated_sum(tff.federated_map(terms, (trained, others, attacker)))
            moments = tff.federated_map(tff.tensorflow.computation(_moments), totals)
        send = tff.tensorflow.computation(
            self._send, *own, moments.type_signature.member, np.int64, np.int64
        )
        told = tff.federated_broadcast(moments)
        return tff.federated_map(send, (trained, others, told, number, attacker))

    def _starts(self, others: Any) -> list[tf.Tensor]:
        return [tf.cast(others[index], tf.float64) for index in self.statistics]

    def _changes(self, output: ClientOutput, others: Any) -> list[tf.Tensor]:
        """Returns the update's tensors, followed by each statistic's start minus its end."""
        ends = list(weights.mean(output.sums.statistics, output.sums.weight))
        return [*tf.nest.flatten(output.update), *weights.subtract(self._starts(others), ends)]

    def _honest_terms(self, output: ClientOutput, others: Any, attacker: tf.Tensor) -> Any:
        counts = tf.cast(output.verdict.valid & tf.equal(attacker, 0), tf.float32)
        changes = weights.scale(self._changes(output, others), counts)
        return counts, changes, [tf.square(change) for change in changes]

    def _send(
        self, output: ClientOutput, others: Any, moments: Any, number: Any, attacker: Any
    ) -> ClientOutput:
        def forged() -> Any:
            own, seed = self._changes(output, others), seeds.derive(self.seed, "attack", number)
            means, deviations = moments or [[None] * len(own)] * 2
            keys = [seeds.fold_in(seed, attacker, np.int64(place)) for place in range(len(own))]
            sent = list(map(self.attack.forge, map(Knowledge, own, means, deviations, keys)))
            split = len(sent) - len(self.statistics)
            update = tf.nest.pack_sequence_as(output.update, sent[:split])
            statistics = tuple(weights.subtract(self._starts(others), sent[split:]))
            finite = tf.math.is_finite(weights.norm(statistics))
            weight = tf.where(finite, output.verdict.weight, 0)
            verdict = self.aggregator.judge(update, weight, output.verdict.key)
            sums = output.sums._replace(statistics=weights.scale(statistics, output.sums.weight))
            return *validity.zero_unless(verdict.valid, (update, sums)), verdict

        honest = output.update, output.sums, output.verdict
        attacks = (attacker > 0) & output.verdict.valid
        update, sums, verdict = tf.cond(attacks, forged, lambda: honest)
        summary = output.summary._replace(valid=verdict.valid)
        return output._replace(update=update, verdict=verdict, sums=sums, summary=summary)


def _moments(count: tf.Tensor, sums: Any, squares: Any) -> Any:
    """Returns the means and the standard deviations; zeros if no client is honest."""
    means, mean_squares = weights.mean(list(sums), count), weights.mean(list(squares), count)
    return means, [tf.sqrt(tf.nn.relu(s - tf.square(m))) for m, s in zip(means, mean_squares)]
