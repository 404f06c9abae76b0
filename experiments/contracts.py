"""Checks that a user's client rule, aggregator, optimizer or loss meets its interface.

Each check raises an AssertionError that names the first broken rule, as `check_codec` does. The
binaries run them too.
"""

import contextlib
import functools
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from fed_core import measurements, weights
from fed_core.errors import UserError, cause
from fed_core.imports import tf, tff
from simple_fedavg import ClientRule, LocalResult, Outcome, Step
from simple_fedavg.aggregation import tff_adapter

__all__ = ["check_aggregator", "check_loss", "check_optimizer", "check_rule"]

_SPECS = tf.TensorSpec([6, 4]), tf.TensorSpec([4])  # A layer's kernel and its bias.
_CLIENTS = 12
_BYTE_COUNTS = {measurements.CLIENT_UPLINK_BYTES, measurements.DOWNLINK_BYTES}


def check_rule(rule: Any) -> None:
    """Checks a `simple_fedavg.ClientRule`, on two rounds of one client."""
    _require(
        isinstance(rule, ClientRule),
        f"An algorithm must be an instance of simple_fedavg.ClientRule, not {rule!r}",
    )
    with _rule("A rule's client_specs and server_specs must give tf.TensorSpecs of known shape"):
        states = weights.zeros_like((rule.client_specs(_SPECS), rule.server_specs(_SPECS)))
    trace = tf.function(functools.partial(_round_of, rule), autograph=False).get_concrete_function
    one_round = trace(_SPECS, *tf.nest.map_structure(tf.TensorSpec.from_tensor, states))
    for seed in range(2):
        with _rule("A rule must run on a client's update"):
            states, others = one_round(_sample(seed), *states)
        _require(
            np.isfinite(_flat([states, others])).all(),
            "A rule must give finite values, also from the zeros that its states start as",
        )


def _round_of(rule: ClientRule, update: Any, kept: Any, server: Any) -> tuple[Any, Any]:
    """Traces a round, and returns the two next states and all else that the rule gave."""
    works = "A rule's {} must work in a graph, with TensorFlow ops".format
    weight, step_sum = tf.constant(3.0), tf.constant(0.5)
    with _rule(works("message")):
        message = rule.message(server)
    _require_countable(message, "A rule's message")
    with _rule(works("correction")):
        correction = rule.correction(message, kept)
    if tf.nest.flatten(correction):
        _require_like(correction, update, "A rule's correction must be (), or like the weights")
    with _rule(works("direction")):
        direction = rule.direction(Step(update, update, update, lambda _: update, message, kept))
    _require_like(tuple(direction), update, "A rule's direction must be like the weights")
    with _rule(works("finish")):
        outcome = rule.finish(LocalResult(update, weight, step_sum), message, kept)
    reads = step_sum.consumers() or any(t is step_sum for t in tf.nest.flatten(outcome))
    _require(
        rule.uses_step_sum or not reads, "A rule that reads step_sum must set uses_step_sum = True"
    )
    _require(isinstance(outcome, Outcome), "A rule's finish must return a simple_fedavg.Outcome")
    _require_like(outcome.update, update, "A rule's update must be like the weights")
    _require_like(outcome.state, kept, "A rule's finish must give a state like client_specs")
    with _rule(works("after_upload")):
        state = rule.after_upload(outcome.update, outcome.state)
    _require_like(state, kept, "A rule's after_upload must give a state like client_specs")
    _require_countable(outcome.report, "A rule's report")
    with _rule(works("receive")):
        received = rule.receive(outcome.update, outcome.report, weight)
    _require_countable(received, "What a rule's receive returns")
    with _rule(works("combine") + ", and return (gradient, server_state)"):
        gradient, after = rule.combine(server, outcome.update, received, weight)
    _require_like(gradient, update, "A rule's combine must give a gradient like the weights")
    _require_like(after, server, "A rule's combine must give a state like server_specs")
    return (state, after), (message, correction, direction, received, gradient)


def _require_countable(nest: Any, what: str) -> None:
    fits = lambda t: tf.is_tensor(t) and t.dtype.is_floating and t.shape.is_fully_defined()
    _require(
        all(map(fits, tf.nest.flatten(nest))),
        f"{what} must be float tensors of fixed shape, whose bytes can be counted",
    )


def _require_like(found: Any, expected: Any, rule: str) -> None:
    """Requires the same containers, dtypes and shapes."""
    describe = lambda t: f"{t.dtype.name}{t.shape}" if tf.is_tensor(t) else type(t).__name__
    found, expected = (tf.nest.map_structure(describe, side) for side in (found, expected))
    _require(found == expected, f"{rule}: {expected}, not {found}")


