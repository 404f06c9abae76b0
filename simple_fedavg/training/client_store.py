"""Each client's state by its id: in memory up to a limit, and on disk beyond it.

A state is never overwritten. A round adds a version for each client that it changed, and an old
version is deleted once no round that the run may return to needs it. So a checkpoint writes only
the new versions, and a run can go back to an earlier checkpoint, or to its last good round.
"""

import collections
import copy
import itertools
import json
import threading
import types
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tree

from fed_core.errors import UserError
from simple_fedavg.training.state_file import MAX_STATE_BYTES, StateFile, Version

_Arrays = tuple[np.ndarray, ...]  # A state's leaves, which nothing can change.


class _Replaced(NamedTuple):
    version: Version
    until: int  # The round that replaced it.


class ClientStore(Mapping):
    """Maps the id of each client whose state has changed to that state, in read-only arrays.

    Args:
        first_state: The state of every other client: a nest of numeric arrays.
        max_bytes: How much may wait in memory. Beyond it, the oldest states go to disk.
    """

    def __init__(self, first_state: Any, max_bytes: int) -> None:
        self._first_state = first_state
        self._first = tuple(_frozen(leaf, leaf.dtype) for leaf in tree.flatten(first_state))
        if (size := sum(leaf.nbytes for leaf in self._first)) > MAX_STATE_BYTES:
            raise UserError(
                f"A client's state may take {MAX_STATE_BYTES:,} bytes, not {size:,}. "
                f"Use a smaller model, or a method that keeps no state."
            )
        self._capacity = max_bytes // size
        self._lock = threading.RLock()
        self._file = StateFile(None)
        self._unwritten: collections.OrderedDict[Version, _Arrays] = collections.OrderedDict()
        self._fetched: dict[str, _Arrays] = {}
        # These two are an index of the file and of `_unwritten`, which `rewind` builds anew.
        self._latest: dict[str, Version] = {}
        self._replaced: dict[int | None, list[_Replaced]] = {}  # By a round that needs them.

    def __getitem__(self, id_: Any) -> Any:
        with self._lock:
            if _key(id_) not in self._latest:
                raise KeyError(id_)
            return tree.unflatten_as(self._first_state, self._read(_key(id_)))

    def __iter__(self) -> Iterator[Any]:
        with self._lock:
            return map(json.loads, list(self._latest))

    def __len__(self) -> int:
        return len(self._latest)

    @property
    def layout(self) -> list[str]:
        """The name, type and shape of each array of a state, in the order of its bytes."""
        return [
            f"{'/'.join(map(str, path))} {leaf.dtype.name}{list(leaf.shape)}"
            for path, leaf in tree.flatten_with_path(self._first_state)
        ]

    def open(self, path: Path | None, round_number: int = -1, digest: Any = None) -> None:
        """Opens a file at the given round, and checks it against the digest from `commit`."""
        with self._lock:
            self._file.close()
            self._unwritten.clear()
            self._file = StateFile(path)
            if digest is not None and self._file.digest(round_number) != digest:
                raise self._file.damaged(f"it lacks the clients' states of round {round_number}")
            self.rewind(round_number)

    def after(self, round_number: int) -> Mapping[Any, Any]:
        """Returns the states as they were after a round that is still retained."""
        with self._lock:
            past = copy.copy(self)
            versions = sorted({*self._file.versions(), *self._unwritten})
            past._latest = {v.client: v for v in versions if v.round <= round_number}
            return types.MappingProxyType(past)

    def fetch(self, ids: Iterable[Any]) -> list[Any]:
        """Returns a cohort's states."""
        with self._lock:
            keys = list(map(_key, ids))
            self._fetched = {key: self._read(key) for key in keys}
            return [tree.unflatten_as(self._first_state, self._fetched[key]) for key in keys]

    def put(self, round_number: int, states: Iterable[tuple[Any, Any]]) -> None:
        """Takes the (id, state) pairs of a round that is later than all before it."""
        with self._lock:
            for id_, state in states:
                version, arrays = Version(_key(id_), round_number), self._arrays(state)
                before = self._fetched.pop(version.client, None)
                if before is None or _differ(before, arrays):
                    self._unwritten[version] = arrays
                    self._index(version)
                if len(self._unwritten) > self._capacity:
                    self._write(next(iter(self._unwritten)))

    def retain(self, rounds: Collection[int]) -> None:
        """Deletes the old versions that are not needed to return to any of these rounds."""
        with self._lock:
            for released in self._replaced.keys() - rounds:
                for old in self._replaced.pop(released):
                    if needed := [r for r in rounds if old.version.round <= r < old.until]:
                        self._replaced.setdefault(min(needed), []).append(old)
                    elif self._unwritten.pop(old.version, None) is None:
                        self._file.delete(old.version)

    def commit(self, round_number: int) -> list[int]:
        """Makes the states up to a round survive a crash, and returns their digest."""
        with self._lock:
            for version in [v for v in self._unwritten if v.round <= round_number]:
                self._write(version)
            self._file.commit()
            return self._file.digest(round_number)

    def rewind(self, round_number: int) -> None:
        """Forgets all later rounds, and whatever an interrupt left half done."""
        with self._lock:
            self._latest, self._replaced, self._fetched = {}, {}, {}
            for version in sorted({*self._file.versions(), *self._unwritten}):
                if version.round <= round_number:
                    self._index(version)
                else:
                    self._unwritten.pop(version, None)
                    self._file.delete(version)
            self._file.commit()

    def _index(self, version: Version) -> None:
        if old := self._latest.get(version.client):
            self._replaced.setdefault(None, []).append(_Replaced(old, version.round))
        self._latest[version.client] = version

    def _read(self, key: str) -> _Arrays:
        version = self._latest.get(key)
        if version is None:
            return self._first
        if version in self._unwritten:
            return self._unwritten[version]
        packed = self._file.read(version)
        offsets = itertools.accumulate((leaf.nbytes for leaf in self._first), initial=0)
        return tuple(
            np.frombuffer(packed, like.dtype, like.size, offset).reshape(like.shape)
            for like, offset in zip(self._first, offsets)
        )

    def _write(self, version: Version) -> None:
        self._file.write(version, b"".join(map(_bytes_of, self._unwritten[version])))
        del self._unwritten[version]

    def _arrays(self, state: Any) -> _Arrays:
        leaves = tree.flatten(state)
        found, expected = ([np.shape(leaf) for leaf in side] for side in (leaves, self._first))
        if found != expected:
            raise UserError(f"A client's state has the shapes {expected} here, not {found}.")
        return tuple(_frozen(leaf, like.dtype) for leaf, like in zip(leaves, self._first))


def _frozen(leaf: Any, dtype: np.dtype) -> np.ndarray:
    """Returns a read-only copy of an array. A runtime's read-only result needs no copy.

    Any other array may change later, or be a row of one that holds a whole cohort.
    """
    base = getattr(leaf, "base", None)
    if isinstance(base, memoryview) and base.readonly and leaf.dtype == dtype:
        return leaf
    own = np.array(leaf, dtype, order="C")
    own.flags.writeable = False
    return own


def _differ(first: _Arrays, second: _Arrays) -> bool:
    """Compares bits, and the smallest arrays first, which nearly always settle it."""
    pairs = sorted(zip(first, second), key=lambda pair: pair[0].nbytes)
    return not all(np.array_equal(_bytes_of(a), _bytes_of(b)) for a, b in pairs)


def _bytes_of(array: np.ndarray) -> Any:
    return array.ravel().view(np.uint8)


def _key(id_: Any) -> str:
    plain = id_.item() if isinstance(id_, np.generic) else id_
    if not isinstance(plain, str | int):
        raise UserError(
            f"A client that keeps a state needs a string or an integer id, not {id_!r}."
        )
    return json.dumps(plain)
