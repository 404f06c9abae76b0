"""The settings that a search tries. An axis is a ladder of values; a point has a rung on each."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple

from experiments.config import method_options, settings
from experiments.runs.run import Run
from experiments.search.request import OF_OUR_METHODS, Keywords

# The reference is conventional too. It is tuned for its score alone, and has no budget.
Family = Literal["reference", "conventional", "lean"]
Point = dict[str, int]

_CONVENTIONAL = {"compression": "uniform", "num_levels": 256, "downlink_bits": 8}
_MOST_ROUNDS, _LEAST_ROUNDS = 400, 10
_LONGER = 2  # Than the reference. If that is still improving, nothing else matches it as soon.
_NARROWEST = 200
_RANKS = 2, 4, 6, 8, 12, 16, 24, 32
_MOST_COPIES = 8  # In a larger cohort, coding against each client's last copy takes too long.
# From coarse to fine: the bits of a subspace's dimension, or the tolerance for all the weights.
_DOWNLINKS = [(1.8, 0.4), (2.3, 0.3), (2.8, 0.2), (3.3, 0.12), (3.8, 0.06), (4.4, 0.025), (5, 0.01)]
_BY_PROMISE = [
    "subspace",
    "adapter_rank",
    "downlink",
    "train_clients_per_round",
    "client_epochs_per_round",
    "noise",
    "cohort",
    "client_learning_rate",
    "server_learning_rate",
    "server_momentum",
    "uploading",
    "codec",
]
_UPLINK_FLAGS = ("compression", "bits", "tolerance")
_DOWNLINK_FLAGS = ("downlink", "downlink_bits", "downlink_tolerance", "downlink_codec")


class Axis(NamedTuple):
    """A ladder of values.

    Attributes:
        values: In their order.
        usual: The one that a search starts from.
        thrifty: 1 if higher rungs tend to save bytes, and -1 if lower ones do.
        fixed_by: The options, besides that of its name, with which a user fixes it.
    """

    values: Sequence[Any]
    usual: Any
    thrifty: int
    fixed_by: tuple[str, ...] = ()


class Space:
    """The axes that a user's keywords leave free, around the defaults of their `run`."""

    def __init__(self, fixed: Keywords, run: Run, num_weights: int) -> None:
        self._fixed, self._plan, self._clients = fixed, run.plan, len(run.data.clients)
        self._blocks, self._num_weights = len(run.data.blocks), num_weights
        self._tuning = run.model.tuning
        self._common, self._ours = self._free(self._of_both()), self._free(self._of_ours())

    @property
    def first_round(self) -> int:
        """The first round at which a run may end: all its blocks have trained, at the full rate."""
        return max(self._blocks * self._plan.rounds_per_block, self._plan.warmup_rounds + 1)

    def axes(self, family: Family) -> dict[str, Axis]:
        """Returns the axes of a family."""
        axes = self._common | (self._ours if family == "lean" else {})
        return {name: axes[name] for name in _BY_PROMISE if name in axes}

    def starts(self, family: Family, best: Point) -> list[Point]:
        """Returns a family's first points, which borrow from the `best` of the family before."""
        cohort, epochs = "train_clients_per_round", "client_epochs_per_round"
        rate, size = self._plan.client_learning_rate, self._num_weights
        changes: dict[str, list[Keywords]] = {
            "reference": [
                {},
                {cohort: 8, epochs: 4},
                {cohort: 16, "client_learning_rate": 2 * rate},
            ],
            "conventional": [
                {cohort: 8, epochs: 2},
                {cohort: 4, epochs: 4, "server_momentum": 0.4},
                {cohort: 2, epochs: 8, "server_momentum": 0.1},
            ],
            "lean": [
                {},
                {"subspace": size / 32, "adapter_rank": 8, "downlink": _DOWNLINKS[3]},
                {"subspace": size / 8, "downlink": _DOWNLINKS[3], "server_momentum": 0.7},
            ],
        }
        axes = self.axes(family)
        usual = {name: _nearest(axis, axis.usual) for name, axis in axes.items()} | best
        return [
            usual | {n: _nearest(axes[n], value) for n, value in change.items() if n in axes}
            for change in changes[family]
        ]

    def like_reference(self, reference: Point) -> Point:
        """Returns the lean point that trains as the reference does, with fine codes both ways."""
        fine = {"downlink": _DOWNLINKS[-2], "noise": 0.03}
        axes = self.axes("lean")
        return self.starts("lean", reference)[0] | {
            name: _nearest(axes[name], value) for name, value in fine.items() if name in axes
        }

    def keywords(self, family: Family, point: Point) -> Keywords:
        """Returns what the search adds to the user's keywords at this point."""
        axes, plan = self.axes(family), self._plan
        values = {name: axes[name].values[rung] for name, rung in point.items()}
        found = {name: values[name] for name in self._common}
        found = found if self._tuning else {"server_optimizer": "momentum"} | found
        if not {"cycle_average", "recent_average"} & self._fixed.keys():
            found["cycle_average" if self._blocks > 1 else "recent_average"] = True
        # Their defaults follow the number of rounds, which the search cuts short.
        found |= {
            "rounds_per_block": plan.rounds_per_block,
            "schedule_rounds": plan.schedule_rounds,
        }
        cohort = values.get("train_clients_per_round", plan.train_clients_per_round)
        found |= self._methods(values, cohort) if family == "lean" else _CONVENTIONAL
        longer = 1 if family == "reference" or "total_rounds" in self._fixed else _LONGER
        held = self.held(family)
        inert = settings.recorded(found | held).unmet().keys() - held.keys()
        found = {n: v for n, v in found.items() if n not in held and n not in inert}
        return found | {"total_rounds": self._most_rounds(cohort, values) * longer}

    def held(self, family: Family) -> Keywords:
        """Returns those of the user's keywords that hold for a family."""
        left_out = {*(() if family == "lean" else OF_OUR_METHODS)}
        left_out |= {*(method_options.BUDGETS if family == "reference" else ())}
        return {name: value for name, value in self._fixed.items() if name not in left_out}

    def _most_rounds(self, cohort: int, values: Keywords) -> int:
        """Returns the rounds in which a point does as much local work as the user's own run."""
        plan, limit = self._plan, self._fixed.get("total_rounds", _MOST_ROUNDS)
        work = plan.total_rounds * plan.train_clients_per_round * plan.client_epochs_per_round
        rounds = work // (
            cohort * values.get("client_epochs_per_round", plan.client_epochs_per_round)
        )
        return max(min(max(rounds, _LEAST_ROUNDS), limit), self.first_round)

    def _free(self, axes: Mapping[str, Axis]) -> dict[str, Axis]:
        return {
            name: axis
            for name, axis in axes.items()
            if not self._fixed.keys() & {name, *axis.fixed_by}
        }

    def _of_both(self) -> dict[str, Axis]:
        plan = self._plan
        cohorts = sorted({min(2**power, self._clients) for power in range(6)})
        client = plan.client_learning_rate
        is_own = "server_optimizer" in self._fixed or self._tuning
        server, momenta = plan.server_learning_rate if is_own else 1.0, [0.1, 0.4, 0.7, 0.85]
        return {
            "train_clients_per_round": Axis(cohorts, cohorts[-1], -1),
            "client_epochs_per_round": Axis([1, 2, 4, 8, 16], 1, 1, ("client_steps_per_round",)),
            "client_learning_rate": Axis([*_ladder(client, 2, 3)], client, 1),
            "server_learning_rate": Axis([*_ladder(server, math.sqrt(2), 3)], server, 1),
            "server_momentum": Axis(momenta if plan.server_optimizer != "adam" else [0.7], 0.7, -1),
        }

    def _of_ours(self) -> dict[str, Axis]:
        size = self._num_weights
        widths = [size >> power for power in range(9, 0, -1) if size >> power >= _NARROWEST]
        needs_matrices = self._plan.replay == "covariance" or "tolerance" in self._fixed
        needs_matrices |= self._fixed.get("compression") in ("lowrank", "powersgd")
        is_mean = not self._plan.is_robust
        sizes = {"subspace": Axis([*([] if needs_matrices else widths), size], size, -1)}
        if self._tuning:
            ranks = [rank for rank in _RANKS if rank <= self._tuning.adapter.highest_rank]
            sizes = {"adapter_rank": Axis(ranks, 16, -1)} if self._tuning.adapter.rank else {}
        return sizes | {
            "downlink": Axis(_DOWNLINKS, _DOWNLINKS[2], -1, _DOWNLINK_FLAGS),
            "noise": Axis([0.25, 0.12, 0.06, 0.03, 0.015], 0.06, -1, _UPLINK_FLAGS),
            "codec": Axis(["eden", "lowrank"][: 1 + is_mean], "lowrank", 1, _UPLINK_FLAGS),
            "uploading": Axis([1, 0.5][: 1 + is_mean], 1, 1, ("expected_clients_per_round",)),
            "cohort": Axis(
                ["uniform", "by_size"][: 1 + is_mean], "uniform", 1, ("client_weighting",)
            ),
        }

    def _methods(self, values: Keywords, cohort: int) -> Keywords:
        """Returns the flags of our methods. `noise` is the squared error in a cohort's mean."""
        width = self._fixed.get("subspace", values.get("subspace", 0) % self._num_weights)
        found: Keywords = {"lean": True, "subspace": width}
        found |= {name: values[name] for name in values.keys() & {"adapter_rank"}}
        if values.get("cohort") == "by_size" and cohort < self._clients:
            found["cohort"] = "by_size"
        uploads = self._fixed.get("expected_clients_per_round", cohort)
        if values.get("uploading", 1) < 1 and cohort >= 4:
            uploads = found["expected_clients_per_round"] = values["uploading"] * cohort
        if "downlink" in values:
            bits, tolerance = values["downlink"]
            is_fine, most = tolerance < 0.1, 2 if tolerance <= 0.2 else 1
            whole = {"downlink_tolerance": tolerance, "downlink_bits": 4 if is_fine else most}
            found |= {"downlink_bits": bits} if width else whole
            found["last_copy"] = cohort <= _MOST_COPIES and (is_fine or width > 0)
        if "noise" in values:
            noise = _rounded(values["noise"] * uploads)
            low_rank = {"compression": "lowrank", "bits": 4, "tolerance": noise}
            eden = {"compression": "eden", "bits": _eden_bits(noise)}
            found |= low_rank if values["codec"] == "lowrank" and not width else eden
        return found


def _ladder(middle: float, factor: float, rungs: int) -> Iterator[float]:
    return (_rounded(middle * factor**rung) for rung in range(-rungs, rungs + 1))


def _rounded(value: float) -> float:
    return float(f"{value:.2g}")


def _nearest(axis: Axis, value: Any) -> int:
    if not isinstance(value, int | float):
        return axis.values.index(value) if value in axis.values else 0
    return min(range(len(axis.values)), key=lambda rung: abs(math.log(axis.values[rung] / value)))


def _eden_bits(error: float) -> float:
    """Returns about the bits at which EDEN has this squared relative error."""
    at_one_bit = math.pi / 2 - 1
    bits = math.pi / 2 / (1 + error) if error > at_one_bit else 1 + math.log(at_one_bit / error, 4)
    return _rounded(bits)
