"""The flags of one run, and the settings that they become. Defining them imports nothing heavy."""

import dataclasses
import math
import os
from collections.abc import Callable
from typing import Any

from absl import flags

from experiments.config import contradictions, data_flags, plugin_options
from experiments.config.plugins import Plugin
from fed_core.errors import UserError
from fed_core.metrics import METRICS

VALIDATION_FRACTION = 0.1  # Where validation data is needed, and none was asked for.
MAX_THREADS = 128

_Rule = tuple[Callable[[Any], bool], str]
_COUNT: _Rule = (lambda v: 1 <= v <= 10**9, "from 1 to 1,000,000,000")
_LOCAL_WORK: _Rule = (lambda v: 1 <= v <= 10**5, "from 1 to 100,000")
_POSITIVE: _Rule = (lambda v: 0 < v < math.inf, "above 0")
_NOT_NEGATIVE: _Rule = (lambda v: 0 <= v < math.inf, "0 or more")
_SHARE: _Rule = (lambda v: 0 < v < 1, "above 0 and below 1")
_OPTIMIZERS = ["sgd", "momentum", "adam", "yogi", "adagrad"]
_SCHEDULES = ["constant", "cosine", "linear", "exponential", "step", "inverse_sqrt"]
_DEFINE = {
    bool: flags.DEFINE_bool,
    float: flags.DEFINE_float,
    int: flags.DEFINE_integer,
    str: flags.DEFINE_string,
    tuple: flags.DEFINE_multi_string,
}


def _flag(
    kind: type | list[str],
    default: Any,
    text: str,
    rule: _Rule | None = None,
    *,
    before: Any = ...,
    free: bool = False,
    of_codec: bool = False,
    plugin: bool = False,
) -> Any:
    """Declares a setting and its flag. Run folders and comparisons need nothing more.

    Args:
        kind: Its type, or the names that it may take. The flag of a `tuple` may be repeated.
        default: Its value when unset. It may change: a run that has begun keeps the one it had.
        text: Its help.
        rule: A test of a value, and its description for the error message.
        before: The value that behaves as fedlean did before it had this flag, or a function from
            an old run.json to that value. Needed where that is not `default`.
        free: Whether it leaves the results unchanged, so that it may change when a run resumes.
        of_codec: Whether it is an option of `--compression`, which is given it by this name.
        plugin: Whether it may also be a user's function, as `module:function`.
    """
    before = default if before is ... else before
    metadata = {"kind": kind, "text": text, "rule": rule, "before": before}
    metadata |= {"free": free, "of_codec": of_codec, "plugin": plugin}
    return dataclasses.field(default=default, metadata=metadata)


