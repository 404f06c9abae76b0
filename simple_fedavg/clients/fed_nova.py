"""FedNova: Wang et al., Tackling the Objective Inconsistency Problem in Heterogeneous Federated
Optimization, 2020."""

from fed_core import weights
from fed_core.imports import tf
from fed_core.weights import Nest, Weights
from simple_fedavg.clients.rule import ClientRule, LocalResult, Outcome


class FedNova(ClientRule):
    """Normalizes each update by its local steps, so that clients with more do not dominate.

    Client i sends Δᵢ/τᵢ and τᵢ, and the server steps by mean(τ)·mean(Δ/τ), with the clients' usual
    weights in both means. τᵢ is the sum of its step sizes, counting momentum and FedProx's pull.
    """

    uses_step_sum = True

    def finish(self, result: LocalResult, message: Nest, state: Nest) -> Outcome:
        return Outcome(
            update=weights.scale(result.update, tf.math.reciprocal_no_nan(result.step_sum)),
            report=result.weight * result.step_sum,
        )

    def combine(
        self, server_state: Nest, update: Weights, reports: Nest, weight: tf.Tensor
    ) -> tuple[Weights, Nest]:
        return weights.scale(update, weights.mean(reports, weight)), server_state
