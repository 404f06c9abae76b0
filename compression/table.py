"""The methods by the names that the binaries know. A new codec is one row here."""

from collections.abc import Callable
from typing import Any, NamedTuple

from compression.codec import MIN_BITS
from compression.codecs.change_coder import ChangeCoder
from compression.codecs.chunked_topk import ChunkedTopK
from compression.codecs.drive import Drive
from compression.codecs.eden import Eden
from compression.codecs.floats import Float
from compression.codecs.low_rank import LowRank
from compression.codecs.qsgd import Qsgd
from compression.codecs.scaled_sign import ScaledSign
from compression.codecs.sparse import RandK, TopK
from compression.codecs.terngrad import TernGrad
from compression.codecs.uniform import Binary, RotatedUniform, Uniform
from compression.processes.change_downlink import ChangeDistributor
from compression.processes.downlink import CompressedDistributor
from compression.processes.power_sgd import PowerSgdFactory
from compression.processes.shared_step import SharedStepFactory
from compression.processes.uplink import CompressedMeanFactory
from fed_core.checks import check_range, check_whole
from fed_core.errors import UserError
from fed_core.imports import tff


class Method(NamedTuple):
    """A row of `METHODS`.

    Attributes:
        make: Takes the options as keywords, and returns a codec or an aggregation factory.
        options: The name and the default of each option.
        is_codec: Whether `make` returns a codec. If not, it also takes `seed` and `measure_error`.
    """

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
    "lowrank": Method(LowRank, {"bits": 1, "tolerance": 0.0}),
    "shared_step": Method(SharedStepFactory, {"density": 1}, is_codec=False),
    "qsgd": Method(Qsgd, {"num_levels": 16}),
    "topk": Method(TopK, {"density": 0.01}),
    "chunked_topk": Method(ChunkedTopK, {"density": 1 / 64, "bits": 2}),
    "randk": Method(RandK, {"density": 0.1}),
    "scaled_sign": Method(ScaledSign),
    "powersgd": Method(PowerSgdFactory, {"rank": 2}, is_codec=False),
}


def build_aggregator(
    name: str,
    *,
    measure_error: bool = False,
    seed: int | None = None,
    **options: Any,
) -> tff.aggregators.WeightedAggregationFactory:
    """Returns the aggregation factory of a method in `METHODS`.

    Its row names the `options` that it takes. One that is None or False takes the row's default.
    """
    if name not in METHODS:
        raise UserError(f"Unknown compression {name!r}. The known ones are {', '.join(METHODS)}.")
    make, defaults, is_codec = METHODS[name]
    given = {
        key: value for key, value in options.items() if value is not None and value is not False
    }
    for option in sorted(given.keys() - defaults.keys()):
        takers = ", ".join(other for other, row in METHODS.items() if option in row.options)
        instead = f", or use {takers}" if takers else ""
        raise UserError(f"Compression {name} takes no {option}: leave it out{instead}.")
    common: dict[str, Any] = {"seed": seed, "measure_error": measure_error}
    if is_codec:
        return CompressedMeanFactory(make(**defaults | given), **common)
    return make(**defaults | given, **common)


def build_downlink(
    bits: float,
    *,
    change: bool = False,
    tolerance: float = 0.0,
    last_copy: bool = False,
    seed: int | None = None,
) -> CompressedDistributor | ChangeDistributor:
    """Returns a distributor that spends `bits` on each weight.

    It rounds each tensor of weights to 2^bits even levels. With `change` it is instead a
    `ChangeDistributor` around `ChangeCoder(bits, tolerance)`, and `bits` may be below 1.
    """
    if change:
        check_range("downlink_bits, where the downlink sends the change,", bits, MIN_BITS, 8)
        return ChangeDistributor(ChangeCoder(bits, tolerance), last_copy=last_copy, seed=seed)
    if last_copy or tolerance:
        given = "last_copy" if last_copy else "tolerance"
        raise UserError(f"{given} needs a downlink that sends the change.")
    whole = int(bits) if isinstance(bits, float) and bits.is_integer() else bits
    levels = 2 ** check_whole("downlink_bits, unless the downlink sends the change,", whole, 1, 16)
    return CompressedDistributor(Uniform(levels), seed=seed)