@dataclasses.dataclass(frozen=True)
class Settings:
    """Everything about one run. None leaves the choice to the data, or turns the feature off."""

    source: data_flags.DataConfig
    given: frozenset[str] = frozenset()  # The flags that the command named.
    own_loss: bool = True  # Whether a model's own loss counts. Release 0.1.0 ignored it.

    model: str | None = _flag(
        str,
        None,
        "linear, mlp, wide_deep, cnn, lenet, resnet, autoencoder, gru, transformer, a .keras file "
        "or module:function. Unset, wide_deep for a table, mlp for images and gru for text.",
        plugin=True,
    )
    loss: str | None = _flag(
        [],
        None,
        "module:function, which returns the loss that clients descend. Scores keep the model's.",
        plugin=True,
    )
    option: tuple[str, ...] | None = _flag(
        tuple,
        None,
        "NAME=VALUE, a keyword for the functions given as module:function. Repeat it for more.",
    )
    keep_split: bool = _flag(
        bool,
        True,
        "With a run's model.keras as --model, holds out only rows that it was not trained on.",
        before=lambda run: not run["flags"]["model"].endswith(".keras"),
    )
    metric: str | None = _flag(
        list(METRICS),
        None,
        "The score that warnings, grids and targets go by. Unset, rmse for regression, auc where a "
        "class is rare, and otherwise accuracy.",
        before=lambda run: run["score"],
    )
    positive_class: str | None = _flag(
        str,
        None,
        "The class of precision, recall, f1 and pr_auc. Unset, the second of two classes, or the "
        "mean over more.",
    )
    class_weights: str | None = _flag(
        ["none", "balanced"],
        None,
        "balanced gives all classes equal shares of the training loss. Unset, balanced for a table "
        "with 90% of its rows in one class.",
        before="none",
    )
    patience: int | None = _flag(
        int, None, "Stops after this many evaluations with no better validation score.", _COUNT
    )
    export: str = _flag(
        ["last", "best"], "last", "The round whose model is saved; best goes by validation data."
    )
    total_rounds: int = _flag(
        int,
        100,
        "Rounds to train; unset, more if the blocks need them. A larger number extends a run.",
        _COUNT,
        free=True,
    )
    rounds_per_eval: int | None = _flag(
        int, None, "Rounds between evaluations. Unset, 10, or --rounds_per_block if less.", _COUNT
    )
    train_clients_per_round: int | None = _flag(
        int, None, "The cohort's size. Unset, 32, or everyone where there are fewer.", _COUNT
    )
    cohort: str = _flag(
        ["uniform", "by_size", "poisson"],
        "uniform",
        "by_size draws large clients more often, without bias; poisson flips a coin for each.",
    )
    client_epochs_per_round: int | None = _flag(
        int,
        None,
        "Passes over a client's rows in a round, each shuffled afresh. Unset, 1.",
        _LOCAL_WORK,
    )
    client_steps_per_round: int | None = _flag(
        int, None, "Batches for each client in a round, instead of epochs.", _LOCAL_WORK
    )
    batch_size: int | None = _flag(
        int, None, "Rows in a batch. Unset, 10; more under --dp=example.", _COUNT
    )
    random_seed: int = _flag(
        int,
        0,
        "Decides the split, the partition, the starting weights and every draw.",
        (lambda v: 0 <= v < 2**32, "from 0 to 4,294,967,295"),
    )

    algorithm: str = _flag(
        ["fedavg", "scaffold", "fednova"],
        "fedavg",
        "scaffold corrects for clients' differing data, and fednova for their differing steps.",
        plugin=True,
    )
    client_optimizer: str = _flag(
        _OPTIMIZERS, "sgd", "The clients' optimizer. Its state is reset in each round.", plugin=True
    )
    client_learning_rate: float | None = _flag(
        float, None, "Unset, a default for the data, the model and the optimizer.", _POSITIVE
    )
    client_momentum: float = _flag(float, 0.9, "For --client_optimizer=momentum.", _SHARE)
    server_optimizer: str = _flag(
        _OPTIMIZERS,
        "sgd",
        "The server's optimizer. These give FedAvg, FedAvgM, FedAdam, FedYogi and FedAdagrad.",
        plugin=True,
    )
    server_learning_rate: float | None = _flag(
        float, None, "Unset, 1 for sgd, 0.3 for momentum, and 0.01 for the others.", _POSITIVE
    )
    server_momentum: float = _flag(float, 0.9, "For --server_optimizer=momentum.", _SHARE)
    client_schedule: str = _flag(_SCHEDULES, "constant", "How the clients' rate falls by round.")
    server_schedule: str = _flag(_SCHEDULES, "constant", "How the server's rate falls by round.")
    schedule_rounds: int | None = _flag(
        int, None, "The round at which a schedule ends. Unset, a new run's --total_rounds.", _COUNT
    )
    warmup_rounds: int = _flag(
        int, 0, "First rounds, in which the clients' rate rises to its full value.", _NOT_NEGATIVE
    )
    client_weighting: str = _flag(
        ["examples", "uniform"],
        "examples",
        "Weights each client in the mean by its examples, or equally.",
    )
    proximal_strength: float = _flag(float, 0.0, "FedProx's μ.", _NOT_NEGATIVE)
    weight_decay: float | None = _flag(
        float,
        None,
        "Adds this times w to each gradient. Unset, 0, but for wide_deep.",
        _NOT_NEGATIVE,
        before=0.0,
    )
    clip_norm: float | None = _flag(
        float,
        None,
        "The largest L2 norm of an update, or with --dp=example of a row's gradient.",
        _POSITIVE,
    )
    aggregator: str = _flag(
        str,
        "mean",
        "What combines the updates: mean, median, trimmed_mean, geometric_median, krum, "
        "centered_clip, majority_vote, or module:function.",
        plugin=True,
    )
    baseline: str | None = _flag(
        ["centralized", "local_only"],
        None,
        "Trains without federation: one model on the pooled rows, or one for each client.",
    )

    local_layers: str | None = _flag(
        str,
        None,
        "Layers that stay with each client: N for the last N that have weights, or their names.",
    )
    personalize: str = _flag(
        ["none", "finetune", "ditto"], "none", "How each client gets a whole model of its own."
    )
    finetune_epochs: int = _flag(
        int, 1, "Passes over a client's rows, for --personalize=finetune.", _LOCAL_WORK
    )
    ditto_strength: float = _flag(
        float, 0.1, "Ditto's λ, the pull towards the global model.", _NOT_NEGATIVE
    )
    export_clients: str | None = _flag(
        str, None, "Ids, or all: saves these clients' own models, of a finished run too.", free=True
    )

    expected_clients_per_round: float | None = _flag(
        float, None, "How many of the cohort upload, on average. Unset, all do.", _POSITIVE
    )
    importance_sampling: bool = _flag(
        bool, True, "Favours clients with large updates; otherwise all are equally likely."
    )
    j_max_iter_greedy_alg: int = _flag(
        int,
        4,
        "The most times that importance sampling rescales its probabilities.",
        (lambda v: 0 <= v <= 100, "from 0 to 100"),
    )

    compression: str = _flag(
        str,
        "none",
        "The uplink's codec: none, float16, binary, uniform, rotated, drive, terngrad, eden, "
        "lowrank, shared_step, qsgd, topk, randk, scaled_sign, powersgd, or module:function.",
        plugin=True,
    )
    bits: float | None = _flag(
        float, None, "Bits a coordinate, for eden and lowrank.", _POSITIVE, of_codec=True
    )
    num_levels: int | None = _flag(
        int, None, "Quantization levels, for uniform, rotated and qsgd.", _COUNT, of_codec=True
    )
    density: float | None = _flag(
        float,
        None,
        "About the share of coordinates sent, for shared_step, topk and randk.",
        _POSITIVE,
        of_codec=True,
    )
    rank: int | None = _flag(
        int, None, "The rank of the factors, for powersgd.", _COUNT, of_codec=True
    )
    entropy_coding: bool = _flag(
        bool, False, "Codes a quantizer's symbols losslessly.", of_codec=True
    )
    error_feedback: str = _flag(
        ["none", "classic", "ef21"], "none", "Clients remember what the codec left out."
    )
    measure_error: bool = _flag(bool, False, "Logs the codec's aggregate_error in each round.")
    downlink: str = _flag(
        ["weights", "change"], "weights", "Sends the weights, or their change since the start."
    )
    downlink_bits: float | None = _flag(
        float,
        None,
        "Bits for each value sent down. Unset, all 32; for the change 1, or 4 in a subspace.",
        _POSITIVE,
    )
    downlink_codec: str | None = _flag(
        str,
        None,
        "A codec of --compression, to code the downlink in place of its own.",
        plugin=True,
    )
    last_copy: bool | None = _flag(
        bool,
        None,
        "Codes the change against a client's last copy where that is cheaper. Unset, if a cohort "
        "is a quarter of the clients or more.",
    )
    subspace: int | None = _flag(
        int,
        None,
        "Trains in a seeded subspace of this many dimensions. Unset or 0, all the weights.",
        (lambda v: 0 <= v <= 10**9, "from 0 to 1,000,000,000"),
    )
    recent_average: bool = _flag(
        bool, False, "Evaluates and exports an average of the recent rounds' weights."
    )
    lean: bool = _flag(
        bool, False, "A preset that minimizes the total bytes. Other flags override its parts."
    )

    rounds_per_block: int | None = _flag(
        int, None, "Rounds before blocks switch. Unset, 5, or fewer so that all train.", _COUNT
    )
    replay: str = _flag(
        ["none", "gaussian", "covariance"], "none", "The server's memory of inactive blocks."
    )
    cycle_average: bool = _flag(
        bool, False, "Evaluates and exports the weights averaged over the last cycle of blocks."
    )

    uplink_mbps: float | None = _flag(
        float, None, "A client's upload speed, for simulated_seconds. Unset, instant.", _POSITIVE
    )
    downlink_mbps: float | None = _flag(
        float, None, "A client's download speed. Unset, instant.", _POSITIVE
    )
    examples_per_second: float | None = _flag(
        float, None, "A client's training speed. Unset, instant.", _POSITIVE
    )
    speed_skew: float = _flag(
        float,
        0.0,
        "Makes clients' speeds log-normal around those three, with this standard deviation.",
        (lambda v: 0 <= v <= 10, "from 0 to 10"),
    )
    client_speeds: str | None = _flag(
        str, None, "A CSV file of each client's id and its own speeds, named as those three flags."
    )
    deadline: float | None = _flag(
        float, None, "Simulated seconds after which a round goes on without the rest.", _POSITIVE
    )
    client_dropout: float = _flag(
        float,
        0.0,
        "Each client's chance to vanish from a round after its download.",
        (lambda v: 0 <= v < 1, "0 or more, and below 1"),
    )

    mixing: str = _flag(
        str, "none", "nnm or bucketing: averages updates before a robust rule, for non-IID clients."
    )
    bucket_size: int = _flag(int, 2, "Updates in a bucket, for --mixing=bucketing.", _COUNT)
    tolerated_attackers: float | None = _flag(
        float,
        None,
        "The share of a cohort that a robust rule withstands. Unset, enough for nearly every "
        "cohort if a fifth of all clients attack.",
        (lambda v: 0 <= v <= 0.5, "from 0 to 0.5"),
    )
    attack: str = _flag(
        str, "none", "What simulated attackers do: sign_flip, label_flip, gaussian, alie or ipm."
    )
    attackers: float | None = _flag(
        float,
        None,
        "The share of all clients that attack. Unset, 0.2.",
        (lambda v: 0 <= v < 1, "a share, 0 or more and below 1"),
    )
    attack_strength: float | None = _flag(
        float,
        None,
        "The attack's scale factor. Unset, each attack has a default.",
        (lambda v: 0 <= v <= 1e12, "from 0 to 1e12"),
    )

    dp: str = _flag(
        ["none", "client", "example"],
        "none",
        "What differential privacy protects in the exported model: a whole client, or one row.",
    )
    epsilon: float | None = _flag(
        float,
        None,
        "The most ε that the run may spend. The noise is calibrated to it, unless that is given.",
        (lambda v: 0.05 <= v <= 1e6, "from 0.05 to 1,000,000"),
    )
    noise_multiplier: float | None = _flag(
        float,
        None,
        "The noise's standard deviation, divided by --clip_norm.",
        (lambda v: 0.05 <= v <= 1e6, "from 0.05 to 1,000,000"),
    )
    public_model: bool = _flag(
        bool, False, "With --dp, declares that a --model file holds nothing from these rows."
    )
    delta: float | None = _flag(
        float,
        None,
        "The δ of the guarantee. Unset, 1e-5, or less where 100,000 or more are protected.",
        (lambda v: 1e-15 <= v <= 0.5, "from 1e-15 to 0.5"),
    )

    runtime: str = _flag(["local", "native", "ray"], "local", "What executes the rounds.")
    devices: str | None = _flag(
        str,
        None,
        "Such as GPU:0,GPU:1, CPU:0 or XLA_CPU:0. Unset, every GPU, or the CPU.",
        free=True,
    )
    threads: int | None = _flag(
        int,
        None,
        "The cores of a run, which decide how its sums round. Unset, all, or a comparison's share.",
        (lambda v: 1 <= v <= MAX_THREADS, f"from 1 to {MAX_THREADS}"),
        free=True,
    )
    tf32: bool = _flag(
        bool, True, "Lets a GPU round the inputs of float32 products to TF32; with --dp, if given."
    )
    ray_address: str | None = _flag(
        str, None, "A Ray cluster to join. Unset, a private one.", free=True
    )
    output_dir: str | None = _flag(
        str, None, "The run folder; the same command resumes it. Unset, one under runs/.", free=True
    )
    checkpoint_seconds: float | None = _flag(
        float,
        None,
        "Time between checkpoints; 0 saves every round. Unset, 5, or more for a large state.",
        _NOT_NEGATIVE,
        free=True,
    )
    progress: bool = _flag(bool, True, "Shows the progress bar, and slow steps.", free=True)

    def values(self) -> dict[str, Any]:
        """Returns every flag's value by name, as JSON would hold it."""
        own = dataclasses.asdict(self)
        source, *_ = map(own.pop, ("source", "given", "own_loss"))
        options = source.pop("options")
        plain = lambda value: list(value) or None if isinstance(value, tuple) else value
        return {name: plain(value) for name, value in (source | options | own).items()}

    def plugins(self) -> dict[str, Plugin]:
        """Returns the user's functions that this run names, by their flags."""
        named = {flag: getattr(self, flag) or "" for flag in plugin_flags()}
        return {
            flag: Plugin(flag, name, tuple(self.option or ()))
            for flag, name in named.items()
            if ":" in name and not name.endswith(".keras")
        }

    def with_values(self, values: dict[str, Any]) -> "Settings":
        """Returns a copy in which these flags, or options of the data, have other values."""
        options = self.source.options
        of_data = {name: value for name, value in values.items() if hasattr(options, name)}
        own = {name: value for name, value in values.items() if name not in of_data}
        source = dataclasses.replace(self.source, options=dataclasses.replace(options, **of_data))
        return dataclasses.replace(self, source=source, **own)


