"""The scores that `--metric` can name, and whether more or less of a score is better."""

import re
from typing import NamedTuple


class Metric(NamedTuple):
    """A score that `--metric` can name.

    Attributes:
        title: Its name in a sentence.
        task: The task that has it, or None for both.
        perfect: Its best possible value.
        form: The format of its values.
    """

    title: str
    task: str | None
    perfect: float
    form: str


METRICS = {
    "accuracy": Metric("accuracy", "classification", 1.0, ".1%"),
    "auc": Metric("AUC", "classification", 1.0, ".3f"),
    "precision": Metric("precision", "classification", 1.0, ".1%"),
    "recall": Metric("recall", "classification", 1.0, ".1%"),
    "f1": Metric("F1", "classification", 1.0, ".3f"),
    "pr_auc": Metric("PR-AUC", "classification", 1.0, ".3f"),
    "rmse": Metric("RMSE", "regression", 0.0, ".4g"),
    "mae": Metric("MAE", "regression", 0.0, ".4g"),
    "r2": Metric("R²", "regression", 1.0, ".3f"),
    "loss": Metric("loss", None, 0.0, ".4g"),
}
BY_CLASS = ("auc", "precision", "recall", "f1", "pr_auc")  # Each scores a class against the rest.

# Words in the names of Keras's metrics, and their usual abbreviations.
_LOWER_IS_BETTER = re.compile(
    r"\b(loss|errors?|err|r?mse|mae|mape|r?msle|(cross ?)?entropy|bce|cce|nll|perplexity|hinge"
    r"|divergence|kld?|poisson|log ?cosh|huber|false (positive|negative)s?|fp|fn)\b"
)
_HIGHER_IS_BETTER = re.compile(
    r"\b(accuracy|acc|auc|auroc|prc|precision|recall|sensitivity|specificity|r2|f1|fbeta|io ?u"
    r"|dice|similarity|true (positive|negative)s?|tp|tn)\b"
)


def sign(name: str) -> int:
    """Returns 1 if more of this score is better, -1 if less is, and 0 if its name does not tell."""
    words = name.lower().replace("_", " ")
    return -1 if _LOWER_IS_BETTER.search(words) else int(bool(_HIGHER_IS_BETTER.search(words)))


def shortfall(name: str, score: float, reference: float) -> float:
    """Returns by how many points a score is worse than another; for an error, how many percent."""
    if METRICS[name].perfect:
        return 100 * (reference - score)
    return 100 * (score - reference) / (abs(reference) or 1)


def worse_by(name: str, reference: float, points: float) -> float:
    """Returns the score that has this `shortfall`."""
    if METRICS[name].perfect:
        return reference - points / 100
    return reference + points / 100 * (abs(reference) or 1)


def points_text(name: str, points: float) -> str:
    """Returns a `shortfall` with its unit."""
    number = f"{points:.2g}"
    return f"{number} point{'s' * (number != '1')}" if METRICS[name].perfect else f"{number}%"