def check_aggregator(factory: Any) -> None:
    """Checks a `tff.aggregators` factory as `build_fed_avg` uses it, on the current runtime."""
    with _rule("An aggregator must be a tff.aggregators factory for a nest of float tensors"):
        value_type = tff.types.tensorflow_to_type(_SPECS)
        process = tff_adapter.screening(factory).create(value_type, tff.TensorType(np.float32))
    updates, sizes = [_sample(seed) for seed in range(_CLIENTS)], np.arange(_CLIENTS) + 1.0

    def aggregate(absent: int) -> tuple[np.ndarray, Any]:
        values = updates + [weights.zeros_like(_SPECS)] * absent
        output = process.next(process.initialize(), values, [*sizes, *[0.0] * absent])
        return _flat(output.result), output.measurements

    with _rule("An aggregator must run on a cohort's updates"):
        (result, measured), (again, _), (padded, _) = aggregate(0), aggregate(0), aggregate(3)
    _require(np.isfinite([result, padded]).all(), "An aggregator must give finite values")
    _require(
        isinstance(measured, Mapping) and measured.keys() >= _BYTE_COUNTS,
        "An aggregator must count its bytes: wrap it in compression.declare_bytes",
    )
    if np.array_equal(result, again):  # Noise would hide whether the other rules hold.
        _require(result.sum() > 0, "An aggregator must give something like the mean update")
        _require(
            np.allclose(padded, result, rtol=1e-3, atol=1e-5),
            "An aggregator must leave out the clients whose weight is 0",
        )


def check_optimizer(optimizer: Any) -> None:
    """Checks a `tff.learning.optimizers.Optimizer`, for the clients or for the server."""
    _require(
        isinstance(optimizer, tff.learning.optimizers.Optimizer),
        f"An optimizer must be a tff.learning.optimizers.Optimizer, not {type(optimizer).__name__}",
    )
    start, gradients = weights.scale(_sample(0), 1e-3), _sample(1)

    @tf.function(autograph=False)
    def step(values: Any, gradients: Any) -> Any:
        state = optimizer.initialize(_SPECS)
        state = optimizer.set_hparams(state, optimizer.get_hparams(state))
        return (state, values), optimizer.next(state, values, gradients)

    with _rule("An optimizer must work in a graph, with TensorFlow ops on a nest of tensors"):
        before, after = step(start, gradients)
        _, at_rest = step(start, weights.zeros_like(gradients))
    with _rule("An optimizer must return (state, weights), in the types that it was given"):
        tf.nest.assert_same_structure(before, tuple(after))
        for old, new in zip(tf.nest.flatten(before), tf.nest.flatten(after)):
            tf.ensure_shape(tf.convert_to_tensor(new, old.dtype), old.shape)
    moved = _flat(after[1]) - _flat(start)
    _require(
        np.isfinite([moved, _flat(at_rest[1])]).all(),
        "An optimizer must keep the weights finite, even when the gradient is zero",
    )
    _require(moved @ _flat(gradients) <= 0, "An optimizer must step against the gradient")


def check_loss(loss: Any, labels: Any, outputs: Any) -> None:
    """Checks a Keras loss, or a function of `(labels, outputs)`, on one batch of those."""
    _require(
        callable(loss) and not isinstance(loss, type),
        f"A loss must be a Keras loss or a function of (labels, outputs), not {loss!r}",
    )

    @tf.function(autograph=False)
    def differentiate(labels: tf.Tensor, outputs: tf.Tensor) -> Any:
        with tf.GradientTape() as tape:
            tape.watch(outputs)
            value = loss(labels, outputs)
        return value, tape.gradient(value, outputs)

    with _rule("A loss must work in a graph, with TensorFlow ops on (labels, outputs)"):
        value, gradient = differentiate(tf.constant(labels), tf.constant(outputs))
    _require(gradient is not None, "A loss must have a gradient with respect to the outputs")
    finite = np.isfinite(_flat([value, tf.convert_to_tensor(gradient)])).all()
    _require(finite, "A loss and its gradient must be finite")


def _require(condition: Any, rule: str) -> None:
    if not condition:
        raise AssertionError(f"{rule}.")


@contextlib.contextmanager
def _rule(rule: str) -> Iterator[None]:
    """Reports any error in the block as a violation of this rule."""
    try:
        yield
    except UserError as error:  # One of our own refusals, which names its rule.
        raise AssertionError(str(error)) from error
    except Exception as error:
        raise AssertionError(f"{rule} ({cause(error)}).") from error


def _sample(seed: int) -> tuple[tf.Tensor, ...]:
    """Returns values around 1, so that all samples point roughly the same way."""
    rng = np.random.default_rng(seed)
    return tuple(tf.constant(rng.normal(1, 0.5, spec.shape), tf.float32) for spec in _SPECS)


def _flat(nest: Any) -> np.ndarray:
    return np.concatenate([np.ravel(part) for part in tf.nest.flatten(nest)], dtype=np.float64)
