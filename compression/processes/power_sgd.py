"""PowerSGD: Vogels, Karimireddy and Jaggi, Practical Low-Rank Gradient Compression for Distributed
Optimization, 2019."""

from typing import Any, NamedTuple

from compression.processes.nests import Nest
from compression.processes.uplink import SCALAR_BYTES, measure
from compression.transforms import draws
from compression.vectors import Tensors
from fed_core import measurements, seeds, validity, weights
from fed_core.checks import check_whole
from fed_core.errors import UserError
from fed_core.imports import tf, tff

MAX_RANK = 1024
_NUDGE = 1e-6  # Beside a Q of norm 1.


class _State(NamedTuple):
    round: Any
    rights: Any  # Each matrix's Q, with orthonormal columns.


class _Offer(NamedTuple):
    """What a client has between its two uploads."""

    tensors: Any  # Δᵢ + eᵢ; zeros if it sends nothing.
    weight: Any
    sends: Any


class PowerSgdFactory(validity.ScreeningFactory):
    """Averages each matrix through one step of power iteration, with error feedback.

    Client i has Mᵢ = Δᵢ + eᵢ. It receives Q, and sends MᵢQ; the server makes the mean's columns
    orthonormal, as P. It receives P, sends Qᵢ = MᵢᵀP, and keeps eᵢ = Mᵢ - PQᵢᵀ. The result is
    P·mean(Qᵢ)ᵀ, and mean(Qᵢ) is the next round's Q. A tensor's last axis gives the columns.
    One that its factors would not shrink, such as a bias, is sent whole.

    The authors' code takes the cohort's result from each Mᵢ, which leaves errors that cancel only
    if the same clients meet again with the same weights. Here eᵢ is the client's own. Inside a
    sampler, a client that is not selected sends and receives nothing, and keeps eᵢ.

    Args:
        rank: The columns of P and Q.
        seed: Fixes the first Q.
        measure_error: Also reports `aggregate_error`, against the exact mean of the Mᵢ.
    """

    needs_matrices = True

    def __init__(self, rank: int = 2, *, seed: int | None = None, measure_error: bool = False):
        self.rank = check_whole("rank", rank, 1, MAX_RANK)
        self._seed, self._measure_error = seeds.check(seed), measure_error

    def create_screened(self, value_type: tff.Type) -> validity.Aggregation:
        nest = Nest(value_type)
        layout = _Layout(nest.specs, self.rank)
        error_specs = layout.matrix_specs()
        error_type = tff.types.tensorflow_to_type(error_specs)

        @tff.tensorflow.computation
        def first_state() -> _State:
            zeros = [tf.zeros([spec.shape[1], self.rank], spec.dtype) for spec in error_specs]
            return self._state(tf.zeros([], tf.int64), zeros)

        @tff.tensorflow.computation(nest.type, validity.VERDICT_TYPE, error_type)
        def add_error(value: Any, verdict: validity.Verdict, errors: Tensors) -> _Offer:
            matrices, whole = layout.split(nest.flatten(value))
            total = layout.join(weights.add(matrices, errors), whole)
            norm = tf.where(verdict.norm > 0, weights.norm(total), 0)
            verdict = self.judge(total, verdict.weight, verdict.key, norm)
            sends = verdict.norm > 0
            return _Offer(validity.zero_unless(sends, total), verdict.weight, sends)

        @tff.tensorflow.computation
        def first_upload(offer: _Offer, rights: Tensors) -> Any:
            matrices, whole = layout.split(offer.tensors)
            products = [m @ q for m, q in zip(matrices, rights)]
            uplink = SCALAR_BYTES + tf.cast(offer.sends, tf.int64) * layout.uplink_bytes
            counts = uplink, offer.sends, offer.weight > 0
            return weights.scale((products, whole), offer.weight), counts

        @tff.tensorflow.computation
        def orthonormal(products: Tensors) -> Tensors:
            return [tf.linalg.qr(_unit(product)).q for product in products]

        @tff.tensorflow.computation
        def second_upload(offer: _Offer, lefts: Tensors, errors: Tensors) -> Any:
            matrices, _ = layout.split(offer.tensors)
            rights = [tf.matmul(m, p, transpose_a=True) for m, p in zip(matrices, lefts)]
            left_out = lambda: weights.subtract(matrices, _products(lefts, rights))
            errors = tf.cond(offer.sends, left_out, lambda: errors)
            return weights.scale(rights, offer.weight), errors

        @tff.tensorflow.computation
        def conclude(state: _State, lefts: Any, rights: Any, whole: Any, weight: Any) -> Any:
            total = layout.join(_products(lefts, rights), whole)
            mean = nest.restore(weights.mean(total, weight))
            return self._state(state.round + 1, rights), mean, total

        @tff.tensorflow.computation
        def add_factors(traffic: measurements.Traffic) -> measurements.Traffic:
            """Q and P go down to each client that uploads."""
            downlink = tf.cast(traffic.uploads, tf.int64) * layout.factor_bytes
            return traffic._replace(downlink=downlink)

        def aggregate(state: tff.Value, value: tff.Value, verdict: tff.Value, errors: Any) -> Any:
            offers = tff.federated_map(add_error, (value, verdict, errors))
            sent, counts = tff.federated_map(
                first_upload, (offers, tff.federated_broadcast(state.rights))
            )
            products, whole = tff.federated_sum(sent)
            lefts = tff.federated_map(orthonormal, products)
            sent, errors = tff.federated_map(
                second_upload, (offers, tff.federated_broadcast(lefts), errors)
            )
            sums = tff.federated_sum(sent), whole, tff.federated_sum(offers.weight)
            state, mean, total = tff.federated_map(conclude, (state, lefts, *sums))
            traffic = tff.federated_map(add_factors, measurements.traffic(*counts))
            measured = measure(nest, total, offers, traffic, self._measure_error)
            return validity.Aggregated(state, mean, traffic, measured, errors)

        initialize = tff.federated_computation(lambda: tff.federated_eval(first_state, tff.SERVER))
        return validity.Aggregation(initialize, aggregate, client_specs=error_specs)

    def _state(self, number: tf.Tensor, rights: Tensors) -> _State:
        """Makes each Q orthonormal, which changes no result and keeps MᵢQ as large as Mᵢ.

        A random nudge gives the first Q, and revives a column that a round has left at zero.
        """
        key = draws.key_of(seeds.derive(self._seed, "power_sgd", number))
        nudges = [draws.normal(key + i, draws.Stream.SKETCH, q.shape) for i, q in enumerate(rights)]
        nudged = [_unit(q) + _NUDGE * tf.cast(n, q.dtype) for q, n in zip(rights, nudges)]
        return _State(number, [tf.linalg.qr(q).q for q in nudged])


