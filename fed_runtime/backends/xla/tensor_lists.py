"""TensorLists, which RNNs and the gradients of loops use, as tensors of a fixed size."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from fed_core.compat import private
from fed_core.imports import tf
from fed_runtime.backends.xla.facts import Array, Fact, Known, Refusal, TensorList, as_array
from fed_runtime.ir.nodes import Node


class Buffer(NamedTuple):
    """A list inside a traced function. Where its items are `Known`, `items` is a stand-in."""

    items: tf.Tensor
    length: tf.Tensor


def handles(node: Node) -> bool:
    """Tells whether an op makes or takes a list."""
    return tf.variant in [*node.dtypes, *(ref.dtype for ref in node.inputs)]


def analyze(node: Node, inputs: Sequence[Fact]) -> list[Fact] | Refusal:
    """Returns what is known of an op's outputs."""
    first = inputs[0] if inputs else None
    if node.op in ("EmptyTensorList", "TensorListReserve"):
        size = inputs[1]
        if not (isinstance(size, Known) and size.is_constant):
            return Refusal("it has a TensorList whose length depends on the data")
        return [TensorList(max(int(size.at(1)), 0), grows=node.op == "EmptyTensorList")]
    if node.op == "TensorListFromTensor" and isinstance(first, Array) and 0 not in first.padded:
        padded = {axis - 1: blocks for axis, blocks in first.padded.items()}
        return [TensorList(first.shape[0], False, Array(first.dtype, first.shape[1:], padded))]
    if isinstance(first, TensorList) and (outputs := _of_list(node, first, inputs[1:])):
        return outputs
    return Refusal(f"XLA has no rule for this use of {node.op}")


def _of_list(node: Node, items: TensorList, others: Sequence[Fact]) -> list[Fact] | None:
    item = items.item
    match node.op, items.grows:
        case "TensorListPushBack", True if items.capacity:
            return [items] if _holds(items, others[0]) else None
        case "TensorListPopBack", True:
            return [items, item] if item else None
        case "TensorListLength", True:
            return [Array(tf.int32, ())]
        case "TensorListLength", False:
            return [Known(tf.int32, [np.asarray(items.capacity, np.int32)])]
        case "TensorListElementShape", _:  # It serves only as a hint to another list.
            return [Known(node.dtypes[0], [np.asarray(-1, node.dtypes[0].as_numpy_dtype)])]
        case "TensorListSetItem", False if not node.attrs["resize_if_index_out_of_bounds"].b:
            return [items] if _holds(items, as_array(others[1])) else None
        case "TensorListGetItem", False:
            return [item] if item else None
        case "TensorListStack", False if isinstance(item, Array):
            padded = {axis + 1: blocks for axis, blocks in item.padded.items()}
            return [Array(item.dtype, (items.capacity, *item.shape), padded)]
        case "ZerosLike" | "AddN", False:
            return [items] if all(unify(items, other) for other in others) else None
    return None


def _holds(items: TensorList, item: Fact | None) -> bool:
    """Records what a list's items are, and tells whether that agrees with what they were."""
    if not isinstance(item, Array | Known):
        return False
    items.item = items.item or item
    if isinstance(item, Known) and isinstance(items.item, Known):
        return item.key == items.item.key
    return item == items.item


def unify(left: Fact, right: Fact) -> bool:
    """Tells whether two lists can take each other's place, and gives both the same items."""
    if not (isinstance(left, TensorList) and isinstance(right, TensorList)):
        return False
    item = left.item or right.item
    alike = (left.capacity, left.grows) == (right.capacity, right.grows)
    return left is right or (alike and _holds(left, item) and _holds(right, item))


def emit(node: Node, facts: TensorList, inputs: Sequence[Any]) -> tuple[list[Any], Any]:
    """Returns a list op's outputs, and a tensor that says if it fails, or None if it cannot."""
    item, capacity = facts.item, tf.constant(facts.capacity)
    if node.op in ("EmptyTensorList", "TensorListReserve", "ZerosLike"):
        zeros = tf.zeros([])
        if isinstance(item, Array):
            zeros = tf.zeros((facts.capacity, *item.shape), item.dtype)
        return [Buffer(zeros, tf.constant(0) if facts.grows else capacity)], None
    if node.op == "TensorListFromTensor":
        return [Buffer(inputs[0], capacity)], None
    if node.op == "AddN":
        return [Buffer(tf.add_n([each.items for each in inputs]), capacity)], None
    items, length = inputs[0]
    if node.op in ("TensorListStack", "TensorListLength"):
        return [items if node.op == "TensorListStack" else length], None
    change = {"TensorListPushBack": 1, "TensorListPopBack": -1}.get(node.op, 0)
    index = length + min(change, 0) if change else inputs[1]
    fails = (index < 0) | (index >= capacity)
    value = None
    if isinstance(item, Array):
        start = tf.stack([index, *[0] * len(item.shape)])
        if node.op in ("TensorListPushBack", "TensorListSetItem"):
            items = private.xla.dynamic_update_slice(items, inputs[-1][tf.newaxis], start)
            items.set_shape((facts.capacity, *item.shape))
        else:
            value = private.xla.dynamic_slice(items, start, [1, *item.shape])
            value = tf.reshape(value, item.shape)
    changed = Buffer(items, length + change if change else length)
    outputs = [value] if node.op == "TensorListGetItem" else [changed, value]
    return outputs[: len(node.dtypes)], fails
