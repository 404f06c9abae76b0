"""Imports TensorFlow, Keras and TFF without their spurious warnings. Take the three from here.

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
from fed_core.compat import tff_bridge

# Their own requirements are years old, so pip cannot install them with fedlean: see BUILD.md.
_PINNED = (
    "tensorflow_federated==0.87.0",
    "tensorflow_privacy==0.9.0",
    "tensorflow_model_optimization==0.8.1",
)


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
if not all(importlib.util.find_spec(each.partition("=")[0]) for each in _PINNED):
    raise ImportError(f"pip install --no-deps --ignore-requires-python {' '.join(_PINNED)}")
if importlib.util.find_spec("jax_plugins"):
    # TensorFlow would find the same CUDA libraries, and take all of the XLA worker's memory.
    os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")

tff_bridge.install()  # An editable install has no fedlean.pth.
with _stderr_shown_only_on_failure(), collector.lasting():
    import keras
    import tensorflow as tf
    import tensorflow_federated as tff

if keras.backend.backend() != "tensorflow":
    raise ImportError(
        f"fedlean trains on Keras's TensorFlow back end, and this process has chosen "
        f"{keras.backend.backend()}. Set KERAS_BACKEND=tensorflow."
    )

from fed_core.compat import default_context  # noqa: E402

default_context.install()

__all__ = ["keras", "tf", "tff"]
