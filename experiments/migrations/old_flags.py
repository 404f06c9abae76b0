"""Reads the flags that a run folder recorded, after a release has added flags or changed defaults.

run.json has every flag's value in `flags`. `defaulted` names those that the command left unset,
and `derived` those of them that were then filled in from the data. A run from Python has a
`name` among its flags, and None for those that it does not know.
"""

from typing import Any, TypeVar

from experiments.config.settings import OPTIONS, Settings

Manifest = dict[str, Any]
_Given = TypeVar("_Given", bound=Settings)
_FREE = {name for name, option in OPTIONS.items() if option.free}

# The flags of release 0.1.0, with its defaults. This is a record of that release: never change it.
_UNSET_IN_FIRST_RELEASE = """
    data_dir data test_data client_column label_column column_names drop_columns categorical_columns
    missing decimal encoding skip_rows task label_threshold split test_fraction validation_fraction
    partition num_clients dirichlet_alpha labels_per_client size_skew num_blocks block_column blocks
    model rounds_per_eval train_clients_per_round client_epochs_per_round client_steps_per_round
    batch_size client_learning_rate server_learning_rate clip_norm baseline
    expected_clients_per_round bits num_levels density downlink_bits rounds_per_block ray_address
    output_dir checkpoint_seconds"""
_FIRST_RELEASE: dict[str, Any] = dict.fromkeys(_UNSET_IN_FIRST_RELEASE.split()) | {
    "standardize": True,
    "total_rounds": 100,
    "random_seed": 0,
    "client_optimizer": "sgd",
    "client_momentum": 0.9,
    "server_optimizer": "sgd",
    "server_momentum": 0.9,
    "client_weighting": "examples",
    "proximal_strength": 0.0,
    "weight_decay": 0.0,
    "importance_sampling": True,
    "j_max_iter_greedy_alg": 4,
    "compression": "none",
    "entropy_coding": False,
    "measure_error": False,
    "replay": "none",
    "cycle_average": False,
    "runtime": "local",
    "progress": True,
}
# What that release filled in for an unset flag, where it was a constant.
_DERIVED_BY_FIRST_RELEASE = {
    "rounds_per_eval": 10,
    "train_clients_per_round": 32,
    "client_epochs_per_round": 1,
    "batch_size": 10,
    "rounds_per_block": 5,
}
_SCHEDULES = ("client_schedule", "server_schedule")
_BLOCKS = ("num_blocks", "block_column", "blocks")


def upgraded(saved: Manifest) -> Manifest:
    """Returns a run.json with all of today's entries: one that it lacks keeps the old behaviour."""
    flags, score = saved["flags"], saved["score"]
    saved = {"own_loss": False, "data_setup_bytes": 0, "block_score": score} | saved
    if "defaulted" not in saved:  # Release 0.1.0 did not record which flags were given.
        derived = _among(flags, _DERIVED_BY_FIRST_RELEASE)
        saved |= {"defaulted": _among(flags, _FIRST_RELEASE) + derived, "derived": derived}
    if "name" in flags:  # A run from Python has no flags, so it has no old behaviour to keep.
        return saved | {"flags": dict.fromkeys(OPTIONS) | flags}
    before = {name: option.default for name, option in OPTIONS.items()} | _before(flags, score)
    lacking = {name: value for name, value in before.items() if name not in flags}
    return saved | {"flags": flags | lacking, "defaulted": [*saved["defaulted"], *lacking]}


def _before(flags: dict[str, Any], score: str) -> dict[str, Any]:
    """Returns the values that behave as releases without these flags did, where defaults do not."""
    reading = {"alike_clients": "keep", "numeric_ids": "amounts", "legacy_reading": True}
    reading |= {"outliers": "keep", "group_column": "none"}
    keep_split = not flags["model"].endswith(".keras")
    others = {"keep_split": keep_split, "metric": score, "class_weights": "none"}
    return others | (reading if flags["data"] else {})


def _among(flags: dict[str, Any], defaults: dict[str, Any]) -> list[str]:
    return [name for name, value in defaults.items() if flags.get(name, ()) == value]


def resuming(given: _Given, saved: Manifest) -> _Given:
    """Returns the settings for resuming a run: a flag unset then and now keeps its saved value."""
    names = (OPTIONS.keys() & saved["defaulted"]) - given.set_by_user - _FREE - {"dataset"}
    kept = {name: saved["flags"][name] for name in names}
    return given.with_values(kept | {"own_loss": saved["own_loss"]})


def joining(given: _Given, other: Manifest) -> _Given:
    """Gives a new run of a comparison the same defaults as an existing run, `other`.

    Defaults that depend on the data are derived again. The exceptions are `rounds_per_block` if the
    blocks are the same, and `schedule_rounds` if the schedules are.
    """
    values = given.values()
    same_blocks = all(values[name] == other["flags"][name] for name in _BLOCKS)
    afresh = set(other["derived"]) - ({"rounds_per_block"} if same_blocks else set())
    if given.is_pretrained or "base" in other:  # These follow --model, --lean and --baseline.
        afresh |= {"adapter", "client_optimizer", "server_optimizer"}
    if all(values[name] == other["flags"][name] for name in _SCHEDULES):
        afresh.discard("schedule_rounds")
    return resuming(given, other | {"defaulted": set(other["defaulted"]) - afresh})


def command(given: Settings) -> dict[str, Any]:
    """Returns a JSON key for a command's flags, which new flags or defaults do not change."""
    values = given.values()
    names = given.set_by_user - (_FREE - _FIRST_RELEASE.keys())
    return _FIRST_RELEASE | {name: values[name] for name in {"dataset", *names}}
