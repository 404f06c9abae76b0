"""Trains one federated model, and writes a run folder. The same command again resumes it.

Usage: fedlean-train [FLAGS]

With no flags: FedAvg on scikit-learn's digits, dealt to 50 clients.
"""

from typing import Any, NoReturn

from absl import flags

from experiments import cli
from experiments.config import train_flags
from experiments.folders import run_folder
from fed_core import epsilon
from fed_core.metrics import METRICS
from fed_core.tables import format_bytes


def main(args: list[str]) -> None:
    """Runs the command with these arguments."""
    values = train_flags.define(flags.FlagValues())
    cli.exit_if_help(values, args, __doc__)
    cli.parse(values, args)
    settings = train_flags.settings(values)

    from experiments.runs import (
        methods,  # They take seconds, so the flags are checked first.
        run,
        thread_pool,
    )

    thread_pool.fit(settings)
    job = run.Run(settings)
    settings, path = job.settings, job.folder.path
    with methods.context(settings) as context:
        print(job.data.description)
        print(
            f"Model {settings.model}, cohorts of {settings.train_clients_per_round}, batches of "
            f"{settings.batch_size}, rate {settings.client_learning_rate:g}, judged by "
            f"{METRICS[str(settings.metric)].title}. {context.describe()}"
        )
        if job.account:
            print(
                f"Noise multiplier {settings.noise_multiplier:g}, clip {settings.clip_norm:g}: "
                f"{epsilon.statement(job.account.row(settings.total_rounds))}, in the model alone."
            )
        print(f"Run folder: {path}", flush=True)
        if done := job.folder.summary():
            more = "A larger --total_rounds extends it."
            more = "Its --patience has run out." if done.get("stopped_early") else more
            print(f"This run has finished already. {more}")
        summary = job.train()
    print(f"{outcome(summary)}\nReport: {path / run_folder.PAGE}")


def outcome(summary: dict[str, Any]) -> str:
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
    when += f" {summary['rounds']} rounds"
    if "exported_round" in summary:
        when += f", with the model of round {summary['exported_round']}"
    line = f"{when}: {', '.join(parts)}."
    if summary["at_chance"]:
        return f"{line}\nWarning: {_why_at_chance(summary)}"
    if summary.get("still_improving"):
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


def run() -> NoReturn:
    """The console script."""
    cli.run(main)


if __name__ == "__main__":
    run()
