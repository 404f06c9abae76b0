"""A process's state on disk.

A checkpoint is `round_N.npz`: a NumPy archive with one array for each tensor of the state, named
by its path, and a JSON header. Nothing in it is pickled, and the archive's checksums reveal damage.

Clients' states lie beside the archives, in one file that they share. They are committed first, and
the header holds their digest, so a checkpoint exists only once all of it does.
"""

import contextlib
import itertools
import json
import logging
import os
import time
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tree

from fed_core import files
from fed_core.checks import check_whole
from fed_core.compat import private
from fed_core.errors import UserError
from fed_core.imports import tff
from simple_fedavg import block_statistics
from simple_fedavg.training import visits
from simple_fedavg.training.client_store import ClientStore

# Version 2 adds clients' states, 3 the best state, 4 a new layout for a replay's memory, and 5 the
# clients at work in an asynchronous run. A checkpoint has the lowest that holds it.
_FORMAT, _REPLAY_FORMAT = 5, 4
_HEADER, _BEST = "fedlean", "best/"
_LEAST_SECONDS = 5.0
_SHARE_OF_TIME = 0.02

_log = logging.getLogger(__name__)


class Checkpoint(NamedTuple):
    """The state after `round` rounds, JSON values saved with it, and any earlier `best` state.

    `at_work` has the visits that an asynchronous run has under way.
    """

    round: int
    state: Any
    notes: dict[str, Any]
    best: Any = None
    at_work: tuple[visits.Visit, ...] = ()


class Checkpoints:
    """A folder that holds the last few checkpoints of one run.

    Args:
        folder: Where they go.
        keep: How many stay.
        seconds: The time between checkpoints; 0 saves every round. By default it is 5 s, or as
            much longer as keeps saving below 2% of the run's time.
    """

    def __init__(
        self, folder: str | os.PathLike, *, keep: int = 3, seconds: float | None = None
    ) -> None:
        self.folder, self._keep, self._seconds = Path(folder), check_whole("keep", keep, 1), seconds
        self.clients_file = self.folder / "clients.sqlite"
        self._schedule(cost=0.0)

    def rounds(self) -> list[int]:
        """Returns the rounds that have a checkpoint, oldest first."""
        numbers = (path.stem.removeprefix("round_") for path in self.folder.glob("round_*.npz"))
        return sorted(int(number) for number in numbers if number.isdecimal())

    def due(self) -> bool:
        """Returns whether it is time for the next checkpoint."""
        return time.monotonic() >= self._next

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        """Keeps other runs out of the folder, and clears what a killed one left half written."""
        with files.locked(self.folder):
            for leftover in self.folder.glob(f"{files.PARTIAL}round_*.npz"):
                leftover.unlink()
            yield

    def save(self, checkpoint: Checkpoint, clients: ClientStore | None = None) -> None:
        """Writes a checkpoint; only then are the oldest removed, and any of later rounds."""
        began = time.monotonic()
        header = {"format": 1, "round": checkpoint.round, "notes": checkpoint.notes}
        if clients is not None:
            digest = clients.commit(checkpoint.round)
            header |= {"format": 2, "clients": {"layout": clients.layout, "digest": digest}}
        state = _plain(checkpoint.state)
        arrays = _arrays(state)
        if checkpoint.best is not None:
            header["format"] = 3
            arrays |= {_BEST + name: a for name, a in _arrays(_plain(checkpoint.best)).items()}
        if _upgrades(state):
            header["format"] = _REPLAY_FORMAT
        if checkpoint.at_work:
            header["at_work"], of_visits = visits.saved(checkpoint.at_work)
            header["format"], arrays = _FORMAT, arrays | of_visits
        self.folder.mkdir(parents=True, exist_ok=True)
        with files.replacing(self._path(checkpoint.round)) as partial:
            np.savez(partial, **{_HEADER: json.dumps(header)}, **arrays)
        rounds = self.rounds()
        kept = [number for number in rounds if number <= checkpoint.round][-self._keep :]
        for number in set(rounds).difference(kept):
            self._path(number).unlink()
        self._schedule(cost=time.monotonic() - began)

    def load(self, like: Any, clients: ClientStore | None = None) -> Checkpoint | None:
        """Returns the newest sound checkpoint, or None if there has never been one.

        Args:
            like: A state of the process, such as `process.initialize()`, for its structure.
            clients: The store that is to hold the clients' saved states, if they keep any.
        """
        damaged: list[Path] = []
        for path in map(self._path, reversed(self.rounds())):
            try:
                with zipfile.ZipFile(path) as archive:
                    arrays = dict(_read(archive, name) for name in archive.namelist())
                header = json.loads(arrays.pop(_HEADER).item())
            except (MemoryError, PermissionError):
                raise
            except Exception:  # Damage surfaces as any of a dozen errors of zipfile and NumPy.
                damaged.append(path)
                continue
            if header["format"] > _FORMAT:
                raise UserError(
                    f"{path} comes from a newer release of fedlean; upgrade to read it."
                )
            kept = {n.removeprefix(_BEST): arrays.pop(n) for n in [*arrays] if n.startswith(_BEST)}
            at_work = visits.restored(header.get("at_work", []), arrays)
            if header["format"] < _REPLAY_FORMAT:
                for prefix, upgrade in _upgrades(_plain(like)):
                    upgrade(arrays, prefix)
                    upgrade(kept, prefix)
            state = _restore(_plain(like), arrays, path)
            best = _restore(_plain(like), kept, path) if kept else None
            _check_client_layout(header, clients, path)
            if clients is not None:
                clients.open(self.clients_file, header["round"], header["clients"]["digest"])
            for bad in damaged:
                _log.warning("%s is damaged; going back to round %d.", bad, header["round"])
                bad.replace(bad.with_suffix(".damaged"))
            return Checkpoint(header["round"], state, header["notes"], best, at_work)
        if damaged:
            raise UserError(
                f"Every checkpoint in {self.folder} is damaged. Remove that folder to start again."
            )
        return None

    def _path(self, round_number: int) -> Path:
        return self.folder / f"round_{round_number:08d}.npz"

    def _schedule(self, cost: float) -> None:
        wait = max(_LEAST_SECONDS, cost / _SHARE_OF_TIME)
        self._next = time.monotonic() + (wait if self._seconds is None else self._seconds)


