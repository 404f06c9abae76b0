"""The base class of robust aggregation rules, and their input."""

from typing import Any, NamedTuple

from fed_core import delivery, distribution
from fed_core.imports import tf
from simple_fedavg.aggregation.mean import MeanFactory


class Votes(NamedTuple):
    """The input of a robust rule: one round's updates, as the rows of a matrix.

    Attributes:
        rows: `[n, d]`, a finite update in each row, for n of 1 or more. No row has a weight.
        attackers: `int32`, f, how many of the rows may be attacks. It is less than n/2.
        previous: `[d]`, the last round's result, if the rule remembers it. It starts as zeros.
        round: `int64`, from 0.
    """

    rows: Any
    attackers: Any
    previous: Any = ()
    round: Any = 0

    @classmethod
    def of(cls, rows: tf.Tensor, tolerance: float, **others: Any) -> "Votes":
        """Returns the votes of `rows`, of which the share `tolerance` may be attacks."""
        return cls(rows, tolerated(tf.shape(rows)[0], tolerance), **others)

    @property
    def count(self) -> tf.Tensor:
        """n, the number of updates."""
        return tf.shape(self.rows)[0]

    def with_rows(self, rows: tf.Tensor) -> "Votes":
        """Returns a copy with other rows, and with `attackers` capped at a minority of them."""
        return self._replace(rows=rows, attackers=_minority(self.attackers, tf.shape(rows)[0]))


def tolerated(count: tf.Tensor, tolerance: float) -> tf.Tensor:
    """Returns f, the attackers tolerated among n rows: ⌈tolerance·n⌉, capped at a minority."""
    share = tf.cast(count, tf.float64) * tolerance - 1e-9  # 0.28 · 25 is a little over 7.
    return _minority(tf.cast(tf.math.ceil(share), tf.int32), count)


def _minority(attackers: tf.Tensor, count: tf.Tensor) -> tf.Tensor:
    return tf.minimum(attackers, tf.maximum(count - 1, 0) // 2)


class RobustRule:
    """The base class of rules that combine updates so that a minority cannot control the result.

    A subclass defines `combine`.

    Attributes:
        remembers: Whether it reads `Votes.previous`.
        selects: Whether it picks among the updates or their values, instead of averaging them all.
            Such a rule cannot average away the error of a sparse or noisy codec.
        takes_codec: Whether a codec may replace its `uplink`.
        server_rate: The default learning rate of the server's SGD, to suit its result's size.
    """

    remembers = False
    counts_attackers = False
    selects = False
    takes_codec = True
    server_rate = 1.0

    def combine(self, votes: Votes) -> tf.Tensor:
        """Returns the aggregate, a vector of the rows' width and dtype."""
        raise NotImplementedError(f"{type(self).__name__} must define combine.")

    def uplink(self, seed: int | None) -> delivery.Uplink:
        """Returns how the updates travel where no codec is given."""
        return MeanFactory()

    def downlink(self) -> distribution.SendsChange | None:
        """Returns the default distributor under this rule; None for a plain broadcast."""
        return None

    def for_statistics(self) -> "RobustRule":
        """Returns the rule for BatchNorm's statistics, which are values and not steps."""
        return self
