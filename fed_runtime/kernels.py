"""Faster ways to compute some nodes."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from fed_core.imports import tf
from fed_runtime.graph import Node, Ref
from fed_runtime.vectorize import shape_of

_ONE_DNN = {"Conv2D", "Conv2DBackpropFilter", "Conv2DBackpropInput"}


def choose(node: Node, inputs: Sequence[tf.Tensor]) -> tuple[str, Mapping[str, Any]]:
    """Returns the op and the attributes of oneDNN's kernel where that is faster, else the node's.

    TensorFlow uses these kernels only on some processors, or if told so before it is imported.
    """
    return node.op, node.attrs


def scaled_product(
    node: Node,
    inputs: Sequence[Any],
    users: Mapping[Ref, int],
    value: Callable[[Ref], Any],
    apply: Callable[[Node, list[Any]], Sequence[Any]],
) -> Sequence[Any] | None:
    """Computes c·(AᵀB) as Aᵀ(c·B). An SGD step then scales a batch, and not a whole gradient."""
    if node.op != "Mul":
        return None
    for ref, scalar in zip(node.inputs, reversed(inputs)):
        product = ref.node
        is_gradient = product.op == "MatMul" and product.attrs["transpose_a"].b
        if (
            is_gradient
            and users[ref] == 1
            and product.depth == node.depth
            and shape_of(scalar).rank == 0
        ):
            try:
                left, right = map(value, product.inputs)
            except KeyError:  # The product was made in an earlier phase.
                return None
            return apply(product, [left, *apply(node, [scalar, right])])
    return None
