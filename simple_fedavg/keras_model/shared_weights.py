"""Which of a model's weights travel between the server and the clients."""

import itertools
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from fed_core.imports import keras, tf
from simple_fedavg.keras_model.pure_model import ModelWeights, PureModel


class SharedWeights:
    """Splits a model's weights into the shared and the local ones, each in the model's order.

    The downlink, the algorithm, the aggregator and the server optimizer see only the shared ones.
    `initial_weights` and `weight_specs` are as in `PureModel`, for the shared weights only.

    Args:
        model: The whole model.
        local: Its variables that never travel.
    """

    def __init__(self, model: PureModel, local: Collection[keras.Variable] = ()) -> None:
        ids = set(map(id, local))
        variables = model.keras_model.trainable_weights, model.keras_model.non_trainable_weights
        self._is_local = ModelWeights(*([id(v) in ids for v in part] for part in variables))
        self.initial_weights = self.of(model.initial_weights)
        self.weight_specs = self.of(model.weight_specs)

    def of(self, whole: ModelWeights) -> ModelWeights:
        """Returns the shared ones among a whole model's weights."""
        is_shared = ([not local for local in part] for part in self._is_local)
        return ModelWeights(*map(tuple, map(itertools.compress, whole, is_shared)))

    def local(self, whole: ModelWeights) -> ModelWeights:
        """Returns the local ones among a whole model's weights."""
        return ModelWeights(*map(tuple, map(itertools.compress, whole, self._is_local)))

    def joined(self, shared: ModelWeights, local: ModelWeights) -> ModelWeights:
        """Returns the whole model's weights, from its shared and its local ones."""
        return ModelWeights(*map(_interleaved, self._is_local, shared, local))

    def trainable(self, whole: Sequence[Any]) -> tuple[Any, ...]:
        """Picks the shared entries from a sequence with one for each trainable weight."""
        return self.of(ModelWeights(whole, ())).trainable

    def added(self, whole: Sequence[tf.Tensor], shared: Sequence[tf.Tensor]) -> tuple[Any, ...]:
        """Adds `shared` to the shared entries of `whole`, which has one per trainable weight."""
        pairs, terms = zip(whole, self._is_local.trainable), iter(shared)
        return tuple(tensor if is_local else tensor + next(terms) for tensor, is_local in pairs)


def is_pretrained(start: np.ndarray, reseeded: np.ndarray) -> bool:
    """Tells whether a tensor's initial value is pretrained, so that a client cannot generate it.

    That is assumed if it is the same under another seed, and its elements are not all equal.
    """
    return np.array_equal(start, reseeded) and bool(np.any(start != start.ravel()[:1]))


def _interleaved(is_local: list[bool], shared: Sequence[Any], local: Sequence[Any]) -> tuple:
    sources = iter(shared), iter(local)
    return tuple(next(sources[choice]) for choice in is_local)
