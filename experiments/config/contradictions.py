"""Refuses flags that would be ignored, or that contradict each other. It needs no data."""

from collections.abc import Sequence
from typing import Any

from absl import flags

from fed_core.errors import UserError

# The codecs that factor each layer's matrix, of which a subspace leaves none.
OF_MATRICES = ("lowrank", "powersgd")
# A run has simulated seconds if it has any of these.
CLOCK_FLAGS = ("uplink_mbps", "downlink_mbps", "examples_per_second", "client_speeds")
ENDLESS_SCHEDULES = {"constant", "inverse_sqrt"}

_OF_THE_SERVER = """
    expected_clients_per_round compression downlink_bits aggregator server_optimizer
    server_learning_rate replay cycle_average algorithm lean downlink downlink_codec subspace
    recent_average server_schedule attack cohort client_dropout local_layers personalize"""
_ONE_OF_TWO = [
    ("cycle_average", "recent_average"),
    ("speed_skew", "client_speeds"),
    ("client_epochs_per_round", "client_steps_per_round"),
]


def refuse(values: flags.FlagValues, of_codecs: Sequence[str], of_plugins: Sequence[str]) -> None:
    """Raises for the first flag that is set and lacks what it needs.

    Args:
        values: The parsed flags.
        of_codecs: The flags that are options of `--compression`.
        of_plugins: The flags whose value may be `module:function`.
    """

    def needs(holds: Any, what: str, *names: str) -> None:
        for name in names:
            if not holds and values[name].value != values[name].default:
                raise UserError(f"--{name} needs {what}.")

    def from_lean(name: str) -> bool:
        return values.lean and not values[name].present

    # The data and the model.
    by_column = values.block_column
    blocks = "two or more blocks: add --num_blocks=2, or --block_column"
    needs(by_column or (values.num_blocks or 1) > 1, blocks, "replay", "cycle_average")
    needs(by_column or values.num_blocks, blocks, "rounds_per_block")
    needs(
        (values.model or "").endswith(".keras"), "--model=FILE.keras", "keep_split", "public_model"
    )
    has_plugin = any(":" in (values[name].value or "") for name in of_plugins)
    needs(has_plugin, "a function of your own, given to a flag as module:function", "option")

    # What travels.
    sampling = ("importance_sampling", "j_max_iter_greedy_alg")
    needs(values.expected_clients_per_round, "--expected_clients_per_round", *sampling)
    has_codec = values.compression != "none" or from_lean("compression")
    options = (*of_codecs, "error_feedback", "measure_error")
    needs(has_codec, "a codec for the uplink: add --compression", *options)
    whole = f"a codec other than {values.compression}, which factors each layer's matrix"
    needs(not (values.subspace and values.compression in OF_MATRICES), whole, "subspace")
    needs(values.downlink == "change" or from_lean("downlink"), "--downlink=change", "last_copy")

    # Privacy and attacks.
    needs(values.dp != "none", "--dp=client or example", "epsilon", "noise_multiplier", "delta")
    needs(values.dp != "none", "--dp=client or example", "public_model")
    needs(values.epsilon or values.noise_multiplier, "--epsilon or --noise_multiplier", "dp")
    needs(values.attack != "none", "--attack", "attackers", "attack_strength")
    needs(values.mixing == "bucketing", "--mixing=bucketing", "bucket_size")

    # The runtime.
    needs(values.runtime == "ray", "--runtime=ray", "ray_address")
    needs(values.runtime == "local", "--runtime=local", "devices")
    needs(values.runtime != "native", "--runtime=local or ray", "threads")
    needs(values.runtime != "native", "--runtime=local or ray, which can use a GPU", "tf32")

    # Training.
    needs(values.client_optimizer == "momentum", "--client_optimizer=momentum", "client_momentum")
    has_momentum = values.server_optimizer == "momentum" or from_lean("server_optimizer")
    needs(has_momentum, "--server_optimizer=momentum", "server_momentum")
    server = "a server, and --baseline has none; remove one of them"
    needs(not values.baseline, server, *_OF_THE_SERVER.split(), *CLOCK_FLAGS)
    ends = {values.client_schedule, values.server_schedule} - ENDLESS_SCHEDULES
    needs(ends, "a schedule that has an end, such as --client_schedule=cosine", "schedule_rounds")
    needs(values.validation_fraction != 0, "a --validation_fraction above 0", "patience", "export")

    # The cohort and the clock.
    has_speed = any(values[name].value for name in CLOCK_FLAGS)
    needs(has_speed, f"a speed: one of --{', --'.join(CLOCK_FLAGS)}", "deadline", "speed_skew")
    if values.cohort == "by_size" and values.client_weighting == "uniform":
        raise UserError(
            "--cohort=by_size draws clients by their weight in the mean, and "
            "--client_weighting=uniform makes those all equal. Remove one of them."
        )

    # Personal models.
    needs(values.personalize == "finetune", "--personalize=finetune", "finetune_epochs")
    needs(values.personalize == "ditto", "--personalize=ditto", "ditto_strength")
    own = values.local_layers not in (None, "0") or values.personalize != "none"
    personal = "personal models: add --local_layers, --personalize or --baseline=local_only"
    needs(own or values.baseline == "local_only", personal, "export_clients")

    for first, second in _ONE_OF_TWO:
        if values[first].value and values[second].value:
            raise UserError(f"Give --{first} or --{second}, not both.")
