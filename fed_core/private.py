"""Every name that fedlean needs from outside the public interfaces of TFF and TensorFlow."""

import fed_core.imports  # noqa: F401

# isort: split
from tensorflow_federated.python.core.backends.native.compiler import (
    desugar_and_transform_to_native,
)

__all__ = ["desugar_and_transform_to_native"]
