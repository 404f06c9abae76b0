"""Assigns each row to a client, and to the training, validation or test set."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from fed_core.errors import UserError
from fed_data.options import Options
from fed_data.partitioning import groups, partitions
from fed_data.phrases import counted
from fed_data.raw_examples import Examples
from fed_data.token_ids import TokenIds

TRAIN, VALIDATION, TEST, LEFT_OUT = range(4)
_SPARE = 0.1
_PARTITION_OPTIONS = ("num_clients", "dirichlet_alpha", "labels_per_client", "size_skew")


class Assignment(NamedTuple):
    """Each row's set (`parts`) and client (`owners`: an index into `ids`, or -1 for none)."""

    parts: np.ndarray
    owners: np.ndarray
    ids: list[str]
    partition: str
    notes: list[str]


def assign(
    examples: Examples, strata: np.ndarray, options: Options, seed: int, seen: np.ndarray
) -> Assignment:
    """Splits and partitions the rows.

    `strata` are the labels that a partition may skew by. `seen` marks the rows that the model has
    been trained on already, which are never held out.
    """
    split_rng, rng = (np.random.default_rng([seed % 2**64, stream]) for stream in range(2))
    partition = _partition(examples, strata, options)
    given = np.zeros(len(strata), bool) if examples.is_test is None else examples.is_test
    together = groups.find(examples, options)

    def split(owners: np.ndarray) -> tuple[np.ndarray, list[str]]:
        parts = _split(examples, owners, seen, together, options, split_rng)
        return _separated(examples, parts, together, options)

    if partition == "natural":
        owners, ids = pd.factorize(examples.owners, sort=True)
        parts, notes = split(owners)
        return Assignment(parts, owners, list(ids), partition, notes)

    owners = np.zeros(len(strata), np.int64)
    if options.split == "clients" and options.window:
        raise UserError(
            "Simulated clients share the values of overlapping windows, so `split='clients'` would "
            "train on test values. Remove it, or use the data's own clients."
        )
    if options.split == "clients":
        dealt = ~given
        owners[dealt] = _deal(partition, strata[dealt], options, rng)
        parts, notes = split(owners)
    else:  # Split first, so that every partition is scored on the same rows.
        if examples.owners is not None:
            owners = pd.factorize(examples.owners, sort=True)[0]
        parts, notes = split(owners)
        dealt = parts == TRAIN
        owners[dealt] = _deal(partition, strata[dealt], options, rng)
    like = strata if strata.ndim == 1 else np.zeros(len(strata))
    owners[~dealt] = partitions.alike(like[~dealt], like[dealt], owners[dealt], rng)
    return Assignment(parts, owners, [str(i) for i in range(owners.max() + 1)], partition, notes)


def _partition(examples: Examples, strata: np.ndarray, options: Options) -> str:
    """Returns the partition's name, and refuses the options that it would ignore."""
    default = "dirichlet" if strata.ndim == 1 else "iid"
    name = options.partition or (default if examples.owners is None else "natural")
    if name == "natural" and examples.owners is None:
        raise UserError(
            f"{examples.source} names no clients; give `client_column` or another `partition`."
        )
    if name in ("dirichlet", "labels") and strata.ndim > 1:
        raise UserError(f"`partition={name!r}` needs one label for each row; use natural or iid.")
    own = {"dirichlet": "dirichlet_alpha", "labels": "labels_per_client"}.get(name)
    used = () if name == "natural" else ("num_clients", "size_skew", own)
    unused = [option for option in _PARTITION_OPTIONS if option not in used]
    options.refuse(*unused, because=f"with `partition={name!r}`")
    return name


