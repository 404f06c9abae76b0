"""Joins the items of a list that is given twice, of which absl would keep the second alone."""

from collections.abc import Iterator, Sequence

from absl import flags

from fed_core.errors import UserError

_PARSER, _SERIALIZER = flags.ListParser(), flags.CsvListSerializer(",")


def joined(values: flags.FlagValues, lists: set[str], args: Sequence[str]) -> list[str]:
    """Returns `args` with their flagfiles read, and with each repeated list holding all its items.

    A flagfile is joined apart from the command line, so that either can override the other.
    """
    result: list[str] = []
    so_far: dict[str, str] = {}
    for name, text in _named(args, {*lists, "flagfile"}):
        if name == "flagfile":
            result += joined(values, lists, values.read_flags_from_files([f"--flagfile={text}"]))
        elif name:
            so_far[name] = _both(name, so_far[name], text) if so_far.get(name) and text else text
            result.append(f"--{name}={so_far[name]}")
        else:
            result.append(text)
    return result


def _named(args: Sequence[str], names: set[str]) -> Iterator[tuple[str | None, str]]:
    """Yields the name and value of each of these flags, and (None, argument) for all else."""
    rest = list(args)
    while rest and rest[0] != "--":
        name, equals, text = (arg := rest.pop(0)).lstrip("-").partition("=")
        if arg.startswith("-") and name in names and (equals or rest):
            yield name, text if equals else rest.pop(0)
        else:
            yield None, arg
    yield from ((None, arg) for arg in rest)


def _both(name: str, first: str, second: str) -> str:
    if name == "column_names" and first != second:
        raise UserError("--column_names is given twice. Give it once, with every name in order.")
    try:
        items = _PARSER.parse(first)
        items += [item for item in _PARSER.parse(second) if item not in items]
    except ValueError as error:
        raise UserError(f"--{name}: {error}") from None
    return _SERIALIZER.serialize(items)
