"""Proposes the next point: a neighbour of the best one, by the step that has paid best so far.

A family gets a few dozen trials for up to 11 axes. At that size a model of the whole space, such as
Optuna's Parzen estimator, proposes little better than chance.
"""

import collections
import itertools
import math
import statistics
from collections.abc import Iterator, Mapping, Sequence

from experiments.search.space import Axis, Point

Known = Sequence[tuple[Point, float]]  # The points that were tried, with their costs.
Step = tuple[str, int]  # An axis, and one rung up or down.


def points(axes: Mapping[str, Axis], known: Known, *, to_save: bool) -> Iterator[Point]:
    """Yields points, the most promising first. Some may be known already.

    Args:
        axes: In the order in which they are worth trying.
        known: The trials so far.
        to_save: Whether steps towards fewer bytes come first, or those towards a better score.
    """
    first, effects = 1 if to_save else -1, _effects(known)
    steps = [(name, way * axes[name].thrifty) for way in (first, -first) for name in axes]
    steps.sort(key=lambda step: statistics.median(effects.get(step, [0])))
    for start, _ in sorted(known, key=lambda pair: pair[1]):
        for name, rungs in steps:
            if 0 <= start[name] + rungs < len(axes[name].values):
                yield start | {name: start[name] + rungs}


def _effects(known: Known) -> dict[Step, list[float]]:
    """Returns how each step changed the cost, wherever both its ends were tried."""
    found = collections.defaultdict(list)
    for (start, before), (end, after) in itertools.permutations(known, 2):
        steps = [(name, end[name] - start[name]) for name in start if end[name] != start[name]]
        if len(steps) == 1 and before < math.inf:
            found[steps[0]].append(after - before)
    return found
