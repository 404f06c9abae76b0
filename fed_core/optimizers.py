"""Checks and defaults for the TFF optimizers that users give."""

from typing import Any

from fed_core.errors import UserError
from fed_core.imports import tff

SGD = type(tff.learning.optimizers.build_sgdm(1.0))  # With momentum or without.


def is_plain_sgd(optimizer: Any) -> bool:
    """Tells whether this is TFF's SGD without momentum."""
    return type(optimizer) is SGD and "momentum" not in optimizer.initialize(())


def or_sgd(name: str, optimizer: Any, rate: float) -> tff.learning.optimizers.Optimizer:
    """Returns `optimizer`, or SGD at `rate` if it is None. `name` is the argument's, for errors."""
    if optimizer is None:
        return tff.learning.optimizers.build_sgdm(rate)
    if isinstance(optimizer, tff.learning.optimizers.Optimizer):
        return optimizer
    kind = type(optimizer).__name__
    builder = f"build_{kind.lower()}"
    if not hasattr(tff.learning.optimizers, builder):
        builder = "build_sgdm"
    raise UserError(
        f"{name} must be a TFF optimizer, which keeps its state in tensors; found {kind}. "
        f"Use tff.learning.optimizers.{builder}(learning_rate)."
    )
