"""A sequence inside a compiled function: packed batches, or the handle of a `tf.data.Dataset`."""

from collections.abc import Callable
from typing import Any, NamedTuple

from fed_core.imports import tf
from fed_runtime.backends.tf_graph import control_flow
from fed_runtime.backends.tf_graph.tapes import Track
from fed_runtime.ir.elements import Element

Step = Callable[[list[tf.Tensor], Any], list[tf.Tensor]]


class Packed(NamedTuple):
    """Batches `first` to `stop`; batch b is the rows from `starts[b]` to `starts[b + 1]`.

    With `stacked`, the leaves have a leading axis of clients whose batches have the same sizes.
    """

    element: Element
    leaves: list[tf.Tensor]
    starts: tf.Tensor  # int32[batches + 1, 1]
    first: tf.Tensor
    stop: tf.Tensor
    stacked: bool = False

    def batch(self, index: tf.Tensor) -> Any:
        """Returns one element."""
        begin, end = tf.gather(self.starts, index), tf.gather(self.starts, index + 1)
        if self.stacked:
            offset = tf.gather(self.starts, self.first)
            cuts = [leaf[:, (begin - offset)[0] : (end - offset)[0]] for leaf in self.leaves]
        else:
            cuts = [tf.strided_slice(leaf, begin, end, [1]) for leaf in self.leaves]
        for cut, spec in zip(cuts, self.element.specs):
            cut.set_shape([None] * self.stacked + spec.shape.as_list())
        return self.element.pack(cuts)

    def handle(self) -> tf.Tensor:
        """Returns the same batches as a dataset, for ops that take nothing else."""
        indices = tf.data.Dataset.from_tensor_slices(tf.range(self.first, self.stop))
        batch = tf.autograph.experimental.do_not_convert(lambda index: self.batch(index))
        return tf.data.experimental.to_variant(indices.map(batch))


def as_tensor(value: Any) -> tf.Tensor:
    """Returns a tensor as it is, packed batches as a dataset, and a tape's stack as a list."""
    return value.handle() if isinstance(value, Packed | Track) else value


def reduce(
    sequence: Packed | tf.Tensor,
    element: Element,
    start: list[tf.Tensor],
    shapes: list[tf.TensorShape],
    step: Step,
) -> tuple[tf.Tensor, list[tf.Tensor]]:
    """Loops over a sequence. Returns a tensor that is ready when the loop is, and the state."""
    if isinstance(sequence, Packed):
        advance = lambda i, state: step(state, sequence.batch(i))
        return control_flow.count_loop(sequence.first, sequence.stop, advance, start, shapes)

    options = tf.data.Options()  # Tuning a pipeline takes longer than reading a client's data.
    options.autotune.enabled = False
    options.experimental_optimization.apply_default_optimizations = False
    dataset = tf.data.experimental.from_variant(sequence, element.structure)
    iterator = iter(dataset.with_options(options))

    def read(_: tf.Tensor, state: list[tf.Tensor]) -> tuple[tf.Tensor, list[tf.Tensor]]:
        item = iterator.get_next_as_optional()
        more = item.has_value()
        return more, control_flow.when(more, lambda: step(state, item.get_value()), state)

    return control_flow.loop(lambda more: more, read, tf.constant(True), start, shapes)