def _deal(name: str, strata: np.ndarray, options: Options, rng: np.random.Generator) -> np.ndarray:
    count = options.num_clients or min(50, max(2, len(strata) // 20))
    if count > len(strata):
        raise UserError(
            f"{count:,} clients need as many training rows, and there are {len(strata):,}; "
            "lower `num_clients`."
        )
    arguments = (strata, count, rng, options.size_skew or 0.0)
    if name == "dirichlet":
        return partitions.dirichlet(*arguments, options.dirichlet_alpha or 0.5)
    if name == "labels":
        return partitions.by_labels(*arguments, options.labels_per_client or 2)
    return partitions.iid(*arguments)


def _split(
    examples: Examples,
    owners: np.ndarray,
    seen: np.ndarray,
    together: groups.Groups,
    options: Options,
    rng: np.random.Generator,
) -> np.ndarray:
    """Returns each row's set. The fractions are of all rows outside the source's own test set."""
    parts = np.full(len(owners), TRAIN, np.int8)
    test, validation = options.test_fraction or 0.2, options.validation_fraction or 0.0
    if examples.is_test is not None:
        unused = ("test_fraction",) if validation else ("test_fraction", "split")
        options.refuse(*unused, because=f"as {examples.source} has a test set of its own")
        parts[examples.is_test], test = TEST, 0.0
    if test + validation >= 1:
        raise UserError("`test_fraction` and `validation_fraction` must add up to less than 1.")
    is_text = examples.kind == "text" and not isinstance(examples.encoder, TokenIds)
    is_text &= not options.base or examples.y.ndim > 1
    split = options.split or ("ordered" if is_text or options.window else "random")
    units = together.copies if together.named is None else together.named
    chances = None
    if options.domains and split == "random" and together.named is not None:
        chances = groups.chances(examples, int(rng.integers(2**63)))
    if options.domains or split == "clients":  # For privacy, no row's values move another row.
        units = None
    for part, name, fraction in ((TEST, "test", test), (VALIDATION, "validation", validation)):
        if fraction:
            rows = np.flatnonzero(parts == TRAIN)
            share = fraction if part == TEST else fraction / (1 - test)
            if chances is not None:
                chosen = chances[rows] < fraction + (test if part == VALIDATION else 0)
            elif units is not None:
                chosen = _held_out_whole(units[rows], owners[rows], seen[rows], split, share, rng)
            else:
                chosen = _held_out(owners[rows], seen[rows], split, share, rng)
            parts[rows[chosen]] = part
            if part not in parts:
                usual = "ordered" if options.window else "random"
                fix = f"`split={usual!r}`" if split == "clients" else "`split='clients'`"
                raise UserError(
                    f"The {name} set of {examples.source} would be empty, as there are too few "
                    f"rows, groups or clients to spare; raise `{name}_fraction` or use {fix}."
                )
        held = parts == part
        # Rounding may hold out a few rows that were trained on. They go back to training.
        spare = _SPARE if split == "random" and fraction else 0
        if (leaked := held & seen).sum() > spare * held.sum():
            raise UserError(
                f"The model was trained on {leaked.sum():,} of the {held.sum():,} {name} rows, "
                f"and has not seen {np.mean(~seen):.0%} of {examples.source}. Use the `split` and "
                f"`group_column` of its run, with `test_fraction` and `validation_fraction` within "
                f"that share; or give `trained=()`, and expect scores that are too good."
            )
        parts[leaked] = TRAIN
    return parts


def _separated(
    examples: Examples, parts: np.ndarray, together: groups.Groups, options: Options
) -> tuple[np.ndarray, list[str]]:
    """Leaves out the held-out rows whose group the split has parted, and returns notes on groups.

    That is needed where the source, the clients or privacy decide the split. No training row moves.
    """
    notes = []
    what = (f"rows with one {options.group_column}", "copies of a picture or text")
    for units, name in zip(together, what):
        if units is None:
            continue
        parted = parts > pd.Series(parts).groupby(units).transform("min").to_numpy()
        parted, kept = parted & (parts != LEFT_OUT), ""
        for part, held in ((VALIDATION, "validation"), (TEST, "test")):
            if part not in parts or not parted[parts == part].all():
                continue
            if units is together.named:
                raise UserError(
                    f"The {held} set of {examples.source} would be empty, as {name} stay on one "
                    "side of the split. Hold out other rows, or give `group_column='none'`."
                )
            # No error, as the pictures must not decide whether a private run gives a model.
            parted[parts == part] = False
            kept = f", but every {held} row is such a copy, so its score is too good"
        parts = np.where(parted, LEFT_OUT, parts)
        lost = f", which leaves out {counted(parted.sum(), 'held-out row')}" * bool(parted.any())
        notes.append(f"{name[0].upper()}{name[1:]} stay on one side of the split{lost}{kept}.")
    return parts, notes


def _held_out_whole(
    units: np.ndarray,
    owners: np.ndarray,
    seen: np.ndarray,
    split: str,
    share: float,
    rng: np.random.Generator,
) -> np.ndarray:
    """Marks a share of each client's groups. A group counts for the client of its first row."""
    _, firsts, units = np.unique(units, return_index=True, return_inverse=True)
    owners = owners[firsts]
    if len(np.unique(owners)) == len(owners):  # No client could spare a group of its own.
        owners = np.zeros_like(owners)
    return _held_out(owners, np.bincount(units, seen) > 0, split, share, rng)[units]


def _held_out(
    owners: np.ndarray, seen: np.ndarray, split: str, share: float, rng: np.random.Generator
) -> np.ndarray:
    """Marks a share of each client's rows, or of the clients, preferring rows not trained on."""
    _, owners, sizes = np.unique(owners, return_inverse=True, return_counts=True)
    if split == "clients":
        count = min(len(sizes) - 1, max(1, round(share * len(sizes))))
        chosen = np.lexsort((rng.permutation(len(sizes)), np.bincount(owners, seen) > 0))[:count]
        return np.isin(owners, chosen)
    # Rounding the running total gives the right share overall, however small the clients are.
    held = np.diff(np.floor(np.cumsum(sizes) * share + 0.5), prepend=0)
    order = rng.permutation(len(owners)) if split == "random" else np.arange(len(owners))
    if split == "random" and seen.any():
        order = order[np.argsort(~seen[order], kind="stable")]
    order = order[np.argsort(owners[order], kind="stable")]
    result = np.empty(len(owners), bool)
    first_held = np.cumsum(sizes) - np.minimum(held, sizes - 1)
    result[order] = np.arange(len(owners)) >= np.repeat(first_held, sizes)
    return result
