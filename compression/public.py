"""Imports the names that the package offers, when the first of them is used."""

# ruff: noqa: F401
from compression.codec import Codec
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
from compression.contract import check_codec
from compression.processes.change_downlink import ChangeDistributor
from compression.processes.declared_bytes import declare_bytes
from compression.processes.downlink import CompressedDistributor
from compression.processes.ef21 import Ef21Factory
from compression.processes.error_feedback import ErrorFeedbackFactory
from compression.processes.power_sgd import PowerSgdFactory
from compression.processes.shared_step import SharedStepFactory
from compression.processes.uplink import CompressedMeanFactory
from compression.table import METHODS, build_aggregator, build_downlink
from compression.vectors import flatten, split
from compression.weight_bytes import RunningSum, from_bytes, to_bytes
from compression.wire.entropy import arithmetic_coding_bound
from compression.wire.packing import pack, unpack
from compression.wire.positions import read_positions, write_positions
from fed_core import weights
