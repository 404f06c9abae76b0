"""Codecs that make real bytes, the aggregators and distributor that use them, weights as bytes."""

from compression.codec import Codec
from compression.downlink import CompressedDistributor
from compression.drive import Drive
from compression.floats import Float
from compression.mean import CompressedMeanFactory
from compression.table import METHODS, build_aggregator, build_downlink

__all__ = [
    "METHODS",
    "Codec",
    "CompressedDistributor",
    "CompressedMeanFactory",
    "Drive",
    "Float",
    "build_aggregator",
    "build_downlink",
]
