"""Keeps invalid clients out of the quantile estimates of TFF's adaptive clipping and zeroing.

Such an estimator moves by rate * (share of clients at or below the estimate - target), and ignores
weights (Andrew et al. 2021, "Differentially Private Learning with Adaptive Clipping"). It sees an
invalid client as a norm of 0. Let s be the share of invalid clients, and b be 1 if 0 is at or below
the estimate, else 0. The step that the valid clients alone would give is

    rate / (1 - s) * (share of all clients - (target + s * (b - target))),

so for one round the estimator is given that rate and that target.

An estimator that adds noise is not adjusted, because s is private: when TFF clamps the noisy share
to [0, 1], the noise is gone and the shifted target would reveal s. Such an estimator treats an
invalid client as one whose update is zero.
"""

from collections.abc import Callable
from typing import Any

import tree

from fed_core.imports import tf, tff


def has_estimator(state_type: tff.Type) -> bool:
    """Tells whether an aggregator's state holds a quantile estimator that adds no noise."""

    def is_estimator(part: tff.Type) -> bool:
        is_struct = isinstance(part, tff.StructType)
        return is_struct and "below_estimate_state" in dir(part) and not part.below_estimate_state

    return tff.types.contains(state_type, is_estimator)


def for_valid_clients(state: Any, counts: Any) -> Any:
    """Returns the state with the adjusted rates and targets. `counts` is (all clients, valid)."""
    everyone, valid = (tf.cast(count, tf.float32) for count in counts)
    invalid_share = (everyone - valid) / tf.maximum(everyone, 1)

    def adjust(estimator: Any) -> Any:
        vote = tf.cast(estimator.current_estimate >= 0, tf.float32)
        target = estimator.target_quantile
        return estimator._replace(
            target_quantile=target + invalid_share * (vote - target),
            learning_rate=estimator.learning_rate * tf.math.divide_no_nan(everyone, valid),
        )

    return _map_estimators(adjust, state)


def restored(state: Any, before: Any) -> Any:
    """Returns the state after a round, with the targets and rates that it had before."""
    originals = iter(_estimators(before))

    def restore(estimator: Any) -> Any:
        return next(originals)._replace(current_estimate=estimator.current_estimate)

    return _map_estimators(restore, state)


def _estimators(state: Any) -> list[Any]:
    found: list[Any] = []
    _map_estimators(found.append, state)
    return found


def _map_estimators(function: Callable[[Any], Any], state: Any) -> Any:
    def visit(part: Any) -> Any:
        return function(part) if getattr(part, "below_estimate_state", None) == () else None

    return tree.traverse(visit, state)
