"""Turns the flags of budgets into the trainer's limits, and into what `--lean` may send."""

import math
from collections.abc import Sequence

import numpy as np

import simple_fedavg
from experiments.config.method_options import Size
from experiments.config.settings import Plan, Settings

_MOST_ROUNDS = 1000  # Of a run that is to end by its budget.
_PLANNED_ROUNDS = 10, 200
_PACE, _LINEAR_DEPTH, _MOST_DEPTH = 2.3, 0.3, 5  # Fitted to the best widths of four workloads.
_LEAST_SHARE = 0.1  # Set-up that leaves less than this of a budget will not reach every client.


def most_rounds(given: Settings) -> int:
    """Returns --total_rounds. Unset, a budget raises it, unless the noise is to follow it."""
    is_free = given.has_budget and given.dp == "none" and "total_rounds" not in given.set_by_user
    return _MOST_ROUNDS if is_free else given.total_rounds


def limits(plan: Plan) -> simple_fedavg.ByteBudget | None:
    """Returns the `budget` of the trainer."""
    if not plan.has_budget:
        return None
    return simple_fedavg.ByteBudget(plan.byte_budget, plan.client_byte_budget)


def visit_bytes(
    given: Settings, cohort: int, clients: int, setup_bytes: int, shapes: Sequence[tuple[int, ...]]
) -> float:
    """Returns what a client may spend in a round, if the budgets are to last for enough rounds.

    Too few rounds leave a wide model half trained, and too many a narrow one stalled. So rounds and
    width each grow as the root of the budget. A larger model needs more width, and a deeper one
    more rounds: `shapes` are those of its trainable weights.
    """
    if not given.has_budget:
        return math.inf
    total = _after_setup(given.byte_budget, clients * setup_bytes)
    each = _after_setup(given.client_byte_budget, setup_bytes)
    for_a_seat = min(total, each * clients) / cohort
    size, matrices = sum(map(math.prod, shapes)), sum(len(shape) > 1 for shape in shapes)
    depth = _LINEAR_DEPTH + min(max(matrices - 1, 0), _MOST_DEPTH)
    rounds = np.clip(_PACE * depth * math.sqrt(for_a_seat / math.sqrt(size or 1)), *_PLANNED_ROUNDS)
    visits = cohort * min(float(rounds), most_rounds(given))
    return min(total / visits, each / math.ceil(visits / clients))


def _after_setup(budget: Size, setup_bytes: int) -> float:
    whole = float(budget or math.inf)
    return max(whole - setup_bytes, _LEAST_SHARE * whole)
