"""Rewrites the messages of `fed_data`, which name its keywords, so that they name flags."""

import ast
import contextlib
import re
import shlex
from collections.abc import Iterator

from experiments.config import fields
from experiments.config.data_options import DataOptions
from fed_core.errors import UserError

_RENAMED = {  # Where `fed_data` has another name than the flag.
    "load": "--data",
    "source": "--data",
    "test": "--test_data",
    "load_dataset": "--dataset",
    "trained=()": "--nokeep_split",
    "standardize=False": "--nostandardize",
}
_KEYWORD = re.compile(r"`((\w+)(?:=([^`]+))?)`")


class FlagsNeeded(UserError):
    """The data is ambiguous. `flags` has the flags to add to the command so that it loads.

    `other_flags` are those of another reading that is as likely, if there is one.
    """

    def __init__(self, message: str, flags: str = "", other_flags: str = "") -> None:
        super().__init__(message)
        self.flags, self.other_flags = flags, other_flags


def with_flag_names(text: str) -> str:
    """Rewrites a message's keywords as flags, such as --task=regression."""

    def flag(match: re.Match) -> str:
        whole, name, literal = match.groups()
        if whole in _RENAMED or name not in fields.declared(DataOptions):
            return _RENAMED.get(whole, match[0])
        if literal is None:
            return f"--{name}"
        try:
            value = ast.literal_eval(literal)
        except (SyntaxError, ValueError):  # It is the user's own text.
            return match[0]
        text = fields.joined(value) if isinstance(value, list) else str(value)
        return f"--{name}={shlex.quote(text)}"

    return _KEYWORD.sub(flag, text)


@contextlib.contextmanager
def flag_names() -> Iterator[None]:
    """Rewrites the keywords in any error of the block as flags."""
    try:
        yield
    except UserError as error:
        from fed_data import ambiguity

        message = with_flag_names(str(error))
        if isinstance(error, ambiguity.AmbiguityError) and error.fix:
            fixes = error.fix, error.otherwise and error.fix | error.otherwise
            raise FlagsNeeded(
                message, *(with_flag_names(ambiguity.keywords(fix)) for fix in fixes)
            ) from None
        raise UserError(message) from error.__cause__
