"""Evaluates a TFF computation on references, which leaves its dataflow graph behind.

A struct is a tuple, a function is a Python function, and a placement leaves no trace: a value that
differs between clients is one whose node has their depth.
"""

import functools
from collections.abc import Mapping
from typing import Any

from fed_core import private
from fed_core.errors import UserError
from fed_core.imports import tf, tff
from fed_runtime import graph as ir
from fed_runtime import values
from fed_runtime.intrinsics import Intrinsics
from fed_runtime.tf_import import TensorFlowFunction


def evaluate(graph: ir.Graph, proto: Any, scope: Mapping[str, Any]) -> Any:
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
            return graph.python(lambda: tf.constant(constant, dtype), dtype)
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
