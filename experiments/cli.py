"""What the commands share: absl's flags from declared options, `--help`, and one-line errors."""

import gc
import os
import re
import shlex
import sys
import textwrap
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, NoReturn

from absl import flags

from experiments import messages, repeated_flags
from experiments.config.data_messages import FlagsNeeded
from experiments.config.fields import Option
from fed_core import lifetime
from fed_core.errors import UserError

_DEFINE = {
    bool: flags.DEFINE_bool,
    dict: flags.DEFINE_multi_string,
    float: flags.DEFINE_float,
    int: flags.DEFINE_integer,
    list: flags.DEFINE_list,
    str: flags.DEFINE_string,
}


def parse(
    options: Iterable[Option], args: Sequence[str], *, takes_paths: bool = False
) -> tuple[dict[str, Any], list[str]]:
    """Returns the flags that `args` set, by name, and the arguments that are not flags."""
    values, lists = flags.FlagValues(), set()
    for each in options:
        _DEFINE[each.kind](each.name, None, each.help, flag_values=values, module_name=__name__)
        lists |= {each.name} if each.kind is list or each.items else set()
    try:
        rest = values(["fedlean", *repeated_flags.joined(values, lists, args)])[1:]
    except flags.Error as error:
        text = re.sub(r"invalid literal for int\(\).*", "give a whole number.", str(error))
        raise UserError(
            re.sub("could not convert string to float.*", "give a number.", text)
        ) from None
    except UnicodeDecodeError:
        raise UserError("A flagfile must be UTF-8 text, with one flag on each line.") from None
    if rest and not takes_paths:
        raise UserError(f"Unexpected argument {rest[0]!r}. Flags look like --name=value.")
    return {name: values[name].value for name in values if values[name].present}, rest


def exit_if_help(options: Iterable[Option], args: Sequence[str], usage: str | None) -> None:
    """Answers `--help`, with the flags in the order of their declaration."""
    if not {"-h", "-help", "--help", "--helpfull", "--helpshort"}.intersection(args):
        return
    print(usage)
    for each in options:
        shown = "true" if each.default is True else each.default
        default = "" if shown is None or shown is False else f" (default: {shown})"
        print(f"  --{'[no]' * (each.kind is bool)}{each.name}{default}")
        text = f"<{'|'.join(each.choices)}>: {each.help}" if each.choices else each.help
        print(textwrap.fill(text, 96, initial_indent=" " * 6, subsequent_indent=" " * 6))
    print("  --flagfile\n      A file with more flags, one on each line.")
    sys.exit(0)


def run(main: Callable[[list[str]], None]) -> NoReturn:
    """Runs a command's `main` on the command line, and exits."""
    lifetime.outlive_readers()
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")  # At 2, having no GPU is an error.
    os.environ["KERAS_BACKEND"] = "tensorflow"
    gc.set_threshold(50_000)  # Importing and tracing make millions of objects that stay.
    try:
        with messages.logged_to(messages.Console()):
            main(sys.argv[1:])
    except FlagsNeeded as error:
        name = Path(sys.argv[0]).stem.removeprefix("fedlean-")
        command = shlex.join([f"fedlean-{name}", *sys.argv[1:]])
        other = error.other_flags and f"\nOr:\n{command} {error.other_flags}"
        sys.exit(f"Error: {messages.one_line(error)}\nThat is:\n{command} {error.flags}{other}")
    except (UserError, OSError, ImportError) as error:
        sys.exit(f"Error: {messages.one_line(error)}")
    except MemoryError:
        sys.exit("Error: out of memory. Use a smaller cohort, batch, model or data set.")
    except KeyboardInterrupt:
        sys.exit(130)
    finally:
        gc.freeze()  # Collecting them at exit would take over a second.
    sys.exit(0)
