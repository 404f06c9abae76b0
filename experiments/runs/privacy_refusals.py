"""Refuses flags and data that would let a private run leak information outside its accounting.

A flag is refused unless it is listed here as covered by the account, so a new one is safe by
default. What shows only in the built round, such as BatchNorm, is in `simple_fedavg.combinations`.
"""

import dataclasses
from collections.abc import Iterator
from typing import Any

from experiments.config import train_flags
from experiments.config.contradictions import CLOCK_FLAGS
from experiments.config.train_flags import Settings
from experiments.folders import private_files
from fed_core.errors import UserError
from fed_data import FederatedData

# These act before the clip, on one unit's data alone, or after the noise.
_INSIDE = """
    dp epsilon noise_multiplier delta clip_norm model loss option metric rounds_per_eval
    train_clients_per_round cohort client_epochs_per_round client_steps_per_round batch_size
    random_seed client_optimizer client_learning_rate client_momentum
    server_optimizer server_learning_rate server_momentum client_weighting
    proximal_strength weight_decay compression measure_error downlink downlink_bits last_copy
    client_schedule server_schedule schedule_rounds warmup_rounds positive_class public_model
    downlink_codec subspace recent_average lean speed_skew client_dropout runtime tf32"""
_ALSO_INSIDE = {
    "client": "deadline",
    # What a client sends is private already, so the server may do anything with it.
    "example": """
        algorithm aggregator error_feedback expected_clients_per_round importance_sampling
        j_max_iter_greedy_alg attack attackers attack_strength tolerated_attackers bucket_size
        mixing""",
}
_USE_EXAMPLE = "Remove it, or use --dp=example"
_REASONS = {
    "expected_clients_per_round": "sends norms to the server without noise, or thins the cohort "
    "that the noise is for. Lower --train_clients_per_round instead",
    "aggregator": f"would replace the sum whose sensitivity is the clip. {_USE_EXAMPLE}",
    "algorithm": f"tells the server more than the noisy sum. {_USE_EXAMPLE}",
    "error_feedback": f"gives the server no single update to clip. {_USE_EXAMPLE}",
    "deadline": "drops a client by how many rows it drew, which is secret. Use --client_dropout",
    "baseline": "adds no noise. Remove one of them",
    "keep_split": "hides whether the model has seen these rows. Remove it",
    "local_layers": "trains layers outside the account. Fine-tune the exported model instead",
    "personalize": "trains models outside the account. Fine-tune the exported model instead",
}


def check_flags(settings: Settings) -> None:
    """Refuses a private run's unsafe flags. It needs no data."""
    if settings.dp != "none":
        _refuse(settings, _of_flags(settings))


def check_data(settings: Settings, data: FederatedData) -> None:
    """Refuses what turns out to be unsafe once a private run's data is read."""
    if settings.dp != "none":
        _refuse(settings, _of_data(settings, data))


def _refuse(settings: Settings, rows: Iterator[tuple[Any, str]]) -> None:
    for applies, message in rows:
        if applies:
            raise UserError(f"With --dp={settings.dp}, {message}.")


def _of_flags(settings: Settings) -> Iterator[tuple[Any, str]]:
    source, by_client, given = settings.source, settings.dp == "client", settings.given
    yield (
        (source.options.num_blocks or 1) > 1 or source.options.block_column,
        "blocks would choose who trains by the data, where the account assumes equal chances. "
        "Remove --num_blocks and --block_column",
    )
    yield (
        source.options.window,
        "--window puts each row in several examples, and takes their encoding from the data",
    )
    yield (
        source.options.weight_column,
        "--weight_column scales each weight by the mean of all, which has no noise. Remove it",
    )
    yield (
        source.options.task == "reconstruction",
        "--task=reconstruction takes the scale of its targets from the data. Remove it",
    )
    yield (
        source.options.legacy_reading and "legacy_reading" in given,
        "--legacy_reading lets one cell decide how other rows are read. Remove it",
    )
    inside = {*_INSIDE.split(), *_ALSO_INSIDE[settings.dp].split(), *CLOCK_FLAGS}
    inside |= {*train_flags.free_flags(), *train_flags.codec_flags()}
    for field in dataclasses.fields(settings):
        if field.metadata and field.name not in inside:
            reason = _REASONS.get(field.name, "is outside the privacy account. Remove it")
            is_set = getattr(settings, field.name) not in (field.default, "none")
            yield is_set, f"--{field.name} {reason}"
    yield (
        settings.cohort == "by_size"
        or (by_client and "cohort" in given and settings.cohort != "poisson"),
        f"--cohort={settings.cohort} is not what the account assumes. Use --cohort=poisson",
    )
    yield (
        by_client and "client_weighting" in given and settings.client_weighting != "uniform",
        "weighting by examples would let a large client pass the clip. Remove --client_weighting",
    )
    yield (
        by_client and settings.compression in ("shared_step", "powersgd"),
        f"--compression={settings.compression} codes each update by sums over the others, which "
        f"have no noise. Use a codec that each client runs alone, such as eden",
    )
    for plugin in settings.plugins().values():
        yield (
            "data" in plugin.parameters(),
            f"{plugin} could fit itself to the rows. Remove its parameter data",
        )
    yield (
        private_files.has_guarantee(settings.model or ""),
        f"--model={settings.model} has spent an ε of its own. Extend its run instead",
    )
    yield (
        (settings.model or "").endswith(".keras") and not settings.public_model,
        f"whatever --model={settings.model} has learned is outside the account. Add --public_model "
        f"if its weights and its preprocessing owe nothing to these rows",
    )
    yield (
        source.data and not source.options.domains,
        "means, scales, categories and classes cannot be taken from --data, as the model would "
        "hold them. Declare them from public knowledge, as in "
        "--domains='age=20:80,sex=f|m,label=no|yes'; text cannot be",
    )


def _of_data(settings: Settings, data: FederatedData) -> Iterator[tuple[Any, str]]:
    yield (
        settings.source.data and data.partition in ("dirichlet", "labels"),
        f"--partition={data.partition} would assign rows by the labels of all rows. Give "
        f"--client_column or --partition=iid",
    )
    yield (
        data.trained_before,
        f"--model={settings.model} has learned from these rows without noise. Start from a new "
        f"model, or from one that was trained on public data",
    )
