"""Reads one client's HLO as a JAX function, which `jax.vmap` can then run in lanes.

The host sends each module as JSON, with the field names of XLA's `HloInstructionProto`.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from fed_xla import windows

LANES = "lanes"  # The name of the mapped axis.
Instruction = dict[str, Any]

_ELEMENTWISE: dict[str, Callable] = {
    "abs": jnp.abs,
    "add": jnp.add,
    "and": jnp.bitwise_and,
    "atan2": lax.atan2,
    "ceil": lax.ceil,
    "clamp": lax.clamp,
    "cosine": lax.cos,
    "divide": lax.div,
    "erf": lax.erf,
    "exponential": lax.exp,
    "exponential-minus-one": lax.expm1,
    "floor": lax.floor,
    "is-finite": lax.is_finite,
    "log": lax.log,
    "log-plus-one": lax.log1p,
    "logistic": lax.logistic,
    "maximum": jnp.maximum,
    "minimum": jnp.minimum,
    "multiply": jnp.multiply,
    "negate": lax.neg,
    "not": jnp.bitwise_not,
    "or": jnp.bitwise_or,
    "power": jnp.power,
    "remainder": lax.rem,
    "round-nearest-afz": lax.round,
    "round-nearest-even": jnp.round,
    "rsqrt": lax.rsqrt,
    "select": lax.select,
    "shift-left": lax.shift_left,
    "shift-right-arithmetic": lax.shift_right_arithmetic,
    "shift-right-logical": lax.shift_right_logical,
    "sign": lax.sign,
    "sine": lax.sin,
    "sqrt": lax.sqrt,
    "subtract": lax.sub,
    "tan": lax.tan,
    "tanh": lax.tanh,
    "xor": jnp.bitwise_xor,
}
_COMPARISONS = {"EQ": lax.eq, "NE": lax.ne, "LT": lax.lt, "LE": lax.le, "GT": lax.gt, "GE": lax.ge}
_REDUCTIONS = {"add": jnp.sum, "multiply": jnp.prod, "maximum": jnp.max, "minimum": jnp.min}
_REDUCTIONS |= {"and": jnp.all, "or": jnp.any}
_SCATTERS = {"add": lax.scatter_add, "parameter": lax.scatter}
_COSTLY = {"convolution", "dot", "reduce", "reduce-window", "scatter", "while"}


class Module:
    """An HLO module as a function from arrays to a list of arrays. `_op_name` runs each op."""

    def __init__(self, module: dict[str, Any], literals: Sequence[np.ndarray]) -> None:
        self._computations = {each["id"]: each for each in module["computations"]}
        self._entry, self._literals = module["entry"], literals

    def __call__(self, *args: Any) -> list[jax.Array]:
        return [jnp.asarray(leaf) for leaf in jax.tree.leaves(self._run(self._entry, *args))]

    def _run(self, number: int, *args: Any) -> Any:
        computation, values = self._computations[number], dict[int, Any]()
        for op in computation["instructions"]:
            operands = [values[operand] for operand in op.get("operand_ids", ())]
            if op["opcode"] == "parameter":
                values[op["id"]] = args[op.get("parameter_number", 0)]
            elif op["opcode"] in _ELEMENTWISE:
                values[op["id"]] = _ELEMENTWISE[op["opcode"]](*operands)
            else:
                values[op["id"]] = getattr(self, f"_{op['opcode'].replace('-', '_')}")(
                    op, *operands
                )
        return values[computation["root"]]

    def _called(self, op: Instruction) -> list[Callable]:
        return [functools.partial(self._run, number) for number in op["called_computation_ids"]]

    def _combiner(self, op: Instruction) -> str:
        """Returns the one op of the function that a reduction or a scatter calls, or ""."""
        computation = self._computations[op["called_computation_ids"][0]]
        others = [i["opcode"] for i in computation["instructions"] if i["opcode"] != "parameter"]
        return "" if len(others) > 1 else (*others, "parameter")[0]

    def _is_costly(self, number: int) -> bool:
        return any(
            op["opcode"] in _COSTLY
            or any(map(self._is_costly, op.get("called_computation_ids", ())))
            for op in self._computations[number]["instructions"]
        )

    def _constant(self, op: Instruction) -> Any:
        return self._literals[op["literal"]]

    def _opt_barrier(self, op: Instruction, value: Any) -> Any:
        return lax.optimization_barrier(value)

    def _tuple(self, op: Instruction, *operands: Any) -> Any:
        return operands

    def _get_tuple_element(self, op: Instruction, values: Any) -> Any:
        return values[op.get("tuple_index", 0)]

    def _call(self, op: Instruction, *operands: Any) -> Any:
        return self._called(op)[0](*operands)

    def _while(self, op: Instruction, start: Any) -> Any:
        body, test = self._called(op)
        return lax.while_loop(test, body, start)

    def _conditional(self, op: Instruction, predicate: Any, *operands: Any) -> Any:
        """Selects a branch for each lane. A costly branch runs only if some lane takes it."""

        def branch(number: int, operand: Any, is_taken: Any) -> Any:
            if not self._is_costly(number):
                return self._run(number, operand)
            zeros = tuple(jnp.zeros(shape, dtype) for dtype, shape in op["shapes"])
            by_any = lax.pmax(jnp.asarray(is_taken, jnp.int32), LANES) > 0
            return lax.cond(by_any, lambda: self._run(number, operand), lambda: zeros)

        yes, no = map(branch, op["called_computation_ids"], operands, (predicate, ~predicate))
        return jax.tree.map(functools.partial(lax.select, predicate), yes, no)

    def _compare(self, op: Instruction, left: Any, right: Any) -> Any:
        return _COMPARISONS[op["comparison_direction"]](left, right)

    def _convert(self, op: Instruction, value: Any) -> Any:
        return lax.convert_element_type(value, _dtype(op))

    def _bitcast_convert(self, op: Instruction, value: Any) -> Any:
        return lax.bitcast_convert_type(value, _dtype(op))

    def _get_dimension_size(self, op: Instruction, value: Any) -> Any:
        return np.int32(value.shape[op["dimensions"][0]])

    def _set_dimension_size(self, op: Instruction, value: Any, size: Any) -> Any:
        return value  # Every shape is static.

    def _broadcast(self, op: Instruction, value: Any) -> Any:
        return lax.broadcast_in_dim(value, _shape(op), op.get("dimensions", ()))

    def _reshape(self, op: Instruction, value: Any) -> Any:
        return lax.reshape(value, _shape(op))

    def _transpose(self, op: Instruction, value: Any) -> Any:
        return lax.transpose(value, op.get("dimensions", ()))

    def _reverse(self, op: Instruction, value: Any) -> Any:
        return lax.rev(value, op.get("dimensions", ()))

    def _iota(self, op: Instruction) -> Any:
        return lax.broadcasted_iota(_dtype(op), _shape(op), op["dimensions"][0])

    def _concatenate(self, op: Instruction, *values: Any) -> Any:
        return lax.concatenate(values, op["dimensions"][0])

    def _slice(self, op: Instruction, value: Any) -> Any:
        axes = op.get("slice_dimensions", ())
        return lax.slice(value, *([a[key] for a in axes] for key in ("start", "limit", "stride")))

    def _dynamic_slice(self, op: Instruction, value: Any, *starts: Any) -> Any:
        return lax.dynamic_slice(value, starts, _shape(op), allow_negative_indices=False)

    def _dynamic_update_slice(self, op: Instruction, value: Any, update: Any, *starts: Any) -> Any:
        return lax.dynamic_update_slice(value, update, starts, allow_negative_indices=False)

    def _pad(self, op: Instruction, value: Any, fill: Any) -> Any:
        keys = ("edge_padding_low", "edge_padding_high", "interior_padding")
        axes = op["padding_config"]["dimensions"]
        return lax.pad(value, fill, [tuple(axis[key] for key in keys) for axis in axes])

    def _dot(self, op: Instruction, left: Any, right: Any) -> Any:
        numbers = op["dot_dimension_numbers"]
        axes = [
            [numbers[f"{side}_{kind}_dimensions"] for side in ("lhs", "rhs")]
            for kind in ("contracting", "batch")
        ]
        return lax.dot_general(left, right, axes, preferred_element_type=_dtype(op))

    def _reduce(self, op: Instruction, *operands: Any) -> Any:
        axes, combiner = tuple(op.get("dimensions", ())), self._combiner(op)
        if combiner in _REDUCTIONS and operands[0].size:
            reduced = _REDUCTIONS[combiner](operands[0], axes).astype(_dtype(op))
            return _ELEMENTWISE[combiner](reduced, operands[1])
        count, function = len(operands) // 2, self._called(op)[0]
        combine = lambda left, right: tuple(jax.tree.leaves(function(*left, *right)))
        results = lax.reduce(operands[:count], operands[count:], combine, axes)
        return tuple(results) if count > 1 else results[0]

    def _reduce_window(self, op: Instruction, value: Any, start: Any) -> Any:
        combiner = self._combiner(op)
        return _ELEMENTWISE[combiner](windows.reduce(value, combiner, _window(op)), start)

    def _select_and_scatter(self, op: Instruction, value: Any, source: Any, start: Any) -> Any:
        return windows.max_pool_gradient(value, source, _window(op)) + start

    def _convolution(self, op: Instruction, value: Any, kernel: Any) -> Any:
        numbers = op["convolution_dimension_numbers"]
        axes = lambda name, *firsts: (
            *(numbers[f"{name}_{first}_dimension"] for first in firsts),
            *numbers[f"{name}_spatial_dimensions"],
        )
        layout = lax.ConvDimensionNumbers(
            axes("input", "batch", "feature"),
            axes("kernel", "output_feature", "input_feature"),
            axes("output", "batch", "feature"),
        )
        groups = op["feature_group_count"], op["batch_group_count"]
        return windows.convolve(value, kernel, _window(op), layout, groups)

    def _gather(self, op: Instruction, value: Any, indices: Any) -> Any:
        numbers = op["gather_dimension_numbers"]
        keys = ("offset_dims", "collapsed_slice_dims", "start_index_map")
        axes = lax.GatherDimensionNumbers(*(tuple(numbers[key]) for key in keys))
        sizes = op.get("gather_slice_sizes", ())
        return lax.gather(value, _index_vectors(indices, numbers), axes, sizes, mode="clip")

    def _scatter(self, op: Instruction, value: Any, indices: Any, updates: Any) -> Any:
        numbers = op["scatter_dimension_numbers"]
        keys = ("update_window_dims", "inserted_window_dims", "scatter_dims_to_operand_dims")
        axes = lax.ScatterDimensionNumbers(*(tuple(numbers[key]) for key in keys))
        scatter = _SCATTERS[self._combiner(op)]
        return scatter(value, _index_vectors(indices, numbers), updates, axes, mode="drop")


def _dtype(op: Instruction) -> np.dtype:
    return np.dtype(op["shapes"][0][0])


def _shape(op: Instruction) -> tuple[int, ...]:
    return tuple(op["shapes"][0][1])


def _window(op: Instruction) -> windows.Window:
    axes = op["window"]["dimensions"]
    each = lambda key: tuple(axis[key] for axis in axes)
    padding = tuple(zip(each("padding_low"), each("padding_high")))
    return windows.Window(
        each("size"), each("stride"), padding, each("base_dilation"), each("window_dilation")
    )


def _index_vectors(indices: Any, numbers: dict[str, Any]) -> Any:
    """Returns indices with their vectors along the last axis, where JAX has them."""
    axis = numbers["index_vector_dim"]
    return indices[..., np.newaxis] if axis == indices.ndim else jnp.moveaxis(indices, axis, -1)
