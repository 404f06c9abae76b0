"""The interface of an uplink that gives the server each client's decoded update separately.

A robust rule or a private sum can then combine the updates, in place of the weighted mean.
"""

import abc
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from fed_core import validity, weights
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
        message: What each client sent of its value, for `Delivery.read`.
        sent_bytes: Every byte that each client sent, at the clients.
    """

    state: tff.Value
    value: tff.Value
    verdict: tff.Value
    traffic: tff.Value
    measurements: tff.Value
    client_state: tff.Value | None = None
    message: tff.Value | None = None
    sent_bytes: tff.Value | None = None


class Delivery(NamedTuple):
    """An uplink, whose `next` is traced inline and takes what an `Aggregation`'s does.

    `read` gives the value that one client's message stands for, in a graph.
    """

    initialize: tff.Computation
    next: Callable[..., Delivered]
    client_specs: Any = ()
    read: Callable[[Any], Any] = weights.copy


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
        """Whether each value of `create_delivery` stands for its client's update alone."""
        return True

    @property
    def has_messages(self) -> bool:
        """Whether its mean is that of `create_delivery`'s values, each read from one message."""
        return self.delivers_each

    def distortion(self) -> Distortion:
        """Returns the error of a single decoded update, before any averaging."""
        return Distortion()

    @abc.abstractmethod
    def create_delivery(self, value_type: tff.Type) -> Delivery:
        """Returns the uplink without the mean. It counts the same bytes as the mean does."""


def delivers_each(factory: Any) -> bool:
    """Returns whether any aggregation factory `delivers_each`."""
    return isinstance(factory, DeliveringFactory) and factory.delivers_each


def mean_of(uplink: DeliveringFactory, value_type: tff.Type) -> validity.Aggregation:
    """Returns the weighted mean of the values that arrive, and tells each client what it sent."""
    each = uplink.create_delivery(value_type)

    @tff.tensorflow.computation
    def weighted(value: Any, verdict: validity.Verdict) -> tuple[Any, tf.Tensor]:
        return weights.scale(value, verdict.weight), tf.cast(verdict.weight, tf.float64)

    def aggregate(*arguments: tff.Value) -> validity.Aggregated:
        got = each.next(*arguments)
        sums = tff.federated_sum(tff.federated_map(weighted, (got.value, got.verdict)))
        mean = tff.federated_map(tff.tensorflow.computation(weights.mean), (sums[0], sums[1]))
        at_clients = got.client_state, got.value, got.sent_bytes
        return validity.Aggregated(got.state, mean, got.traffic, got.measurements, *at_clients)

    return validity.Aggregation(each.initialize, aggregate, client_specs=each.client_specs)
