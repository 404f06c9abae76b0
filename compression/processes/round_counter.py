"""The state of every process here: a round counter, which keys the draws and always advances."""

import numpy as np

from fed_core.imports import tff


def initializer() -> tff.Computation:
    """Returns the computation of round 0 at the server."""
    return tff.federated_computation(lambda: tff.federated_value(np.int64(0), tff.SERVER))


def advance(state: tff.Value) -> tff.Value:
    """Returns the next round's number."""
    return tff.federated_map(tff.tensorflow.computation(lambda number: number + 1), state)
