"""Krum: Blanchard et al., Machine Learning with Adversaries, 2017."""

from fed_core.imports import tf
from simple_fedavg.aggregation.robust import distances
from simple_fedavg.aggregation.robust.rule import RobustRule, Votes


class Krum(RobustRule):
    """Picks the update with the least sum of squared distances to its n - f - 2 nearest others.

    n is the number of updates and f the number of attackers tolerated. Some libraries use n - f - 1
    neighbours. At least one neighbour is always used.
    """

    counts_attackers = True
    selects = True

    def combine(self, votes: Votes) -> tf.Tensor:
        squares = distances.squared_between(distances.inner_products(votes.rows))
        neighbours = tf.maximum(votes.count - votes.attackers - 2, 1)
        scores = tf.reduce_sum(tf.sort(squares)[:, 1 : 1 + neighbours], 1)
        return tf.gather(votes.rows, tf.argmin(scores))
