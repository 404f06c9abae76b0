"""Builds a TFF computation's dataflow graph, by evaluating it on symbolic references.

A struct becomes a tuple, and a function a Python function. Placements are not kept: a value differs
between clients exactly if its node has the depth `CLIENT`.
"""

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from fed_core.compat import private
from fed_core.errors import UserError
from fed_core.imports import tf, tff
from fed_runtime import values
from fed_runtime.frontend.from_graph_def import TensorFlowFunction
from fed_runtime.frontend.intrinsics import Intrinsics
from fed_runtime.ir import nodes as ir
from fed_runtime.ir.graph import Computation, Graph, Result


def to_graph(
    comp: tff.Computation, at_clients: Sequence[bool], *, static_shapes: bool = False
) -> tuple[Computation, list[tf.Tensor]]:
    """Returns a computation's graph, given which leaves of its argument are at each client.

    It also returns the server's large constants, which the graph takes after those leaves.
    """
    graph, signature = Graph(static_shapes=static_shapes), comp.type_signature
    parameter = signature.parameter or tff.StructType([])
    arguments = []
    for spec, each in zip(values.leaf_specs(parameter), at_clients):
        with graph.at(ir.CLIENT if each else ir.SHARED):
            arguments.append(graph.input(spec))
    function = evaluate(graph, tff.framework.serialize_computation(comp), {})
    leaves = iter(values.flat(function(values.nested(parameter, iter(arguments)))))
    results = list(_placed(signature.result, leaves))
    constants, library = graph.large_constants, list(graph.library.values())
    return Computation([*arguments, *constants], results, library), list(constants.values())


def _placed(type_: tff.Type, leaves: Iterator[ir.Ref]) -> Iterator[Result | None]:
    if isinstance(type_, tff.StructType):
        for part in type_:
            yield from _placed(part, leaves)
    else:
        each = values.at_each_client(type_)
        yield from [None] * each
        yield from (Result(next(leaves), each) for _ in values.leaf_types(type_))


def evaluate(graph: Graph, proto: Any, scope: Mapping[str, Any]) -> Any:
    """Returns the value of a `Computation` proto, given the values of its free names."""
    kind = proto.WhichOneof("computation")
    part = getattr(proto, kind)
    match kind:
        case "reference":
            return scope[part.name]
        case "selection":
            return evaluate(graph, part.source, scope)[part.index]
        case "struct":
            return tuple(evaluate(graph, element.value, scope) for element in part.element)
        case "block":
            for local in part.local:
                scope = {**scope, local.name: evaluate(graph, local.value, scope)}
            return evaluate(graph, part.result, scope)
        case "lambda":
            return lambda arg: evaluate(graph, part.result, {**scope, part.parameter_name: arg})
        case "call":
            arg = evaluate(graph, part.argument, scope) if part.HasField("argument") else ()
            return evaluate(graph, part.function, scope)(arg)
        case "tensorflow":
            return functools.partial(_call, TensorFlowFunction(graph, part), proto.type.function)
        case "literal":
            dtype = values.leaf_specs(tff.types.deserialize_type(proto.type))[0].dtype
            constant = private.array_from_proto(part.value)
            return graph.traced(lambda: tf.constant(constant, dtype), dtype)
        case "intrinsic" if hasattr(Intrinsics, part.uri):
            return getattr(Intrinsics(graph, proto.type), part.uri)
    name = part.uri if kind == "intrinsic" else kind
    raise UserError(
        f"The computation uses {name!r}, which neither fedlean nor TFF's executor runs."
    )


def _call(function: TensorFlowFunction, signature: Any, arg: Any) -> Any:
    result_type = tff.types.deserialize_type(signature.result)
    results = function(values.flat(arg))
    for ref, spec in zip(results, values.leaf_specs(result_type), strict=True):
        ir.declare(ref, spec.shape)
    return values.nested(result_type, iter(results))