def _check_client_layout(header: dict[str, Any], clients: ClientStore | None, path: Path) -> None:
    saved = header["clients"]["layout"] if "clients" in header else []
    for there, here in itertools.zip_longest(saved, [] if clients is None else clients.layout):
        if there != here:
            raise UserError(
                f"{path} belongs to another process: its clients keep {there or 'nothing'} where "
                f"these keep {here or 'nothing'}. Build the process as it was, or choose another "
                f"folder."
            )


def _plain(state: Any) -> Any:
    """Replaces TFF's anonymous structures, which `tree` takes for leaves."""

    def convert(value: Any) -> Any:
        is_struct = isinstance(value, tff.structure.Struct)
        return tff.structure.to_odict_or_tuple(value) if is_struct else value

    return tree.map_structure(convert, state)


def _arrays(state: Any) -> dict[str, np.ndarray]:
    arrays = {}
    for path, leaf in tree.flatten_with_path(state):
        array = np.asarray(leaf)
        name = "/".join(["state", *map(str, path)])
        arrays[name] = array.astype(bytes) if array.dtype == object else array
    return arrays


def _upgrades(state: Any) -> list[tuple[str, Callable]]:
    """Finds the parts of a state whose layout changed with format 4.

    Returns the prefix of each one's names, and its function that rewrites older arrays in place.
    """
    is_upgraded = lambda part: hasattr(part, "upgrade_checkpoint")
    outline = private.get_traverse_shallow_structure(lambda part: not is_upgraded(part), state)
    return [
        ("/".join(["state", *map(str, path), ""]), part.upgrade_checkpoint)
        for path, part in tree.flatten_with_path_up_to(outline, state)
        if is_upgraded(part)
    ]


def _read(archive: zipfile.ZipFile, name: str) -> tuple[str, np.ndarray]:
    with archive.open(name) as member:
        array = np.lib.format.read_array(member, allow_pickle=False)
        member.read()  # The checksum is verified only at the member's end.
    return name.removesuffix(".npy"), array


def _restore(like: Any, saved: dict[str, np.ndarray], path: Path) -> Any:
    expected = _arrays(like)
    # Release 0.1.0 kept no statistics for each block, so those start with no block seen.
    new = f"state/client_work/{block_statistics.KEY}/"
    saved = {name: 0 * a for name, a in expected.items() if name.startswith(new)} | saved
    layout = lambda array: None if array is None else (array.shape, array.dtype.kind)
    for name in sorted(expected.keys() | saved.keys()):
        if layout(saved.get(name)) != layout(expected.get(name)):
            there, here = (a[name].shape if name in a else "absent" for a in (saved, expected))
            raise UserError(
                f"{path} belongs to another process: {name} is {there} there and {here} here. "
                f"Build the process as it was, or choose another folder."
            )
    # NumPy saves bfloat16 as raw bytes, of the kind "V".
    typed = lambda array, model: array.view(model.dtype) if array.dtype.kind == "V" else array
    return tree.unflatten_as(like, [typed(saved[name], a)[()] for name, a in expected.items()])
