"""Reports all that is ambiguous in a source in one error, with options under which it loads."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from fed_core.errors import UserError
from fed_data.options import Options

_T = TypeVar("_T")
Fix = dict[str, Any]  # Options by name. A list adds to the one that was given.


class AmbiguityError(UserError):
    """The data can be read in several ways. `fix` has the options that choose the likeliest.

    Where another reading is as likely, `otherwise` has the options that differ for it.
    """

    def __init__(self, problem: str, otherwise: Fix | None = None, **fix: Any) -> None:
        super().__init__(problem)
        self.fix, self.otherwise = fix, otherwise or {}


def are_few(rows: np.ndarray) -> bool:
    """Whether the marked rows are so few that they may be mistakes: one, or 1% up to ten."""
    count = np.count_nonzero(rows)
    return 0 < count <= np.clip(len(rows) // 100, 1, 10) and 2 * count < len(rows)


def raise_all(errors: Sequence[AmbiguityError]) -> None:
    """Raises one error that combines these, if there are any."""
    if errors:
        fix: Fix = {}
        for error in errors:
            fix = _merged(fix, error.fix)
        raise AmbiguityError(" ".join(map(str, errors)), **fix)


def read_or_explain(read: Callable[[Options], _T], options: Options) -> _T:
    """Returns `read(options)`, or raises one error that names every ambiguity.

    One ambiguity can hide another: the decimal mark, for example, decides which cells are numbers.
    So the source is read again with each fix until it loads, and the suggested options are known to
    work.
    """
    problems: list[str] = []
    fix: Fix = {}
    otherwise: Fix = {}
    while True:
        changed: Fix = {
            name: [*getattr(options, name), *value] if isinstance(value, list) else value
            for name, value in fix.items()
        }
        try:
            result = read(dataclasses.replace(options, **changed))
        except UserError as error:
            more = _merged(fix, error.fix) if isinstance(error, AmbiguityError) else fix
            if more == fix:
                if not problems:
                    raise UserError(str(error)) from error.__cause__
                raise UserError(" ".join(dict.fromkeys([*problems, str(error)]))) from None
            problems, fix = [*problems, str(error)], more
            otherwise |= error.otherwise if isinstance(error, AmbiguityError) else {}
            continue
        if not problems:
            return result
        message = f"{' '.join(problems)} It loads with {keywords(changed)}"
        raise AmbiguityError(message, otherwise, **changed)


def keywords(fix: Fix) -> str:
    """Returns the options as text for a message, such as `task='regression'`."""
    literals = {name: repr(value).replace("`", r"\x60") for name, value in fix.items()}
    return " ".join(f"`{name}={literal}`" for name, literal in literals.items())


def _merged(first: Fix, second: Fix) -> Fix:
    lists = {
        name: list(dict.fromkeys([*first[name], *value]))
        for name, value in second.items()
        if name in first and isinstance(value, list)
    }
    return second | first | lists
