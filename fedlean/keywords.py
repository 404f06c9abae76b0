"""Speaks of options as Python's keywords, where the commands speak of flags."""

import contextlib
import inspect
import logging
import re
import shlex
import textwrap
from collections.abc import Callable, Iterator
from typing import ParamSpec, TypeVar

from experiments import messages
from experiments.config import fields
from experiments.config.command_options import ComparisonOptions, FrontierOptions, Question
from experiments.config.data_messages import FlagsNeeded
from experiments.config.settings import OPTIONS
from fed_core.errors import UserError

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")
_OF_COMMANDS = FrontierOptions, ComparisonOptions, Question
_EVERY = OPTIONS | {n: each for group in _OF_COMMANDS for n, each in fields.declared(group).items()}
_FLAG = re.compile(r"(?<![\w-])--(\w+)(?:=((?:'[^']*')+|[^\s']*[^\s'.,;:)]))?")


def in_keywords(text: str) -> str:
    """Rewrites the flags in a message: `--lean` as `lean`, and `--dp=client` as `dp='client'`."""
    return _FLAG.sub(_keyword, text)


def _keyword(match: re.Match) -> str:
    name, text = match.groups()
    if name not in _EVERY:
        return f"`{name[2:]}=False`" if name[2:] in _EVERY else f"`{name}`"
    if text is None:
        return f"`{name}=True`" if _EVERY[name].kind is bool else f"`{name}`"
    with contextlib.suppress(ValueError):  # It is a placeholder, such as N.
        text = shlex.split(text)[0] if text.startswith("'") else text
        value = _EVERY[name].parsed(text)
        text = repr(int(value) if isinstance(value, float) and text.isdecimal() else value)
    return f"`{name}={text}`"


class _Wording(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return in_keywords(record.getMessage())


@contextlib.contextmanager
def spoken(progress: bool = False) -> Iterator[Callable[[str], None]]:
    """Words the block's errors and log in keywords. Yields what prints a line, given `progress`."""
    console = messages.Console(logging.INFO if progress else logging.WARNING)
    console.setFormatter(_Wording())
    try:
        with messages.logged_to(console):
            yield lambda text: messages.say(in_keywords(text)) if progress else None
    except UserError as error:
        other = isinstance(error, FlagsNeeded) and error.other_flags
        text = f"{error}, or with {other}" if other else str(error)
        raise UserError(in_keywords(text)) from error.__cause__


def takes(
    keywords: Callable[_Parameters, object],
) -> Callable[[Callable[..., _Result]], Callable[_Parameters, _Result]]:
    """Gives a function the signature of a dataclass of options, and their help in its docstring."""

    def decorate(function: Callable[..., _Result]) -> Callable[_Parameters, _Result]:
        own, theirs = inspect.signature(function), inspect.signature(keywords.__init__)  # type: ignore[misc]
        _, *parameters = theirs.parameters.values()
        function.__signature__ = own.replace(parameters=parameters)  # type: ignore[attr-defined]
        text = inspect.getdoc(function) or ""
        for option in (_EVERY[each.name] for each in parameters if each.name in _EVERY):
            if f"{option.name}:" not in text.split():
                line = f"    {option.name}: {in_keywords(option.help)}"
                text += "\n" + textwrap.fill(line, 100, subsequent_indent=" " * 8)
        function.__doc__ = text
        return function

    return decorate
