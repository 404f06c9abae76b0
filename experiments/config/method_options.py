"""The options of what travels, and of blocks, the network, attacks and privacy."""

import dataclasses
from typing import Literal, TypeAlias

from experiments.config.fields import (
    AFTER_DP_SGD,
    COUNT,
    POSITIVE,
    SAFE,
    Coverage,
    Need,
    Range,
    between,
    option,
)
from experiments.config.objects import Codec, DataFrame, Function, Path
from experiments.config.training_options import SERVER, only

Size: TypeAlias = str | int | None  # Text such as "5MB", or a number. A `Config` has it in bytes.
BUDGETS = ("byte_budget", "client_byte_budget")
# A run has simulated seconds if it has any of these.
CLOCK = ("uplink_mbps", "downlink_mbps", "examples_per_second", "client_speeds")

_SAMPLING = Need(lambda run: run.expected_clients_per_round, "--expected_clients_per_round")
_IMPORTANCE = Need(lambda run: run.importance_sampling, "--importance_sampling")
_CODEC = Need(
    lambda run: run.compression != "none" or run.is_from_lean("compression"),
    "a codec for the uplink: add --compression",
)
_CHANGE = Need(
    lambda run: run.downlink == "change" or run.is_from_lean("downlink"), "--downlink=change"
)
_OWN_CODER = Need(
    lambda run: run.downlink_codec is None, "a run without --downlink_codec; give one, not both"
)
_BLOCKS = Need(lambda run: run.block_column or run.num_blocks, "--num_blocks or --block_column")
_SEVERAL_BLOCKS = Need(
    lambda run: run.block_column or (run.num_blocks or 1) > 1,
    "two or more blocks: add --num_blocks=2, or --block_column",
)
_SPEED = Need(
    lambda run: any(getattr(run, name) is not None for name in CLOCK),
    f"a speed: one of --{', --'.join(CLOCK)}",
)
_COMMON_SPEEDS = Need(
    lambda run: run.client_speeds is None, "a run without --client_speeds; give one, not both"
)
_CLASSIC = only("error_feedback", "classic")
_CODED = Need(
    lambda run: run.downlink != "relay", "a downlink with a code: remove it, or --downlink=relay"
)
_BUFFER = Need(lambda run: run.buffer_size, "--buffer_size")
_AT_ONCE = Need(lambda run: not run.buffer_size, "the exact updates: remove it, or --buffer_size")
_FIXED_COHORT = Need(lambda run: run.cohort == "uniform", "--cohort=uniform")
_NO_BUDGET = Need(
    lambda run: not run.has_budget,
    "a run without --byte_budget or --client_byte_budget, which go by whole cohorts",
)
_HONEST = Need(lambda run: run.attack == "none", "a run without --attack, which goes by cohorts")
_ROBUST = Need(lambda run: run.is_robust, "a robust rule, such as --aggregator=trimmed_mean")
_ATTACK = Need(lambda run: run.attack != "none", "--attack")
_PRIVACY = Need(lambda run: run.dp != "none", "--dp=client or example")
_TRAINED_MODEL = Need(lambda run: run.starts_trained, "--model=FILE.keras or ./FOLDER")
_SENDS_NORMS = Coverage(
    ("example",),
    "sends norms to the server without noise, or thins the cohort that the noise is for. Lower "
    "--train_clients_per_round instead",
)
_NO_SINGLE_UPDATE = Coverage(
    ("example",), "gives the server no single update to clip. Remove it, or use --dp=example"
)
_BY_ROWS = Coverage(
    ("client",), "drops a client by how many rows it drew, which is secret. Use --client_dropout"
)
_ENDS_BY_COHORTS = Coverage(
    ("example",), "would end the run by its cohorts' sizes, which are secret. Lower --total_rounds"
)
_BELOW_ONE = Range(lambda value: 0 <= value < 1, "a share, 0 or more and below 1")


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class SamplingOptions:
    """[Sampling](compression.md#importance-sampling)"""

    expected_clients_per_round: float | None = option(None, POSITIVE, SERVER, dp=_SENDS_NORMS)
    """How many of the cohort upload, on average. Unset, all do."""
    importance_sampling: bool = option(True, _SAMPLING, dp=AFTER_DP_SGD)
    """Favours clients with large updates; otherwise all are equally likely."""
    j_max_iter_greedy_alg: int = option(4, between(0, 100), _SAMPLING, _IMPORTANCE, dp=AFTER_DP_SGD)
    """The most times that importance sampling rescales its probabilities."""


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class UplinkOptions:
    """[The uplink's codec](compression.md)"""

    compression: str | Function | Codec = option("none", SERVER, dp=SAFE)
    """The uplink's codec: none, float16, binary, uniform, rotated, drive, terngrad, eden, lowrank,
    shared_step, qsgd, topk, chunked_topk, randk, scaled_sign, powersgd, or module:function."""
    bits: float | None = option(None, POSITIVE, _CODEC, dp=SAFE)
    """Bits a coordinate, for eden and lowrank; for chunked_topk, those of a value that is sent."""
    tolerance: float | None = option(None, between(0, 10**6), _CODEC, dp=SAFE)
    """For lowrank: sends fewer than --bits where its squared error is then about this many times
    the update's squared norm."""
    num_levels: int | None = option(None, COUNT, _CODEC, dp=SAFE)
    """Quantization levels, for uniform, rotated and qsgd."""
    density: float | None = option(None, POSITIVE, _CODEC, dp=SAFE)
    """About the share of coordinates sent, for shared_step, topk, chunked_topk and randk."""
    rank: int | None = option(None, COUNT, _CODEC, dp=SAFE)
    """The rank of the factors, for powersgd."""
    entropy_coding: bool = option(False, _CODEC, dp=SAFE)
    """Codes a quantizer's symbols losslessly."""
    error_feedback: Literal["none", "classic", "ef21"] = option(
        "none", _CODEC, dp=_NO_SINGLE_UPDATE
    )
    """Clients remember what the codec left out."""
    feedback_decay: float = option(1.0, between(0, 1), _CLASSIC, dp=AFTER_DP_SGD)
    """The share of that memory which a client keeps from one visit to the next."""
    measure_error: bool = option(False, _CODEC, _AT_ONCE, dp=SAFE)
    """Logs the codec's aggregate_error in each round."""


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class DownlinkOptions:
    """[The downlink, and the fewest bytes both ways](lean.md)"""

    downlink: Literal["weights", "change", "relay"] = option("weights", SERVER, dp=SAFE)
    """Sends the weights, their change since the start, or the others' uploads since a client's last
    visit where those are shorter than the weights."""
    downlink_bits: float | None = option(None, POSITIVE, SERVER, _CODED, dp=SAFE)
    """Bits for each value sent down. Unset, all 32; for the change 1, or 4 in a subspace."""
    downlink_tolerance: float | None = option(None, between(0, 1), _CHANGE, _OWN_CODER, dp=SAFE)
    """Sends as little as a sixth of --downlink_bits where the squared error is then about this
    share of the change's squared norm."""
    downlink_codec: str | Function | Codec | None = option(None, SERVER, _CODED, dp=SAFE)
    """A codec of --compression, to code the downlink in place of its own."""
    last_copy: bool | None = option(None, _CHANGE, dp=SAFE)
    """Codes the change against a client's last copy where that is cheaper. Unset, if a cohort is a
    quarter of the clients or more."""
    subspace: int | None = option(None, between(0, 10**9), SERVER, dp=SAFE)
    """Trains in a seeded subspace of this many dimensions. Unset or 0, all the weights."""
    recent_average: bool = option(False, SERVER, dp=SAFE)
    """Evaluates and exports an average of the recent rounds' weights."""
    lean: bool = option(False, SERVER, dp=SAFE)
    """A preset that sends few bytes for about the same score. Other flags override its parts."""
    byte_budget: Size = option(None, SERVER, dp=_ENDS_BY_COHORTS)
    """The most bytes of the run, both ways and with set-up, such as 5MB. It trains until they are
    spent, or for --total_rounds."""
    client_byte_budget: Size = option(None, SERVER, dp=_ENDS_BY_COHORTS)
    """The most bytes of any one client. A client that has spent them takes no more part."""


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class BlockOptions:
    """[Blocks and replay](algorithms.md#replay)"""

    rounds_per_block: int | None = option(None, COUNT, _BLOCKS)
    """Rounds before blocks switch. Unset, 5, or fewer so that all train."""
    replay: Literal["none", "gaussian", "covariance"] = option("none", _SEVERAL_BLOCKS, SERVER)
    """The server's memory of inactive blocks."""
    cycle_average: bool = option(False, _SEVERAL_BLOCKS, SERVER)
    """Evaluates and exports the weights averaged over the last cycle of blocks."""


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class NetworkOptions:
    """[The network](training.md#the-clock)"""

    uplink_mbps: float | None = option(None, POSITIVE, SERVER, dp=SAFE)
    """A client's upload speed, for simulated_seconds. Unset, instant."""
    downlink_mbps: float | None = option(None, POSITIVE, SERVER, dp=SAFE)
    """A client's download speed. Unset, instant."""
    examples_per_second: float | None = option(None, POSITIVE, SERVER, dp=SAFE)
    """A client's training speed. Unset, instant."""
    speed_skew: float = option(0.0, between(0, 10), _SPEED, _COMMON_SPEEDS, dp=SAFE)
    """Makes clients' speeds log-normal around those three, with this standard deviation."""
    client_speeds: Path | DataFrame | None = option(None, SERVER, dp=SAFE)
    """A CSV file of each client's id and its own speeds, named as those three flags."""
    deadline: float | None = option(None, POSITIVE, _SPEED, dp=_BY_ROWS)
    """Simulated seconds after which a round goes on without the rest. With --buffer_size, the
    most that one client may take."""
    client_dropout: float = option(0.0, _BELOW_ONE, SERVER, dp=SAFE)
    """Each client's chance to vanish from a round after its download."""
    buffer_size: int | None = option(None, COUNT, _SPEED, _FIXED_COHORT, _NO_BUDGET, _HONEST)
    """Makes rounds asynchronous (FedBuff): the server steps when this many uploads have come, and
    --train_clients_per_round clients are at work at any time."""
    staleness_exponent: float = option(0.5, between(0, 10), _BUFFER)
    """Scales a buffered update by (1 + staleness) to the minus this power."""


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class RobustnessOptions:
    """[Robustness](privacy.md#robust-aggregation)"""

    mixing: str = option("none", _ROBUST, dp=AFTER_DP_SGD)
    """nnm or bucketing: averages updates before a robust rule, for non-IID clients."""
    bucket_size: int = option(2, COUNT, only("mixing", "bucketing"), dp=AFTER_DP_SGD)
    """Updates in a bucket, for --mixing=bucketing."""
    tolerated_attackers: float | None = option(None, between(0, 0.5), _ROBUST, dp=AFTER_DP_SGD)
    """The share of a cohort that a robust rule withstands. Unset, enough for nearly every cohort if
    a fifth of all clients attack."""
    attack: str = option("none", SERVER, dp=AFTER_DP_SGD)
    """What simulated attackers do: sign_flip, label_flip, gaussian, alie or ipm."""
    attackers: float | None = option(None, _BELOW_ONE, _ATTACK, dp=AFTER_DP_SGD)
    """The share of all clients that attack. Unset, 0.2."""
    attack_strength: float | None = option(None, between(0, 10**12), _ATTACK, dp=AFTER_DP_SGD)
    """The attack's scale factor. Unset, each attack has a default."""


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class PrivacyOptions:
    """[Privacy](privacy.md)"""

    dp: Literal["none", "client", "example"] = option("none", dp=SAFE)
    """What differential privacy protects in the exported model: a whole client, or one row."""
    epsilon: float | None = option(None, between(0.05, 10**6), _PRIVACY, dp=SAFE)
    """The most ε that the run may spend. The noise is calibrated to it, unless that is given."""
    noise_multiplier: float | None = option(None, between(0.05, 10**6), _PRIVACY, dp=SAFE)
    """The noise's standard deviation, divided by --clip_norm."""
    public_model: bool = option(False, _TRAINED_MODEL, _PRIVACY, dp=SAFE)
    """With --dp, declares that a --model file or folder holds nothing from these rows."""
    delta: float | None = option(None, between(1e-15, 0.5), _PRIVACY, dp=SAFE)
    """The δ of the guarantee. Unset, 1e-5, or less where 100,000 or more are protected."""
