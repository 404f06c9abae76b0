"""FedBuff: Nguyen et al., Federated Learning with Buffered Asynchronous Aggregation, 2022."""

import collections
import dataclasses
import functools
import heapq
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import tree

from fed_core.checks import check_range, check_whole
from fed_core.errors import UserError
from fed_core.measurements import DOWNLINK_BYTES, UPLINK_BYTES
from simple_fedavg.cohorts.cohort import Cohort, Population
from simple_fedavg.cohorts.network import Network, TimedOutput, client_counts
from simple_fedavg.process import CohortProcess
from simple_fedavg.rounds import State
from simple_fedavg.training.client_store import ClientStore
from simple_fedavg.training.visits import Visit

_MOST_LOST = 20  # For each place in the buffer. Past it, a round steps by the uploads that it has.
# What the metrics say of a client whose upload never came.
_OF_LOST = {"examples": 0, "loss": math.nan, "valid": False, "probability": 0}


@dataclasses.dataclass(frozen=True)
class Buffer:
    """Makes a `Trainer`'s rounds asynchronous. A round ends when `size` uploads have come.

    As many clients as a cohort has are at work at any time. When one is done, an idle one starts
    from the current model: first those of the round's cohort, then the rest of any population that
    a `CohortSampler` drew it from, and last those that were just at work. The server steps by the
    weighted mean of the buffer's updates, each times (1 + staleness)^-exponent. An update's
    staleness is the number of steps that the server took while its client was at work.

    Under a replay a buffer must hold one block's updates, so the clients that are at work when
    their block ends are lost, as are those that drop out or pass the network's `deadline`.
    """

    size: int
    staleness_exponent: float = 0.5

    def __post_init__(self) -> None:
        check_whole("size", self.size, 1)
        check_range("staleness_exponent", self.staleness_exponent, 0, 10)


class Events(NamedTuple):
    """The visits of one round, and its seconds. The times of `at_work` count from its end."""

    started: list[Visit]
    ended: list[Visit]
    at_work: tuple[Visit, ...]
    seconds: float


