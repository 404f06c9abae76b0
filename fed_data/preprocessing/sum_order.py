"""Into how many shards the clients are split, when the sums that standardize them are added.

That decides the last bit of each mean, which a data set's digest includes. So a machine that is to
get the same digest as another, with other cores, takes that one's count.
"""

import contextlib
import contextvars
import os
from collections.abc import Iterator

_MAX_SHARDS = 128
_chosen: contextvars.ContextVar[int | None] = contextvars.ContextVar("shards", default=None)


def shards() -> int:
    """Returns the count in force: by default, one for each core."""
    return _chosen.get() or min(len(os.sched_getaffinity(0)), _MAX_SHARDS)


@contextlib.contextmanager
def in_shards(count: int) -> Iterator[None]:
    """Puts this count in force for a `with` block."""
    token = _chosen.set(count)
    try:
        yield
    finally:
        _chosen.reset(token)
