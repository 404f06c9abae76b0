"""The options of the model, the rounds, the optimizers and the runtime."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Literal, TypeAlias

from experiments.config import objects
from experiments.config.fields import (
    AFTER_DP_SGD,
    COUNT,
    LOCAL_WORK,
    NOT_NEGATIVE,
    POSITIVE,
    SAFE,
    SHARE,
    Coverage,
    Need,
    between,
    option,
)
from experiments.config.objects import Function, Path
from fed_core.metrics import METRICS

MAX_THREADS = 128
HUB = "hf://"  # Begins the name of a model on Hugging Face's hub.
# A client rule is one file and one row here. Its own parameters are set by --option.
ALGORITHMS = {
    "fedavg": "simple_fedavg:ClientRule",
    "scaffold": "simple_fedavg:Scaffold",
    "scallion": "simple_fedavg:Scallion",
    "fednova": "simple_fedavg:FedNova",
}
_OPTIMIZERS = ("sgd", "momentum", "adam", "yogi", "adagrad")
_Optimizer: TypeAlias = str | Function | objects.Optimizer
_Schedule = Literal["constant", "cosine", "linear", "exponential", "step", "inverse_sqrt"]

SERVER = Need(lambda run: not run.baseline, "a server, and --baseline has none; remove one of them")
_FILE = Need(lambda run: run.keras_file, "--model=FILE.keras")
_PRETRAINED = Need(lambda run: run.is_pretrained, f"a pretrained model: --model={HUB}OWNER/NAME")
_LOW_RANK = Need(lambda run: run.adapter not in ("none", "head"), "--adapter=lora or core")
_PLUGIN = Need(
    lambda run: run.plugins or run.algorithm != "fedavg",
    "a function of your own, given to a flag as module:function",
)
_COHORT = Need(
    lambda run: run.baseline != "local_only",
    "a cohort, and under --baseline=local_only every client trains in every round",
)
_EPOCHS = Need(
    lambda run: not run.client_steps_per_round,
    "a run without --client_steps_per_round; give one, not both",
)
_STEPS = Need(
    lambda run: run.client_steps_per_round != 1 or run.baseline == "centralized",
    "more than one local step: raise --client_steps_per_round",
)
_STEPS_OR_KEPT = Need(lambda run: _STEPS.holds(run) or run.keep_client_optimizer, _STEPS.text)
_ENDING = Need(
    lambda run: {run.client_schedule, run.server_schedule} - {"constant", "inverse_sqrt"},
    "a schedule that has an end, such as --client_schedule=cosine",
)
_WEIGHTS = Need(lambda run: not run.is_robust, "a mean: a robust --aggregator counts clients alike")
SIZES = Need(
    lambda run: run.aggregator != "majority_vote" or run.dp != "none",
    "an update's size to count, and --aggregator=majority_vote takes only its signs",
)
_CLIENT_RATE, _SERVER_RATE = (
    Need(
        lambda run, name=name: not objects.is_built(getattr(run, name)),  # type: ignore[misc]
        f"a name or a function as --{name}: an optimizer that is built has its own rate",
    )
    for name in ("client_optimizer", "server_optimizer")
)
_CLIENT_MOMENTUM = Need(
    lambda run: run.client_optimizer == "momentum", "--client_optimizer=momentum"
)
_SERVER_MOMENTUM = Need(
    lambda run: (
        run.server_optimizer in ("momentum", "nesterov")
        or (run.is_from_lean("server_optimizer") and not (run.is_pretrained or run.buffer_size))
    ),
    "--server_optimizer=momentum or nesterov",
)
_CLIENT_MEMORY = Need(
    lambda run: run.client_optimizer != "sgd",
    "a --client_optimizer that has a state, such as adamw",
)
_PERSONAL = Need(
    lambda run: run.is_personal or run.baseline == "local_only",
    "personal models: add --local_layers, --personalize or --baseline=local_only",
)
_OWN_RUNTIME = Need(lambda run: run.runtime != "native", "--runtime=local or ray")
_NO_NOISE = Coverage((), "adds no noise. Remove one of them")
_SEEN_ROWS = Coverage((), "hides whether the model has seen these rows. Remove it")
_OUTSIDE = Coverage((), "trains weights outside the account. Fine-tune the exported model instead")


def only(name: str, value: str) -> Need:
    """Returns the need for another option to have this value."""
    return Need(lambda run: getattr(run, name) == value, f"--{name}={value}")


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class ModelOptions:
    """The model and its score"""

    model: Path | Function | objects.Model | None = option(None, dp=SAFE)
    """linear, mlp, wide_deep, cnn, lenet, resnet, autoencoder, gru, transformer, a .keras file,
    module:function, or a pretrained model as hf://OWNER/NAME or ./FOLDER. Unset, wide_deep for a
    table, mlp for images and gru for text."""
    adapter: Literal["none", "head", "lora", "core"] | None = option(None, _PRETRAINED, dp=SAFE)
    """What trains of a pretrained model, with its head: all of it, nothing more, LoRA's factors, or
    a small core for each matrix. Unset, lora; with --lean, core."""
    adapter_rank: int | None = option(None, COUNT, _PRETRAINED, _LOW_RANK, dp=SAFE)
    """The adapter's rank. Unset, 8 for lora; cores have a sixth of its numbers."""
    max_tokens: int | None = option(None, between(4, 10**6), _PRETRAINED, dp=SAFE)
    """Where a pretrained model's texts are cut. Unset, 128."""
    loss: str | Function | objects.Loss | None = option(None, dp=SAFE)
    """module:function, which returns the loss that clients descend. Scores keep the model's."""
    keep_split: bool = option(True, _FILE, dp=_SEEN_ROWS)
    """With a run's model.keras as --model, holds out only rows that it was not trained on."""
    metric: str | None = option(None, dp=SAFE, names=METRICS)
    """The score that warnings, grids and targets go by. Unset, rmse for regression, auc where a
    class is rare, and otherwise accuracy."""
    positive_class: str | None = option(None, dp=SAFE)
    """The class of precision, recall, f1 and pr_auc. Unset, the second of two classes, or the mean
    over more."""
    class_weights: Literal["none", "balanced"] | None = option(None)
    """balanced gives all classes equal shares of the training loss. Unset, balanced for a table
    with 90% of its rows in one class."""
    patience: int | None = option(None, COUNT)
    """Stops after this many evaluations with no better validation score."""
    export: Literal["last", "best"] = option("last")
    """The round whose model is saved; best goes by validation data."""
    option: Mapping[str, object] | Sequence[str] | None = option(None, _PLUGIN, dp=SAFE)
    """NAME=VALUE, a keyword for the functions given as module:function. Repeat it for more."""


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class RoundOptions:
    """[Rounds](training.md)"""

    total_rounds: int = option(100, COUNT, free=True)
    """Rounds to train; unset, more if the blocks need them, or to spend a budget. A larger
    number extends a run."""
    rounds_per_eval: int | None = option(None, COUNT, dp=SAFE)
    """Rounds between evaluations. Unset, 10, or --rounds_per_block if less."""
    train_clients_per_round: int | None = option(None, COUNT, _COHORT, dp=SAFE)
    """The cohort's size. Unset, 32, or everyone where there are fewer."""
    cohort: Literal["uniform", "by_size", "poisson"] = option("uniform", SERVER, dp=SAFE)
    """by_size draws large clients more often, without bias; poisson flips a coin for each."""
    client_epochs_per_round: int | None = option(None, LOCAL_WORK, _EPOCHS, dp=SAFE)
    """Passes over a client's rows in a round, each shuffled afresh. Unset, 1."""
    client_steps_per_round: int | None = option(None, LOCAL_WORK, dp=SAFE)
    """Batches for each client in a round, instead of epochs."""
    batch_size: int | None = option(None, COUNT, dp=SAFE)
    """Rows in a batch. Unset, 10, or 16 for a pretrained model; more under --dp=example."""
    random_seed: int = option(0, between(0, 2**32 - 1), dp=SAFE)
    """Decides the split, the partition, the starting weights and every draw."""


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class OptimizerOptions:
    """[Algorithms](algorithms.md) and [optimizers](training.md#tuning)"""

    algorithm: str | Function | objects.ClientRule = option(
        "fedavg", SERVER, dp=AFTER_DP_SGD, names=ALGORITHMS
    )
    """scaffold corrects for clients' differing data, and fednova for their differing steps.
    With a codec, scaffold is scallion."""
    client_optimizer: _Optimizer = option("sgd", dp=SAFE, names=(*_OPTIMIZERS, "adamw"))
    """The clients' optimizer."""
    keep_client_optimizer: bool = option(False, SERVER, _CLIENT_MEMORY, only("algorithm", "fedavg"))
    """Each client's optimizer goes on from its last round, as in DiLoCo, and is not reset."""
    client_learning_rate: float | None = option(None, POSITIVE, _CLIENT_RATE, dp=SAFE)
    """Unset, a default for the data, the model and the optimizer."""
    client_momentum: float = option(0.9, SHARE, _CLIENT_MOMENTUM, _STEPS_OR_KEPT, dp=SAFE)
    """For --client_optimizer=momentum."""
    server_optimizer: _Optimizer = option("sgd", SERVER, dp=SAFE, names=(*_OPTIMIZERS, "nesterov"))
    """The server's optimizer. These give FedAvg, FedAvgM, FedAdam, FedYogi, FedAdagrad and DiLoCo's
    outer step. A pretrained model has adam."""
    server_learning_rate: float | None = option(None, POSITIVE, SERVER, _SERVER_RATE, dp=SAFE)
    """Unset, 1 for sgd, 0.3 for momentum, 0.7 for nesterov, and 0.01 for the others; for a
    pretrained model's adam, 0.005."""
    server_momentum: float = option(0.9, SHARE, _SERVER_MOMENTUM, dp=SAFE)
    """For --server_optimizer=momentum or nesterov."""
    client_schedule: _Schedule = option("constant", _CLIENT_RATE, dp=SAFE)
    """How the clients' rate falls by round."""
    server_schedule: _Schedule = option("constant", SERVER, _SERVER_RATE, dp=SAFE)
    """How the server's rate falls by round."""
    schedule_rounds: int | None = option(None, COUNT, _ENDING, dp=SAFE)
    """The round at which a schedule ends. Unset, a new run's --total_rounds."""
    warmup_rounds: int = option(0, NOT_NEGATIVE, _CLIENT_RATE, dp=SAFE)
    """First rounds, in which the clients' rate rises to its full value."""
    client_weighting: Literal["examples", "uniform"] = option("examples", SERVER, _WEIGHTS, dp=SAFE)
    """Weights each client in the mean by its examples, or equally."""
    proximal_strength: float = option(0.0, NOT_NEGATIVE, _STEPS, dp=SAFE)
    """FedProx's μ."""
    weight_decay: float | None = option(None, NOT_NEGATIVE, dp=SAFE)
    """Adds this times w to each gradient, or for adamw to each step. Unset, 0.1 for adamw, and
    otherwise 0, but for wide_deep."""
    clip_norm: float | None = option(None, POSITIVE, SIZES, dp=SAFE)
    """The largest L2 norm of an update, or with --dp=example of a row's gradient."""
    aggregator: str | Function | objects.AggregationFactory = option(
        "mean", SERVER, dp=AFTER_DP_SGD
    )
    """What combines the updates: mean, median, trimmed_mean, geometric_median, krum, centered_clip,
    majority_vote, or module:function."""
    baseline: Literal["centralized", "local_only"] | None = option(None, dp=_NO_NOISE)
    """Trains without federation: one model on the pooled rows, or one for each client."""


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class PersonalOptions:
    """[Personal models](algorithms.md#personal-models)"""

    local_layers: str | int | Sequence[str] | None = option(None, SERVER, dp=_OUTSIDE, items=True)
    """Layers that stay with each client: N for the last N that have weights, or their names."""
    personalize: Literal["none", "finetune", "ditto"] = option("none", SERVER, dp=_OUTSIDE)
    """How each client gets a whole model of its own."""
    finetune_epochs: int = option(1, LOCAL_WORK, only("personalize", "finetune"))
    """Passes over a client's rows, for --personalize=finetune."""
    ditto_strength: float = option(0.1, NOT_NEGATIVE, only("personalize", "ditto"))
    """Ditto's λ, the pull towards the global model."""
    export_clients: str | Sequence[str] | None = option(None, _PERSONAL, free=True, items=True)
    """Ids, or all: saves these clients' own models, of a finished run too."""


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class RuntimeOptions:
    """[Running](runtimes.md)"""

    runtime: Literal["local", "native", "ray"] = option("local", dp=SAFE)
    """What executes the rounds."""
    devices: str | Sequence[str] | None = option(
        None, only("runtime", "local"), free=True, items=True
    )
    """Such as GPU:0,GPU:1, CPU:0 or XLA_CPU:0. Unset, every GPU, or the CPU."""
    threads: int | None = option(None, between(1, MAX_THREADS), _OWN_RUNTIME, free=True)
    """The cores of a run, which decide how its sums round. Unset, all, or a comparison's share."""
    tf32: bool = option(True, _OWN_RUNTIME, dp=SAFE)
    """Lets a GPU round the inputs of float32 products to TF32; with --dp, if given."""
    ray_address: str | None = option(None, only("runtime", "ray"), free=True)
    """A Ray cluster to join. Unset, a private one."""
    output_dir: Path | None = option(None, free=True)
    """The run folder; the same command resumes it. Unset, one under runs/."""
    checkpoint_seconds: float | None = option(None, NOT_NEGATIVE, free=True)
    """Time between checkpoints; 0 saves every round. Unset, 5, or more for a large state."""
    progress: bool = option(True, free=True)
    """Shows the progress bar, and slow steps."""
