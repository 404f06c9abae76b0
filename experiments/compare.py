"""Trains several variants with several seeds, and reports which wins. The same command resumes.

Usage: fedlean-compare [FLAGS] --variant='NAME: FLAGS' ...

The flags of fedlean-train are the base that each variant adds to. With no variants it compares the
main methods.
"""

import shlex
from typing import Any, NoReturn

from experiments import cli, messages
from experiments.comparisons import comparison, plan
from experiments.config import fields
from experiments.config.command_options import ComparisonOptions, Question
from experiments.config.settings import OPTIONS
from fed_core.errors import UserError

FLAGS = [*(fields.declared(ComparisonOptions) | fields.declared(Question) | OPTIONS).values()]


def main(args: list[str]) -> None:
    """Runs the command with these arguments."""
    cli.exit_if_help(FLAGS, args, __doc__)
    comparison.train(planned(args), messages.say)


def planned(args: list[str]) -> plan.Comparison:
    """Returns the comparison that these arguments ask for."""
    base, variants = _keywords(args), {}
    for text in base.pop("variant", ()):
        if text[:1] in ("'", '"') and text.endswith(text[0]):  # No shell reads a flagfile's quotes.
            text = text[1:-1]
        name, colon, own = (part.strip() for part in text.partition(":"))
        if not name or not colon or name.startswith("--") or name in variants:
            raise UserError(
                f"--variant needs a name of its own, a colon and its flags, as in "
                f"--variant='drive: --compression=drive'; found {text!r}."
            )
        try:
            variants[name] = _keywords(shlex.split(own))
        except ValueError as error:
            raise UserError(f"Variant {name!r}: {error}") from None
    return plan.comparison(variants, base)


def _keywords(args: list[str]) -> dict[str, Any]:
    """Returns the flags, with those of `--grid` as a dict. Two grids of one flag are joined."""
    keywords, grid = cli.parse(FLAGS, args)[0], dict[str, list[str]]()
    for text in keywords.pop("grid", ()):
        flag, _, items = text.lstrip("-").partition("=")
        if flag == "option":  # Each option is an axis of its own, called option=NAME.
            name, _, items = items.partition("=")
            flag, items = f"option={name}", items.replace(f",{name}=", ",")
        earlier = grid.setdefault(flag, [])
        earlier += [item for item in map(str.strip, items.split(",")) if item not in earlier]
    return keywords | {"grid": grid}


def run() -> NoReturn:
    """The console script."""
    cli.run(main)


if __name__ == "__main__":
    run()
