"""Atomic file writes, locks, and the folder of caches."""

import contextlib
import fcntl
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

from fed_core.errors import UserError

PARTIAL = ".partial."  # Starts the name of a file that is being written, or was when a run died.
# NFS shares a lock with other hosts only for a regular file that is open for writing. The file is
# never removed, as two runs could then each lock a file of this name.
LOCK = ".lock"


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a path to write to, which becomes `path` once the block has ended without error."""
    partial = path.with_name(PARTIAL + path.name)
    try:
        yield partial
        _sync(partial)
        partial.replace(path)
        _sync(path.parent)
    finally:
        partial.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    """Atomically replaces a file with this text."""
    with replacing(path) as partial:
        partial.write_text(text, encoding="utf-8", errors="backslashreplace")


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Creates `folder` and locks it against other runs, until the block or the process ends."""
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / LOCK).open("a") as file:
        if not _try_lock(file):
            raise UserError(
                f"Another run is using {folder}. Wait for it, or choose another folder."
            )
        yield


def wait_until_unlocked(folder: Path, seconds: float) -> None:
    """Returns once no run has locked `folder`, or after `seconds`."""
    deadline = time.monotonic() + seconds
    with contextlib.suppress(FileNotFoundError), (folder / LOCK).open("r+") as file:
        while not _try_lock(file) and time.monotonic() < deadline:
            time.sleep(1)


@contextlib.contextmanager
def in_turn(lock: Path) -> Iterator[None]:
    """Waits until no other process is in a block with this lock file."""
    with lock.open("w") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield


def cache_folder(given: str | os.PathLike | None) -> Path:
    """Returns the given folder, or else the user's for what fedlean can make again."""
    usual = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "fedlean")
    return Path(given or usual).expanduser().absolute()


def _try_lock(file: TextIO) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError as error:
        raise UserError(
            f"Cannot lock {file.name}: {error.strerror}. Choose a folder on a file system that has "
            "locks."
        ) from None
    return True


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
