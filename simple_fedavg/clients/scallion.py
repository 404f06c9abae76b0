"""SCALLION: Huang, Li and Li, Stochastic Controlled Averaging for Federated Learning with
Communication Compression, 2023."""

from typing import NamedTuple, Protocol

from fed_core import random_ops, seeds, weights
from fed_core.checks import check_range
from fed_core.imports import tf
from fed_core.weights import Nest, Specs, Weights
from simple_fedavg.clients.rule import ClientRule, LocalResult, Outcome
from simple_fedavg.clients.scaffold import Scaffold, Sums


class Codec(Protocol):
    """What this rule needs of a `compression.Codec`."""

    def encode(self, tensors: Weights, seed: tf.Tensor) -> tf.Tensor: ...

    def decode(self, payload: tf.Tensor, specs: Specs) -> Weights: ...


class _ClientState(NamedTuple):
    variate: Weights  # cᵢ.
    weight: tf.Tensor  # wᵢ, from the client's first round on; 0 before it.
    share: tf.Tensor  # wᵢ over its weight in the latest round, which scales its upload.


class _Report(NamedTuple):
    weight: tf.Tensor  # wᵢ.
    step_sum: tf.Tensor  # wᵢτᵢ.
    joined: tf.Tensor  # 1 and wᵢ in a client's first round, and later zeros.


class _ServerState(NamedTuple):
    sums: Sums
    rounds: tf.Tensor


class Scallion(ClientRule):
    """SCAFFOLD for a compressed uplink. Both sides move their variates by what was decoded.

    Clients train as in `Scaffold`. Client i uploads δᵢ = α·(Δᵢ/τᵢ - c), and adds what the server
    decodes of it to cᵢ. The server steps by τ·(mean δ + c), and keeps c the mean of all cᵢ.

    Unlike in the paper, c may travel down in a codec too. Its error then bends the local steps, but
    enters no variate, and it vanishes with c at the optimum.

    Args:
        num_clients: The size of the population that cohorts are drawn from.
        damping: α. An unbiased codec of squared relative error ω needs about 1/(1 + ω).
        codec: Codes c for the downlink. With None it is sent as it is.
        seed: Makes that codec's draws repeatable.
    """

    uses_step_sum = True
    reports_changes = True

    def __init__(
        self,
        num_clients: int,
        damping: float = 1.0,
        codec: Codec | None = None,
        seed: int | None = None,
    ) -> None:
        check_range("damping", damping, 1e-6, 1)
        self._exact, self._damping = Scaffold(num_clients), damping
        self._codec, self._seed = codec, seeds.check(seed)

    def client_specs(self, trainable: Specs) -> _ClientState:
        return _ClientState(trainable, tf.TensorSpec([]), tf.TensorSpec([]))

    def server_specs(self, trainable: Specs) -> _ServerState:
        return _ServerState(self._exact.server_specs(trainable), tf.TensorSpec([], tf.int64))

    def message(self, server_state: _ServerState) -> Nest:
        variate = self._exact.message(server_state.sums)
        if self._codec is None:
            return variate
        with random_ops.seeded(seed := seeds.derive(self._seed, "variate", server_state.rounds)):
            return self._codec.encode(variate, seed)

    def correction(self, message: Nest, state: _ClientState) -> Weights:
        return weights.subtract(self._received(message, state), state.variate)

    def finish(self, result: LocalResult, message: Nest, state: _ClientState) -> Outcome:
        weight = tf.where(state.weight > 0, state.weight, result.weight)
        share = tf.math.divide_no_nan(weight, result.weight)
        gradient = weights.scale(result.update, tf.math.reciprocal_no_nan(result.step_sum))
        change = weights.subtract(gradient, self._received(message, state))
        # At a rate of 0 the client has measured no gradient, so its variate must stay.
        factor = self._damping * share * tf.abs(tf.sign(result.step_sum))
        joined = tf.stack([1.0, weight]) * tf.cast(tf.equal(state.weight, 0), tf.float32)
        report = _Report(weight, weight * result.step_sum, joined)
        kept = _ClientState(state.variate, weight, share)
        return Outcome(weights.scale(change, factor), report, kept)

    def after_upload(self, sent: Weights, state: _ClientState) -> _ClientState:
        change = weights.scale(sent, tf.math.reciprocal_no_nan(state.share))
        return state._replace(variate=weights.add(state.variate, change))

    def combine(
        self, server_state: _ServerState, update: Weights, reports: _Report, weight: tf.Tensor
    ) -> tuple[Weights, _ServerState]:
        added, (clients, joined) = weights.scale(update, weight), tf.unstack(reports.joined)
        variate = self._exact.message(server_state.sums)
        gradient = weights.add(weights.mean(added, reports.weight), variate)
        new = Sums(added, tf.cast(joined, tf.float64), tf.cast(clients, tf.float64))
        state = _ServerState(weights.add(server_state.sums, new), server_state.rounds + 1)
        return weights.scale(gradient, weights.mean(reports.step_sum, reports.weight)), state

    def _received(self, message: Nest, state: _ClientState) -> Weights:
        if self._codec is None:
            return message
        return tuple(
            self._codec.decode(message, list(map(tf.TensorSpec.from_tensor, state.variate)))
        )
