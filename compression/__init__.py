"""Codecs that make real bytes, the aggregators and distributor that use them, weights as bytes.

JAX and urllib3 try `from compression import zstd`, for Python 3.14's package of this name, in the
middle of `import tensorflow`. So this one loads nothing until one of its names is used.
"""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from compression.public import *  # noqa: F403

# ruff: noqa: F405
__all__ = [
    "Binary",
    "ChangeCoder",
    "ChangeDistributor",
    "ChunkedTopK",
    "Codec",
    "CompressedDistributor",
    "CompressedMeanFactory",
    "Drive",
    "Eden",
    "Ef21Factory",
    "ErrorFeedbackFactory",
    "Float",
    "LowRank",
    "METHODS",
    "PowerSgdFactory",
    "Qsgd",
    "RandK",
    "RotatedUniform",
    "RunningSum",
    "ScaledSign",
    "SharedStepFactory",
    "TernGrad",
    "TopK",
    "Uniform",
    "arithmetic_coding_bound",
    "build_aggregator",
    "build_downlink",
    "check_codec",
    "declare_bytes",
    "flatten",
    "from_bytes",
    "pack",
    "read_positions",
    "split",
    "to_bytes",
    "unpack",
    "weights",
    "write_positions",
]


def __getattr__(name: str) -> object:
    if name not in __all__:
        raise AttributeError(f"module 'compression' has no attribute {name!r}")
    return getattr(importlib.import_module("compression.public"), name)


def __dir__() -> list[str]:
    return __all__
