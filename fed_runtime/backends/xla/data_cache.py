"""Tracks which clients' rows are on a device, and where.

Rows are known by their content, since arrays may be changed in place between rounds. Reading all
of them takes as long as a round on a GPU. So an array that was seen before is taken to be
unchanged, and that is checked while the device works.
"""

import functools
import weakref
from collections.abc import Callable, Hashable, Sequence

import numpy as np

from fed_runtime.batches import Batched
from fed_xla.records import Layout, Records

_MAX_WRITE_WORDS = 1 << 24  # Bounds the shared memory.


class DataCache:
    """Fills the device's cache from its start, and starts again when it is full.

    Args:
        capacity: Its size, in 32-bit words.
        write: Sends (records, their first word) to the device.
    """

    def __init__(self, capacity: int, write: Callable[[Records, int], object]) -> None:
        self.capacity, self._write = capacity, write
        self._used = 0
        self._offsets: dict[Hashable, dict[Hashable, int]] = {}  # By layout and content.
        # By the id of a client's first array: its last content, or None if that has ever changed.
        self._seen: dict[int, tuple[weakref.ref, Hashable]] = {}

    def place(
        self, layout: Layout, clients: Sequence[Batched]
    ) -> tuple[np.ndarray, Callable[[], bool]]:
        """Returns each client's offset in the cache, and a function that checks for stale data.

        After a check has failed, the next call reads the arrays that it found changed.
        """
        seen, unknown = self._seen, (None, None)
        contents = [seen.get(id(client.leaves[0]), unknown)[1] for client in clients]
        offsets = self._offsets.setdefault(tuple(layout.fields), {})
        found = [offsets.get(content) for content in contents]
        if None in found:
            contents = self._send_missing(layout, clients, contents, offsets)
            found = [offsets[content] for content in contents]

        def check() -> bool:
            changed = [c for c, content in zip(clients, contents) if c.content() != content]
            for client in changed:
                self._remember(client, None)
            return not changed

        return np.array(found, np.int64), check

    def _send_missing(
        self, layout: Layout, clients: Sequence[Batched], contents: list, offsets: dict
    ) -> list[Hashable]:
        def read(client: Batched) -> Hashable:
            content = client.content()
            _, last = self._seen.get(id(client.leaves[0]), (None, content))
            self._remember(client, content if content == last else None)
            return content

        size = lambda client: len(client.leaves[0]) * layout.words
        contents = [old if old in offsets else read(c) for c, old in zip(clients, contents)]
        missing = {content: c for content, c in zip(contents, clients) if content not in offsets}
        if self._used + sum(map(size, missing.values())) > self.capacity:
            for each in self._offsets.values():
                each.clear()
            contents = list(map(read, clients))
            self._used, missing = 0, dict(zip(contents, clients))
        waiting: list[Batched] = []
        first = self._used
        for number, (content, client) in enumerate(missing.items(), 1):
            offsets[content] = self._used
            self._used += size(client)
            waiting.append(client)
            if self._used - first >= _MAX_WRITE_WORDS or number == len(missing):
                leaves = list(zip(*(each.leaves for each in waiting)))
                self._write(Records(layout, (self._used - first) // layout.words, leaves), first)
                waiting, first = [], self._used
        return contents

    def _remember(self, client: Batched, content: Hashable) -> None:
        key = id(client.leaves[0])
        forget = functools.partial(_forget, weakref.ref(self), key)
        self._seen[key] = weakref.ref(client.leaves[0], forget), content


def _forget(cache: weakref.ref, key: int, _: object) -> None:
    if (alive := cache()) is not None:
        alive._seen.pop(key, None)
