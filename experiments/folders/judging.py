"""Chooses a run's main score, and computes the scores of a constant prediction (chance level)."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from experiments.folders import several_outputs
from fed_core.errors import UserError
from fed_core.metrics import BY_CLASS, METRICS, sign

if TYPE_CHECKING:
    import pandas as pd

    from fed_data import FederatedData

_BITS = {"false": "0", "true": "1"}  # The classes of a table's False and True.
_DOMINANT = 0.8  # With this share of the rows in one class, accuracy says little of the others.
_RARE = 0.1  # A table's class is rare below this share of the commonest one's rows.
_CHANCE_MARGIN = 0.02  # A run is at chance if it removes less of a constant prediction's error.
_CLEAR_GAIN = 0.02  # As a share of the error that was left.


def default_metric(data: "FederatedData") -> str:
    """Returns RMSE for regression; AUC where accuracy would miss a rare class; else accuracy."""
    if data.task == "regression":
        return "rmse"
    if data.kind == "text":
        return "accuracy"
    # All the rows count, so that every seed and split of the same data is judged alike.
    counts = class_counts_of_all_rows(data)
    dominated = counts.max() >= _DOMINANT * counts.sum()
    if _why_no_auc(data, by_rows=False) or not (
        dominated or (data.kind == "table" and counts.min() < _RARE * counts.max())
    ):
        return "accuracy"
    return "loss" if _why_no_auc(data) else "auc"


def class_counts_of_all_rows(data: "FederatedData") -> np.ndarray:
    """Returns the size of each class that occurs, in the training and held-out rows together."""
    parts = [*data.clients.values(), data.test, *filter(None, [data.validation])]
    return _class_counts(np.concatenate([y for _, y in parts]))


def default_positive(names: Sequence[str]) -> int:
    """Returns the default positive class: the second of two, in case-insensitive order."""
    if len(names) != 2:
        return 1
    return 0 if names[0] < names[1] and names[0].casefold() > names[1].casefold() else 1


def positive_class(name: str | None, data: "FederatedData") -> int | None:
    """Returns the number of the class that --positive_class names; None for the mean of all."""
    if name is None:
        return default_positive(data.class_names) if data.num_classes == 2 else None
    if data.task != "classification":
        raise UserError(f"--positive_class is not for {data.task}; remove it.")
    spellings = name.casefold(), _BITS.get(name.casefold())
    alike = [each for each in data.class_names if each.casefold() in spellings]
    name = alike[0] if len(alike) == 1 else name
    if name not in data.class_names:
        some = ", ".join(map(repr, data.class_names[:10])) + ", ..." * (data.num_classes > 10)
        raise UserError(f"--positive_class must be one of the classes {some}, not {name!r}.")
    return data.class_names.index(name)


def check_metric(name: str, data: "FederatedData", positive: str | None = None) -> None:
    """Refuses a metric that this data cannot give."""
    if METRICS[name].task not in (None, data.task):
        fitting = [other for other, metric in METRICS.items() if metric.task in (None, data.task)]
        raise UserError(f"--metric={name} is not for {data.task}; use {', '.join(fitting)}.")
    if name in ("auc", "pr_auc") and (reason := _why_no_auc(data)):
        raise UserError(f"--metric={name} {reason}, or use --metric=loss.")
    number = positive_class(positive, data)
    for part, rows in (("test", data.test), ("validation", data.validation)):
        if name in BY_CLASS[1:] and number is not None and rows and number not in rows[1]:
            raise UserError(
                f"--metric={name} is of the class {data.class_names[number]!r}, which no {part} "
                f"row has. Hold out more rows, or use --metric=loss."
            )
    held_out = [] if data.is_lazy else filter(None, [data.test, data.validation])
    if name == "r2" and any(np.ptp(y) == 0 for _, y in held_out):
        raise UserError("--metric=r2 needs held-out targets that vary; use --metric=rmse.")


def block_metric(name: str, data: "FederatedData") -> str:
    """Returns the blocks' metric. Accuracy replaces a per-class one if they share no class."""
    if name not in BY_CLASS:
        return name
    labels = (np.concatenate([y for _, y in block.clients.values()]) for block in data.blocks)
    classes = [set(np.unique(own)) for own in labels]
    disjoint = sum(map(len, classes)) == len(set().union(*classes))
    return "accuracy" if classes and disjoint else name


