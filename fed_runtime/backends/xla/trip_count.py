"""Finds a loop's number of iterations, where that depends only on constants."""

from collections.abc import Callable, Sequence
from typing import Any

from fed_runtime.backends import inference
from fed_runtime.backends.xla.facts import Fact, Known
from fed_runtime.ir import nodes as ir

_MAX_TURNS = 1 << 14


def of(loop: ir.While, args: Sequence[Fact], outside: Callable[[ir.Ref], Fact]) -> int | None:
    """Runs only the counters that the loop's test reads. Returns the iterations, or None."""
    step, results = loop.step, dict(zip(loop.places, loop.step.results))
    needed = set(loop.test.used)
    while True:
        counters = sorted(needed & set(results))
        advance = ir.Body.of(step.params, [results[place] for place in counters], step.depth)
        if advance.used <= needed:
            break
        needed |= advance.used

    def run(body: ir.Body, state: list[Any]) -> list[Any]:
        values = {ref: _constant(outside(ref)) for ref in body.outside if ref.port >= 0}
        values.update(zip(body.params, state))
        for node in body.nodes:
            inputs = [values.get(ref) for ref in node.inputs]
            if node.op and not node.pinned and not any(value is None for value in inputs):
                values.update(zip(node.outputs, inference.evaluate(node, inputs) or ()))
        return [values.get(ref) for ref in body.results]

    state = list(map(_constant, args))
    for turns in range(_MAX_TURNS + 1):
        (more,) = run(loop.test, state)
        if not more:
            return None if more is None else turns
        for place, value in zip(counters, run(advance, state)):
            state[place] = value
    return None


def _constant(fact: Fact) -> Any:
    return fact.at(1) if isinstance(fact, Known) and fact.is_constant else None
