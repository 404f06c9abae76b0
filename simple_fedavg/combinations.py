"""Refuses combinations of methods that would give wrong results together."""

from typing import Any

from fed_core import delivery, optimizers, validity
from fed_core.errors import UserError
from fed_core.imports import tf, tff
from simple_fedavg.aggregation.mean import MeanFactory
from simple_fedavg.aggregation.robust.factory import RobustFactory
from simple_fedavg.aggregation.robust.mixing import NearestNeighbours
from simple_fedavg.aggregation.sampling import ImportanceSamplingFactory, UniformSamplingFactory
from simple_fedavg.clients.dp_sgd import PrivateTraining
from simple_fedavg.clients.rule import ClientRule, needs_exact_updates
from simple_fedavg.rounds import Round
from simple_fedavg.subspace import Subspace

_SAMPLERS = ImportanceSamplingFactory, UniformSamplingFactory
_MOST_ZEROS, _MOST_ERROR = 1 / 3, 1.0  # The most `Distortion` under a rule that `selects`.


def check(
    parts: Round,
    client_optimizer: tff.learning.optimizers.Optimizer,
    aggregator: validity.ScreeningFactory,
) -> None:
    """Refuses a round whose parts do not go together."""
    rule, name = parts.training.rule, type(parts.training.rule).__name__
    private = parts.aggregation.privacy is not validity.Privacy.NONE
    by_example = isinstance(parts.training, PrivateTraining)
    in_subspace = isinstance(parts.coordinates, Subspace)
    server_keeps = tf.nest.flatten(rule.server_specs(parts.personal.shared.weight_specs.trainable))
    refusals = [
        (
            (private or by_example) and parts.training.statistics,
            "The model keeps statistics of its data, as BatchNormalization does, and they would "
            "reach the server past the differentially private mechanism. Use LayerNormalization "
            "or GroupNormalization instead.",
        ),
        (
            private and parts.training.report_bytes,
            f"{name}'s clients send a report, such as how many steps they took, past the "
            f"differentially private aggregator. Use one or the other.",
        ),
        (
            private and type(rule) is not ClientRule,
            f"{name}'s server learns the clients' total weight, past the differentially private "
            f"aggregator. Use FedAvg, or protect examples by DP-SGD.",
        ),
        (
            (private or by_example) and tf.nest.flatten(parts.personal.client_specs),
            "Differential privacy covers one shared model, and the clients' own would be outside "
            "it. Remove local layers and Ditto.",
        ),
        (
            rule.uses_step_sum and not isinstance(client_optimizer, optimizers.SGD),
            f"{name} divides an update by the sum of its step sizes, which an adaptive optimizer "
            f"does not have. Give the clients SGD, with or without momentum.",
        ),
        (
            needs_exact_updates(rule) and type(aggregator) is not MeanFactory,
            f"{name}'s server needs every client's exact update. Remove the codec, the sampler or "
            f"the aggregator, or use FedNova or FedAvg with it.",
        ),
        (
            in_subspace and (needs_exact_updates(rule) or any(s.shape.rank for s in server_keeps)),
            f"{name}'s server needs whole updates, and a subspace gives it their projections. "
            f"Remove the subspace, or use FedNova or FedAvg in it.",
        ),
        (
            in_subspace and getattr(parts.server_optimizer, "needs_matrices", False),
            "Covariance replay models each layer's matrix, of which a subspace leaves none. Remove "
            "the subspace, and send the change instead.",
        ),
        (
            in_subspace and any(w.constraint for w in parts.model.keras_model.trainable_weights),
            "The model's weights have constraints, which a step in a subspace would break. Remove "
            "the subspace, or the constraints.",
        ),
        (
            isinstance(aggregator, RobustFactory) and parts.training.report_bytes,
            f"{name}'s clients send a report, such as how many steps they took, which is summed "
            f"past the robust rule. One attacker could set it: use FedAvg with the rule.",
        ),
        (
            parts.forging and needs_exact_updates(rule),
            f"{name}'s server computes from each update what the simulation takes from honest "
            f"training, so a forged one would not reach it. Use FedAvg or FedNova, or label_flip.",
        ),
        (
            private and parts.forging and parts.forging.attack.sees_others,
            "This attack's clients read the others' updates, and would carry them past the "
            "differentially private aggregator's account. Use sign_flip, label_flip or gaussian.",
        ),
    ]
    _refuse(refusals)


def check_uplink(aggregator: validity.ScreeningFactory) -> None:
    """Refuses a robust rule with a sampler or a codec that it cannot work with."""
    outside = isinstance(aggregator, _SAMPLERS)
    robust = aggregator.inner if isinstance(aggregator, _SAMPLERS) else aggregator
    if not isinstance(robust, RobustFactory):
        return
    rule, name = robust.rule, type(robust.rule).__name__
    inner: Any = robust.inner
    delivers = delivery.delivers_each(inner)
    unmixed = rule.selects and not isinstance(robust.mixing, NearestNeighbours)
    error, zeros = inner.distortion() if delivers and unmixed else delivery.Distortion()
    _refuse(
        [
            (
                outside or isinstance(inner, _SAMPLERS),
                "Under a sampler most clients would vote zero, and the others enlarge their own "
                "votes by 1/p. Remove the sampler from a robust rule, and draw a smaller cohort.",
            ),
            (
                inner and not rule.takes_codec,
                f"{name} has its own code, of one bit for each weight. Remove the codec.",
            ),
            (
                inner and not delivers,
                f"{name} needs each client's own update, and {type(inner).__name__} is right only "
                f"as a sum. Use a codec that each client runs alone, without error feedback.",
            ),
            (
                zeros > _MOST_ZEROS or error > _MOST_ERROR,
                f"{name} selects among the clients' values, which this codec makes mostly "
                f"{'zeros' if zeros > _MOST_ZEROS else 'noise'}. Use a denser one, such as eden at "
                f"1 bit, or nearest-neighbour mixing, which averages first.",
            ),
        ]
    )


def check_attackers(parts: Round, *, marked: bool) -> None:
    """Refuses an attack without marked attackers, and marked attackers without an attack."""
    if marked != bool(parts.forging):
        raise UserError(
            "An attack and its attackers go together: give build_fed_avg an attack, and pass each "
            "cohort through Attackers.mark."
        )


def check_subspace(aggregator: validity.ScreeningFactory) -> None:
    """Refuses an aggregator that cannot work on a subspace's coordinates."""
    if _factors_matrices(aggregator):
        raise UserError(
            "LowRank and PowerSGD factor each layer's matrix, and a subspace sends only vectors. "
            "Remove the subspace, or use another codec, such as Eden."
        )


def _factors_matrices(aggregator: Any) -> bool:
    """Returns whether an aggregator, or one inside it, compresses by low-rank factors."""
    if getattr(aggregator, "needs_matrices", False):
        return True
    return hasattr(aggregator, "inner") and _factors_matrices(aggregator.inner)


def _refuse(refusals: list[tuple[Any, str]]) -> None:
    for applies, message in refusals:
        if applies:
            raise UserError(message)


def check_probabilities(parts: Round) -> None:
    """Refuses a round that cannot give its clients the weights w/q."""
    if parts.aggregation.privacy is validity.Privacy.CLIENT:
        raise UserError(
            "A cohort drawn by size, or with any probabilities of its own, needs weights that "
            "differential privacy for whole clients does not allow. Draw a Poisson cohort."
        )
    if not parts.aggregation.weighted:
        raise UserError(
            "A cohort drawn by size, or with any probabilities of its own, is unbiased only with "
            "weights, and this aggregator takes none. Draw the cohort uniformly."
        )
