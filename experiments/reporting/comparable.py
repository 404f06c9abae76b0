"""Sorts a study's variants into groups whose scores compare: the same held-out rows and columns."""

import dataclasses
from typing import Any

from experiments.reporting.study import Result, Study, Variant

# What decides the held-out rows and their columns, with the value that an unset flag stands for.
_SOURCE = ("dataset", "data", "test_data", "skip_rows", "label_column", "label_threshold")
_COLUMNS = ("client_column", "group_column", "column_names", "drop_columns", "missing")
_SPLIT = {"split": None, "test_fraction": 0.2, "validation_fraction": 0.0}
_FLAGS: dict[str, Any] = dict.fromkeys([*_SOURCE, *_COLUMNS, "positive_class"]) | _SPLIT
_DEALING = ("partition", "num_clients", "dirichlet_alpha", "labels_per_client", "size_skew")


def groups(study: Study) -> list[Study]:
    """Returns a study for each group. Where there are several, each has a title."""
    members: list[list[Variant]] = []
    for variant in study.variants:
        for group in members:
            if all(_alike(variant, other) for other in group):
                group.append(variant)
                break
        else:
            members.append([variant])
    if len(members) == 1:
        return [study]
    every = [_flags(group[0].runs[0]) for group in members]
    names = [name for name in every[0] if any(own[name] != every[0][name] for own in every)]
    studies = []
    for number, (group, own) in enumerate(zip(members, every), 1):
        shown = ", ".join(f"--{name} {_text(own[name])}" for name in names)
        title = f"Data {number}: {shown or 'rows or columns of its own'}"
        studies.append(dataclasses.replace(study, variants=group, title=title))
    return studies


def _alike(one: Variant, other: Variant) -> bool:
    """Compares the held-out rows' checksums in the seeds that both have, or else the flags."""
    pairs = [(a.manifest, b.manifest) for a in one.runs for b in other.runs if a.seed == b.seed]
    if _flags(one.runs[0])["positive_class"] != _flags(other.runs[0])["positive_class"]:
        return False
    if known := [a["held_out"] == b["held_out"] for a, b in pairs if "held_out" in a.keys() & b]:
        return all(known)
    if _flags(one.runs[0]) == _flags(other.runs[0]):
        return True
    # The same data may have been read from another place.
    no_paths = {"data": None, "test_data": None}
    same_data = [a["digests"]["data"] == b["digests"]["data"] for a, b in pairs]
    return any(same_data) and _flags(one.runs[0]) | no_paths == _flags(other.runs[0]) | no_paths


def _flags(run: Result) -> dict[str, Any]:
    flags = run.manifest["flags"]
    found = {name: unset if flags[name] is None else flags[name] for name, unset in _FLAGS.items()}
    return found | {name: flags[name] if flags["split"] == "clients" else None for name in _DEALING}


def _text(value: Any) -> str:
    if value is None:
        return "unset"
    return ",".join(value) if isinstance(value, list) else str(value)
