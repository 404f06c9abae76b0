"""Trains one federated model, and writes a run folder. The same command again resumes it.

Usage: fedlean-train [FLAGS]

With no flags: FedAvg on scikit-learn's digits, dealt to 50 clients.
"""

from typing import Any, NoReturn

from absl import flags

from experiments import cli, run_folder, train_flags
from fed_core.tables import format_bytes


def main(args: list[str]) -> None:
    """Runs the command with these arguments."""
    values = train_flags.define(flags.FlagValues())
    cli.exit_if_help(values, args, __doc__)
    cli.parse(values, args)
    settings = train_flags.settings(values)

    from experiments import methods, run  # They take seconds, so the flags are checked first.

    job = run.Run(settings)
    settings, path = job.settings, job.folder.path
    with methods.context(settings) as context:
        print(job.data.description)
        print(
            f"Model {settings.model}, cohorts of {settings.train_clients_per_round}, batches of "
            f"{settings.batch_size}, rate {settings.client_learning_rate:g}. {context.describe()}"
        )
        print(f"Run folder: {path}", flush=True)
        if job.folder.summary():
            print("This run has finished already. A larger --total_rounds extends it.")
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
        "worst_block_accuracy": "worst block {:.2%}",
        "worst_block_rmse": "worst block's RMSE {:.4g}",
    }
    parts = [
        form.format(summary[key]) for key, form in forms.items() if summary.get(key) is not None
    ]
    if summary["uplink_bytes"] is not None:
        parts += [f"{format_bytes(summary[f'{way}link_bytes'])} {way}" for way in ("up", "down")]
    line = f"After {summary['rounds']} rounds: {', '.join(parts)}."
    if summary["at_chance"]:
        line += (
            "\nWarning: the model is stuck at chance, no better than a constant prediction. Try "
            "another --client_learning_rate or more --total_rounds, and check the label column."
        )
    return line


def run() -> NoReturn:
    """The console script."""
    cli.run(main)


if __name__ == "__main__":
    run()