class _Layout:
    """Which tensors are factored, and what that costs a client that uploads.

    Attributes:
        factor_bytes: Of all P and Q, which go both ways.
        uplink_bytes: Of those, and of the tensors that are sent whole.
    """

    def __init__(self, specs: list[tf.TensorSpec], rank: int) -> None:
        self._specs, self._shapes, self.factor_bytes = specs, {}, 0
        for index, spec in enumerate(specs):
            rows, columns = (part.num_elements() for part in (spec.shape[:-1], spec.shape[-1:]))
            if rank * (rows + columns) < rows * columns:
                self._shapes[index] = rows, columns
                self.factor_bytes += rank * (rows + columns) * spec.dtype.size
        if not self._shapes:
            raise UserError(
                f"PowerSGD at rank {rank} would shrink none of the tensors that clients send. "
                f"Lower the rank, or use another codec."
            )
        whole = [spec for index, spec in enumerate(specs) if index not in self._shapes]
        self.uplink_bytes = self.factor_bytes + weights.num_bytes(whole)

    def matrix_specs(self) -> list[tf.TensorSpec]:
        """Returns the specs of the matrices."""
        return [tf.TensorSpec(shape, self._specs[i].dtype) for i, shape in self._shapes.items()]

    def split(self, tensors: Tensors) -> tuple[Tensors, Tensors]:
        """Returns the matrices, and the tensors that are sent whole."""
        matrices = [tf.reshape(tensors[i], shape) for i, shape in self._shapes.items()]
        return matrices, [t for i, t in enumerate(tensors) if i not in self._shapes]

    def join(self, matrices: Tensors, whole: Tensors) -> Tensors:
        """Undoes `split`."""
        sources = {True: iter(matrices), False: iter(whole)}
        return [
            tf.reshape(next(sources[i in self._shapes]), spec.shape)
            for i, spec in enumerate(self._specs)
        ]


def _products(lefts: Tensors, rights: Tensors) -> Tensors:
    return [tf.matmul(p, q, transpose_b=True) for p, q in zip(lefts, rights)]


def _unit(matrix: tf.Tensor) -> tf.Tensor:
    """Scales a matrix to a norm of 1, unless it is zero, so that no square overflows."""
    return weights.mean(matrix, weights.norm(matrix))
