"""Trains one federated model, and writes a run folder. The same command again resumes it.

Usage: fedlean-train [FLAGS]

With no flags: FedAvg on scikit-learn's digits, dealt to 50 clients.
"""

from typing import NoReturn

from experiments import cli, messages
from experiments.config.settings import OPTIONS, Config

FLAGS = [*OPTIONS.values()]


def main(args: list[str]) -> None:
    """Runs the command with these arguments."""
    cli.exit_if_help(FLAGS, args, __doc__)
    config = Config(**cli.parse(FLAGS, args)[0])

    from experiments.runs import single  # It takes seconds, so the flags are checked first.

    single.train(config, messages.say)


def run() -> NoReturn:
    """The console script."""
    cli.run(main)


if __name__ == "__main__":
    run()
