"""Turns a comparison's base, variants, grids and seeds into its list of runs."""

import itertools
import math
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from experiments import messages
from experiments.config import fields, objects, plugins, settings
from experiments.config.command_options import ComparisonOptions, Question
from experiments.config.settings import OPTIONS, Config
from experiments.folders import run_folder
from fed_core.errors import UserError

Keywords = Mapping[str, Any]
_Grid = dict[str, dict[str, object]]  # Each option's values, by their texts.

_MAX_RUNS = 10_000
_OWN = fields.declared(ComparisonOptions) | fields.declared(Question)
_SHARED = {*_OWN, "output_dir", "random_seed", "metric", "positive_class"} - {"grid"}
_SHARED |= {"runtime", "devices", "threads", "tf32", "ray_address"}
_HELD_OUT = {"split", "test_fraction", "validation_fraction", "client_column", "label_column"}
_HELD_OUT |= {"label_threshold", "task", "dataset", "data", "test_data", "keep_split"}
_HELD_OUT |= {"group_column"}
_METHODS: dict[str, Keywords] = {
    "fedavg": {},
    "importance sampling": {"expected_clients_per_round": 6},
    "drive": {"compression": "drive"},
    "sampling + shared step": {"expected_clients_per_round": 6, "compression": "shared_step"},
}
_BLOCK_METHODS: dict[str, Keywords] = {  # For data that is known to have labels to make blocks of.
    "5 blocks, fedavg": {"num_blocks": 5},
    "5 blocks, replay": {"num_blocks": 5, "replay": "covariance"},
}


class Entry(NamedTuple):
    """One run of a comparison; `folder` is relative to the comparison's."""

    variant: str
    point: dict[str, str]
    seed: int
    folder: str
    config: Config


class Comparison(NamedTuple):
    """The runs, in the order in which each has most in common with the one before."""

    entries: list[Entry]
    question: Question
    jobs: int | None


