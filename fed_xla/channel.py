"""Messages between the host and its worker: JSON over pipes, and arrays in shared memory.

The two sides take turns, so one region of memory serves both. It has no name, and goes with them.
"""

import json
import mmap
import os
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from fed_xla.records import WORD_BYTES, Records

Header = dict[str, Any]
Section: TypeAlias = np.ndarray | Records  # An array has 32-bit elements.


class Channel:
    """One end of the connection. The arguments are file descriptors: two pipes and the memory."""

    def __init__(self, incoming: int, outgoing: int, memory: int) -> None:
        self._incoming, self._outgoing = os.fdopen(incoming, "rb"), os.fdopen(outgoing, "wb", 0)
        self._memory = os.fdopen(memory, "r+b", 0)
        self._words = np.empty(0, np.uint32)

    def send(self, header: Header, sections: Sequence[Section] = ()) -> None:
        """Sends a message. It overwrites the sections last received."""
        sizes = [int(section.size) for section in sections]
        for section, words in zip(sections, self._sections(sizes)):
            write(section, words)
        line = memoryview(json.dumps([header, sizes]).encode() + b"\n")
        while line:
            line = line[self._outgoing.write(line) :]

    def receive(self) -> tuple[Header, list[np.ndarray]]:
        """Waits for a message, or raises `EOFError` if the other side has ended."""
        line = self._incoming.readline()
        if not line.endswith(b"\n"):
            raise EOFError
        header, sizes = json.loads(line)
        return header, self._sections(sizes)

    def close(self) -> None:
        """Closes this end."""
        for file in (self._outgoing, self._incoming, self._memory):
            file.close()

    def _sections(self, sizes: list[int]) -> list[np.ndarray]:
        if (needed := sum(sizes)) > len(self._words):
            descriptor = self._memory.fileno()
            if os.fstat(descriptor).st_size < needed * WORD_BYTES:
                os.ftruncate(descriptor, 2 * needed * WORD_BYTES)  # Unused pages cost nothing.
            self._words = np.frombuffer(mmap.mmap(descriptor, 0), np.uint32)
        ends = np.cumsum(sizes, dtype=int).tolist()
        return [self._words[end - size : end] for size, end in zip(sizes, ends)]


def write(section: Section, words: np.ndarray) -> None:
    """Copies a section into `words`, which has its size."""
    if isinstance(section, Records):
        section.write(words)
    else:
        words.reshape(section.shape)[...] = section.view(np.uint32)
