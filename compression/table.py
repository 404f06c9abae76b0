"""The methods by the names that the binaries know. A new codec is one row here."""

from collections.abc import Callable
from typing import Any, NamedTuple

from compression.baselines import Qsgd, RandK, ScaledSign, TopK
from compression.downlink import CompressedDistributor
from compression.drive import Drive
from compression.eden import Eden
from compression.floats import Float
from compression.low_rank import LowRank
from compression.mean import CompressedMeanFactory
from compression.shared_step import SharedStepFactory
from compression.terngrad import TernGrad
from compression.uniform import Binary, RotatedUniform, Uniform
from fed_core.checks import check_whole
from fed_core.errors import UserError
from fed_core.imports import tff


class Method(NamedTuple):
    """Makes a codec, or an aggregation factory, from the options it takes; these are defaults."""

    make: Callable[..., Any]
    options: dict[str, Any] = {}
    is_codec: bool = True


METHODS = {
    "float16": Method(lambda: Float("float16")),
    "binary": Method(Binary, {"entropy_coding": False}),
    "uniform": Method(Uniform, {"num_levels": 16, "entropy_coding": False}),
    "rotated": Method(RotatedUniform, {"num_levels": 16}),
    "drive": Method(Drive),
    "terngrad": Method(TernGrad, {"entropy_coding": False}),
    "eden": Method(Eden, {"bits": 1}),
    "lowrank": Method(LowRank, {"bits": 1}),
    "shared_step": Method(SharedStepFactory, {"density": 1}, is_codec=False),
    "qsgd": Method(Qsgd, {"num_levels": 16}),
    "topk": Method(TopK, {"density": 0.01}),
    "randk": Method(RandK, {"density": 0.1}),
    "scaled_sign": Method(ScaledSign),
}


def build_aggregator(
    name: str,
    *,
    bits: float | None = None,
    num_levels: int | None = None,
    density: float | None = None,
    entropy_coding: bool = False,
    measure_error: bool = False,
    seed: int | None = None,
) -> tff.aggregators.WeightedAggregationFactory:
    """Returns the aggregation factory of a method in `METHODS`; unset options take its defaults."""
    if name not in METHODS:
        raise UserError(f"Unknown compression {name!r}. The known ones are {', '.join(METHODS)}.")
    make, defaults, is_codec = METHODS[name]
    given = {"bits": bits, "num_levels": num_levels, "density": density}
    given["entropy_coding"] = entropy_coding or None
    given = {option: value for option, value in given.items() if value is not None}
    for option in sorted(given.keys() - defaults.keys()):
        takers = ", ".join(other for other, row in METHODS.items() if option in row.options)
        raise UserError(f"Compression {name} takes no {option}: leave it out, or use {takers}.")
    common: dict[str, Any] = {"seed": seed, "measure_error": measure_error}
    if is_codec:
        return CompressedMeanFactory(make(**defaults | given), **common)
    return make(**defaults | given, **common)


def build_downlink(bits: int, *, seed: int | None = None) -> CompressedDistributor:
    """Returns a distributor that rounds each tensor of weights to 2^bits even levels."""
    levels = 2 ** check_whole("downlink_bits", bits, 1, 16)
    return CompressedDistributor(Uniform(levels), seed=seed)
