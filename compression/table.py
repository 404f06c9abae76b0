"""The methods by the names that the binaries know. A new codec is one row here."""

from collections.abc import Callable
from typing import Any, NamedTuple

from compression.codec import check_range
from compression.downlink import CompressedDistributor
from compression.drive import Drive
from compression.floats import Float
from compression.mean import CompressedMeanFactory
from fed_core.errors import UserError
from fed_core.imports import tff


class Method(NamedTuple):
    """Makes a codec, or an aggregation factory, from the options it takes; these are defaults."""

    make: Callable[..., Any]
    options: dict[str, Any] = {}


METHODS = {
    "float16": Method(lambda: Float("float16")),
    "drive": Method(Drive),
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
    make, defaults = METHODS[name]
    given = {"bits": bits, "num_levels": num_levels, "density": density}
    given["entropy_coding"] = entropy_coding or None
    given = {option: value for option, value in given.items() if value is not None}
    for option in sorted(given.keys() - defaults.keys()):
        takers = ", ".join(other for other, row in METHODS.items() if option in row.options)
        raise UserError(f"Compression {name} takes no {option}: leave it out, or use {takers}.")
    if isinstance(make, type) and issubclass(make, CompressedMeanFactory):
        return make(**defaults | given, seed=seed, measure_error=measure_error)
    return CompressedMeanFactory(make(**defaults | given), seed=seed, measure_error=measure_error)


def build_downlink(bits: int, *, seed: int | None = None) -> CompressedDistributor:
    """Returns a distributor that sends each weight in `bits` bits."""
    check_range("downlink_bits", bits, 1, 16, whole=True)
    return CompressedDistributor(Float("float16"), seed=seed)