def chances(data: "FederatedData", positive: str | None = None) -> dict[str, float]:
    """Returns each score's chance level: that of the best constant prediction on the test rows.

    `auc_noise` is two standard errors of a random ranking's AUC (Mann and Whitney). A constant can
    have perfect recall, so recall and precision are those of guessing by the classes' frequencies.
    """
    if data.has_several_outputs:
        pooled = _of_one_output(data, positive) if data.is_multilabel else {}
        return pooled | several_outputs.chances(data, positive_class(positive, data))
    return _of_one_output(data, positive)


def _of_one_output(data: "FederatedData", positive: str | None) -> dict[str, float]:
    labels = data.test[1].astype(np.float64)
    if data.task == "regression":
        spread, scale = float(labels.std()), data.target_scale
        deviation = float(np.abs(labels - np.median(labels)).mean())
        return {"rmse": spread * scale, "mae": deviation * scale, "r2": 0.0, "loss": spread**2}
    counts, size = _class_counts(data.test[1]), labels.size
    shares = counts / size
    found = {"accuracy": float(shares.max()), "loss": float(-(shares * np.log(shares)).sum())}
    if len(counts) > 1:
        errors = np.sqrt((size + 1) / (12.0 * counts * (size - counts)))
        error = errors[0] if len(counts) == 2 else np.linalg.norm(errors) / len(counts)
        found |= {"auc": 0.5, "auc_noise": 2 * float(error)}
        number = positive_class(positive, data)
        share = 1 / len(counts) if number is None else float(np.mean(labels == number))
        found |= dict.fromkeys(BY_CLASS[1:], share)
        found |= {} if number is None else {"f1": 2 * share / (1 + share)}
    return found


def at_chance(manifest: dict[str, Any], summary: dict[str, Any]) -> bool:
    """Returns whether a run's final score is no better than a constant prediction's."""
    name = manifest["score"]
    known, chance = manifest.get("chances", {}), manifest["chance"]
    if name in ("precision", "recall") and "test_f1" in summary:  # A constant may be best in one.
        name, chance = "f1", known["f1"]
    error = abs(known.get(f"{name}_perfect", METRICS[name].perfect) - chance)
    personal = summary.get(f"personal_test_{name}")
    score = summary[f"test_{name}"] if personal is None else personal
    gain = sign(name) * (score - chance)
    return not gain > max(_CHANCE_MARGIN * error, known.get(f"{name}_noise", 0.0))


def still_improving(logged: "pd.DataFrame", name: str) -> bool:
    """Returns whether the last third of the rounds clearly improved the score, and the loss too.

    `logged` is metrics.csv, by round. Validation rows decide, if the run has any.
    """
    part = "validation" if f"validation_{name}" in logged.dropna(axis=1, how="all") else "test"

    def gain(score: str) -> float:
        errors = (logged[f"{part}_{score}"].dropna() - METRICS[score].perfect).abs()
        before = errors[errors.index <= errors.index[-1] * 2 / 3].min()
        return (before - errors.iloc[-1]) / before if before else 0.0

    return bool(gain(name) > _CLEAR_GAIN and gain("loss") > 0)


def rare_class(manifest: dict[str, Any], scores: dict[str, Any]) -> dict[str, Any]:
    """Returns the rarest class of the test rows and its recall, which an AUC does not show."""
    if manifest["score"] != "auc" or "confusion" not in scores:
        return {}
    confusion = np.array(scores["confusion"])
    sizes = confusion.sum(1)
    rarest = min(np.flatnonzero(sizes), key=sizes.__getitem__)
    recall = float(confusion[rarest, rarest] / sizes[rarest])
    return {"rare_class": manifest["classes"][rarest], "rare_class_recall": recall}


def check_target(target: float | None, name: str) -> None:
    """Refuses a target that no model can reach, such as one that was meant as a percentage."""
    if target is not None and 0 < METRICS[name].perfect < target:
        raise UserError(
            f"--target is the {METRICS[name].title}, from 0 to 1, such as 0.9, not {target:g}."
        )


def _class_counts(labels: np.ndarray) -> np.ndarray:
    counts = np.bincount(labels.ravel())
    return counts[counts > 0]


def _why_no_auc(data: "FederatedData", *, by_rows: bool = True) -> str:
    from simple_fedavg.keras_model.metrics import MAX_AUC_CLASSES  # Reports need no TensorFlow.

    if data.num_classes > MAX_AUC_CLASSES:
        return f"takes up to {MAX_AUC_CLASSES} classes, not {data.num_classes:,}. Merge classes"
    for part, rows in (("test", data.test), ("validation", data.validation)):
        if by_rows and rows and np.ptp(rows[1]) == 0:
            return f"needs two classes among the {part} rows, and they have one. Hold out more rows"
    return ""