def _fields() -> list[dataclasses.Field]:
    return [field for field in dataclasses.fields(Settings) if field.metadata]


def defaults() -> dict[str, Any]:
    """Returns the value that each flag has when it is unset, but for the flags of the data."""
    return {field.name: field.default for field in _fields()}


def values_before() -> dict[str, Any]:
    """Returns each flag's value for a run folder that is older than the flag."""
    return data_flags.values_before() | {f.name: f.metadata["before"] for f in _fields()}


def free_flags() -> set[str]:
    """Returns the flags that may change when a run resumes. Data files are checked by content."""
    of_data = {"data", "test_data", "data_dir", "cache_dir", "image_memory"}
    return of_data | {f.name for f in _fields() if f.metadata["free"]}


def codec_flags() -> list[str]:
    """Returns the flags that are options of `--compression`."""
    return [field.name for field in _fields() if field.metadata["of_codec"]]


def plugin_flags() -> list[str]:
    """Returns the flags whose value may be `module:function`."""
    return [field.name for field in _fields() if field.metadata["plugin"]]


def define(values: flags.FlagValues) -> flags.FlagValues:
    """Adds the flags of `fedlean-train` to `values`, and returns that."""
    data_flags.define(values)
    where = {"flag_values": values, "module_name": __name__}
    for field in _fields():
        kind, text = field.metadata["kind"], field.metadata["text"]
        if isinstance(kind, list) and field.metadata["plugin"]:
            text = f"<{'|'.join([*kind, 'module:function'])}>: {text}" if kind else text
            flags.DEFINE_string(field.name, field.default, text, **where)
        elif isinstance(kind, list):
            flags.DEFINE_enum(field.name, field.default, kind, text, **where)
        else:
            _DEFINE[kind](field.name, field.default, text, **where)
    return values


