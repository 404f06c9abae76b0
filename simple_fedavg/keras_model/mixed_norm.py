"""BatchNorm that normalizes one block's batch as if it also held rows of the other blocks."""

import contextlib
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

from fed_core.compat import keras_internals
from fed_core.errors import UserError
from fed_core.imports import keras, tf
from simple_fedavg.keras_model import keras_setup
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

    def __init__(self, model: PureModel, layers: Sequence[keras.layers.Layer]) -> None:
        vars(self).update(vars(model))
        for layer in layers:
            if layer.renorm:
                raise UserError(
                    f"A replay pools BatchNormalization's statistics over the blocks, which it "
                    f"cannot do with renorm. Remove that from {layer.name!r}."
                )
        place = {
            id(variable): i for i, variable in enumerate(self.keras_model.non_trainable_weights)
        }
        statistics = [Moments(layer.moving_mean, layer.moving_variance) for layer in layers]
        self.places = tf.nest.map_structure(lambda variable: place[id(variable)], statistics)
        self._layers = layers
        # The layers' extra state is carried from step to step in the tally, like a metric's.
        self._share, self._rows = _zeros(), [_zeros() for _ in layers]
        self._others = tf.nest.map_structure(lambda v: _zeros(v.shape, v.dtype), statistics)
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
                call = functools.partial(self._call, layer, others, rows)
                stack.enter_context(keras_setup.attributes(layer, {"call": call}))
            return super().trace(*args, **kwargs)

    def _call(
        self, layer: keras.Layer, others: Moments, rows: keras.Variable, *args: Any, **kwargs: Any
    ) -> tf.Tensor:
        """Normalizes by the mixed moments, and adds the batch's to the client's own."""
        statistics, updated = Moments(layer.moving_mean, layer.moving_variance), []

        def mix(mean: tf.Tensor, variance: tf.Tensor, inputs: tf.Tensor) -> Moments:
            share, gap = tf.cast(self._share, mean.dtype), mean - others.mean
            count = tf.cast(tf.shape(inputs)[0], rows.dtype)
            step = tf.cast(count / rows.assign(rows + count), mean.dtype)
            for own, new in zip(statistics, (mean, variance + gap**2)):
                updated.append((1 - step) * own + step * new)
            return Moments(
                share * mean + (1 - share) * others.mean,
                share * variance + (1 - share) * (others.variance + share * gap**2),
            )

        with keras_setup.attributes(layer, keras_internals.with_moments(layer, mix)):
            outputs = type(layer).call(layer, *args, **kwargs)
        for own, new in zip(statistics, updated):  # In place of Keras's moving average.
            own.assign(new)
        return outputs


def _zeros(shape: Sequence[int] = (), dtype: str = "float32") -> keras.Variable:
    return keras.Variable("zeros", shape, dtype, trainable=False, autocast=False)
