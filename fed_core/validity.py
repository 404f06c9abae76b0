"""Decides which clients are valid, and defines the aggregators that leave the others out.

A client is invalid if it has no data, or if its update is not finite. Screening a client means
checking that, and zeroing an invalid client's weight and value. The outcome is its `Verdict`.
"""

import abc
import enum
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from fed_core import seeds, weights
from fed_core.errors import UserError
from fed_core.imports import tf, tff

_HEADROOM = 2.0**20  # So that no sum over a cohort, or over an update's values, overflows.


class Verdict(NamedTuple):
    """The result of checking one client's value for validity.

    Attributes:
        weight: Positive if the client is valid. Else it is 0, as are the norm and the value.
        norm: The value's L2 norm.
        key: A checksum of the client's input, which makes its seeded random draws its own.
    """

    weight: tf.Tensor
    norm: tf.Tensor
    key: tf.Tensor

    @property
    def valid(self) -> tf.Tensor:
        """Whether the client counts."""
        return self.weight > 0


VERDICT_TYPE = tff.to_type(
    Verdict(tff.TensorType(np.float32), tff.TensorType(np.float64), tff.TensorType(np.int64))
)


class Privacy(enum.Enum):
    """What an aggregator's result protects with differential privacy."""

    NONE = enum.auto()
    CLIENT = enum.auto()  # All the data of any one client.


class Aggregated(NamedTuple):
    """The values after an aggregation. The last three are at the clients, the rest at the server.

    Attributes:
        state: The aggregator's next state.
        result: The aggregate.
        traffic: A `measurements.Traffic`, for the layers around this one.
        measurements: What the user sees of this layer.
        client_state: Each client's next state, if the aggregator keeps one.
        decoded: Each client's value as the server decoded it, if a part asks for that.
        sent_bytes: Every byte that each client sent, likewise.
    """

    state: tff.Value
    result: tff.Value
    traffic: tff.Value
    measurements: tff.Value
    client_state: tff.Value | None = None
    decoded: tff.Value | None = None
    sent_bytes: tff.Value | None = None


class Aggregation(NamedTuple):
    """An aggregation process whose `next` is traced inline, in the computation that calls it.

    Each computation inside another deepens the proto, and protobuf parses only 100 levels.

    Attributes:
        initialize: Gives the first state, at the server.
        next: (state, the clients' values, their verdicts, their states) -> `Aggregated`.
        privacy: What the result protects.
        client_specs: The `tf.TensorSpec`s of what each client keeps between rounds, from zeros.
        difference: For an aggregator whose server remembers the clients' last values, and takes
            only their changes: (value, verdict, client's state) -> (change, its verdict). The
            round applies it first. A sampler thus selects by the change, and need not rescale it.
        statistics: For a robust aggregator, what replaces the weighted mean of BatchNorm's
            statistics: (the clients' statistics, their verdicts) -> one set at the server.
        weighted: Whether a client's share in the result follows its weight.
    """

    initialize: tff.Computation
    next: Callable[..., Aggregated]
    privacy: Privacy = Privacy.NONE
    client_specs: Any = ()
    difference: tff.Computation | None = None
    statistics: Callable[[tff.Value, tff.Value], tff.Value] | None = None
    weighted: bool = True


class ScreeningFactory(tff.aggregators.WeightedAggregationFactory):
    """An aggregator that leaves invalid clients out. A subclass gets their values as zeros."""

    @property
    def uses_keys(self) -> bool:
        """Whether it reads `Verdict.key`."""
        return False

    def can_send(self, value: Any, norm: tf.Tensor) -> tf.Tensor:
        """Returns whether a finite value of this norm can be encoded without overflow."""
        return tf.constant(True)

    @abc.abstractmethod
    def create_screened(self, value_type: tff.Type) -> Aggregation:
        """Returns the process that takes each client's value and `Verdict`."""

    def judge(self, value: Any, weight: Any, key: Any, norm: tf.Tensor | None = None) -> Verdict:
        """Checks a client's validity. If it is not valid, the caller must zero its value.

        A client is valid if its weight is positive, its weight and value are finite and small
        enough to be multiplied and summed, and the aggregator can send the value.
        """
        norm = weights.norm(value) if norm is None else norm
        weight = tf.cast(weight, tf.float32)
        all_double = all(leaf.dtype == tf.float64 for leaf in tf.nest.flatten(value))
        largest = float((tf.float64 if all_double else tf.float32).max) / _HEADROOM
        valid = (weight > 0) & (weight < float(tf.float32.max) / _HEADROOM)
        valid &= norm * tf.cast(tf.maximum(weight, 1), tf.float64) < largest
        valid &= self.can_send(value, norm)
        return Verdict(tf.where(valid, weight, 0), tf.where(valid, norm, 0), key)

    def create(
        self, value_type: tff.Type, weight_type: tff.Type
    ) -> tff.templates.AggregationProcess:
        """Returns the process that takes each client's value and weight."""
        value_type = weights.with_containers(value_type)
        inner = self.create_screened(value_type)
        if tf.nest.flatten(inner.client_specs):
            raise UserError(
                "This aggregator keeps a state for each client, which TFF's processes and wrappers "
                "cannot carry. Give it to build_fed_avg, alone or in a sampler; clip by clip_norm."
            )

        @tff.tensorflow.computation(value_type, weight_type)
        def screen(value: Any, weight: tf.Tensor) -> Any:
            # The client's data is not known here, so the key is a checksum of its value.
            keyed_by = value if self.uses_keys else ()
            verdict = self.judge(value, weight, seeds.fold_in(tf.zeros(2, tf.int64), keyed_by)[0])
            return zero_unless(verdict.valid, value), verdict

        @tff.federated_computation(
            inner.initialize.type_signature.result,
            tff.FederatedType(value_type, tff.CLIENTS),
            tff.FederatedType(weight_type, tff.CLIENTS),
        )
        def aggregate(state: tff.Value, value: tff.Value, weight: tff.Value) -> Any:
            out = inner.next(state, *tff.federated_map(screen, (value, weight)), None)
            return tff.templates.MeasuredProcessOutput(out.state, out.result, out.measurements)

        return tff.templates.AggregationProcess(inner.initialize, aggregate)


def summable(value: Any) -> tf.Tensor:
    """Returns whether a nest of floats is finite, and small enough to be summed over a cohort."""
    return weights.norm(value) < float(tf.float32.max) / _HEADROOM


def zero_unless(condition: tf.Tensor, value: Any) -> Any:
    """Returns `value` if `condition` holds, and otherwise zeros of the same structure."""
    return tf.cond(condition, lambda: value, lambda: weights.zeros_like(value))
