"""Turns the flags of a comparison into its list of runs."""

import itertools
import math
import shlex
from typing import NamedTuple

from absl import flags

from experiments import cli, report
from experiments.config import plugin_options, train_flags
from experiments.folders import run_folder
from fed_core.errors import UserError

_SEEDS = ["0", "1", "2"]
_MAX_RUNS = 10_000
_MAX_JOBS = 4096
_SHARED = (
    "output_dir",
    "random_seed",
    "runtime",
    "devices",
    "threads",
    "jobs",
    "tf32",
    "ray_address",
    "seeds",
    "target",
    "cost",
    "against",
    "variant",
    "metric",
    "positive_class",
)
_HELD_OUT = {"split", "test_fraction", "validation_fraction", "client_column", "label_column"}
_HELD_OUT |= {"label_threshold", "task", "dataset", "data", "test_data", "keep_split"}
_HELD_OUT |= {"group_column"}
_SAMPLED = "--expected_clients_per_round=6"
_METHODS = [
    "fedavg:",
    f"importance sampling: {_SAMPLED}",
    "drive: --compression=drive",
    f"sampling + shared step: {_SAMPLED} --compression=shared_step",
]
_BLOCK_METHODS = [  # For data that is known to have labels to make blocks of.
    "5 blocks, fedavg: --num_blocks=5",
    "5 blocks, replay: --num_blocks=5 --replay=covariance",
]


class Entry(NamedTuple):
    """One run of a comparison; `folder` is relative to the comparison's."""

    variant: str
    point: dict[str, str]
    seed: int
    folder: str
    flags: flags.FlagValues


def define() -> flags.FlagValues:
    """Returns a new set of the flags of `fedlean-compare`."""
    values = flags.FlagValues()
    where = {"flag_values": values, "module_name": __name__}
    text = "'NAME: FLAGS', added to the base flags. Repeat it for each variant."
    flags.DEFINE_multi_string("variant", [], text, **where)
    text = (
        "FLAG=A,B: each variant tries each value, and keeps the best on validation data. Repeat it "
        "for more flags; inside a variant it is that variant's own."
    )
    flags.DEFINE_multi_string("grid", [], text, **where)
    flags.DEFINE_list("seeds", None, "Every variant runs with each. Unset, 0,1,2.", **where)
    text = (
        "How many runs train at a time; it changes no result. Unset, what the cores, memory and "
        "GPUs allow. With --runtime=ray, the cluster gets whole runs, up to so many."
    )
    flags.DEFINE_integer("jobs", None, text, 1, _MAX_JOBS, **where)
    report.define_options(values)
    return train_flags.define(values)


def plan(args: list[str]) -> list[Entry]:
    """Returns the runs, in the order in which each has most in common with the one before."""
    base = _parsed(args)
    seeds, variants = _seeds(base), _variants(base)
    grids = {name: _grid(base, _parsed(own, variant=name)) for name, own in variants.items()}
    sizes = [math.prod(map(len, grid.values())) for grid in grids.values()]
    if (count := len(seeds) * sum(sizes)) > _MAX_RUNS:
        raise UserError(f"That is {count:,} runs, and the limit is {_MAX_RUNS:,}. Shrink the grid.")
    tunes = max(sizes) > 1
    each = (_parsed(args, own, variant=name) for name, own in variants.items())
    stops = any(map(train_flags.validates, each))
    if (tunes or stops) and base.validation_fraction is None:  # So that all variants share a split.
        args = [f"--validation_fraction={train_flags.VALIDATION_FRACTION}", *args]
    if not base.variant and not base.grid:  # Or blocks would be evaluated more often than the rest.
        args = ["--rounds_per_eval=5", *args]
    entries = []
    for seed, (name, own) in itertools.product(seeds, variants.items()):
        for point in _points(grids[name]):
            place = [run_folder.safe_name(f"{flag}={value}") for flag, value in point.items()]
            folder = "/".join([run_folder.safe_name(name), *place, f"seed_{seed}"])
            more = [f"--{flag}={value}" for flag, value in (point | {"random_seed": seed}).items()]
            values = _parsed(args, own, more, variant=name)
            if tunes and not values.validation_fraction:
                raise UserError("--grid chooses on validation data: --validation_fraction is 0.")
            if values.dp != "none" and values.data and len(_points(grids[name])) > 1:
                raise UserError(
                    f"With --dp={values.dp}, --grid would choose a model by scores of --data that "
                    f"have no noise. Tune on public data, and give the values."
                )
            entries.append(Entry(name, point, seed, folder, values))
    taken: dict[str, Entry] = {}
    for entry in entries:
        if (other := taken.setdefault(entry.folder.casefold(), entry)) is not entry:
            raise UserError(
                f"Runs of {other.variant!r} and {entry.variant!r} would share the folder "
                f"{entry.folder}. Give distinct names, seeds and values."
            )
    return entries


