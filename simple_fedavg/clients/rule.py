"""The interface for algorithms that change local training, such as FedProx and SCAFFOLD."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from fed_core import weights
from fed_core.errors import UserError
from fed_core.imports import tf
from fed_core.weights import Nest, Specs, Weights


class Step(NamedTuple):
    """One local step, as `ClientRule.direction` sees it. Weights are the shared trainable ones.

    Attributes:
        weights: w, before this step.
        start: w₀, as the client received them.
        gradient: That of the batch's loss at w.
        gradient_at: Gives the gradient at other weights, on the same batch and dropout masks.
        message: What `ClientRule.message` sent in this round.
        state: What the client kept from its last round.
    """

    weights: Weights
    start: Weights
    gradient: Weights
    gradient_at: Callable[[Weights], Weights]
    message: Nest = ()
    state: Nest = ()


class LocalResult(NamedTuple):
    """The result of a client's local steps, as `ClientRule.finish` receives it.

    Attributes:
        update: Δ, its trainable weights before training minus those after, with any clipping.
        weight: Its weight in the mean, as float32.
        step_sum: How far its steps would have gone on a constant gradient of 1. For plain SGD that
            is the steps times the rate; momentum lengthens it, and FedProx's pull shortens it. It
            is `()` unless the rule sets `uses_step_sum`.
    """

    update: Weights
    weight: tf.Tensor
    step_sum: tf.Tensor


class Outcome(NamedTuple):
    """What `ClientRule.finish` returns: what a client sends, and what it keeps.

    Attributes:
        update: What goes to the aggregator, and so through any sampler and codec.
        report: Float tensors that go to the server too, uncompressed. Their bytes are counted.
        state: What the client keeps until it next takes part.
    """

    update: Weights
    report: Nest = ()
    state: Nest = ()


class ClientRule:
    """The base class of algorithms. As it stands it is FedAvg; a subclass overrides methods.

    All methods take and return nests of tensors, in a graph. States start as zeros. A client that
    turns out invalid keeps the state that it had, and adds nothing to the sum of the reports.

    `correction`, `direction`, `finish` and `after_upload` run at a client, and the others at the
    server. Only the message, the update and the report pass between the two, so a rule cannot send
    bytes that are not counted.

    Attributes:
        uses_step_sum: Whether it reads `LocalResult.step_sum`, which only SGD has.
        reports_changes: Whether its server accumulates the reports over the rounds. If not, their
            sum estimates the population's, so each is divided by its client's cohort probability.
        keeps_optimizer: Whether a client's optimizer goes on from its last round's state.
    """

    uses_step_sum = False
    reports_changes = False
    keeps_optimizer = False

    def client_specs(self, trainable: Specs) -> Nest:
        """Returns the specs of a client's state, given those of the trainable weights."""
        return ()

    def server_specs(self, trainable: Specs) -> Nest:
        """Returns the specs of the server's state, given those of the trainable weights."""
        return ()

    def message(self, server_state: Nest) -> Nest:
        """Returns what each client receives along with the model. Its bytes are counted."""
        return ()

    def correction(self, message: Nest, state: Nest) -> Weights:
        """Returns what the client adds to all its gradients in this round, or `()` for nothing."""
        return ()

    def direction(self, step: Step) -> Weights:
        """Returns what the client's optimizer takes in place of this step's gradient."""
        return step.gradient

    def finish(self, result: LocalResult, message: Nest, state: Nest) -> Outcome:
        """Returns what the client sends and keeps."""
        return Outcome(result.update, state=state)

    def after_upload(self, sent: Weights, state: Nest) -> Nest:
        """Returns what the client keeps, given its update as the server decoded it."""
        return state

    def receive(self, update: Weights, report: Nest, weight: tf.Tensor) -> Nest:
        """Returns the float tensors that the server adds up for one client, from what it sent.

        A rule that overrides this needs each client's exact update, and so the plain mean.
        """
        return report

    def combine(
        self, server_state: Nest, update: Weights, reports: Nest, weight: tf.Tensor
    ) -> tuple[Weights, Nest]:
        """Returns the server optimizer's gradient and the server's next state.

        Args:
            server_state: The state that the round began with.
            update: The aggregate of the clients' updates.
            reports: The sum of their reports, or of the results of `receive`.
            weight: The sum of their weights.
        """
        return update, server_state


class Chain(NamedTuple):
    """Rules that act together.

    Attributes:
        main: The one rule that may do more than to change a step's direction.
        steering: The rules whose `direction` is applied to each step, in order.
    """

    main: ClientRule
    steering: tuple[ClientRule, ...]

    @classmethod
    def of(cls, rules: Sequence[ClientRule]) -> "Chain":
        """Returns the chain of these rules; of none, FedAvg."""
        if wrong := [each for each in rules if not isinstance(each, ClientRule)]:
            raise UserError(
                f"algorithm is a ClientRule, such as Scaffold(num_clients), a list of them, or "
                f"None, not {wrong[0]!r}."
            )
        main, *others = [each for each in rules if does_more_than_steer(each)] or [ClientRule()]
        if others:
            raise UserError(
                f"{type(main).__name__} and {type(others[0]).__name__} both override more than "
                f"direction. Remove one of them."
            )
        return cls(main, tuple(each for each in rules if overrides(each, "direction")))


def overrides(rule: ClientRule, name: str) -> bool:
    """Tells whether the rule differs from FedAvg in this method or attribute."""
    own = getattr(rule, name)
    return getattr(own, "__func__", own) is not getattr(ClientRule, name)


def does_more_than_steer(rule: ClientRule) -> bool:
    """Tells whether the rule overrides anything but `direction`."""
    names = (name for name in vars(ClientRule) if not name.startswith("_"))
    return any(overrides(rule, name) for name in names if name != "direction")


def report_bytes(rule: ClientRule, trainable: Specs) -> int:
    """Returns the size of a client's report, given the specs of the trainable weights."""
    if not overrides(rule, "finish"):
        return 0
    with tf.Graph().as_default():
        zeros, one = weights.zeros_like, tf.ones([])
        result = LocalResult(zeros(trainable), one, one if rule.uses_step_sum else ())
        message = rule.message(zeros(rule.server_specs(trainable)))
        outcome = rule.finish(result, message, zeros(rule.client_specs(trainable)))
        return weights.num_bytes(outcome.report)
