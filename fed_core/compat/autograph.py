"""Switches AutoGraph on for users' code, inside a trace that does not convert ours."""

from collections.abc import Callable

import fed_core.imports  # noqa: F401

# isort: split
from tensorflow.python.autograph.core import ag_ctx
from tensorflow.python.autograph.impl import api


def converted(fn: Callable) -> Callable:
    """Returns a function whose `if` and `while` may test tensors, when it is traced."""
    enabled = ag_ctx.ControlStatusCtx(ag_ctx.Status.ENABLED)
    return api.convert(recursive=True, user_requested=False, conversion_ctx=enabled)(fn)
