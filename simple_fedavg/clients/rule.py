"""What an algorithm may change in a client's training, and in the server's use of the result."""

from typing import Any, NamedTuple

from fed_core.imports import tf


class LocalResult(NamedTuple):
    """What a client's steps came to.

    Attributes:
        update: Δ, its first trainable weights minus its last, after any clipping.
        weight: Its weight in the mean, as float32.
        step_sum: How far its steps would have gone on a constant gradient of 1. For plain SGD that
            is the steps times the rate; momentum lengthens it, and FedProx's pull shortens it.
    """

    update: Any
    weight: Any
    step_sum: Any


class Outcome(NamedTuple):
    """What a rule makes of a client's `LocalResult`.

    Attributes:
        update: What goes to the aggregator.
        report: Floats that are summed over the valid clients, beside the aggregator.
        state: What the client keeps until it next takes part.
    """

    update: Any
    report: Any = ()
    state: Any = ()


class ClientRule:
    """FedAvg's rule, which changes nothing. Another algorithm overrides some of the methods.

    All methods take and return nests of tensors, in a graph. States start as zeros. A client that
    turns out invalid keeps the state that it had, and adds nothing to the sum of the reports.

    Attributes:
        uses_step_sum: Whether it reads `LocalResult.step_sum`, which only SGD has.
        needs_exact_updates: Whether its report stands for what the server computes from each
            client's whole update.
        report_bytes: What a valid client must send, beside its update, to give its report.
    """

    uses_step_sum = False
    needs_exact_updates = False
    report_bytes = 0

    def client_specs(self, trainable: Any) -> Any:
        """Returns the specs of a client's state, given those of the trainable weights."""
        return ()

    def server_specs(self, trainable: Any) -> Any:
        """Returns the specs of the server's state, given those of the trainable weights."""
        return ()

    def message(self, server_state: Any) -> Any:
        """Returns what goes down to each client beside the model. Its bytes are counted."""
        return ()

    def correction(self, message: Any, state: Any) -> Any:
        """Returns what the client adds to each of its gradients, or `()` for nothing."""
        return ()

    def finish(self, result: LocalResult, message: Any, state: Any) -> Outcome:
        """Returns what the client sends and keeps."""
        return Outcome(result.update)

    def combine(
        self, server_state: Any, update: Any, reports: Any, weight: tf.Tensor
    ) -> tuple[Any, Any]:
        """Returns the server optimizer's gradient and the server's next state.

        Args:
            server_state: The state that the round began with.
            update: The aggregate of the clients' updates.
            reports: The sum of their reports.
            weight: The sum of their weights.
        """
        return update, server_state
