"""Training in a seeded subspace: w = w₀ + Pθ, and only θ travels.

After Li et al., Measuring the Intrinsic Dimension of Objective Landscapes, 2018. Here P is a
signed hash, which takes one pass over the weights. In a tensor of d weights with k coordinates,
weight i belongs to coordinate i mod k, with a seeded sign, over the root of the number of weights
that share the coordinate. So P's columns are orthonormal.

Clients train all the weights, and send √(d/k)·Pᵀ of their update, which has about its norm. The
server multiplies the mean by (d/k)^¼. Another (d/k)^¼ would make the step unbiased, but it also
carries more noise into the weights, and training then ends lower.
"""

import collections
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import scipy.optimize

from fed_core import averages, seeds, weights
from fed_core.checks import check_whole
from fed_core.errors import UserError
from fed_core.imports import tf
from fed_core.weights import Weights
from simple_fedavg.coordinates import Change, Tensors, Work
from simple_fedavg.keras_model.pure_model import ModelWeights
from simple_fedavg.keras_model.shared_weights import SharedWeights


class SubspaceBasis:
    """The projection P of a list of tensors onto a random subspace.

    Each tensor gets coordinates in proportion to the square root of its size. One that would get as
    many as it has weights is not projected.

    Args:
        specs: The tensors' `tf.TensorSpec`s.
        size: The largest total number of coordinates.
        seed: Decides the signs. Only its low 32 bits are used.

    Attributes:
        specs: The specs of θ: a vector for each projected tensor, and otherwise the tensor's own.
        ratios: d/k for each tensor, its weights per coordinate.
    """

    def __init__(self, specs: Sequence[tf.TensorSpec], size: int, seed: int) -> None:
        self._whole, self._seed = tuple(specs), seed % 2**32
        sizes = [spec.shape.num_elements() for spec in specs]
        counts = _shares(sizes, check_whole("subspace", size, 1))
        self.ratios = [d / k if k else 1.0 for d, k in zip(sizes, counts)]
        self.specs = tuple(
            spec if k == d else tf.TensorSpec([k], spec.dtype)
            for spec, d, k in zip(specs, sizes, counts)
        )

    def project(self, tensors: Sequence[tf.Tensor]) -> Tensors:
        """Returns Pᵀ·tensors."""

        def one(index: int, tensor: tf.Tensor) -> tf.Tensor:
            table = self._table(index)
            flat = tf.reshape(tensor, [-1])
            padded = tf.pad(flat, [[0, table.shape.num_elements() - flat.shape[0]]])
            return tf.reduce_sum(tf.reshape(padded, table.shape) * table, 0)

        return tuple(one(i, t) if self.ratios[i] > 1 else t for i, t in enumerate(tensors))

    def expand(self, coordinates: Sequence[tf.Tensor]) -> Tensors:
        """Returns P·coordinates."""

        def one(index: int, values: tf.Tensor) -> tf.Tensor:
            shape = self._whole[index].shape
            flat = tf.reshape(self._table(index) * values, [-1])
            return tf.reshape(flat[: shape.num_elements()], shape)

        return tuple(one(i, t) if self.ratios[i] > 1 else t for i, t in enumerate(coordinates))

    def _table(self, index: int) -> tf.Tensor:
        """Returns P's nonzero entry for each weight, in rows of k; the last row is padded."""
        whole, k = self._whole[index], self.specs[index].shape[0]
        rows, rest = divmod(whole.shape.num_elements(), k)
        seed = seeds.derive(self._seed, f"subspace/{index}")
        draws = tf.random.stateless_uniform([rows + bool(rest), k], seed, alg="philox")
        entry = tf.where(tf.range(k) < rest, np.float64(rows + 1) ** -0.5, np.float64(rows) ** -0.5)
        entry = tf.cast(entry, whole.dtype)
        return tf.where(draws < 0.5, -entry, entry)


class Subspace(Change):
    """The downlink, the aggregator and the server optimizer see θ, in place of the weights."""

    def __init__(self, shared: SharedWeights, reseeded: ModelWeights, size: int, seed: int) -> None:
        super().__init__(shared, reseeded)
        self._basis = SubspaceBasis(self.specs, size, seed)
        self.specs = self._basis.specs

    def initialize(self) -> dict[str, Any]:
        return super().initialize() | {averages.IN_SUBSPACE: ()}

    def upload(self, update: Weights) -> Weights:
        return self._times_ratios(self._basis.project(update), 0.5)

    def step(
        self, optimizer: Any, work: Work, state: Any, trainable: Tensors, mean: Tensors
    ) -> tuple[Any, Tensors]:
        coordinates = self._change(trainable, work["start"])
        state, stepped = optimizer.next(state, coordinates, self._times_ratios(mean, 0.25))
        return state, self.from_stepped(stepped, work)

    def from_stepped(self, stepped: Tensors, work: Work) -> Tensors:
        return self._weights(stepped, work["start"])

    def with_weights(self, trainable: Tensors, work: Work) -> Work:
        work = super().with_weights(trainable, work)
        nearest = self.from_stepped(self._change(trainable, work["start"]), work)
        within = weights.norm(weights.subtract(nearest, trainable)) <= 1e-5 * weights.norm(nearest)
        rule = (
            "These weights lie outside the subspace, so clients could not be sent them. Set them "
            "on the state from initialize(), and they become the start."
        )
        with tf.control_dependencies([tf.debugging.Assert(within, [rule])]):
            return collections.OrderedDict(work, round=tf.identity(work["round"]))

    def _change(self, trainable: Tensors, start: Tensors) -> Tensors:
        return self._basis.project(super()._change(trainable, start))

    def _weights(self, change: Tensors, start: Tensors) -> Tensors:
        return super()._weights(self._basis.expand(change), start)

    def _times_ratios(self, tensors: Tensors, power: float) -> Tensors:
        pairs = zip(tensors, self._basis.ratios)
        return tuple(tensor * ratio**power if ratio > 1 else tensor for tensor, ratio in pairs)


def _shares(sizes: list[int], total: int) -> list[int]:
    """Returns min(d, c·√d) for each size d, at least 1, with the c at which they fill `total`."""
    if total >= sum(sizes):
        return sizes
    if total < (least := sum(map(bool, sizes))):
        raise UserError(f"subspace must be at least {least}, a coordinate for each tensor.")
    shares = lambda c: [min(d, max(1, c * math.sqrt(d))) for d in sizes]
    c = scipy.optimize.bisect(lambda c: sum(shares(c)) - total, 0, math.sqrt(max(sizes)) + 1)
    return [math.floor(share + 1e-6) for share in shares(c)]
