"""Turns the flags of budgets into the trainer's limits, and into what `--lean` may send."""

import math

import simple_fedavg
from experiments.config.method_options import Size
from experiments.config.settings import Plan, Settings

MOST_ROUNDS = 1000  # Of a run that is to end by its budget.
_PLANNED_ROUNDS = 80  # Fewer would leave a wide model half trained, and more a narrow one stalled.
_LEAST_SHARE = 0.1  # Set-up that leaves less than this of a budget will not reach every client.


def limits(plan: Plan) -> simple_fedavg.ByteBudget | None:
    """Returns the `budget` of the trainer."""
    if not plan.has_budget:
        return None
    return simple_fedavg.ByteBudget(plan.byte_budget, plan.client_byte_budget)


def visit_bytes(given: Settings, cohort: int, clients: int, setup_bytes: int) -> float:
    """Returns what a client may spend in a round, if the budgets are to last for enough rounds."""
    visits = cohort * min(given.total_rounds, _PLANNED_ROUNDS)
    reached = clients * (1 - math.exp(-visits / clients))

    def share(budget: Size, setups: float, count: float) -> float:
        whole = float(budget or math.inf)
        return max(whole - setups * setup_bytes, _LEAST_SHARE * whole) / count

    return min(
        share(given.byte_budget, reached, visits),
        # Rounds go on while most clients can pay, so each must be able to pay a whole number.
        share(given.client_byte_budget, 1, math.ceil(visits / clients)),
    )
