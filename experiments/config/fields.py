"""How an option is declared: as a field of a dataclass, with a docstring under it.

The annotation gives its type, the docstring its help, and `option` the rest. The flags, `--help`,
docs/flags.md and the keywords of `fedlean.train` all follow from that.
"""

import ast
import csv
import dataclasses
import functools
import inspect
import io
import itertools
import math
import numbers
import os
import types
import typing
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from fed_core.errors import UserError


class Range(NamedTuple):
    """The values that a number may take."""

    holds: Callable[[float], bool]
    text: str


def between(low: float, high: float, text: str = "") -> Range:
    """Returns the range that includes both ends."""
    return Range(lambda value: low <= value <= high, text or f"from {low:,} to {high:,}")


COUNT, LOCAL_WORK = between(1, 10**9), between(1, 10**5)
POSITIVE = Range(lambda value: 0 < value < math.inf, "above 0")
NOT_NEGATIVE = Range(lambda value: 0 <= value < math.inf, "0 or more")
SHARE = Range(lambda value: 0 < value < 1, "above 0 and below 1")


class Need(NamedTuple):
    """What an option needs of the others, to have any effect.

    Attributes:
        holds: Takes the run's `Settings`.
        text: Completes "--option needs ...".
    """

    holds: Callable[[Any], object]
    text: str


class Coverage(NamedTuple):
    """Under which `--dp` an option is safe. `otherwise` completes "With --dp, --option ..."."""

    units: tuple[str, ...] = ()
    otherwise: str = "is outside the privacy account. Remove it"


# The option acts before the clip, on one unit's data alone, or after the noise.
SAFE = Coverage(("client", "example"))
# What a client of DP-SGD sends is private already, so the server may do anything with it.
AFTER_DP_SGD = Coverage(("example",), "is outside the account. Remove it, or use --dp=example")
_UNSAFE = Coverage()  # So that a new option is refused until someone has thought about it.


def option(
    default: object,
    *rules: Range | Need,
    dp: Coverage = _UNSAFE,
    free: bool = False,
    names: Iterable[str] = (),
    items: bool = False,
) -> Any:
    """Declares an option.

    Args:
        default: Its value when unset. It may change, as a run that has begun keeps the one it had.
        rules: The range of its values, and what it needs of the other options.
        dp: Whether a private run may set it.
        free: Whether it leaves the results unchanged, so that it may change when a run resumes.
        names: The names that it takes beside a user's function.
        items: Whether its text is a list, which Python may give as one.
    """
    declared = {"rules": rules, "dp": SAFE if free else dp, "free": free, "items": items}
    return dataclasses.field(default=default, metadata=declared | {"names": tuple(names)})


