"""What a command, a worker and a notebook share in how they speak: errors, and the log."""

import contextlib
import logging
import sys
from collections.abc import Iterator

from tqdm import tqdm

from fed_core.errors import UserError

_LOGGERS = ("experiments", "fed_data", "fed_runtime", "simple_fedavg")


class Console(logging.Handler):
    """Writes the log above the progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        prefix = "Warning: " if record.levelno >= logging.WARNING else ""
        tqdm.write(prefix + self.format(record), sys.stderr)


@contextlib.contextmanager
def logged_to(handler: logging.Handler) -> Iterator[None]:
    """Sends fedlean's log to this handler alone, for a `with` block."""
    before = {
        log: (log.handlers, log.propagate, log.level) for log in map(logging.getLogger, _LOGGERS)
    }
    for log in before:
        log.handlers, log.propagate = [handler], False
        log.setLevel(logging.INFO)
    try:
        yield
    finally:
        for log, (log.handlers, log.propagate, level) in before.items():
            log.setLevel(level)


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


def say(text: str) -> None:
    """Prints above the progress bar."""
    tqdm.write(text)
    sys.stdout.flush()
