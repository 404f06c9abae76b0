"""Between a TFF type's nest of tensors and the flat list that a codec takes."""

from typing import Any

from compression.codec import checked_specs
from compression.vectors import Tensors
from fed_core import weights
from fed_core.errors import UserError
from fed_core.imports import tf, tff


class Nest:
    """The values of one TFF type. `specs` are at least float32, which is safe to add up in."""

    def __init__(self, value_type: tff.Type):
        if not tff.types.is_structure_of_tensors(value_type):
            raise UserError(f"Only a nest of float tensors can be coded, not {value_type}.")
        self._nest = tff.types.type_to_tf_tensor_specs(weights.with_containers(value_type))
        self._leaves = checked_specs(tf.nest.flatten(self._nest))
        wide = lambda dtype: dtype if dtype.size >= 4 else tf.float32
        self.specs = [tf.TensorSpec(leaf.shape, wide(leaf.dtype)) for leaf in self._leaves]
        self.type = tff.types.tensorflow_to_type(self._nest)
        self.flat_type = tff.types.tensorflow_to_type(self.specs)

    def flatten(self, value: Any) -> Tensors:
        return [tf.cast(t, s.dtype) for t, s in zip(tf.nest.flatten(value), self.specs)]

    def restore(self, tensors: Tensors) -> Any:
        leaves = [tf.cast(t, leaf.dtype) for t, leaf in zip(tensors, self._leaves)]
        return tf.nest.pack_sequence_as(self._nest, leaves)
