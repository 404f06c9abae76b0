"""Preprocessing that averages updates with each other before a robust rule sees them.

Where clients' data differ, an honest update can look like an outlier. A rule then drops it, while
attackers hide among the honest updates. Averaging first reduces the honest updates' variance.
"""

import dataclasses

from fed_core.checks import check_whole
from fed_core.imports import tf
from simple_fedavg.aggregation.robust import distances
from simple_fedavg.aggregation.robust.rule import Votes


class Mixing:
    """The base class of mixings. It leaves the updates unchanged."""

    def mix(self, votes: Votes, seed: tf.Tensor) -> Votes:
        """Returns the votes that the rule gets. `seed` is new in each round."""
        return votes


@dataclasses.dataclass(frozen=True)
class Bucketing(Mixing):
    """Shuffles the n updates into ⌈n/size⌉ buckets, and gives the rule each bucket's mean.

    Karimireddy et al., Byzantine-Robust Learning on Heterogeneous Datasets via Bucketing, 2022.
    Each attacker can spoil a bucket, so a rule withstands only 1/size as many attackers.
    """

    size: int = 2

    def __post_init__(self) -> None:
        check_whole("size", self.size, 1)

    def mix(self, votes: Votes, seed: tf.Tensor) -> Votes:
        buckets = -(-votes.count // self.size)
        places = tf.argsort(tf.random.stateless_uniform([votes.count], seed, alg="philox"))
        return votes.with_rows(tf.math.unsorted_segment_mean(votes.rows, places % buckets, buckets))


class NearestNeighbours(Mixing):
    """Replaces each update by the mean of its n - f nearest updates, itself included.

    Allouah et al., Fixing by Mixing, 2023.
    """

    def mix(self, votes: Votes, seed: tf.Tensor) -> Votes:
        squares = distances.squared_between(distances.inner_products(votes.rows))
        ranks = tf.argsort(tf.argsort(squares, stable=True))
        near = tf.cast(ranks < votes.count - votes.attackers, votes.rows.dtype)
        return votes.with_rows(tf.matmul(near / tf.reduce_sum(near[0]), votes.rows))
