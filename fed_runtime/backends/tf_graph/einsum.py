"""An `Einsum` as one batched product, between transposes that leave each last axis in its place.

TensorFlow's kernel moves last axes too, which is slow. It also hides its transposes, while here an
operand of both the forward and the backward pass is transposed once.
"""

import math
from collections.abc import Sequence

from fed_core.imports import tf
from fed_runtime.backends.tf_graph import kernels
from fed_runtime.ir.nodes import Node


def as_product(node: Node, inputs: Sequence[tf.Tensor]) -> tf.Operation | None:
    """Emits a large `Einsum` in which each label stands in at least two of three places."""
    if node.op != "Einsum" or node.dtypes != (tf.float32,) or len(inputs) != 2:
        return None
    *operands, result = node.attrs["equation"].s.decode().replace("->", ",").split(",")
    labels = "".join([*operands, result])
    has_repeats = any(len({*term}) < len(term) for term in [*operands, result])
    if has_repeats or not labels.isalpha() or min(map(labels.count, labels)) < 2:
        return None
    known: dict[str, int] = {}
    for term, tensor in zip(operands, inputs):
        known |= {a: size for a, size in zip(term, tensor.shape.with_rank(len(term))) if size}
    if math.prod(known.values()) < kernels.LEAST_BATCHED_WORK:
        return None

    sides = sorted(zip(operands, inputs), key=lambda side: result[-1:] in side[0])
    (first, left), (second, right) = sides
    sizes = {a: known.get(a) or tf.shape(x)[term.index(a)] for term, x in sides for a in term}
    batch = [a for a in result if a in first and a in second]
    rows, columns = ([a for a in result if a not in other] for other in (second, first))
    summed = [a for a in first if a not in result]

    def matrices(tensor: tf.Tensor, term: str, down: list, across: list) -> tuple[tf.Tensor, bool]:
        """Returns a stack of matrices, and whether they are the transposes of those asked for."""
        is_turned = term[-1:] in down
        groups = [batch, across, down] if is_turned else [batch, down, across]
        tensor = _ordered(tensor, term, [a for group in groups for a in group])
        return tf.reshape(tensor, [math.prod(sizes[a] for a in g) for g in groups]), is_turned

    left, left_is_turned = matrices(left, first, rows, summed)
    right, right_is_turned = matrices(right, second, summed, columns)
    product = kernels.batched_product(left, right, left_is_turned, right_is_turned)
    order = [*batch, *rows, *columns]
    return _ordered(tf.reshape(product, [sizes[a] for a in order]), order, result).op


def _ordered(tensor: tf.Tensor, labels: Sequence[str], wanted: Sequence[str]) -> tf.Tensor:
    return tensor if [*labels] == [*wanted] else tf.transpose(tensor, [*map(labels.index, wanted)])
