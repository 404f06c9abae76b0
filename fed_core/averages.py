"""The model that a state stands for: its weights, or the server optimizer's average of them.

An optimizer offers an average through a method `average` of its state, which returns the averaged
tensors as a flat list, or None before the first round.
"""

from typing import Any

from fed_core.errors import UserError
from fed_core.imports import tf, tff

# A key without tensors in a state's `client_work`. It says that the server optimizer sees
# coordinates, which only the process can turn into weights.
IN_SUBSPACE = "in_subspace"


def final_weights(state: Any, process: Any = None) -> tff.learning.models.ModelWeights:
    """Returns the weights to score and export. Those that no optimizer sees are the current ones.

    Args:
        state: A learning process's state, or `ModelWeights`, which are returned as they are.
        process: The state's process. It is needed if the optimizer sees other tensors than the
            model's trainable weights, as in a subspace or beside local layers.
    """
    if isinstance(state, tff.learning.models.ModelWeights):
        return state
    weights = process.get_model_weights(state) if process else state.global_model_weights
    means = _average_in(getattr(state, "finalizer", state))
    if means is None:
        return weights
    if hasattr(process, "weights_for"):  # TFF's own processes step the trainable weights.
        return process.weights_for(state, means)
    work = getattr(state, "client_work", None)
    in_subspace = isinstance(work, dict) and IN_SUBSPACE in work
    if in_subspace or len(means) != len(tf.nest.flatten(weights.trainable)):
        raise UserError(
            "This state holds an average that only its process can turn into weights. In place of "
            "the state, give block_replay.averaged_weights(process, state)."
        )
    return weights._replace(trainable=tf.nest.pack_sequence_as(weights.trainable, means))


def _average_in(node: Any) -> list[Any] | None:
    if isinstance(node, dict):
        node = list(node.values())
    if not isinstance(node, tuple | list):
        return None
    if callable(getattr(node, "average", None)):
        return node.average()  # type: ignore[union-attr]
    return next((found for found in map(_average_in, node) if found is not None), None)
