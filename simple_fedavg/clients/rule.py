"""The interface for algorithms that change local training, such as SCAFFOLD and FedNova."""

from typing import Any, NamedTuple

from fed_core import weights
from fed_core.imports import tf


class LocalResult(NamedTuple):
    """The result of a client's local steps, as `ClientRule.finish` receives it.

    Attributes:
        update: Δ, its trainable weights before training minus those after, with any clipping.
        weight: Its weight in the mean, as float32.
        step_sum: How far its steps would have gone on a constant gradient of 1. For plain SGD that
            is the steps times the rate; momentum lengthens it, and FedProx's pull shortens it. It
            is `()` unless the rule sets `uses_step_sum`.
    """

    update: Any
    weight: Any
    step_sum: Any


class Outcome(NamedTuple):
    """What `ClientRule.finish` returns: what a client sends, and what it keeps.

    Attributes:
        update: What goes to the aggregator, and so through any sampler and codec.
        report: Float tensors that go to the server too, uncompressed. Their bytes are counted.
        state: What the client keeps until it next takes part.
    """

    update: Any
    report: Any = ()
    state: Any = ()


class ClientRule:
    """The base class of algorithms. As it stands it is FedAvg; a subclass overrides methods.

    All methods take and return nests of tensors, in a graph. States start as zeros. A client that
    turns out invalid keeps the state that it had, and adds nothing to the sum of the reports.

    `correction` and `finish` run at a client, and the others at the server. Only the message, the
    update and the report pass between the two, so a rule cannot send bytes that are not counted.

    Attributes:
        uses_step_sum: Whether it reads `LocalResult.step_sum`, which only SGD has.
        reports_changes: Whether its server accumulates the reports over the rounds. If not, their
            sum estimates the population's, so each is divided by its client's cohort probability.
    """

    uses_step_sum = False
    reports_changes = False

    def client_specs(self, trainable: Any) -> Any:
        """Returns the specs of a client's state, given those of the trainable weights."""
        return ()

    def server_specs(self, trainable: Any) -> Any:
        """Returns the specs of the server's state, given those of the trainable weights."""
        return ()

    def message(self, server_state: Any) -> Any:
        """Returns what each client receives along with the model. Its bytes are counted."""
        return ()

    def correction(self, message: Any, state: Any) -> Any:
        """Returns what the client adds to each of its gradients, or `()` for nothing."""
        return ()

    def finish(self, result: LocalResult, message: Any, state: Any) -> Outcome:
        """Returns what the client sends and keeps."""
        return Outcome(result.update)

    def receive(self, update: Any, report: Any, weight: tf.Tensor) -> Any:
        """Returns the float tensors that the server adds up for one client, from what it sent.

        A rule that overrides this needs each client's exact update, and so the plain mean.
        """
        return report

    def combine(
        self, server_state: Any, update: Any, reports: Any, weight: tf.Tensor
    ) -> tuple[Any, Any]:
        """Returns the server optimizer's gradient and the server's next state.

        Args:
            server_state: The state that the round began with.
            update: The aggregate of the clients' updates.
            reports: The sum of their reports, or of the results of `receive`.
            weight: The sum of their weights.
        """
        return update, server_state


def needs_exact_updates(rule: ClientRule) -> bool:
    """Tells whether the rule's server looks at the update of each client."""
    return type(rule).receive is not ClientRule.receive


def report_bytes(rule: ClientRule, trainable: Any) -> int:
    """Returns the size of a client's report, given the specs of the trainable weights."""
    if type(rule).finish is ClientRule.finish:
        return 0
    with tf.Graph().as_default():
        zeros, one = weights.zeros_like, tf.ones([])
        result = LocalResult(zeros(trainable), one, one if rule.uses_step_sum else ())
        message = rule.message(zeros(rule.server_specs(trainable)))
        outcome = rule.finish(result, message, zeros(rule.client_specs(trainable)))
        return weights.num_bytes(outcome.report)
