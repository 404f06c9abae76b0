"""The values of `--option=NAME=VALUE`, which are the settings of a user's plug-ins."""

import ast
import re
from collections.abc import Iterable
from typing import Any

from fed_core.errors import UserError

_FORM = re.compile(r"((?:\w+\.)?\w+)=(.+)")
_WORDS = {"true": True, "false": False, "none": None}


def split(text: str) -> tuple[str, str]:
    """Returns an option's name, which may be `FLAG.NAME`, and the text of its value."""
    if not (match := _FORM.fullmatch(text.strip())):
        raise UserError(
            f"--option needs a name and a value, as in --option=beta=0.9, not {text!r}."
        )
    return match[1], match[2]


def canonical(texts: Iterable[str]) -> tuple[str, ...]:
    """Returns the last of each name, sorted, so that their order makes no other run."""
    return tuple(f"{name}={value}" for name, value in sorted(dict(map(split, texts)).items()))


def values(texts: Iterable[str]) -> dict[str, Any]:
    """Returns the options by name. A value is a number or a Python literal, or else text."""
    return {name: _value(text) for name, text in map(split, texts)}


def _value(text: str) -> Any:
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    try:
        return ast.literal_eval(text)
    except (SyntaxError, TypeError, ValueError):
        return float(text) if text.lstrip("-") == "inf" else text
