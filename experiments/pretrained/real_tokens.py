"""Keeps the padding of a batch of texts out of a base's matrix products."""

import contextlib
import functools
from collections.abc import Callable, Iterator

from experiments.pretrained.base import Base
from experiments.pretrained.families import FEED_FORWARD
from fed_core import padding
from fed_core.imports import tf
from simple_fedavg.keras_model import keras_setup


@contextlib.contextmanager
def only(base: Base, tokens: tf.Tensor) -> Iterator[None]:
    """Within the block, the base's matrices multiply no padding, often half of a batch."""
    with contextlib.ExitStack() as stack:
        for layer in (layer for module in base.modules() for layer in module.layers):
            call = functools.partial(_without_padding, layer.name, layer.call, tokens)
            stack.enter_context(keras_setup.attributes(layer, {"call": call}))
        yield


def _without_padding(
    name: str, call: Callable, tokens: tf.Tensor, inputs: tf.Tensor, **_: object
) -> tf.Tensor:
    widens, narrows = (name == each for each in FEED_FORWARD)  # Between them it stays packed.
    outputs = call(inputs if narrows else padding.packed(inputs, tokens))
    return outputs if widens else padding.unpacked(outputs, tokens)
