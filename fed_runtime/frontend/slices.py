"""Joins the gradients of a matrix's slices side by side, as a GRU has them for its gates.

TensorFlow pads each to the whole matrix with zeros, and adds those up.
"""

from collections.abc import Sequence

from fed_core.imports import tf
from fed_runtime.ir.graph import Graph
from fed_runtime.ir.nodes import Node, Ref


def joined_gradients(graph: Graph, terms: Sequence[Ref]) -> Ref | None:
    """Returns the sum of the terms, if they are gradients of `x[:, :a]`, `x[:, a:b]` and so on."""
    by_start = {span[0]: (span[1], term) for term in terms if (span := _columns(term.node))}
    parts = []
    start: int | None = 0
    while start in by_start:
        start, term = by_start.pop(start)
        parts.append(term.node.inputs[4])
    if start is not None or len(parts) != len(terms):
        return None
    return graph.concat(parts, axis=1)


def _columns(node: Node) -> tuple[int, int | None] | None:
    """Returns a and b of the gradient of `x[:, a:b]`, if they count from the first column."""
    if node.op != "StridedSliceGrad" or not all(ref.node.is_constant for ref in node.inputs[1:4]):
        return None
    if any(node.attrs[f"{kind}_mask"].i for kind in ("ellipsis", "new_axis", "shrink_axis")):
        return None
    begin, end, strides = (
        tf.make_ndarray(ref.node.attrs["value"].tensor).tolist() for ref in node.inputs[1:4]
    )
    from_first, to_last = node.attrs["begin_mask"].i, node.attrs["end_mask"].i
    if strides != [1, 1] or not from_first & to_last & 1:
        return None
    start, stop = 0 if from_first & 2 else begin[1], None if to_last & 2 else end[1]
    return (start, stop) if start >= 0 and (stop is None or stop > start) else None
