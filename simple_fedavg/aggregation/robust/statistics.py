"""Combines BatchNorm's statistics by a robust rule, since one client could ruin their mean."""

from typing import Any

from fed_core import measurements, order_statistics, validity
from fed_core.imports import tf, tff
from simple_fedavg.aggregation.robust import vectors
from simple_fedavg.aggregation.robust.rule import RobustRule, Votes


def combine(
    rule: RobustRule, tolerance: float, statistics: tff.Value, verdict: tff.Value
) -> tff.Value:
    """Returns the valid clients' statistics as one set at the server; zeros if none is valid."""
    specs = tff.types.type_to_tf_tensor_specs(statistics.type_signature.member)

    @tff.tensorflow.computation(statistics.type_signature.member, validity.VERDICT_TYPE)
    def as_row(own: Any, verdict: validity.Verdict) -> tuple[tf.Tensor, tf.Tensor]:
        return vectors.join(own), verdict.valid

    @tff.tensorflow.computation
    def decide(rows: tf.Tensor, valid: tf.Tensor) -> Any:
        found = vectors.over_valid(lambda x: of_votes(rule, Votes.of(x, tolerance)), rows, valid)
        return vectors.split(found, specs)

    table = measurements.collect(tff.federated_map(as_row, (statistics, verdict)))
    return tff.federated_map(decide, table)


def of_votes(rule: RobustRule, votes: Votes) -> tf.Tensor:
    """Applies the rule to the rows' offsets from their median, and bounds the result.

    A rule that bounds only the norm of its error could still make one small variance negative. So
    each value is clipped to the range of its column without the f least and f greatest entries,
    which lies within what honest clients sent.
    """
    rows, centre = votes.rows, order_statistics.median(votes.rows)
    offsets = votes._replace(rows=rows - centre, previous=tf.zeros_like(centre))
    ranks = votes.attackers, votes.count - 1 - votes.attackers
    least, greatest = (order_statistics.mean_of_ranks(rows, rank, rank + 1) for rank in ranks)
    return tf.clip_by_value(centre + rule.for_statistics().combine(offsets), least, greatest)
