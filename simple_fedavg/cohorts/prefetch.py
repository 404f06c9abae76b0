"""Loads the next round's cohort while this one trains."""

from collections.abc import Callable
from concurrent import futures
from typing import TypeVar

_T = TypeVar("_T")


def prefetched(cohort: Callable[[int], _T], total_rounds: int) -> Callable[[int], _T]:
    """Wraps a `Trainer`'s `cohort` function, so that the next round's cohort loads in a thread.

    Args:
        cohort: Gives a round's clients. It must depend only on the round number. An error in it is
            raised when that round is requested.
        total_rounds: The last round, after which nothing is loaded.
    """
    pool = futures.ThreadPoolExecutor(1, "fedlean-prefetch")  # It ends when `load` is collected.
    ahead: dict[int, futures.Future[_T]] = {}

    def load(number: int) -> _T:
        current = ahead.pop(number, None) or pool.submit(cohort, number)
        ahead.clear()
        if number < total_rounds:
            ahead[number + 1] = pool.submit(cohort, number + 1)
        return current.result()

    return load
