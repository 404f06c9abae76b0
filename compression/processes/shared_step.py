"""Importance applied to bits: one step for the whole cohort, so large updates send more.

Rounding to a step and entropy coding follow Mitchell et al. 2022, arXiv 2201.02664.
"""

import dataclasses
from typing import Any

import numpy as np

from compression import vectors
from compression.codec import Codec
from compression.processes.nests import Nest
from compression.processes.uplink import CompressedMeanFactory, payload_traffic
from compression.transforms import draws, grid
from compression.vectors import Shapes, Tensors
from compression.wire import entropy
from compression.wire.payload import Reader
from fed_core import seeds, weights
from fed_core.checks import check_range
from fed_core.imports import tf, tff
from fed_core.sparse_sum import sparse_sum


class SharedStepFactory(CompressedMeanFactory):
    """Clients round uᵢ = weight·update stochastically to multiples of δ = Σ‖uᵢ‖₁/(density·d).

    Each client sends ‖uᵢ‖₁, its weight and, unless all are 0, its entropy-coded multiples. It
    receives δ.

    Args:
        density: The multiples' magnitudes add up to density·d over the cohort, for d coordinates.
        seed, measure_error: As for `CompressedMeanFactory`.
    """

    def __init__(
        self, density: float = 1.0, *, seed: int | None = None, measure_error: bool = False
    ):
        check_range("density", density, 1e-6, 1000)
        super().__init__(_Multiples(), seed=seed, measure_error=measure_error)
        self.density = density

    def _weighted_sum(
        self, nest: Nest, round_number: tff.Value, clients: tff.Value
    ) -> tuple[tff.Value, tff.Value]:
        size = vectors.size(nest.specs)
        length = size + -size % 16  # A slice that ends on a 64-byte boundary is not copied.
        flat, multiples = Nest(tff.TensorType(np.float32, [length])), self.density * max(1, size)
        check_range("density times the number of weights", multiples, 0, 2**29)
        client_type = nest.flat_type, np.float32, np.bool_
        client = clients.tensors, clients.weight, clients.sends

        @tff.tensorflow.computation(*client_type)
        def share_of_step(update: Tensors, weight: tf.Tensor, sends: tf.Tensor) -> tf.Tensor:
            def share() -> tf.Tensor:
                sums = [tf.cast(tf.reduce_sum(tf.abs(t)), tf.float64) for t in update]
                return tf.cast(sum(sums) * tf.cast(weight, tf.float64) / multiples, tf.float32)

            return tf.cond(sends, share, lambda: 0.0)

        @tff.tensorflow.computation(*client_type, np.float32, (np.int64, np.int64))
        def in_steps(
            update: Tensors, weight: tf.Tensor, sends: tf.Tensor, step: tf.Tensor, keys: Any
        ) -> tuple[Tensors, tf.Tensor]:
            """Returns the multiples as one vector, and whether any is not 0."""

            def rounded() -> tuple[Tensors, tf.Tensor]:
                key = draws.key_of(seeds.derive(self._seed, "shared_step", *keys))
                scaled = [tf.cast(t / tf.cast(step / weight, t.dtype), tf.float32) for t in update]
                whole = grid.round_stochastically(vectors.flatten(scaled, length), key)
                return [whole], tf.nn.l2_loss(whole) > 0

            return tf.cond(sends & (step > 0), rounded, lambda: ([tf.zeros([length])], False))

        @tff.tensorflow.computation(flat.flat_type, np.float32)
        def rescale(total: Tensors, step: tf.Tensor) -> Tensors:
            parts = vectors.split(total[0], [spec.shape for spec in nest.specs])
            return weights.scale([tf.cast(p, s.dtype) for p, s in zip(parts, nest.specs)], step)

        step = tff.federated_sum(tff.federated_map(share_of_step, client))
        keys = tff.federated_zip((round_number, clients.key))
        scaled = tff.federated_map(in_steps, (*client, tff.federated_broadcast(step), keys))
        payload = self._encode(flat, round_number, clients.key, scaled[0], scaled[1])
        total = sparse_sum(
            payload,
            flat.specs,
            is_sent=lambda data: tf.size(data) > 0,
            term=lambda data: self.codec.decode(data, flat.specs),
        )
        traffic = payload_traffic(payload, clients.valid, scalars_up=2, scalars_down=1)
        return tff.federated_map(rescale, (total, step)), traffic


@dataclasses.dataclass(frozen=True)
class _Multiples(Codec):
    """Codes whole numbers losslessly."""

    scale_free = False
    payload_name = "_Multiples"

    def write(self, tensors: Tensors, seed: tf.Tensor) -> Tensors:
        return entropy.write_sparse(vectors.flatten(tensors))

    def read(self, reader: Reader, shapes: Shapes) -> Tensors:
        return vectors.split(entropy.read_sparse(reader, vectors.size(shapes)), shapes)