def comparison(variants: Mapping[str, Keywords], keywords: Keywords) -> Comparison:
    """Returns the comparison of these variants, or with none that of the main methods.

    `keywords` has the comparison's own options, and the base that each variant adds to. An option
    of the base holds for each variant on which it has an effect.
    """
    base = {name: value for name, value in keywords.items() if value is not None}
    grid, seeds = _grid(base.pop("grid", {})), _seeds(base.pop("seeds", None), base)
    own = fields.taken(_OWN, base)
    base.pop("random_seed", None)
    base = settings.checked(base)
    if not variants and not grid:  # Or blocks would be evaluated more often than the rest.
        base = {"rounds_per_eval": 5} | base
    variants = variants or ({"base": {}} if grid else _usual_variants(base))
    points = {}
    for name, variant in variants.items():
        with messages.about(f"Variant {name!r}"):
            points[name] = _points(base, grid, variant, _MAX_RUNS // len(seeds))
    every = [keywords for own_points in points.values() for _, keywords in own_points]
    if (count := len(seeds) * len(every)) > _MAX_RUNS:
        raise UserError(f"That is {count:,} runs, and the limit is {_MAX_RUNS:,}. Shrink the grid.")
    if len(every) > len(points) or any(settings.recorded(each).validates for each in every):
        # So that all variants share a split.
        for each in every:
            share = each.setdefault("validation_fraction", settings.VALIDATION_FRACTION)
            if len(every) > len(points) and not share:
                raise UserError("--grid chooses on validation data: --validation_fraction is 0.")
    jobs = own.pop("jobs", None)
    return Comparison(_entries(base, variants, points, seeds), Question(**own), jobs)


def _entries(
    base: Keywords, variants: Mapping[str, Keywords], points: Mapping[str, list], seeds: list[int]
) -> list[Entry]:
    inert = {
        (name, place): _inert(keywords, base.keys() - variants[name].keys() - point.keys())
        for name in points
        for place, (point, keywords) in enumerate(points[name])
    }
    everywhere = set.intersection(*inert.values())  # These stay, to be refused.
    entries: dict[str, Entry] = {}
    for seed, (name, place) in itertools.product(seeds, inert):
        point, keywords = points[name][place]
        kept = {
            n: value for n, value in keywords.items() if n not in inert[name, place] - everywhere
        }
        with messages.about(f"Variant {name!r}"):
            config = Config(**kept, random_seed=seed)
        if config.dp != "none" and config.data is not None and len(points[name]) > 1:
            raise UserError(
                f"With --dp={config.dp}, --grid would choose a model by scores of --data that have "
                f"no noise. Tune on public data, and give the values."
            )
        names = [name, *(f"{option}={text}" for option, text in point.items()), f"seed_{seed}"]
        entry = Entry(name, point, seed, "/".join(map(run_folder.safe_name, names)), config)
        if (other := entries.setdefault(entry.folder.casefold(), entry)) is not entry:
            raise UserError(
                f"Runs of {other.variant!r} and {entry.variant!r} would share the folder "
                f"{entry.folder}. Give distinct names, seeds and values."
            )
    return list(entries.values())


def _inert(keywords: Keywords, among: set[str]) -> set[str]:
    """Returns those of the options that have no effect, or that need one which has none."""
    found = settings.recorded(keywords).unmet().keys() & among
    rest = {name: value for name, value in keywords.items() if name not in found}
    return found and found | _inert(rest, among)


def whole_seeds(given: Iterable[object] | None) -> list[int]:
    """Returns the value of --seeds."""
    seeds = _OWN["seeds"].checked(given or ()) or ()
    if not all(seed.isdecimal() for seed in seeds) or len({*map(int, seeds)}) < len(seeds):
        raise UserError(
            f"--seeds takes distinct whole numbers, such as 0,1,2, not {','.join(seeds)}."
        )
    return [OPTIONS["random_seed"].checked(int(seed)) for seed in seeds]


def _seeds(given: Iterable[object] | None, base: Keywords) -> list[int]:
    seeds = whole_seeds(given)
    if seeds and "random_seed" in base:
        raise UserError("Give --seeds or --random_seed, not both.")
    return seeds or ([base["random_seed"]] if "random_seed" in base else [0, 1, 2])


def _usual_variants(base: Keywords) -> dict[str, Keywords]:
    has_labels = not ({"data", "num_blocks"} & base.keys() or base.get("dataset") == "shakespeare")
    has_rounds = base.get("total_rounds", 5) >= 5  # Each block needs one.
    return _METHODS | (_BLOCK_METHODS if has_labels and has_rounds else {})


def _grid(axes: Mapping[str, Iterable[object]]) -> _Grid:
    grid: _Grid = {}
    for name, values in axes.items():
        values = [] if isinstance(values, str) or not isinstance(values, Iterable) else [*values]
        texts = [objects.name_of(v) if callable(v) else str(v) for v in values]
        option = OPTIONS.get(name.partition("=")[0])
        if name in _SHARED:
            raise UserError(f"--{name} is the same for all variants; give it as a base flag.")
        if not (option and texts and all(texts)) or len(set(texts)) < len(texts):
            raise UserError(
                f"--grid needs a flag and its distinct values, as in --grid=batch_size=5,10 or "
                f"--grid=option=beta=0.9,0.99; found {name!r}."
            )
        if name in _HELD_OUT:
            raise UserError(
                f"--grid cannot choose --{name}, as it changes what is scored. Make a variant of "
                f"each value."
            )
        parsed = (option.parsed(v) if isinstance(v, str) else v for v in values)
        grid[name] = dict(zip(texts, parsed))
    return grid


def _points(base: Keywords, grid: _Grid, variant: Keywords, most: int) -> list[tuple[dict, dict]]:
    """Returns each point of a variant's grid as texts, with the keywords of its runs."""
    if not isinstance(variant, Mapping):
        raise UserError(f"it must be a dict of keywords, not {variant!r}.")
    for name in _SHARED & variant.keys():
        raise UserError(f"--{name} is the same for all variants; give it as a base flag.")
    own = settings.checked({name: value for name, value in variant.items() if name != "grid"})
    # A variant's own grid, or its own value of an option, replaces the common grid for that one.
    fixed = {*variant, *(f"option={n}" for n in plugins.option_values(own.get("option") or ()))}
    axes = {n: axis for n, axis in grid.items() if n not in fixed} | _grid(variant.get("grid", {}))
    if math.prod(map(len, axes.values())) > most:
        raise UserError(f"the limit is {_MAX_RUNS:,} runs. Shrink the grid.")
    # The clients' rate varies fastest, as it needs no new compilation.
    order = sorted(axes, key=lambda name: name == "client_learning_rate")
    common = {n: value for n, value in base.items() if n not in variant or n == "option"}
    found = []
    for texts in itertools.product(*(axes[name] for name in order)):
        point = dict(zip(order, texts))
        values = {name: axes[name][text] for name, text in point.items() if name in OPTIONS}
        options = [*(common.get("option") or ()), *(own.get("option") or ())]
        options += [f"{n.partition('=')[2]}={text}" for n, text in point.items() if "=" in n]
        found.append((point, settings.checked(common | own | values | {"option": options or None})))
    return found
