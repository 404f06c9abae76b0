"""The simulated network: how long each client takes, and which clients are late or drop out."""

import dataclasses
import hashlib
import math
import statistics
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from fed_core.checks import check_positive, check_range, check_whole
from fed_core.errors import UserError
from fed_core.measurements import DOWNLINK_BYTES, UPLINK_BYTES
from simple_fedavg.cohorts.cohort import Cohort, id_text

MAX_SPEED_SKEW = 10
_BYTES_PER_MEGABIT = 125_000


class Speeds(NamedTuple):
    """A client's speeds. A megabit is 10⁶ bits. A step whose speed is None takes no time."""

    uplink_mbps: float | None = None
    downlink_mbps: float | None = None
    examples_per_second: float | None = None


class TimedOutput(NamedTuple):
    """A round's output, and its simulated seconds if the network has any speeds."""

    output: Any
    seconds: float | None


@dataclasses.dataclass(frozen=True, kw_only=True)
class Network:
    """Simulates the duration of a `Trainer`'s rounds, and removes late and dropped-out clients.

    A client downloads, trains and uploads, in that order, and a round lasts until the last is done.

    Args:
        uplink_mbps, downlink_mbps, examples_per_second: The median client's `Speeds`.
        speed_skew: The standard deviation of the speeds' logarithm. Each client has one lasting
            factor for its links, and another for its computing.
        client_speeds: Each client's own `Speeds` by id, instead. A None takes the median's value.
        deadline: A client whose upload has not ended after these seconds is absent.
        client_dropout: Each client's chance, in each round, to vanish after its download.
        seed: With a client's id, decides its factors and the rounds in which it drops out.
    """

    uplink_mbps: float | None = None
    downlink_mbps: float | None = None
    examples_per_second: float | None = None
    speed_skew: float = 0.0
    client_speeds: Mapping[Any, Speeds] | None = None
    deadline: float | None = None
    client_dropout: float = 0.0
    seed: int = 0

    def __post_init__(self) -> None:
        _check_speeds(self._median, "")
        check_range("speed_skew", self.speed_skew, 0, MAX_SPEED_SKEW)
        check_range("client_dropout", self.client_dropout, 0, 1)
        check_whole("seed", self.seed, 0)
        if self.deadline is not None:
            check_positive("deadline", self.deadline)
        if not isinstance(self.client_speeds, Mapping | None):
            raise UserError("client_speeds must be a dict from each client's id to its Speeds.")
        for id_, own in (self.client_speeds or {}).items():
            if not isinstance(own, Speeds):
                raise UserError(f"client_speeds has {own!r} for client {id_!r}; give a Speeds.")
            _check_speeds(own, f" of client {id_!r}")
        if self.speed_skew and self.client_speeds:
            raise UserError("Give speed_skew or client_speeds, not both.")
        if (self.deadline or self.speed_skew) and not self.has_clock:
            raise UserError(f"deadline and speed_skew need a speed: {', '.join(Speeds._fields)}.")

    @property
    def needs_ids(self) -> bool:
        """Whether clients differ in speed."""
        return bool(self.speed_skew or self.client_speeds)

    def speeds(self, id_: Any) -> Speeds:
        """Returns a client's speeds."""
        if self.client_speeds:
            if id_ not in self.client_speeds:
                raise UserError(f"client_speeds lacks the client {id_!r}; add its Speeds.")
            pairs = zip(self.client_speeds[id_], self._median)
            return Speeds(*(own or usual for own, usual in pairs))
        normal = statistics.NormalDist().inv_cdf
        link, computing = (
            math.exp(self.speed_skew * normal(self._uniform(part, id_)))
            for part in ("link", "computing")
        )
        scaled = zip(self._median, (link, link, computing))
        return Speeds(*(usual and usual * factor for usual, factor in scaled))

    def seconds(
        self, ids: Sequence[Any], counts: Mapping[str, np.ndarray]
    ) -> tuple[np.ndarray, np.ndarray]:
        """Returns when each client begins and ends its upload, given `client_counts`."""
        speeds = np.array([[s or math.inf for s in self.speeds(i)] for i in ids]).reshape(-1, 3)
        up, down, computing = (speeds * [_BYTES_PER_MEGABIT, _BYTES_PER_MEGABIT, 1]).T
        ready = counts[DOWNLINK_BYTES] / down + counts["examples"] / computing
        return ready, ready + counts[UPLINK_BYTES] / up

    def drops_out(self, number: int, id_: Any, earlier_visits: int = 0) -> bool:
        """Tells whether a client vanishes in this round, after so many visits in the same one."""
        purpose = f"round {number}" + "+" * earlier_visits
        return bool(self.client_dropout) and self._uniform(purpose, id_) < self.client_dropout

    def shuffled(self, number: int, ids: Iterable[Any]) -> list[Any]:
        """Returns clients' ids in the order in which they would start, if they must wait."""
        ids = list(ids)
        return [ids[i] for i in np.random.default_rng([self.seed, number, 1]).permutation(len(ids))]

    def run_round(self, number: int, cohort: Cohort, run: Callable[[Cohort], Any]) -> TimedOutput:
        """Runs a round, and adds each client's `simulated_seconds` to its metrics.

        A payload's length is known only once it is encoded, and may depend on who else takes part.
        So the round is run, and run again without those who were late, until nobody is.

        Args:
            number: The round's.
            cohort: Its clients.
            run: Gives the round's output for a cohort, each time from the same state.
        """
        if self.deadline or self.client_dropout:
            gone = (id_ for id_ in cohort if self.drops_out(number, id_))
            cohort = cohort.with_absent(dict.fromkeys(gone, 0))
        if not self.has_clock:
            return TimedOutput(run(cohort), None)
        ids, deadline = list(cohort), self.deadline or math.inf
        while True:
            output = run(cohort)
            each = client_counts(output.metrics)
            absent = np.array([i in (cohort.absent or ()) for i in ids], bool)
            ready, done = self.seconds(ids, each)
            late = np.flatnonzero((done > deadline) & ~absent)
            if not late.size:
                break
            up = {i: (self.speeds(ids[i]).uplink_mbps or 0) * _BYTES_PER_MEGABIT for i in late}
            sent = {ids[i]: (deadline - ready[i]) * up[i] for i in late if ready[i] < deadline}
            cohort = cohort.with_absent({ids[i]: int(sent.get(ids[i], 0)) for i in late})
        each["simulated_seconds"] = np.where(absent, np.nan, done)
        waits = self.deadline and absent.any()  # It waits, as the client may only be slow.
        return TimedOutput(output, float(deadline if waits else done.max(initial=0)))

    @property
    def _median(self) -> Speeds:
        return Speeds(self.uplink_mbps, self.downlink_mbps, self.examples_per_second)

    @property
    def has_clock(self) -> bool:
        """Whether anything takes time."""
        return any(self._median) or bool(self.client_speeds)

    def _uniform(self, purpose: str, id_: Any) -> float:
        """Returns a uniform draw in (0, 1) that depends only on the seed, purpose and id."""
        key = f"{self.seed}/{purpose}/{id_text(id_)}".encode()
        return (int.from_bytes(hashlib.blake2b(key, digest_size=6).digest()) + 0.5) / 2**48


def _check_speeds(speeds: Speeds, whose: str) -> None:
    for name, speed in speeds._asdict().items():
        if speed is not None:
            check_positive(name + whose, speed)


def client_counts(metrics: Any) -> dict[str, Any]:
    """Returns the clients' part of a round's metrics, which must have their bytes."""
    each = metrics.get("clients", {})
    if not {"examples", UPLINK_BYTES, DOWNLINK_BYTES} <= each.keys():
        raise UserError(
            "A Network's clock needs each client's bytes, and this process does not count them. "
            "Use build_fed_avg, and declare the bytes of an aggregator or distributor of your own."
        )
    return each
