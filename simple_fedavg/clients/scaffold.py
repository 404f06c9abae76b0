"""SCAFFOLD: Karimireddy et al., Stochastic Controlled Averaging for Federated Learning, 2020."""

from typing import NamedTuple

from fed_core import weights
from fed_core.checks import check_positive, check_whole
from fed_core.imports import tf
from fed_core.weights import Nest, Specs, Weights
from simple_fedavg.clients.rule import ClientRule, LocalResult, Outcome


class _ClientState(NamedTuple):
    variate: Weights  # cᵢ.
    weight: tf.Tensor  # wᵢ, from the client's first round on; 0 before it.


class _Report(NamedTuple):
    step_sum: tf.Tensor  # τᵢ.
    weight: tf.Tensor  # wᵢ, or 0 in the client's first round.


class Sums(NamedTuple):
    """Sums over the clients that have taken part, or a cohort's addition to them."""

    variates: Weights  # Σ wᵢcᵢ.
    weight: tf.Tensor
    clients: tf.Tensor


class Scaffold(ClientRule):
    """Corrects each local step for client drift, with control variates.

    Client i steps along g - cᵢ + c, where g is its gradient, cᵢ its control variate and c the
    server's. It then adds Δᵢ/τᵢ - c to cᵢ, where τᵢ is the sum of its step sizes (the paper's
    option II). All variates start at zero, and c is sent with the model. The server can compute the
    change of cᵢ from Δᵢ, so unlike in the paper a client uploads only one vector, with τᵢ and its
    weight wᵢ.

    c is the weighted mean of cᵢ over the whole population. A client keeps the weight of its first
    round in that mean. One that has not yet taken part counts with the mean weight of the others.

    Args:
        num_clients: The size of the population that cohorts are drawn from.
        total_weight: The sum of all clients' weights. Give it where large clients are drawn more
            often, since the mean weight of the clients seen then overstates that of the others.
    """

    uses_step_sum = True
    reports_changes = True

    def __init__(self, num_clients: int, total_weight: float | None = None) -> None:
        self._num_clients = check_whole("num_clients", num_clients, 1)
        if total_weight is not None:
            total_weight = check_positive("total_weight", total_weight)
        self._total_weight = total_weight

    def client_specs(self, trainable: Specs) -> _ClientState:
        return _ClientState(trainable, tf.TensorSpec([], tf.float32))

    def server_specs(self, trainable: Specs) -> Sums:
        return Sums(trainable, tf.TensorSpec([], tf.float64), tf.TensorSpec([], tf.float64))

    def message(self, server_state: Sums) -> Weights:
        if self._total_weight:
            total = tf.maximum(server_state.weight, self._total_weight)
            return weights.mean(server_state.variates, total)
        seen = tf.minimum(server_state.clients / self._num_clients, 1)
        return weights.scale(server_state.variates, weights.mean(seen, server_state.weight))

    def correction(self, message: Nest, state: _ClientState) -> Weights:
        return weights.subtract(message, state.variate)

    def finish(self, result: LocalResult, message: Nest, state: _ClientState) -> Outcome:
        gradient = weights.scale(result.update, tf.math.reciprocal_no_nan(result.step_sum))
        moved = weights.subtract(gradient, self.correction(message, state))
        # At a rate of 0 the client has measured no gradient, so its variate must stay.
        variate = tf.cond(tf.equal(result.step_sum, 0), lambda: state.variate, lambda: moved)
        weight = tf.where(state.weight > 0, state.weight, result.weight)
        report = _Report(result.step_sum, state.weight)
        return Outcome(result.update, report, _ClientState(variate, weight))

    def receive(
        self, update: Weights, report: _Report, weight: tf.Tensor
    ) -> tuple[Sums, tf.Tensor]:
        """Returns the client's share of the sums without the term -wᵢc, and that term's wᵢ."""
        joined = tf.cast(tf.equal(report.weight, 0), tf.float64)
        weight = tf.where(report.weight > 0, report.weight, weight)
        gradient = weights.scale(update, tf.math.divide_no_nan(weight, report.step_sum))
        added = Sums(gradient, joined * tf.cast(weight, tf.float64), joined)
        return added, weight * tf.abs(tf.sign(report.step_sum))

    def combine(
        self,
        server_state: Sums,
        update: Weights,
        reports: tuple[Sums, tf.Tensor],
        weight: tf.Tensor,
    ) -> tuple[Weights, Sums]:
        added, moved = reports
        change = weights.subtract(added.variates, weights.scale(self.message(server_state), moved))
        return update, weights.add(server_state, added._replace(variates=change))
