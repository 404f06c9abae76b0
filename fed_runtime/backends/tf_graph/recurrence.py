"""Moves matrix products out of a loop over time, as a recurrent layer and its gradient have.

A step multiplies few rows, so it spends its time reading the weights. Only the products that feed
the next step have to stay in the loop. Each of the others becomes one product of all steps' rows.
"""

import collections
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from fed_core.imports import tf
from fed_runtime.backends.tf_graph import kernels
from fed_runtime.backends.tf_graph.tapes import push
from fed_runtime.ir import nodes as ir
from fed_runtime.ir.nodes import Node, Ref

Read = Callable[[Ref], tf.Tensor]
Multiply = Callable[[Node, list[tf.Tensor]], tf.Tensor]


class _Deferred(NamedTuple):
    """A part of the state that is computed after the loop, from each step's `records`."""

    records: list[Ref]
    finish: Callable[..., tf.Tensor]  # Takes a list for each record.


class Recurrence:
    """A loop's step, without the products that can be done before or after the loop.

    Args:
        loop: The loop.
        args: Its inputs, in the graph being traced.
        multiply: Emits a `MatMul` node on other inputs.

    Attributes:
        step: Returns the next state, and then what is recorded for `finish`.
        shortcuts: For some of its nodes, what computes the result from the step's other values.
    """

    def __init__(self, loop: ir.While, args: Sequence[Any], multiply: Multiply) -> None:
        self._multiply, params = multiply, loop.step.params
        self._fixed = {ref: arg for ref, arg in zip(params, args) if isinstance(arg, tf.Tensor)}
        starts = [self._fixed.pop(params[place], None) for place in loop.places]
        needs = (ref for node in loop.step.nodes for ref in node.needs)
        self._users = collections.Counter([*loop.step.results, *needs])
        results, self._deferred = list(loop.step.results), {}
        # A gradient's loop already holds values of every step. In another, records could be huge.
        is_gradient = any(node.op == "TensorListPopBack" for node in loop.step.nodes)
        for index, (place, start) in enumerate(zip(loop.places, starts)):
            if not is_gradient or place in loop.test.used or start is None:
                continue
            term = self._term(params[place], results[index])
            deferred = term and (self._sum(term, start) or self._items(term, start))
            if deferred := deferred or (term and self._bias(term, start)):
                results[index], self._deferred[index] = params[place], deferred
        self._records = list(dict.fromkeys(r for d in self._deferred.values() for r in d.records))
        self.step = ir.Body.of(params, [*results, *self._records], loop.step.depth)
        self.shortcuts: dict[Node, Callable[[Read], tf.Tensor]] = {}
        for node in self.step.nodes:
            if self._has_fixed_weights(node):
                self.shortcuts[node] = self._looked_up(node) or self._laid_out(node)

    def empty_records(self) -> list[tf.Tensor]:
        """Returns the lists that the loop carries after its own state."""
        empty = tf.raw_ops.EmptyTensorList
        unknown = {"element_shape": -1, "max_num_elements": -1}
        return [empty(**unknown, element_dtype=ref.dtype) for ref in self._records]

    def advanced(self, state: list[tf.Tensor], results: list[tf.Tensor]) -> list[tf.Tensor]:
        """Returns the state after a step that gave these results."""
        own = len(state) - len(self._records)
        return [*results[:own], *map(push, state[own:], results[own:])]

    def finish(self, state: list[tf.Tensor]) -> list[tf.Tensor]:
        """Returns the loop's results, from its last state."""
        own = len(state) - len(self._records)
        lists, results = dict(zip(self._records, state[own:])), state[:own]
        for index, (records, finish) in self._deferred.items():
            results[index] = finish(*(lists[ref] for ref in records))
        return results

    def _term(self, param: Ref, result: Ref) -> Node | None:
        """Returns what each step adds to a sum, if nothing in the loop reads either."""
        if result.node.op == "AddN" and len(result.node.inputs) == 2:
            total, term = result.node.inputs
            if total == param and all(self._users[ref] == 1 for ref in (param, result, term)):
                return term.node
        return None

    def _has_fixed_weights(self, node: Node) -> bool:
        if node.op != "MatMul" or node.attrs["transpose_a"].b or node.inputs[1] not in self._fixed:
            return False
        return node.dtypes[0].is_floating and self._fixed[node.inputs[1]].shape.is_fully_defined()

    def _weights(self, node: Node) -> tuple[Node, tf.Tensor]:
        """Returns a product with fixed weights as one that transposes nothing, and its weights."""
        weights = self._fixed[node.inputs[1]]
        attrs = {**node.attrs, "transpose_b": tf.compat.v1.AttrValue(b=False)}
        plain = dataclasses.replace(node, kind=ir.Op(node.op, attrs))
        return plain, tf.transpose(weights) if node.attrs["transpose_b"].b else weights

    def _sum(self, term: Node, start: tf.Tensor) -> _Deferred | None:
        """Defers a kernel's gradient: Σ AᵢᵀBᵢ is AᵀB, where A and B have all the steps' rows."""
        if term.op != "MatMul" or not term.attrs["transpose_a"].b or term.attrs["transpose_b"].b:
            return None
        if not start.shape.is_fully_defined():
            return None

        def finish(*lists: tf.Tensor) -> tf.Tensor:
            rows = [_rows(handle, start.dtype, size) for handle, size in zip(lists, start.shape)]
            return start + self._multiply(term, rows)

        return _Deferred(list(term.inputs), finish)

    def _bias(self, term: Node, start: tf.Tensor) -> _Deferred | None:
        """Defers a bias's gradient, if its rows are recorded anyway."""
        is_recorded = any({*term.inputs} & {*other.records} for other in self._deferred.values())
        if term.op != "BiasAddGrad" or not is_recorded or not start.shape.is_fully_defined():
            return None
        finish = lambda rows: start + tf.reduce_sum(_rows(rows, start.dtype, start.shape[0]), 0)
        return _Deferred([term.inputs[0]], finish)

    def _items(self, term: Node, start: tf.Tensor) -> _Deferred | None:
        """Defers the gradient of the inputs, of which each step adds one item to a list."""
        if term.op != "TensorListSetItem" or term.inputs[0].node.op != "TensorListReserve":
            return None
        _, index, item = term.inputs
        inputs = _stacked(start.op.inputs[0]) if start.op.type == "ZerosLike" else None
        if inputs is None or not self._has_fixed_weights(item.node):
            return None

        def finish(lefts: tf.Tensor, indices: tf.Tensor) -> tf.Tensor:
            weights = self._fixed[item.node.inputs[1]]
            rows = _rows(lefts, item.dtype, weights.shape[int(item.node.attrs["transpose_b"].b)])
            product = self._multiply(item.node, [rows, weights])
            places = tf.raw_ops.TensorListStack(
                input_handle=indices, element_shape=np.zeros(0, "i"), element_dtype=index.dtype
            )
            shape = tf.shape(inputs)
            items = tf.reshape(product, [tf.size(places), shape[1], shape[2]])
            total = tf.math.unsorted_segment_sum(items, places, shape[0])
            total.set_shape(inputs.shape)
            return tf.raw_ops.TensorListFromTensor(tensor=total, element_shape=shape[1:])

        return _Deferred([item.node.inputs[0], index], finish)

    def _looked_up(self, node: Node) -> Callable[[Read], tf.Tensor] | None:
        """Multiplies all the steps' inputs before the loop."""
        item = node.inputs[0].node
        if item.op != "TensorListGetItem" or item.inputs[0] not in self._fixed:
            return None
        if (inputs := _stacked(self._fixed[item.inputs[0]])) is None:
            return None
        plain, weights = self._weights(node)
        (inner, columns), shape = weights.shape, tf.shape(inputs)
        product = self._multiply(plain, [tf.reshape(inputs, [-1, inner]), weights])
        products = tf.reshape(product, [shape[0], shape[1], columns])
        return lambda read: tf.gather(products, read(item.inputs[1]))

    def _laid_out(self, node: Node) -> Callable[[Read], tf.Tensor]:
        """Copies the weights before the loop, if another layout is faster to read."""
        plain, weights = self._weights(node)
        if (wider := kernels.spread(weights)) is None:
            return lambda read: self._multiply(plain, [read(node.inputs[0]), weights])
        product = lambda read: self._multiply(plain, [read(node.inputs[0]), wider])
        return lambda read: tf.slice(product(read), [0, 0], [-1, weights.shape[1]])


def _stacked(handle: tf.Tensor) -> tf.Tensor | None:
    """Returns the stack of matrices that a list was made from, if it was."""
    is_stack = handle.op.type == "TensorListFromTensor" and handle.op.inputs[0].shape.rank == 3
    return handle.op.inputs[0] if is_stack else None


def _rows(handle: tf.Tensor, dtype: tf.DType, width: int) -> tf.Tensor:
    """Joins a list of matrices."""
    options = {"element_dtype": dtype, "element_shape": [None, width]}
    return tf.raw_ops.TensorListConcat(input_handle=handle, **options).tensor
