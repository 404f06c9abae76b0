"""Moves max pooling before a bias and a ReLU, which then work on a fraction of the values.

Both keep the order of a channel's values, so the result is the same. The gradient is reordered
likewise. The graph makes equal nodes once and drops those that nothing needs, so each rule here
looks at one op alone.
"""

from collections.abc import Mapping
from typing import Any

from fed_runtime.frontend import graph_defs
from fed_runtime.ir import nodes as ir
from fed_runtime.ir.graph import Graph
from fed_runtime.ir.nodes import Node, Ref


def is_layer_output(values: Ref) -> bool:
    """Tells whether values come from a convolution or BatchNorm, and so hold no mask of -∞."""
    node = values.node.inputs[0].node if _is_bias(values.node) else values.node
    return node.op in ("Conv2D", "DepthwiseConv2dNative", "FusedBatchNormV3")


def reordered(graph: Graph, op: str, attrs: Mapping[str, Any], inputs: list[Ref]) -> Ref | None:
    """Returns the result of an op that pooling can change places with, or else None."""
    source = inputs[0].node if inputs else None
    if op == "MaxPool" and _pools_each_channel(attrs):
        return _pooled(graph, attrs, inputs[0])
    if op == "MaxPoolGrad" and _pools_each_channel(attrs):
        return _unpooled(graph, attrs, inputs[0], inputs[2])
    if source is None or source.op != "MaxPoolGrad" or not _pools_each_channel(source.attrs):
        return None
    values, _, slopes = source.inputs
    if op == "ReluGrad" and inputs[1] == values and _is_relu(values.node):
        slopes = graph.op(op, slopes, _pooled(graph, source.attrs, values))
        return _unpooled(graph, source.attrs, values.node.inputs[0], slopes)
    if op == "BiasAddGrad" and attrs["data_format"].s == b"NHWC":
        return _add(graph, op, attrs, slopes)
    return None


def _pools_each_channel(attrs: Mapping[str, Any]) -> bool:
    is_usual = attrs["data_format"].s == b"NHWC" and attrs["padding"].s != b"EXPLICIT"
    return is_usual and attrs["ksize"].list.i[::3] == attrs["strides"].list.i[::3] == [1, 1]


def _is_bias(node: Node) -> bool:
    is_bias = node.op == "BiasAdd" and node.attrs["data_format"].s == b"NHWC"
    return is_bias and node.dtypes[0].is_floating  # A sum of integers could wrap round.


def _is_relu(node: Node) -> bool:
    return node.op == "Relu" and is_layer_output(node.inputs[0])


def _pooled(graph: Graph, attrs: Mapping[str, Any], values: Ref) -> Ref:
    node = values.node
    if not (_is_relu(node) or _is_bias(node)):
        return _add(graph, "MaxPool", attrs, values)
    return _add(graph, node.op, node.attrs, _pooled(graph, attrs, node.inputs[0]), *node.inputs[1:])


def _unpooled(graph: Graph, attrs: Mapping[str, Any], values: Ref, slopes: Ref) -> Ref:
    if _is_bias(values.node):
        values = values.node.inputs[0]
    return _add(graph, "MaxPoolGrad", attrs, values, _add(graph, "MaxPool", attrs, values), slopes)


def _add(graph: Graph, op: str, attrs: Mapping[str, Any], *inputs: Ref) -> Ref:
    ordered = {attr.name: attrs[attr.name] for attr in graph_defs.op_def(op).attr}
    return graph.add(ir.Op(op, ordered), inputs, [inputs[0].dtype])[0]
