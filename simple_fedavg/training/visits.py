"""A client's visit in an asynchronous run, and how a checkpoint holds those that are under way."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from fed_core.errors import UserError

Arrays = tuple[np.ndarray, ...]
_PREFIX = "at_work/"


class Visit(NamedTuple):
    """One download, training and upload. Its times are seconds from the start of a round.

    Attributes:
        round: That in which it began.
        block: The replay's block in that round; 0 without a replay.
        ready: When its upload begins.
        upload: What `SplitRound.apply` takes; empty if it will never arrive.
        state: The leaves of what its client keeps once that has arrived.
    """

    id: Any
    round: int
    block: int
    began: float
    ready: float
    ends: float
    downlink_bytes: int
    uplink_bytes: int
    upload: Arrays = ()
    state: Arrays = ()

    @property
    def is_lost(self) -> bool:
        """Whether its upload will never arrive."""
        return not self.upload

    def later(self, seconds: float) -> "Visit":
        """Returns the same visit, so many seconds later."""
        began, ready, ends = (time + seconds for time in (self.began, self.ready, self.ends))
        return self._replace(began=began, ready=ready, ends=ends)

    def cut_off(self, time: float) -> "Visit":
        """Returns the visit that is lost at this time, with the bytes that it had sent by then."""
        share = (time - self.ready) / (self.ends - self.ready) if time > self.ready else 0
        sent = int(share * self.uplink_bytes)
        return self._replace(ends=time, uplink_bytes=sent, upload=(), state=())


def saved(visits: Sequence[Visit]) -> tuple[list[Any], dict[str, np.ndarray]]:
    """Returns JSON values and arrays for a checkpoint. An array has one leaf of all the visits."""
    header = []
    for id_, *numbers, upload, state in visits:
        if not isinstance(plain := id_.item() if isinstance(id_, np.generic) else id_, str | int):
            raise UserError(f"To save a client at work, its id must be text or whole, not {id_!r}.")
        header.append([[plain, *numbers], len(upload), [leaf.shape for leaf in upload + state]])
    columns = zip(*(visit.upload + visit.state for visit in visits if not visit.is_lost))
    joined = (np.concatenate([leaf.ravel() for leaf in column]) for column in columns)
    return header, {f"{_PREFIX}{index}": array for index, array in enumerate(joined)}


def restored(header: list[Any], arrays: dict[str, np.ndarray]) -> tuple[Visit, ...]:
    """Undoes `saved`, and takes its arrays out of a checkpoint's."""
    rest = {name: arrays.pop(name) for name in list(arrays) if name.startswith(_PREFIX)}

    def take(index: int, shape: list[int]) -> np.ndarray:
        name = f"{_PREFIX}{index}"
        own, rest[name] = np.split(rest[name], [int(np.prod(shape))])
        return own.reshape(shape).copy()

    visits = []
    for fields, count, shapes in header:
        leaves = tuple(take(*pair) for pair in enumerate(shapes))
        visits.append(Visit(*fields)._replace(upload=leaves[:count], state=leaves[count:]))
    return tuple(visits)
