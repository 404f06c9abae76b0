"""The recipe of `--lean`: the settings that minimize total bytes for a given model and run."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import block_replay
import compression
from fed_core import weights
from fed_core.checks import check_positive, check_whole
from fed_core.errors import UserError
from fed_core.imports import tf, tff

_COORDINATES = 22  # For a tensor of d weights, times √d.
# Where weights outnumber labels by more than this, a model fits every row and the subspace's noise
# shows. Where labels outnumber weights, it needs all its capacity. Both call for a wider subspace.
_BALANCE = 4
_FEW_EXAMPLES = 2000  # On fewer, a server step larger than FedAvg's only overfits sooner.
_FEW_UPLOADS = 12  # With fewer, the noise of 1-bit codes does not average out.


class Recipe(NamedTuple):
    """The settings of `--lean`, under the names of their flags. docs/lean.md gives the reasons."""

    subspace: int
    clip_norm: float | None
    downlink: str
    downlink_bits: float
    last_copy: bool
    compression: str
    bits: float | None
    server_optimizer: str
    server_momentum: float
    server_learning_rate: float
    recent_average: bool

    def arguments(self, seed: int | None = None) -> dict[str, Any]:
        """Returns these settings as keywords for `build_fed_avg`."""
        server = tff.learning.optimizers.build_sgdm(self.server_learning_rate, self.server_momentum)
        change = self.downlink == "change"
        return {
            "subspace": self.subspace or None,
            "clip_norm": self.clip_norm,
            "distributor": compression.build_downlink(
                self.downlink_bits, change=change, last_copy=self.last_copy, seed=seed
            ),
            "aggregator": compression.build_aggregator(self.compression, bits=self.bits, seed=seed),
            "server_optimizer": block_replay.RecentAverage(server)
            if self.recent_average
            else server,
        }


def recipe(
    trainable: Sequence[Any],
    *,
    cohort: int,
    population: float,
    examples: int,
    uploads: float | None = None,
    subspace: bool = True,
) -> Recipe:
    """Returns the settings of `--lean` for a model and a run. `Recipe.arguments` applies them.

    Args:
        trainable: The model's initial trainable weights.
        cohort: The number of clients in a round.
        population: The number of clients that they are drawn from.
        examples: The number of training labels at all clients: one per row, or per token of a text.
        uploads: How many of a cohort upload on average, under a sampler.
        subspace: False gives the recipe for all the weights, which covariance replay needs.
    """
    if not isinstance(trainable, Sequence) or not all(hasattr(w, "shape") for w in trainable):
        raise UserError("trainable must be a list of weights, such as model.trainable_weights.")
    cohort, population = check_whole("cohort", cohort, 1), check_positive("population", population)
    examples = check_whole("examples", examples, 1)
    uploads = cohort if uploads is None else min(cohort, check_positive("uploads", uploads))
    sizes = [tf.TensorShape(w.shape).num_elements() for w in trainable]
    ratio = max(1, sum(sizes)) / examples
    last_copy = keeps_copies(cohort, population)  # A coordinate then costs about half as much.
    width = _COORDINATES * math.sqrt(max(1 + last_copy, ratio / _BALANCE, 1 / ratio / _BALANCE))
    bits = 2.0 if uploads < _FEW_UPLOADS else None if subspace else 0.5
    size = sum(min(d, round(width * math.sqrt(d))) for d in sizes) if subspace else 0
    # A projection spreads one wild update over all the weights, and training does not recover.
    clip_norm = float(f"{max(1, float(weights.norm(list(trainable))) / 2):.2g}")
    return Recipe(
        subspace=size,
        clip_norm=clip_norm if 0 < size < sum(sizes) else None,
        downlink="change",
        downlink_bits=3.3 if subspace else 1,
        last_copy=last_copy,
        compression="eden" if bits else "drive",  # At one bit they are alike, and Drive is quicker.
        bits=bits,
        server_optimizer="momentum",
        server_momentum=0.7,
        server_learning_rate=1.0 if examples >= _FEW_EXAMPLES else 0.4,
        recent_average=True,
    )


def keeps_copies(cohort: int, population: float) -> bool:
    """Returns whether clients return often enough for `--last_copy` to be worth its time."""
    return cohort >= population / 4
