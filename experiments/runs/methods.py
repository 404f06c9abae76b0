"""Turns settings into a process: optimizers, sampling, compression and replay."""

import functools
import logging
import math
from typing import Any, NamedTuple

import block_replay
import compression
import fed_runtime
import simple_fedavg
from experiments import contracts, models
from experiments.config import plugins, train_flags
from experiments.config.train_flags import Settings
from experiments.folders import judging
from experiments.runs import (
    class_weights,
    downlinks,
    large_data,
    network,
    personal,
    privacy,
    privacy_refusals,
    rates,
    robustness,
    schedule,
    stopping,
    user_parts,
    weight_decay,
)
from fed_core.errors import UserError
from fed_core.imports import tff
from fed_data import FederatedData
from fed_data.phrases import listing

_COHORT = 32
_ROUNDS_PER_EVAL = 10
_ROUNDS_PER_BLOCK = 5
_SERVER_RATES = {"sgd": 1.0, "momentum": 0.3, "adam": 0.01, "yogi": 0.01, "adagrad": 0.01}
_ADAPTIVE_CLIENT_RATE = 0.003
_OUTSIDE_THE_PROCESS = (
    "total_rounds",
    "rounds_per_eval",
    "output_dir",
    "client_learning_rate",
    "metric",
    *network.FLAGS,
    *robustness.FLAGS,
    *rates.FLAGS,
    *stopping.FLAGS,
    "positive_class",
    "finetune_epochs",
    "export_clients",
)
# These decide which rows a round is given. Few processes are built for them.
_OF_THE_COHORTS = (
    "train_clients_per_round",
    "client_epochs_per_round",
    "client_steps_per_round",
    "batch_size",
    "num_blocks",
    "rounds_per_block",
)

_log = logging.getLogger(__name__)


class ClientParts(NamedTuple):
    """The clients' loss and rule. A user's are run on samples as they are built, to check them."""

    loss: Any
    algorithm: simple_fedavg.ClientRule | None


def context(settings: Settings) -> tff.framework.SyncContext:
    """Starts the runtime, for a `with` block."""
    # A guarantee should not rest on how a GPU rounds, so a private run must ask for TF32.
    tf32 = settings.tf32 and (settings.dp == "none" or "tf32" in settings.given)
    if settings.runtime == "ray":
        address, workers = settings.ray_address, settings.threads
        return fed_runtime.set_ray_context(address, workers=workers, tf32=tf32)
    if settings.runtime == "native":
        return fed_runtime.set_native_context()
    return fed_runtime.set_local_context(settings.devices, threads=settings.threads, tf32=tf32)


def resolve(
    given: Settings, data: FederatedData, model: models.Choice
) -> tuple[Settings, dict[str, Any]]:
    """Returns the settings with their `derived` values, and those. Refuses what the data lacks."""
    privacy_refusals.check_data(given, data)
    filled = derived(given, data, model)
    settings = given.with_values(filled)
    judging.check_metric(str(settings.metric), data, settings.positive_class)
    rates.check(settings)
    personal.check(settings, data)
    large_data.check(settings, data)
    cohort, population = settings.train_clients_per_round or 1, len(data.clients)
    if cohort > population:
        raise UserError(
            f"--train_clients_per_round is {cohort}, but there are only {population} clients with "
            f"training rows."
        )
    if (given.expected_clients_per_round or 0) > cohort:
        _log.warning("--expected_clients_per_round is above the cohort of %d: all upload.", cohort)
    robustness.check_attackers(settings, data)
    robustness.check_tolerance(settings, data, model)
    return settings, filled


