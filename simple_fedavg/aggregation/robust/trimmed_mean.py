"""The coordinate-wise trimmed mean: Yin et al., Byzantine-Robust Distributed Learning, 2018."""

from fed_core import order_statistics
from fed_core.imports import tf
from simple_fedavg.aggregation.robust.rule import RobustRule, Votes


class TrimmedMean(RobustRule):
    """Each coordinate's mean without its f least and f greatest values, for f attackers."""

    counts_attackers = True
    selects = True

    def combine(self, votes: Votes) -> tf.Tensor:
        return order_statistics.trimmed_mean(votes.rows, votes.attackers)
