"""Finds the fewest bytes within a point of the best conventional score. The same command resumes.

Usage: fedlean-frontier [FLAGS] [--within=POINTS | --byte_budget=SIZE | --client_byte_budget=SIZE]

With a budget, it finds the best score for that. Each flag of fedlean-train that you give holds.
"""

from typing import NoReturn

from experiments import cli, messages
from experiments.config import fields
from experiments.config.command_options import FrontierOptions
from experiments.config.settings import OPTIONS
from experiments.search import start

FLAGS = [*(fields.declared(FrontierOptions) | OPTIONS).values()]


def main(args: list[str]) -> None:
    """Runs the command with these arguments."""
    cli.exit_if_help(FLAGS, args, __doc__)
    start.search(cli.parse(FLAGS, args)[0], messages.say)


def run() -> NoReturn:
    """The console script."""
    cli.run(main)


if __name__ == "__main__":
    run()