def derived(given: Settings, data: FederatedData, model: models.Choice) -> dict[str, Any]:
    """Returns the values of the unset flags whose defaults follow the data."""
    cohort, lean = given.train_clients_per_round or min(_COHORT, len(data.clients)), {}
    if given.lean:
        lean = downlinks.lean_flags(given, downlinks.shared(given, data, model), cohort, data)
        given = given.with_values(lean)
    model = privacy.model_defaults(given, data, model)
    weights = given.class_weights or class_weights.default(given, data, model)
    model = class_weights.model_defaults(weights, data, model)
    client_rate = {
        "momentum": float(f"{model.learning_rate * (1 - given.client_momentum) ** 0.5:.3g}"),
        "adam": _ADAPTIVE_CLIENT_RATE,
        "yogi": _ADAPTIVE_CLIENT_RATE,
    }.get(given.client_optimizer, model.learning_rate)
    blocks, rounds, visit = len(data.blocks), given.total_rounds, None
    if blocks:
        if "total_rounds" not in given.given:
            rounds = max(rounds, blocks * (given.rounds_per_block or 1))
        visit = given.rounds_per_block or max(1, min(_ROUNDS_PER_BLOCK, rounds // blocks))
    defaults: dict[str, Any] = {
        "model": model.name,
        "metric": given.metric or judging.default_metric(data),
        "train_clients_per_round": cohort,
        "client_epochs_per_round": None if given.client_steps_per_round else 1,
        "batch_size": model.batch_size,
        "client_learning_rate": client_rate,
        "server_learning_rate": None
        if given.baseline
        else _SERVER_RATES.get(given.server_optimizer, 1.0),
        "weight_decay": weight_decay.default(given, data, model),
        "class_weights": weights,
        "rounds_per_block": visit,
        "rounds_per_eval": min(_ROUNDS_PER_EVAL, visit or _ROUNDS_PER_EVAL),
        **rates.defaults(given, rounds),
        **downlinks.defaults(given, data, cohort),
        **robustness.defaults(given, data, model, cohort),
    }
    unset = {name: value for name, value in defaults.items() if getattr(given, name) is None}
    unset |= privacy.derived(given, unset, data)
    return lean | unset | ({"total_rounds": rounds} if rounds != given.total_rounds else {})


def check_blocks_train(settings: Settings, data: FederatedData) -> None:
    """Refuses a run that would end before every block has had a round."""
    visit, count = settings.rounds_per_block or 1, len(data.blocks)
    if idle := data.blocks[math.ceil(settings.total_rounds / visit) :]:
        fewer = "lower --rounds_per_block" if visit > 1 else "use fewer blocks"
        raise UserError(
            f"In --total_rounds={settings.total_rounds}, with --rounds_per_block={visit}, "
            f"{len(idle)} of the {count} blocks would never train: "
            f"{listing(block.name for block in idle)}. Give --total_rounds={count * visit} or "
            f"more, or {fewer}."
        )


def client_parts(settings: Settings, data: FederatedData, model: models.Choice) -> ClientParts:
    """Returns the loss and the rule, or refuses one that does not fit the data and the model."""
    loss = class_weights.training_loss(settings, data, model)
    return ClientParts(loss, _algorithm(settings, data))


def build(
    settings: Settings, data: FederatedData, model: models.Choice, parts: ClientParts
) -> tff.learning.templates.LearningProcess:
    """Returns the process. `first_state` sets the clients' rate, so one serves a grid of rates."""
    return simple_fedavg.build_fed_avg(
        model.model_fn,
        parts.loss,
        data.training_spec,
        algorithm=parts.algorithm,
        client_optimizer=_client_optimizer(settings),
        server_optimizer=_server_optimizer(settings, len(data.blocks)),
        distributor=downlinks.distributor(settings),
        subspace=settings.subspace or None,
        client_weighting=settings.client_weighting,
        proximal_strength=settings.proximal_strength,
        weight_decay=settings.weight_decay or 0.0,
        attack=robustness.forgery(settings),
        local_layers=personal.layers(settings),
        ditto_strength=settings.ditto_strength if settings.personalize == "ditto" else None,
        seed=settings.random_seed,
        **privacy.arguments(settings, _aggregator(settings)),
    )


def fine_tuning(settings: Settings, data: FederatedData, model: models.Choice, loss: Any) -> Any:
    """Returns the function that fine-tunes clients' models as they train, if that is asked for."""
    if settings.personalize != "finetune":
        return None
    return simple_fedavg.build_fine_tuning(
        model.model_fn,
        loss,
        data.training_spec,
        client_optimizer=_client_optimizer(settings, settings.client_learning_rate or 1.0),
        weight_decay=settings.weight_decay or 0.0,
        seed=settings.random_seed,
    )


def process_key(settings: Settings) -> dict[str, Any]:
    """Returns the settings that determine the process, so that runs can reuse a traced one."""
    key = settings.values() | dict.fromkeys(_OUTSIDE_THE_PROCESS)
    if "client_optimizer" in settings.plugins():  # It is built at its rate.
        key["client_learning_rate"] = settings.client_learning_rate
    keeps_blocks = settings.replay != "none" or settings.cycle_average
    knows_sizes = settings.dp != "none" or settings.algorithm == "scaffold"
    if not (keeps_blocks or knows_sizes or settings.plugins()):  # A plug-in may be given the data.
        key |= dict.fromkeys(_OF_THE_COHORTS)
    return key


def first_state(process: tff.learning.templates.LearningProcess, settings: Settings) -> Any:
    """Returns the state at round 0."""
    state = process.initialize()
    if "client_optimizer" in settings.plugins():
        return state
    hparams = process.get_hparams(state)
    hparams["client_work"]["learning_rate"] = settings.client_learning_rate
    return process.set_hparams(state, hparams)


def check(settings: Settings) -> None:
    """Refuses compression, options and plug-ins that cannot work. It needs no data."""
    robustness.check(settings)
    if settings.lean:  # What is refused does not depend on the model's size.
        settings = settings.with_values(downlinks.lean_flags(settings, [], _COHORT, None))
    own = settings.plugins()
    plugins.check_options(settings.option or (), list(own.values()))
    privacy_refusals.check_flags(settings)
    _aggregator(settings)
    downlinks.distributor(settings)
    for side in ("client", "server"):
        if plugin := own.get(f"{side}_optimizer"):
            made = user_parts.optimizer(plugin, getattr(settings, f"{side}_learning_rate") or 0.1)
            rates.check_optimizer(settings, side, made)
    if "aggregator" in own:
        unused = dict.fromkeys(["output_dir", "client_learning_rate", "server_learning_rate"])
        _check_aggregator(settings.with_values(unused | {"random_seed": 0, "progress": False}))


@functools.cache
def _check_aggregator(settings: Settings) -> None:
    """Checks a user's aggregator by running it, once for all the runs of a comparison."""
    with settings.plugins()["aggregator"].blamed(), fed_runtime.LocalContext("CPU:0"):
        contracts.check_aggregator(_aggregator(settings))


def _algorithm(settings: Settings, data: FederatedData) -> simple_fedavg.ClientRule | None:
    num_clients = len(data.clients)
    if plugin := settings.plugins().get("algorithm"):
        return user_parts.rule(plugin, num_clients, settings.random_seed)
    if settings.algorithm == "scaffold":
        total = schedule.total_weight(settings, data) if settings.cohort == "by_size" else None
        return simple_fedavg.Scaffold(num_clients, total)
    return simple_fedavg.FedNova() if settings.algorithm == "fednova" else None


def _aggregator(settings: Settings) -> tff.aggregators.AggregationFactory | None:
    """Returns the user's aggregator or a robust one around ours; None for the plain mean."""
    inner = _sampling(settings)
    if plugin := settings.plugins().get("aggregator"):
        return user_parts.aggregator(plugin, inner, settings.random_seed)
    return robustness.aggregator(settings, inner)


def _sampling(settings: Settings) -> tff.aggregators.WeightedAggregationFactory | None:
    """Returns the codec's factory inside the sampler's; None for the plain mean."""
    inner, seed = _with_feedback(_compression(settings), settings), settings.random_seed
    expected = settings.expected_clients_per_round
    if expected is None:
        return inner
    if not settings.importance_sampling:
        return simple_fedavg.UniformSamplingFactory(expected, inner, seed=seed)
    return simple_fedavg.ImportanceSamplingFactory(
        expected, inner, max_iterations=settings.j_max_iter_greedy_alg, seed=seed
    )


def _with_feedback(factory: Any, settings: Settings) -> Any:
    """Returns the codec's factory, or the one that has --error_feedback around the same codec."""
    has_classic = isinstance(factory, compression.PowerSgdFactory)
    if settings.error_feedback in ("none", "classic" if has_classic else None):
        return factory
    if type(factory) is not compression.CompressedMeanFactory:
        raise UserError(
            f"--error_feedback needs a codec that each client runs alone, such as topk, and "
            f"--compression={settings.compression} is not one."
        )
    classic = settings.error_feedback == "classic"
    feedback = compression.ErrorFeedbackFactory if classic else compression.Ef21Factory
    return feedback(factory.codec, seed=settings.random_seed, measure_error=settings.measure_error)


def _compression(settings: Settings) -> tff.aggregators.WeightedAggregationFactory | None:
    name = settings.compression
    options: dict[str, Any] = {
        option: value
        for option in train_flags.codec_flags()
        if (value := getattr(settings, option))
    }
    common: dict[str, Any] = {"seed": settings.random_seed, "measure_error": settings.measure_error}
    if name == "none":
        return None
    if ":" not in name:
        return compression.build_aggregator(name, **options, **common)
    codec = user_parts.codec(settings.plugins()["compression"], options)
    return compression.CompressedMeanFactory(codec, **common)


def _client_optimizer(settings: Settings, rate: float = 1.0) -> tff.learning.optimizers.Optimizer:
    if plugin := settings.plugins().get("client_optimizer"):
        return user_parts.optimizer(plugin, settings.client_learning_rate or 1.0)
    return _optimizer(settings.client_optimizer, rate, settings.client_momentum)


def _server_optimizer(settings: Settings, num_blocks: int) -> tff.learning.optimizers.Optimizer:
    rate = settings.server_learning_rate or 1.0
    if plugin := settings.plugins().get("server_optimizer"):
        optimizer = user_parts.optimizer(plugin, rate)
    else:
        name, momentum = settings.server_optimizer, settings.server_momentum
        optimizer = _optimizer(name, rate, momentum, server=True)
    if settings.replay == "gaussian":
        optimizer = block_replay.GaussianReplay(num_blocks, optimizer, seed=settings.random_seed)
    elif settings.replay == "covariance":
        optimizer = block_replay.CovarianceReplay(num_blocks, optimizer)
    if settings.recent_average:
        optimizer = block_replay.RecentAverage(optimizer)
    if settings.cycle_average:
        cycle = num_blocks * (settings.rounds_per_block or 1)
        optimizer = block_replay.CycleAverage(cycle, optimizer)
    return optimizer


def _optimizer(
    name: str, rate: float, momentum: float, *, server: bool = False
) -> tff.learning.optimizers.Optimizer:
    optimizers = tff.learning.optimizers
    if name in ("sgd", "momentum"):
        return optimizers.build_sgdm(rate, momentum if name == "momentum" else None)
    build = getattr(optimizers, f"build_{name}")
    if not server:
        return build(rate)
    # An update is far smaller than a gradient, and often exactly 0 under sampling.
    if name == "adagrad":
        return build(rate, initial_preconditioner_value=1e-6)
    return build(rate, beta_2=0.99, epsilon=1e-3)
