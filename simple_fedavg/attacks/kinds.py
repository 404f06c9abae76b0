"""The simulated attacks, and the table of their names for `--attack`."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from fed_core.checks import check_range
from fed_core.imports import tf

MAX_STRENGTH = 1e12


class Knowledge(NamedTuple):
    """What an attacker knows of one tensor in one round.

    Attributes:
        own: The update that its training gave.
        mean: The mean of the round's valid honest updates, if the attack `sees_others`.
        deviation: Their standard deviation in each coordinate, likewise.
        seed: A stateless seed that is unique to this attacker, tensor and round.
    """

    own: Any
    mean: Any
    deviation: Any
    seed: Any


class Attack:
    """The base class of attacks. A subclass overrides `relabel`, `forge` or both.

    Attributes:
        sees_others: Whether `forge` reads the honest clients' mean and deviation. Attackers learn
            these outside the protocol, so no bytes are counted for them.
    """

    sees_others = False

    def relabel(self, labels: np.ndarray, num_classes: int) -> np.ndarray:
        """Returns the labels that an attacker trains on. `num_classes` is 0 for regression."""
        return labels

    def forge(self, known: Knowledge) -> tf.Tensor:
        """Returns what an attacker sends in place of one tensor of its update or statistics."""
        return known.own

    @property
    def forges(self) -> bool:
        """Whether the attack changes the update itself, and not only the labels."""
        return type(self).forge is not Attack.forge


class LabelFlip(Attack):
    """Trains on mirrored labels: C - 1 - y for one of C classes, or -y for a regression."""

    def relabel(self, labels: np.ndarray, num_classes: int) -> np.ndarray:
        return (max(num_classes - 1, 0) - labels).astype(labels.dtype)


@dataclasses.dataclass(frozen=True)
class _Forgery(Attack):
    strength: float

    def __post_init__(self) -> None:
        check_range("strength", self.strength, 0, MAX_STRENGTH)


@dataclasses.dataclass(frozen=True)
class SignFlip(_Forgery):
    """Sends -strength·Δ, where Δ is the attacker's honest update.

    At a strength above 4, a fifth of the clients are enough to reverse the mean.
    """

    strength: float = 5.0

    def forge(self, known: Knowledge) -> tf.Tensor:
        return -self.strength * known.own


@dataclasses.dataclass(frozen=True)
class GaussianNoise(_Forgery):
    """Sends independent normal values, whose standard deviation is the strength."""

    strength: float = 1.0

    def forge(self, known: Knowledge) -> tf.Tensor:
        shape, dtype = known.own.shape, known.own.dtype
        return tf.random.stateless_normal(shape, known.seed, 0, self.strength, dtype, alg="philox")


@dataclasses.dataclass(frozen=True)
class Alie(_Forgery):
    """ "A little is enough": sends μ - strength·σ, which is hard to tell from an honest update.

    μ and σ are the honest updates' mean and standard deviation in each coordinate. Baruch et al., A
    Little Is Enough, 2019, derive the strength from the numbers of clients; here it is a setting.
    """

    strength: float = 1.5
    sees_others = True

    def forge(self, known: Knowledge) -> tf.Tensor:
        return known.mean - self.strength * known.deviation


@dataclasses.dataclass(frozen=True)
class Ipm(_Forgery):
    """Inner product manipulation: sends -strength·μ, where μ is the honest updates' mean.

    Xie et al., Fall of Empires, 2019.
    """

    strength: float = 2.0
    sees_others = True

    def forge(self, known: Knowledge) -> tf.Tensor:
        return -self.strength * known.mean


ATTACKS: dict[str, Callable[..., Attack]] = {
    "sign_flip": SignFlip,
    "label_flip": LabelFlip,
    "gaussian": GaussianNoise,
    "alie": Alie,
    "ipm": Ipm,
}
