"""Imports TensorFlow and TFF without their spurious warnings. Take `tf` and `tff` from here.

Nothing here changes how TensorFlow computes, so the order of imports cannot change a result.
The local runtime becomes the default context; see `compat.default_context`.
"""

import contextlib
import importlib.util
import os
import sys
import tempfile
from collections.abc import Iterator

from fed_core import collector, support
from fed_core.compat import tensor_leak


@contextlib.contextmanager
def _stderr_shown_only_on_failure() -> Iterator[None]:
    """Hides the harmless errors that TensorFlow's C++ code prints before log levels apply."""
    sys.stderr.flush()
    with tempfile.TemporaryFile() as held, os.fdopen(os.dup(2), "wb") as real:
        os.dup2(held.fileno(), 2)
        try:
            yield
        except Exception:
            held.seek(0)
            real.write(held.read())
            raise
        finally:
            os.dup2(real.fileno(), 2)


if reason := support.unsupported():
    raise ImportError(reason)
if importlib.util.find_spec("tensorflow_federated") is None:
    raise ImportError("pip install --no-deps tensorflow-federated==0.87.0")

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")  # Not all of a GPU's memory at once.
with _stderr_shown_only_on_failure(), collector.lasting():
    import tensorflow as tf
    import tensorflow_federated as tff

from fed_core.compat import default_context, fast_tracing  # noqa: E402

tensor_leak.stop(tf)
default_context.install()
fast_tracing.install()

__all__ = ["tf", "tff"]
