"""One run on its own, as `fedlean-train` and `fedlean.train` make it, and what is said of it."""

from collections.abc import Callable
from typing import Any

from experiments.config.settings import Config
from experiments.folders import run_folder
from experiments.runs import runtimes
from experiments.runs.run import Run
from fed_core import epsilon
from fed_core.metrics import METRICS
from fed_core.tables import format_bytes


def train(config: Config, say: Callable[[str], None]) -> Run:
    """Trains what is left to train, on the runtime that `config` names."""
    runtimes.fit_thread_pool(config)
    run = Run(config)
    plan, flags, path = run.plan, run.plan.values(), run.folder.path
    with runtimes.context(plan) as context:
        forms = {"model": "Model {}", "train_clients_per_round": "cohorts of {}"}
        forms |= {"batch_size": "batches of {}", "client_learning_rate": "rate {:g}"}
        chosen = ", ".join(form.format(flags[name]) for name, form in forms.items() if flags[name])
        say(run.data.description)
        say(f"{chosen}, judged by {METRICS[plan.metric].title}. {context.describe()}")
        if run.account:
            say(
                f"Noise multiplier {plan.noise_multiplier:g}, clip {plan.clip_norm:g}: "
                f"{epsilon.statement(run.account.row(plan.total_rounds))}, in the model alone."
            )
        say(f"Run folder: {path}")
        if done := run.folder.summary():
            more = "A larger --total_rounds extends it."
            more = "Its --patience has run out." if done.get("stopped_early") else more
            more = "Its budget is spent." if done.get("budget_spent") else more
            say(f"This run has finished already. {more}")
        summary = run.train()
    say(f"{last_line(summary)}\nReport: {path / run_folder.PAGE}")
    return run


def last_line(summary: dict[str, Any]) -> str:
    """Returns a summary in one line."""
    forms = {
        "test_accuracy": "test accuracy {:.2%}",
        "test_auc": "AUC {:.3f}",
        "test_rmse": "test RMSE {:.4g}",
        "test_mae": "MAE {:.4g}",
        "test_r2": "R² {:.3f}",
        **{
            f"worst_block_{name}": f"worst block's {metric.title} {{:{metric.form}}}"
            for name, metric in METRICS.items()
        },
    }
    if metric := METRICS.get(name := summary.get("metric", "")):
        form = ".2%" if name == "accuracy" else metric.form
        forms.setdefault(f"test_{name}", f"{metric.title} {{:{form}}}")
        forms[f"personal_test_{name}"] = f"personal {metric.title} {{:{form}}}"
    parts = [
        form.format(summary[key]) for key, form in forms.items() if summary.get(key) is not None
    ]
    if "rare_class" in summary:
        parts.append(f"recall of {summary['rare_class']!r} {summary['rare_class_recall']:.1%}")
    up, down = summary["uplink_bytes"], summary["downlink_bytes"]
    if up is not None and down is not None:
        setup = summary.get("setup_bytes") or 0
        each = f"{format_bytes(up)} up, {format_bytes(down)} down"
        each += f", {format_bytes(setup)} of set-up" if setup else ""
        parts.append(f"{format_bytes(up + down + setup)} in all ({each})")
    elif up is not None:
        parts.append(f"{format_bytes(up)} up, and an unknown downlink")
    if "epsilon" in summary:
        parts.append(epsilon.statement(summary))
    when = "Stopped early, after" if summary.get("stopped_early") else "After"
    when = "With the budget spent, after" if summary.get("budget_spent") else when
    when += f" {summary['rounds']} round{'s' * (summary['rounds'] != 1)}"
    if "exported_round" in summary:
        when += f", with the model of round {summary['exported_round']}"
    line = f"{when}: {', '.join(parts)}."
    if summary["at_chance"]:
        return f"{line}\nWarning: {_why_at_chance(summary)}"
    if summary.get("still_improving") and not summary.get("budget_spent"):
        cost = ", at a larger ε" if "epsilon" in summary else ""
        return f"{line} It was still improving: a larger --total_rounds trains on{cost}."
    return line


def _why_at_chance(summary: dict[str, Any]) -> str:
    stuck = "the model is stuck at chance, no better than a constant prediction."
    train, test = summary.get("train_loss"), summary["test_loss"]
    if train is not None and test is not None and test > 3 * train:
        return (
            f"on the test rows {stuck} Its loss is {test:.3g} there and {train:.3g} in training: "
            "look for outliers among the test rows, for a test set unlike the rest, or for "
            "overfitting."
        )
    return (
        f"{stuck} Try another --client_learning_rate or more --total_rounds, and check the label "
        "column."
    )