class BufferedRound:
    """One round, from the last step of the server to the next.

    A visit's length is known only once its upload is coded. So the round is played with the visits
    that are known, all the clients that start in it and are not yet known train together, and it is
    played again. Usually the second play is the last.
    """

    def __init__(
        self,
        buffer: Buffer,
        process: CohortProcess,
        network: Network,
        store: ClientStore | None,
        number: int,
        state: State,
        cohort: Cohort,
    ) -> None:
        if not cohort.is_plain:
            raise UserError(
                "A buffer takes plain cohorts: no probabilities, absences or attackers."
            )
        self._buffer, self._split, self._network = buffer, process.split_round, network
        self._store, self._number, self._state, self._cohort = store, number, state, cohort
        self._population = cohort.population or Population(list(cohort), cohort.get)
        self._block = process.replayed_block(state)
        self._known: dict[tuple[Any, int], Visit] = {}  # By id, and its starts before in the round.
        self._next_parts: Mapping[str, Any] = {}

    def run(self, at_work: Sequence[Visit]) -> tuple[TimedOutput, Events]:
        """Returns the round's output and what happened, given the visits that are under way."""
        at_work = [each if each.block == self._block else each.cut_off(0) for each in at_work]
        while True:
            events, unknown = self._play(at_work)
            if not unknown:
                break
            self._train(unknown)
        events.ended.sort(key=lambda visit: visit.is_lost)
        return TimedOutput(self._step(events), events.seconds), events

    @functools.cached_property
    def _others(self) -> dict[Any, None]:
        """The population's clients outside the cohort, shuffled."""
        ids = (id_ for id_ in self._population.ids if id_ not in self._cohort)
        return dict.fromkeys(self._network.shuffled(self._number, ids))

    def _idle(self, busy: set[Any], ended: list[Visit]) -> Iterator[Any]:
        """Yields the clients in the order in which they start. `ended` grows meanwhile."""
        drawn = self._network.shuffled(self._number, self._cohort)
        yield from (id_ for id_ in drawn if id_ not in busy)
        yield from (id_ for id_ in self._others if id_ not in busy)
        yield from (each.id for each in ended if each.id in self._cohort or each.id in self._others)

    def _play(self, at_work: Sequence[Visit]) -> tuple[Events, dict[tuple[Any, int], Visit | None]]:
        """Returns the events, and each start that is not known, with its client's last visit."""
        order, busy = itertools.count(), {visit.id for visit in at_work}
        pending = sorted((visit.ends, next(order), visit) for visit in at_work)
        starts: collections.Counter = collections.Counter()
        started, ended, latest = list[Visit](), list[Visit](), dict[Any, Visit]()
        unknown, now, arrived = {}, 0.0, 0
        idle, places = self._idle(set(busy), ended), len(self._cohort)
        most_ended = _MOST_LOST * self._buffer.size + len(at_work) + places
        while arrived < self._buffer.size and len(ended) < most_ended:
            # Uploads that come at the same moment are taken before anyone starts.
            while len(busy) < places and not (pending and pending[0][0] <= now):
                busy.add(id_ := next(idle))
                if known := self._known.get((id_, starts[id_])):
                    started.append(visit := known.later(now))
                    heapq.heappush(pending, (visit.ends, next(order), visit))
                else:
                    unknown[id_, starts[id_]] = latest.get(id_)
                starts[id_] += 1
            if not pending:
                break
            now, _, visit = heapq.heappop(pending)
            busy.remove(visit.id)
            ended.append(visit)
            if not visit.is_lost:
                arrived, latest[visit.id] = arrived + 1, visit
        left = tuple(visit.later(-now) for *_, visit in sorted(pending))
        return Events(started, ended, left, now), unknown

    def _train(self, starts: Mapping[tuple[Any, int], Visit | None]) -> None:
        """Runs the visits of clients that start from this round's model."""
        network, ids = self._network, [id_ for id_, _ in starts]
        gone = [network.drops_out(self._number, *start) for start in starts]
        data: list[Any] = [[] if lost else self._batches(*each) for each, lost in zip(starts, gone)]
        kept = []
        if self._store is not None:
            pairs = zip(self._store.fetch(ids), starts.values())
            kept = [[tree.unflatten_as(old, last.state) if last else old for old, last in pairs]]
        done = self._split.dispatch(self._state, data, *kept)
        self._next_parts, each = done.next_parts, client_counts(done.metrics)
        ready, ends = network.seconds(ids, each)
        for i, start in enumerate(starts):
            sizes = int(each[DOWNLINK_BYTES][i]), int(each[UPLINK_BYTES][i])
            times = 0.0, float(ready[i]), float(ends[i])
            # The results may be rows of the whole group's arrays, which would stay in memory.
            upload = tuple(map(np.array, done.uploads[i]))
            state = tuple(map(np.array, tree.flatten(done.client_states[i]))) if kept else ()
            visit = Visit(start[0], self._number, self._block, *times, *sizes, upload, state)
            limit = min(visit.ready if gone[i] else math.inf, network.deadline or math.inf)
            self._known[start] = visit.cut_off(limit) if gone[i] or visit.ends > limit else visit

    def _batches(self, id_: Any, earlier_visits: int) -> Any:
        """Those of a later visit are asked for anew, so that they may be shuffled afresh."""
        is_drawn = id_ in self._cohort and not earlier_visits
        return self._cohort[id_] if is_drawn else self._population.data(id_)

    def _step(self, events: Events) -> Any:
        """Returns the server's output. A download counts in the round in which it starts."""
        arrived = [visit for visit in events.ended if not visit.is_lost]
        lost = events.ended[len(arrived) :]
        staleness = np.int64([self._number - visit.round for visit in events.ended])
        factors = (1.0 + staleness[: len(arrived)]) ** -self._buffer.staleness_exponent
        downloads = np.int64([visit.downlink_bytes for visit in events.ended])
        more = {
            UPLINK_BYTES: sum(visit.uplink_bytes for visit in lost),
            DOWNLINK_BYTES: sum(visit.downlink_bytes for visit in events.started)
            - downloads[: len(arrived)].sum(),
        }
        totals = self._state.client_work["totals"]
        totals = collections.OrderedDict((name, totals[name] + more[name]) for name in totals)
        work = collections.OrderedDict(self._state.client_work, totals=totals)
        output = self._split.apply(
            self._state._replace(client_work=work, **self._next_parts),
            [visit.upload for visit in arrived],
            list(np.float32(factors)),
            list(downloads[: len(arrived)]),
        )
        metrics, each = output.metrics, output.metrics["clients"]
        metrics.update({name: metrics[name] + more[name] for name in more})
        metrics["clients_absent"] = len(lost)
        metrics["staleness"] = staleness[: len(arrived)].mean() if arrived else math.nan
        for name, value in _OF_LOST.items():
            each[name] = np.append(each[name], np.full(len(lost), value, each[name].dtype))
        absent = np.bool_([visit.is_lost for visit in events.ended])
        seconds = np.where(absent, math.nan, [each.ends - each.began for each in events.ended])
        uplink = np.int64([visit.uplink_bytes for visit in events.ended])
        each.update({UPLINK_BYTES: uplink, DOWNLINK_BYTES: downloads})
        each.update(absent=absent, staleness=staleness, simulated_seconds=seconds)
        if self._store is not None:
            self._store.put(self._number, {visit.id: visit.state for visit in arrived}.items())
        return output