def settings(values: flags.FlagValues) -> Settings:
    """Returns parsed flags as settings. Imports TensorFlow, but refuses what it can before that."""
    own = {field.name: values[field.name].value for field in _fields()}
    for field in _fields():
        holds, rule = field.metadata["rule"] or (None, "")
        if own[field.name] == "":  # Most likely an unset shell variable.
            raise UserError(f"--{field.name} is empty; give it a value, or remove the flag.")
        if holds and own[field.name] is not None and not holds(own[field.name]):
            raise UserError(f"--{field.name} must be {rule}, not {own[field.name]}.")
        names, value = field.metadata["kind"], own[field.name]
        if isinstance(names, list) and value not in (None, *names) and ":" not in value:
            choices = " or ".join(filter(None, [", ".join(names), "module:function"]))
            raise UserError(f"--{field.name} must be {choices}, not {value!r}.")
    own["option"] = plugin_options.canonical(own["option"] or ()) or None
    if own["downlink_bits"] and own["downlink_bits"].is_integer():  # Folders are named by it.
        own["downlink_bits"] = int(own["downlink_bits"])
    contradictions.refuse(values, codec_flags(), plugin_flags())
    if own["output_dir"]:
        own["output_dir"] = os.path.expanduser(own["output_dir"])
    run = Settings(data_flags.config(values), **own)
    if validates(values) and values.validation_fraction is None:
        run = run.with_values({"validation_fraction": VALIDATION_FRACTION})
    return dataclasses.replace(run, given=frozenset(n for n in run.values() if values[n].present))


