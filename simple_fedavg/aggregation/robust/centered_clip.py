"""Centered clipping: Karimireddy et al., Learning from History, 2021."""

import dataclasses

from fed_core.checks import check_positive, check_whole
from fed_core.imports import tf
from simple_fedavg.aggregation.robust import distances
from simple_fedavg.aggregation.robust.rule import RobustRule, Votes


@dataclasses.dataclass(frozen=True)
class CenteredClip(RobustRule):
    """Centered clipping: repeats v ← v + mean((xᵢ - v)·min(1, τ/‖xᵢ - v‖)).

    The xᵢ are the clients' updates, and v starts as the previous round's result.

    Attributes:
        radius: τ. By default, the smallest distance from v that over half of the updates are
            within. That needs no tuning, and a minority cannot raise it past an honest client's.
        iterations: The number of steps in each round.
    """

    radius: float | None = None
    iterations: int = 3

    remembers = True

    def __post_init__(self) -> None:
        if self.radius is not None:
            check_positive("radius", self.radius)
        check_whole("iterations", self.iterations, 1, 100)

    def combine(self, votes: Votes) -> tf.Tensor:
        offsets = votes.rows - votes.previous
        products = distances.inner_products(offsets)
        count, shares = tf.cast(votes.count, tf.float64), tf.zeros([votes.count], tf.float64)
        for _ in range(self.iterations):
            apart = distances.to_combination(products, shares)
            radius = distances.majority_radius(apart) if self.radius is None else self.radius
            steps = tf.where(apart > radius, radius / apart, 1) / count
            shares = shares * (1 - tf.reduce_sum(steps)) + steps
        return votes.previous + distances.combination(offsets, shares)

    def for_statistics(self) -> RobustRule:
        return CenteredClip(iterations=self.iterations)  # A radius is in the updates' units.
