"""The interface of an uplink that gives the server each client's decoded update separately.

A robust rule or a private sum can then combine the updates, in place of the weighted mean.
"""

import abc
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from fed_core import validity
from fed_core.imports import tf, tff


class Delivered(NamedTuple):
    """The values once each client's message has been decoded.

    `value` and `verdict` are the server's knowledge. They stay placed at the clients, so that a
    clip or a sum over them still folds into the client loop, and no update need be kept.

    Attributes:
        state: The uplink's next state, at the server.
        value: Each decoded value, not weighted; zeros if the client sent none or is not valid.
        verdict: The verdict on each decoded value, whose norm a codec may have raised.
        traffic: A `measurements.Traffic`, at the server.
        measurements: What the user sees of the uplink, at the server.
        client_state: Each client's next state, if the uplink keeps one.
    """

    state: tff.Value
    value: tff.Value
    verdict: tff.Value
    traffic: tff.Value
    measurements: tff.Value
    client_state: tff.Value | None = None


class Delivery(NamedTuple):
    """An uplink, whose `next` is traced inline and takes what an `Aggregation`'s does."""

    initialize: tff.Computation
    next: Callable[..., Delivered]
    client_specs: Any = ()


class Distortion(NamedTuple):
    """How much an uplink distorts a matrix of independent standard normal values."""

    error: float = 0.0  # ‖decoded - sent‖² / ‖sent‖²
    zeros: float = 0.0  # The share of the values that arrive as 0.


class Uplink(Protocol):
    """What a robust rule needs from an uplink. Every `DeliveringFactory` provides it."""

    @property
    def uses_keys(self) -> bool: ...

    def can_send(self, value: Any, norm: tf.Tensor) -> tf.Tensor: ...

    def create_delivery(self, value_type: tff.Type) -> Delivery: ...


class DeliveringFactory(validity.ScreeningFactory):
    """A mean aggregator that can also give each client's decoded update separately."""

    @property
    def delivers_each(self) -> bool:
        """Whether `create_delivery` may be used. A subclass that changes the mean says no."""
        return True

    def distortion(self) -> Distortion:
        """Returns the error of a single decoded update, before any averaging."""
        return Distortion()

    @abc.abstractmethod
    def create_delivery(self, value_type: tff.Type) -> Delivery:
        """Returns the uplink without the mean. It counts the same bytes as the mean does."""


def delivers_each(factory: Any) -> bool:
    """Returns whether any aggregation factory has a `create_delivery` that may be used."""
    return isinstance(factory, DeliveringFactory) and factory.delivers_each