def _parsed(*layers: list[str], variant: str | None = None) -> flags.FlagValues:
    """Each layer of arguments overrides those before it, even in a list."""
    values = define()
    with cli.about(variant and f"Variant {variant!r}"):
        for args in layers:
            cli.parse(values, args)
    return values


def _seeds(base: flags.FlagValues) -> list[int]:
    seeds = base.seeds or ([str(base.random_seed)] if base["random_seed"].present else _SEEDS)
    if not all(seed.isdecimal() for seed in seeds):
        raise UserError(f"--seeds takes whole numbers, such as 0,1,2, not {','.join(seeds)}.")
    return list(map(int, seeds))


def _variants(base: flags.FlagValues) -> dict[str, list[str]]:
    labelled = not (base.data or base.dataset == "shakespeare" or base.num_blocks)
    labelled &= base.total_rounds >= 5  # Each block needs a round.
    defaults = ["base:"] if base.grid else _METHODS + _BLOCK_METHODS * labelled
    variants: dict[str, list[str]] = {}
    for text in base.variant or defaults:
        if text[:1] in ("'", '"') and text.endswith(text[0]):  # No shell reads a flagfile's quotes.
            text = text[1:-1]
        name, colon, own = (part.strip() for part in text.partition(":"))
        if not name or not colon or name.startswith("--") or name in variants:
            raise UserError(
                f"--variant needs a name of its own, a colon and its flags, as in "
                f"--variant='drive: --compression=drive'; found {text!r}."
            )
        try:
            variants[name] = shlex.split(own)
        except ValueError as error:
            raise UserError(f"Variant {name!r}: {error}.") from None
    return variants


def _grid(base: flags.FlagValues, own: flags.FlagValues) -> dict[str, list[str]]:
    """A variant's own grid, or its own value of a flag, replaces the common grid for that flag."""
    fixed = {flag for flag in own if own[flag].present}
    fixed |= {f"option={name}" for name in plugin_options.values(own.option or ())}
    common = {flag: values for flag, values in _axes(base).items() if flag not in fixed}
    grid = common | _axes(own)
    for flag in _SHARED:
        if own[flag].present or flag in grid:
            raise UserError(f"--{flag} is the same for all variants; give it as a base flag.")
    if flag := min(grid.keys() & _HELD_OUT, default=""):
        raise UserError(
            f"--grid cannot choose --{flag}, as it changes what is scored. Make a variant of each "
            f"value."
        )
    return grid


def _axes(values: flags.FlagValues) -> dict[str, list[str]]:
    """A flag that has two grids has the values of both."""
    axes: dict[str, list[str]] = {}
    for text in values.grid:
        flag, _, items = text.lstrip("-").partition("=")
        known = flag in values
        if flag == "option":  # Each option is an axis of its own, called option=NAME.
            name, _, items = items.partition("=")
            flag, items = f"option={name}", items.replace(f",{name}=", ",")
        choices = [item.strip() for item in items.split(",")]
        if not known or not all(choices):
            raise UserError(
                f"--grid needs a flag and its values, as in --grid=client_learning_rate=0.1,0.2 "
                f"or --grid=option=beta=0.9,0.99; found {text!r}."
            )
        earlier = axes.get(flag, [])
        axes[flag] = earlier + [choice for choice in choices if choice not in earlier]
    return axes


def _points(grid: dict[str, list[str]]) -> list[dict[str, str]]:
    """The clients' rate varies fastest, as it needs no new compilation."""
    order = sorted(grid, key=lambda flag: flag == "client_learning_rate")
    axes = (grid[flag] for flag in order)
    return [dict(zip(order, values)) for values in itertools.product(*axes)]
