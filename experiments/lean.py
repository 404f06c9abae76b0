"""The recipe of `--lean`: settings that cost few bytes and little score. See docs/lean.md."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import block_replay
import compression
from fed_core import weights
from fed_core.checks import check_positive, check_whole
from fed_core.errors import UserError
from fed_core.imports import tf, tff

_NOISE = 0.06  # The squared relative error that the uplink may leave in a cohort's mean.
_MOST_NOISE = 0.8  # That of one upload. More would cost as many bytes again, on the downlink.
_MANY_UPLOADS = 200  # With so many, a quarter of a bit is enough, and far quicker to code.
_TOLERANCE = 0.2  # The squared relative error of the downlink, for a model with weights to spare.
_TOLERANCE_ON_COPIES = 0.05  # Fine enough that a copy follows the progress of one round.
_SPARE, _STRAINED = 1, 4  # Labels for each weight, up to which it has, and from which it needs all.
_FEW_EXAMPLES = 1000  # On fewer, a server step larger than FedAvg's only overfits sooner.
_FEW_UPLOADS = 12  # With fewer, the noise of 1-bit codes does not average out.
_SUBSPACE_BITS = 3.3  # Of a dimension, on the downlink.
_USUAL_BITS, _STRAINED_BITS = 0.5, 4  # About what a weight costs in a visit, both ways.
_COPIES_SOONER = 8  # Where values are fine, a copy pays though its client returns this much later.
_HEADER_BYTES, _NARROWEST = 100, 200  # A visit's fixed cost, and the width that costs as much.


class Recipe(NamedTuple):
    """The settings of `--lean`, under the names of their flags."""

    subspace: int
    clip_norm: float | None
    downlink: str
    downlink_bits: float
    downlink_tolerance: float | None
    last_copy: bool
    compression: str
    bits: float | None
    tolerance: float | None
    server_optimizer: str
    server_momentum: float
    server_learning_rate: float
    recent_average: bool

    def arguments(self, seed: int | None = None) -> dict[str, Any]:
        """Returns these settings as keywords for `build_fed_avg`."""
        server = tff.learning.optimizers.build_sgdm(self.server_learning_rate, self.server_momentum)
        return {
            "subspace": self.subspace or None,
            "clip_norm": self.clip_norm,
            "distributor": compression.build_downlink(
                self.downlink_bits,
                change=self.downlink == "change",
                tolerance=self.downlink_tolerance or 0.0,
                last_copy=self.last_copy,
                seed=seed,
            ),
            "aggregator": compression.build_aggregator(
                self.compression, bits=self.bits, tolerance=self.tolerance, seed=seed
            ),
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
    subspace: bool | int = True,
    visit_bytes: float = math.inf,
    as_mean: bool = True,
) -> Recipe:
    """Returns the settings of `--lean` for a model and a run. `Recipe.arguments` applies them.

    Args:
        trainable: The model's initial trainable weights.
        cohort: The number of clients in a round.
        population: The number of clients that they are drawn from.
        examples: The number of training labels at all clients: one per row, or per token of a text.
        uploads: How many of a cohort upload on average, under a sampler.
        subspace: A subspace's size; True for one where `visit_bytes` is short; False for none.
        visit_bytes: What a budget allows a client for one round, both ways.
        as_mean: False if the server clips, ranks or feeds back each upload, which must then be
            near its update by itself.
    """
    if not isinstance(trainable, Sequence) or not all(hasattr(w, "shape") for w in trainable):
        raise UserError("trainable must be a list of weights, such as model.trainable_weights.")
    cohort, population = check_whole("cohort", cohort, 1), check_positive("population", population)
    examples = check_whole("examples", examples, 1)
    uploads = cohort if uploads is None else min(cohort, check_positive("uploads", uploads))
    size = max(1, sum(tf.TensorShape(w.shape).num_elements() for w in trainable))
    is_strained = examples > _STRAINED * size
    few_bits = 2.0 if uploads < _FEW_UPLOADS else None
    if subspace is True:
        is_short = 8 * visit_bytes < size * (_STRAINED_BITS if is_strained else _USUAL_BITS)
        subspace = is_short and _width(visit_bytes, few_bits or 1, len(trainable))
    # A projection spreads one wild update over all the weights, and training does not recover.
    clip_norm = float(f"{max(1, float(weights.norm(list(trainable))) / 2):.2g}")
    found = Recipe(
        subspace=int(subspace),
        clip_norm=clip_norm if 0 < subspace < size else None,
        downlink="change",
        downlink_bits=_SUBSPACE_BITS,
        downlink_tolerance=None,
        last_copy=keeps_copies(cohort, population),
        compression="eden" if few_bits else "drive",  # Alike at one bit, where Drive is quicker.
        bits=few_bits,
        tolerance=None,
        server_optimizer="momentum",
        server_momentum=0.7,
        server_learning_rate=1.0 if examples >= _FEW_EXAMPLES else 0.4,
        recent_average=True,
    )
    if subspace:
        return found
    found = found._replace(
        downlink_bits=3 if is_strained else 2,
        downlink_tolerance=float(f"{_TOLERANCE * min(1, _SPARE * size / examples):.2g}"),
        # Coarse steps would miss the progress since a copy, which would then go stale.
        last_copy=is_strained and keeps_copies(_COPIES_SOONER * cohort, population),
    )
    if cohort >= population:  # As under a relay, the downlink is then cheap and nearly exact.
        tolerance = min(found.downlink_tolerance or 0, _TOLERANCE_ON_COPIES)
        found = found._replace(downlink_tolerance=tolerance, last_copy=True)
    if not as_mean:
        return found
    if uploads >= _MANY_UPLOADS:
        return found._replace(compression="eden", bits=0.25)
    noise = float(f"{min(_NOISE * uploads, _MOST_NOISE):.2g}")
    return found._replace(compression="lowrank", bits=2.0, tolerance=noise)


def keeps_copies(cohort: int, population: float) -> bool:
    """Returns whether clients return often enough for `--last_copy` to be worth its time."""
    return cohort >= population / 4


def _width(visit_bytes: float, uplink_bits: float, tensors: int) -> int:
    """Returns the size of the subspace whose messages take these bytes."""
    width = 8 * (visit_bytes - _HEADER_BYTES) / (_SUBSPACE_BITS + uplink_bits)
    return max(int(width), _NARROWEST, tensors)
