"""Switches AutoGraph on for users' code, inside a trace that does not convert ours."""

from collections.abc import Callable

import fed_core.imports  # noqa: F401

# isort: split
from tensorflow.python.autograph.core import ag_ctx
from tensorflow.python.autograph.impl import api


def enabled() -> ag_ctx.ControlStatusCtx:
    """Returns a context in which Keras converts users' own layers, as it does under `fit`."""
    return ag_ctx.ControlStatusCtx(ag_ctx.Status.ENABLED)


def converted(fn: Callable) -> Callable:
    """Returns `fn` converted by AutoGraph, whether or not its caller is converted."""
    return api.convert(recursive=True, user_requested=False, conversion_ctx=enabled())(fn)


def converted_if_enabled(fn: Callable) -> Callable:
    """Returns `fn` converted by AutoGraph if the current context enables that, as Keras does."""
    return api.tf_convert(fn, ag_ctx.control_status_ctx())
