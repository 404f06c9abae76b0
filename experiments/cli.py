"""What the binaries share: parsing, `--help`, the log, and errors in one line."""

import contextlib
import gc
import logging
import re
import shlex
import sys
import textwrap
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NoReturn

from absl import flags
from tqdm import tqdm

from experiments.config import repeated_flags
from experiments.config.data_flags import FlagsNeeded
from fed_core import lifetime
from fed_core.errors import UserError

_LOGGERS = ("experiments", "fed_data", "fed_runtime", "simple_fedavg")


class _Log(logging.Handler):
    """Writes above the progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        prefix = "Warning: " if record.levelno >= logging.WARNING else ""
        tqdm.write(prefix + record.getMessage(), sys.stderr)


def parse(values: flags.FlagValues, args: Sequence[str], *, paths: bool = False) -> list[str]:
    """Parses `args` into `values`, and returns the other arguments, if `paths` allows any."""
    try:
        rest = values(["fedlean", *repeated_flags.joined(values, args)])[1:]
    except flags.Error as error:
        text = re.sub(r"invalid literal for int\(\).*", "give a whole number.", str(error))
        raise UserError(
            re.sub("could not convert string to float.*", "give a number.", text)
        ) from None
    except UnicodeDecodeError:
        raise UserError("A flagfile must be UTF-8 text, with one flag on each line.") from None
    if rest and not paths:
        raise UserError(f"Unexpected argument {rest[0]!r}. Flags look like --name=value.")
    return rest


def exit_if_help(values: flags.FlagValues, args: Sequence[str], usage: str | None) -> None:
    """Answers `--help`, with the flags in the order of their definition."""
    if not {"-h", "-help", "--help", "--helpfull", "--helpshort"}.intersection(args):
        return
    print(usage)
    for flag in (values[name] for name in values):
        unset = flag.default in (None, []) or flag.default is False
        default = "" if unset else f" (default: {flag.default_as_str.strip(chr(39))})"
        print(f"  --{'[no]' if flag.boolean else ''}{flag.name}{default}")
        text = flag.help.partition(";\n")[0]  # absl adds a line to flags that may be repeated.
        print(textwrap.fill(text, 96, initial_indent=" " * 6, subsequent_indent=" " * 6))
    print("  --flagfile\n      A file with more flags, one on each line.")
    sys.exit(0)


@contextlib.contextmanager
def about(subject: str | None) -> Iterator[None]:
    """Names the subject, if there is one, in an error of the block."""
    try:
        yield
    except UserError as error:
        raise UserError(f"{subject}: {error}" if subject else str(error)) from None


def one_line(error: BaseException) -> str:
    """Returns an error's message."""
    return " ".join(str(error).split())


def set_up_process(log: logging.Handler) -> None:
    """Sends fedlean's log to this handler alone, and makes the garbage collector's passes rare."""
    for logger in map(logging.getLogger, _LOGGERS):
        logger.handlers, logger.propagate = [log], False
        logger.setLevel(logging.INFO)
    gc.set_threshold(50_000)  # Importing and tracing make millions of objects that stay.


def run(main: Callable[[list[str]], None]) -> NoReturn:
    """Runs a binary's `main` on the command line, and exits."""
    lifetime.outlive_readers()
    set_up_process(_Log())
    try:
        main(sys.argv[1:])
    except FlagsNeeded as error:
        name = Path(sys.argv[0]).stem.removeprefix("fedlean-")
        command = shlex.join([f"fedlean-{name}", *sys.argv[1:]])
        other = error.other_flags and f"\nOr:\n{command} {error.other_flags}"
        sys.exit(f"Error: {one_line(error)}\nThat is:\n{command} {error.flags}{other}")
    except (UserError, OSError, ImportError) as error:
        sys.exit(f"Error: {one_line(error)}")
    except MemoryError:
        sys.exit("Error: out of memory. Use a smaller cohort, batch, model or data set.")
    except KeyboardInterrupt:
        sys.exit(130)
    finally:
        gc.freeze()  # Collecting them at exit would take over a second.
    sys.exit(0)
