"""The geometric median: Pillutla et al., Robust Aggregation for Federated Learning, 2022."""

from fed_core.imports import tf
from simple_fedavg.aggregation.robust import distances
from simple_fedavg.aggregation.robust.rule import RobustRule, Votes

_ITERATIONS = 100
_SMOOTHING = 1e-6  # No distance counts as less than this share of the cohort's spread.


class GeometricMedian(RobustRule):
    """The point z that minimizes Σ‖xᵢ - z‖ over the clients' updates xᵢ.

    It is found by Weiszfeld's algorithm: z ← Σ βᵢxᵢ / Σ βᵢ, with βᵢ = 1/‖xᵢ - z‖. The first βᵢ is 1
    over the median distance from xᵢ to the updates. The usual start is the mean, but then an
    attacker could raise the number of steps needed by sending a larger update.
    """

    def combine(self, votes: Votes) -> tf.Tensor:
        products = distances.inner_products(votes.rows)
        reach = tf.sqrt(distances.majority_radius(distances.squared_between(products)))
        least = tf.maximum(_SMOOTHING * tf.reduce_min(reach), 1e-150)

        def shares(apart: tf.Tensor) -> tf.Tensor:
            pull = 1 / tf.maximum(apart, least)
            return pull / tf.reduce_sum(pull)

        def step(done: tf.Tensor, now: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            return done + 1, shares(distances.to_combination(products, now))

        found = tf.while_loop(lambda done, _: done < _ITERATIONS, step, (0, shares(reach)))[1]
        return distances.combination(votes.rows, found)