@dataclasses.dataclass(frozen=True)
class Option:
    """A declared option. `kind` is bool, int, float, str, list, or dict for NAME=VALUE pairs."""

    name: str
    default: Any
    help: str
    kind: type
    names: tuple[str, ...]
    rules: tuple[Range | Need, ...]
    dp: Coverage
    free: bool
    items: bool
    is_path: bool
    is_plugin: bool  # Whether it takes a function, or on the command line `module:function`.
    takes_objects: bool

    @property
    def needs(self) -> list[Need]:
        """What it needs of the other options."""
        return [rule for rule in self.rules if isinstance(rule, Need)]

    @property
    def choices(self) -> list[str]:
        """All that it takes, if that is a few names."""
        return [*self.names, *["module:function"] * bool(self.names and self.is_plugin)]

    def checked(self, given: object) -> Any:
        """Returns the value as its flag would give it, or refuses it."""
        value = self._converted(given)
        if isinstance(value, str):
            if not value:  # Most likely an unset shell variable.
                raise UserError(f"--{self.name} is empty; give it a value, or remove the flag.")
            if self.names and value not in self.names and not (self.is_plugin and ":" in value):
                self._refuse(one_of(self.choices), value)
        for rule in self.rules:
            if isinstance(rule, Range) and not rule.holds(value):
                self._refuse(rule.text, value)
        return value

    def parsed(self, text: str) -> object:
        """Returns the value that a flag's text stands for."""
        try:
            if self.kind is bool:
                return {"true": True, "1": True, "false": False, "0": False}[text.lower()]
            return (
                split(text)
                if self.kind is list
                else [text]
                if self.kind is dict
                else self.kind(text)
            )
        except (KeyError, ValueError):
            self._refuse(_KINDS[self.kind], text)

    def _converted(self, value: Any) -> Any:
        is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
        if self.kind in (list, dict) or (self.items and not (is_number or isinstance(value, str))):
            return self._as_items(value)
        if self.kind is bool and value in (True, False):
            return bool(value)
        if is_number and (self.kind is float or self.kind is int and float(value).is_integer()):
            return self.kind(value)
        if self.kind is str and isinstance(value, str | os.PathLike | numbers.Integral):
            return os.fspath(value) if isinstance(value, os.PathLike) else str(value)
        if is_number or not self.takes_objects:
            self._refuse(_KINDS[self.kind], value)
        return value

    def _as_items(self, value: Any) -> tuple[str, ...] | str | None:
        if isinstance(value, Mapping):
            text = self._literal if self.kind is dict else str
            value = [f"{name}={text(each)}" for name, each in value.items()]
        elif isinstance(value, str) or not isinstance(value, Iterable):
            value = [value] if self.kind is dict else split(str(value))
        items = tuple(map(str, value))
        return joined(items) if self.kind is str else items or None

    def _literal(self, value: Any) -> str:
        try:
            ast.literal_eval(text := repr(value.item() if hasattr(value, "item") else value))
        except (SyntaxError, ValueError):
            self._refuse("a literal, or else bound to its function by functools.partial", value)
        return text

    def _refuse(self, rule: str, value: object) -> typing.NoReturn:
        shown = repr(value) if isinstance(value, str | numbers.Real) else type(value).__name__
        raise UserError(f"--{self.name} must be {rule}, not {shown}.")


_KINDS = {bool: "true or false", int: "a whole number", float: "a number", str: "text"}


def split(text: str) -> list[str]:
    """Returns the items of a list that has commas between them, and quotes as a CSV file does."""
    return [item.strip() for item in next(csv.reader([text], skipinitialspace=True))]


def joined(items: Iterable[str]) -> str:
    """The inverse of `split`."""
    csv.writer(text := io.StringIO(), lineterminator="").writerow(items)
    return text.getvalue()


def one_of(names: Sequence[str]) -> str:
    """Returns "a, b or c"."""
    return " or ".join(filter(None, [", ".join(names[:-1]), names[-1]]))


def taken(options: Mapping[str, Option], keywords: dict[str, Any]) -> dict[str, Any]:
    """Removes these options from `keywords`, and returns their checked values."""
    return {name: options[name].checked(keywords.pop(name)) for name in options.keys() & keywords}


@functools.cache
def declared(group: type) -> dict[str, Option]:
    """Returns the options that this class itself declares, in their order."""
    [node] = ast.parse(inspect.cleandoc(f"\n{inspect.getsource(group)}")).body
    fields, found = {field.name: field for field in dataclasses.fields(group)}, {}
    for line, below in itertools.pairwise(typing.cast(ast.ClassDef, node).body):
        match line, below:
            case ast.AnnAssign(ast.Name(name)), ast.Expr(ast.Constant(str(text))):
                found[name] = _described(fields[name], " ".join(text.split()))
    return found


def _described(field: dataclasses.Field, text: str) -> Option:
    is_union = typing.get_origin(field.type) in (typing.Union, types.UnionType)
    members = typing.get_args(field.type) if is_union else (field.type,)
    first, *_ = origins = [typing.get_origin(each) or each for each in members]
    names = typing.get_args(members[0]) if first is typing.Literal else field.metadata["names"]
    return Option(
        **{**field.metadata, "names": names},
        name=field.name,
        default=field.default,
        help=text,
        kind={typing.Literal: str, Sequence: list, Mapping: dict}.get(first, first),
        is_path=os.PathLike in origins,
        is_plugin=Callable in origins,
        takes_objects=object in origins or Callable in origins,
    )