def validates(values: flags.FlagValues) -> bool:
    """Returns whether a run needs validation data, for `--patience` or `--export=best`."""
    return bool(values.patience) or values.export == "best"


def flagfile(run: Settings) -> str:
    """Returns the flags that repeat a run from any folder, and write to a new one."""
    lines = []
    for name, value in run.values().items():
        if isinstance(value, bool):
            lines.append(f"--{'' if value else 'no'}{name}")
        elif name == "option":
            lines += [f"--option={each}" for each in value or ()]
        elif isinstance(value, list):
            lines.append(f"--{name}={flags.CsvListSerializer(',').serialize(value)}")
        elif value is not None and name != "output_dir":
            lines.append(f"--{name}={_anchored(name, value)}")
    return "\n".join([*lines, ""])


def _anchored(name: str, value: Any) -> Any:
    """Makes a path absolute, and the module of `module:function` if it is a file here."""
    paths = ("data", "test_data", "data_dir", "cache_dir", "client_speeds")
    if name in paths or (name == "model" and value.endswith(".keras")):
        return os.path.abspath(os.path.expanduser(value))
    if name in plugin_flags() and ":" in value:
        module, _, function = value.rpartition(":")
        if os.path.isfile(path := f"{module.removesuffix('.py')}.py"):
            return f"{os.path.abspath(path)}:{function}"
    return value
