"""The interface of a downlink that sends the change from the model's initial weights."""

import abc
from collections.abc import Callable
from typing import Any, NamedTuple

from fed_core.imports import tff

SEED_BYTES = 4  # The seed from which a client generates the initial weights.


class Distributed(NamedTuple):
    """The values once each client has read its message.

    Attributes:
        state: The next state, at the server.
        result: What each client decoded.
        sizes: `int64[clients]` at the server, the length of each client's message.
        measurements: What the user sees, at the server.
        client_state: What each client keeps for its next round.
    """

    state: tff.Value
    result: tff.Value
    sizes: tff.Value
    measurements: tff.Value
    client_state: tff.Value


class Distribution(NamedTuple):
    """A downlink whose `next` is traced inline, in the computation that calls it.

    Attributes:
        initialize: Gives the first state, at the server.
        next: (state, the change at the server, the clients' states) -> `Distributed`.
        client_specs: The `tf.TensorSpec`s of what each client keeps between rounds, from zeros.
    """

    initialize: tff.Computation
    next: Callable[[tff.Value, tff.Value, tff.Value], Distributed]
    client_specs: Any = ()


class SendsChange(abc.ABC):
    """A `distributor` that sends w - w₀. Each client adds the initial weights w₀ back."""

    @abc.abstractmethod
    def create(self, change_type: tff.Type) -> Distribution:
        """Returns the downlink for changes of this type."""
