"""BatchNorm that normalizes one block's batch as if it also held rows of the other blocks."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple
from unittest import mock

from fed_core.compat import keras_internals
from fed_core.errors import UserError
from fed_core.imports import tf
from simple_fedavg.keras_model.pure_model import ModelWeights, PureModel, Tally


class Moments(NamedTuple):
    """The mean and the variance of a layer's inputs."""

    mean: Any
    variance: Any


class MixedNormModel(PureModel):
    """A model whose BatchNorm layers mix each batch's moments with the other blocks' in training.

    A client starts with the other blocks' moments in the layers' moving statistics. It ends with
    its own there, over all its batches: the mean, and the mean square about the mean that it
    started with. Both are linear in the rows, so the server may average them over the clients.

    Args:
        model: The model, which stays as it is.
        layers: Those of its BatchNorm layers that are to mix.

    Attributes:
        places: For each such layer, the indices of its statistics among the non-trainable weights.
    """

    def __init__(self, model: PureModel, layers: Sequence[tf.keras.layers.Layer]) -> None:
        vars(self).update(vars(model))
        for layer in layers:
            if layer.renorm or layer.virtual_batch_size:
                raise UserError(
                    f"A replay pools BatchNormalization's statistics over the blocks, which it "
                    f"cannot do with renorm or virtual_batch_size. Remove that from {layer.name!r}."
                )
        place = {id(variable): i for i, variable in enumerate(self.keras.non_trainable_weights)}
        statistics = [Moments(layer.moving_mean, layer.moving_variance) for layer in layers]
        self.places = tf.nest.map_structure(lambda variable: place[id(variable)], statistics)
        self._layers = layers
        # The layers' extra state is carried from step to step in the tally, like a metric's.
        self._share, self._rows = tf.Variable(0.0), [tf.Variable(0.0) for _ in layers]
        self._others = tf.nest.map_structure(lambda v: tf.Variable(tf.zeros_like(v)), statistics)
        carried = tf.nest.flatten([self._rows, self._share, self._others])
        self._metric_variables = [*self._metric_variables, *carried]
        specs = tuple(tf.TensorSpec(v.shape, v.dtype) for v in self._metric_variables)
        self.tally_specs = self.tally_specs._replace(metrics=specs)

    def first_tally(self, start: ModelWeights, block_share: Any) -> Tally:
        given = block_share, *(start.non_trainable[i] for i in tf.nest.flatten(self.places))
        tally = self.empty_tally()
        return tally._replace(metrics=(*tally.metrics[: -len(given)], *given))

    def trace(self, *args: Any, **kwargs: Any) -> Any:
        with contextlib.ExitStack() as stack:
            for layer, others, rows in zip(self._layers, self._others, self._rows):
                mix = functools.partial(self._mix, layer, others, rows)
                changes = keras_internals.with_moments(layer, mix)
                stack.enter_context(mock.patch.dict(vars(layer), changes))
            return super().trace(*args, **kwargs)

    def _mix(
        self,
        layer: tf.keras.layers.Layer,
        others: Moments,
        rows: tf.Variable,
        of_batch: Callable[..., Any],
        inputs: tf.Tensor,
        *args: Any,
        **kwargs: Any,
    ) -> Moments:
        """Returns the moments to normalize by, and adds the batch's to the client's own."""
        mean, variance = of_batch(inputs, *args, **kwargs)
        share, gap = tf.cast(self._share, mean.dtype), mean - others.mean
        count = tf.cast(tf.shape(inputs)[0], rows.dtype)
        step = tf.cast(count / rows.assign_add(count), mean.dtype)
        for own, new in ((layer.moving_mean, mean), (layer.moving_variance, variance + gap**2)):
            own.assign((1 - step) * own + step * new)
        return Moments(
            share * mean + (1 - share) * others.mean,
            share * variance + (1 - share) * (others.variance + share * gap**2),
        )
