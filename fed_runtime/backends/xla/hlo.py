"""Has TensorFlow write a function as HLO, and turns that into the JSON that the worker reads."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fed_core.compat import private
from fed_core.imports import tf
from fed_runtime.backends.xla.facts import Array
from fed_xla.records import Spec

_TYPES = {  # For each of XLA's types: ours, and the field of a literal that has its values.
    "PRED": (tf.bool, "preds"),
    "BF16": (tf.bfloat16, "bf16s"),
    **{f"F{bits}": (tf.as_dtype(f"float{bits}"), f"f{bits}s") for bits in (16, 32, 64)},
    **{f"S{bits}": (tf.as_dtype(f"int{bits}"), f"s{bits}s") for bits in (8, 16, 32, 64)},
    **{f"U{bits}": (tf.as_dtype(f"uint{bits}"), f"u{bits}s") for bits in (8, 16, 32, 64)},
}
_UNUSED_FIELDS = {"frontend_attributes", "literal", "metadata", "name", "shape", "statistics_viz"}
_KEPT_IN_MEMORY = {"convolution", "dot", "gather", "reduce-window", "scatter", "while"}


def spec_of(fact: Array) -> Spec:
    """Returns a tensor's type and shape as the worker takes them."""
    return fact.dtype.name, fact.shape


def lower(function: Callable, args: Sequence[Array], literals: list[np.ndarray]) -> dict[str, Any]:
    """Returns the module of a function of flat tensors, whose constants it adds to `literals`."""
    specs = [tf.TensorSpec(fact.shape, fact.dtype) for fact in args]
    traced = tf.function(function, jit_compile=True, autograph=False)
    with tf.device("CPU:0"):
        serialized = traced.experimental_get_compiler_ir(*specs)(stage="hlo_serialized")
    module = private.HloModuleProto.FromString(serialized)
    computations = [
        {
            "id": each.id,
            "root": each.root_id,
            "instructions": [_instruction(op, literals) for op in each.instructions],
        }
        for each in module.computations
    ]
    return {"entry": module.entry_computation_id, "computations": computations}


def working_bytes(module: dict[str, Any]) -> int:
    """Estimates the memory of one lane: the results that XLA cannot fuse away, and their uses."""
    total = 0
    for computation in module["computations"]:
        shapes = {op["id"]: op["shapes"] for op in computation["instructions"]}
        for op in computation["instructions"]:
            if op["opcode"] in _KEPT_IN_MEMORY:
                total += 4 * _num_bytes(op["shapes"])
            if op["opcode"] == "convolution":  # It is computed from a copy for each shift.
                axes = op["convolution_dimension_numbers"]["output_spatial_dimensions"]
                window = math.prod(axis["size"] for axis in op["window"]["dimensions"])
                positions = math.prod(op["shapes"][0][1][axis] for axis in axes)
                total += min(window, positions) * _num_bytes(shapes[op["operand_ids"][0]])
    return total


def _num_bytes(specs: Sequence[Spec]) -> int:
    return sum(math.prod(shape) * tf.as_dtype(dtype).size for dtype, shape in specs)


def _instruction(op: Any, literals: list[np.ndarray]) -> dict[str, Any]:
    fields = {f.name: _plain(value) for f, value in op.ListFields() if f.name not in _UNUSED_FIELDS}
    fields["shapes"] = _leaves(op.shape)
    if op.opcode == "constant":
        dtype, field = _type_of(op.shape)
        values = getattr(op.literal, field)
        make = np.frombuffer if isinstance(values, bytes) else np.array
        literals.append(make(values, dtype.as_numpy_dtype).reshape(op.shape.dimensions))
        fields["literal"] = len(literals) - 1
    return fields


def _type_of(shape: Any) -> tuple[tf.DType, str]:
    names = shape.DESCRIPTOR.fields_by_name["element_type"].enum_type.values_by_number
    return _TYPES[names[shape.element_type].name]


def _leaves(shape: Any) -> list[Spec]:
    if shape.tuple_shapes or not shape.HasField("layout"):
        return [leaf for part in shape.tuple_shapes for leaf in _leaves(part)]
    return [(_type_of(shape)[0].name, list(shape.dimensions))]


def _plain(value: Any) -> Any:
    """Returns a proto's field as JSON, with the fields that are at their defaults too."""
    if hasattr(value, "DESCRIPTOR"):
        return {field.name: _plain(getattr(value, field.name)) for field in value.DESCRIPTOR.fields}
    if isinstance(value, bytes):
        return value.decode()
    return value if isinstance(value, int | float | str) else [_plain(item) for item in value]
