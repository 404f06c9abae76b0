"""The types of the arguments that the builders of processes and evaluations share."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TypeAlias

from fed_core.imports import keras
from fed_core.weights import Nest

# Whatever `keras.Model.compile` takes as its loss; None stands for the model's compiled one.
Loss: TypeAlias = keras.losses.Loss | Callable | str | Sequence | Mapping | None
# Returns Keras metrics: a list for the first output, or a dict of lists by an output's name.
MetricsFn: TypeAlias = Callable[[], Sequence | Mapping]
# One client's data: a `tf.data.Dataset`, a list of batches, or what `fed_runtime.batched` returns.
Batches: TypeAlias = Iterable[Nest]
