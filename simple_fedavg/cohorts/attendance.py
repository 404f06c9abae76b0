"""A `Cohort`'s sampling probabilities, absences and attackers, as inputs of the round.

A client of weight w that is drawn with probability q counts with the weight w/q.
"""

from typing import Any, NamedTuple

import numpy as np

from fed_core import validity, weights
from fed_core.imports import tf, tff
from simple_fedavg.clients.local_training import ClientSummary, ClientSums
from simple_fedavg.clients.rule import ClientRule
from simple_fedavg.cohorts.cohort import Cohort
from simple_fedavg.keras_model.pure_model import Tally


class Attendance(NamedTuple):
    """What a round knows about one client, besides its data.

    Attributes:
        probability: q, its chance to be in the cohort.
        absent: Whether its update never arrives. It is given no batches, so its weight is 0.
        sent: If it is absent, the bytes that it had uploaded before it was lost.
        attacker: Its number from 1 if it forges its update, and otherwise 0.
    """

    probability: Any
    absent: Any
    sent: Any
    attacker: Any


TYPE = tff.FederatedType(Attendance(np.float64, np.bool_, np.int64, np.int64), tff.CLIENTS)


def arguments(cohort: Cohort) -> tuple[list[Any], list[Attendance]]:
    """Returns the clients' batches and their attendance, in the cohort's order."""
    q, absent, attackers = cohort.probabilities or {}, cohort.absent or {}, cohort.attackers or {}
    return [[] if id_ in absent else data for id_, data in cohort.items()], [
        Attendance(
            np.float64(q.get(id_, 1)),
            np.bool_(id_ in absent),
            np.int64(absent.get(id_, 0)),
            np.int64(attackers.get(id_, 0)),
        )
        for id_ in cohort
    ]


def weighted_verdicts(verdicts: tff.Value, attendance: tff.Value) -> tff.Value:
    """Returns the clients' verdicts with the weights w/q."""

    @tff.tensorflow.computation(validity.VERDICT_TYPE, np.float64)
    def divide(verdict: validity.Verdict, probability: tf.Tensor) -> validity.Verdict:
        return verdict._replace(weight=weights.scale(verdict.weight, 1 / probability))

    return tff.federated_map(divide, (verdicts, attendance.probability))


def weighted_sums(sums: tff.Value, attendance: tff.Value, rule: ClientRule) -> tff.Value:
    """Returns the clients' `ClientSums` divided by q, so their total estimates the population's."""

    @tff.tensorflow.computation(sums.type_signature.member, np.float64)
    def divide(sums: ClientSums, probability: tf.Tensor) -> ClientSums:
        factor = 1 / probability
        return sums._replace(
            weight=weights.scale(sums.weight, factor),
            statistics=weights.scale(sums.statistics, factor),
            tally=_scale_floats(sums.tally, factor),
            report=sums.report if rule.reports_changes else weights.scale(sums.report, factor),
        )

    return tff.federated_map(divide, (sums, attendance.probability))


def cohort_tally(tally: Tally, clients: ClientSummary, attendance: Attendance | None) -> Tally:
    """Rescales the tally from `weighted_sums` to the cohort's actual number of examples.

    The fields of `clients` and `attendance` are vectors. With no attendance nothing was scaled.
    """
    if attendance is None:
        return tally
    examples = tf.cast(tf.where(clients.valid, clients.examples, 0), tf.float64)
    estimate = tf.reduce_sum(examples / attendance.probability)
    return _scale_floats(tally, tf.math.divide_no_nan(tf.reduce_sum(examples), estimate))


def _scale_floats(tally: Tally, factor: tf.Tensor) -> Tally:
    def scale(total: tf.Tensor) -> tf.Tensor:
        return weights.scale(total, factor) if total.dtype.is_floating else total

    return tf.nest.map_structure(scale, tally)
