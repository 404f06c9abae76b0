"""Codecs that make real bytes, the aggregators and distributor that use them, weights as bytes."""

from compression.baselines import Qsgd, RandK, ScaledSign, TopK
from compression.codec import Codec
from compression.contract import check_codec
from compression.downlink import CompressedDistributor
from compression.drive import Drive
from compression.eden import Eden
from compression.entropy import arithmetic_coding_bound
from compression.floats import Float
from compression.low_rank import LowRank
from compression.mean import CompressedMeanFactory
from compression.shared_step import SharedStepFactory
from compression.table import METHODS, build_aggregator, build_downlink
from compression.terngrad import TernGrad
from compression.uniform import Binary, RotatedUniform, Uniform
from compression.weight_bytes import RunningSum, from_bytes, to_bytes
from fed_core import weights

__all__ = [
    "Binary",
    "Codec",
    "CompressedDistributor",
    "CompressedMeanFactory",
    "Drive",
    "Eden",
    "Float",
    "LowRank",
    "METHODS",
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
    "from_bytes",
    "to_bytes",
    "weights",
]
