"""Reads the parts of TensorFlow's graph protos."""

import functools
import hashlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from fed_core.compat import private
from fed_core.imports import tf


@functools.cache
def op_def(op: str) -> Any:
    """Returns an op's definition."""
    return private.op_def_registry.get(op)


def output_dtypes(op: str, attrs: Mapping[str, Any]) -> dict[str, list[tf.DType]]:
    """Returns the types behind each of an op's named outputs."""
    result = {}
    for arg in op_def(op).output_arg:
        if arg.type_list_attr:
            enums = list(attrs[arg.type_list_attr].list.type)
        else:
            enums = [attrs[arg.type_attr].type if arg.type_attr else arg.type]
            enums *= attrs[arg.number_attr].i if arg.number_attr else 1
        result[arg.name] = [tf.as_dtype(enum) for enum in enums]
    return result


def producer(name: str) -> str:
    """Returns the node of a tensor's name, or of a control input's."""
    return name.lstrip("^").partition(":")[0]


def ports(node: Any, names: Iterable[str]) -> list[int]:
    """Returns those outputs of a node that are among the named tensors."""
    own = (name for name in names if name[0] != "^" and producer(name) == node.name)
    return sorted({int(name.rpartition(":")[2]) if ":" in name else 0 for name in own})


def in_order(nodes: Mapping[str, Any], roots: Iterable[str], done: Iterable[str]) -> Iterator[Any]:
    """Yields the NodeDefs that `roots` need, each after its data and control inputs."""
    seen = set(done)
    pending = [(producer(root), False) for root in reversed(list(roots))]
    while pending:
        name, ready = pending.pop()
        if ready:
            yield nodes[name]
        elif name not in seen:
            seen.add(name)
            pending.append((name, True))
            pending += [(producer(source), False) for source in reversed(nodes[name].input)]


def bound_names(binding: Any) -> list[str]:
    """Returns the tensors that TFF binds a parameter or a result to."""
    kind = binding.WhichOneof("binding")
    if kind == "struct":
        return [name for part in binding.struct.element for name in bound_names(part)]
    if kind == "sequence":
        return [binding.sequence.variant_tensor_name]
    return [binding.tensor.tensor_name] if kind else []


def specs(dtypes: Any, shapes: Any) -> list[tf.TensorSpec]:
    """Returns the specs that two attributes list."""
    return [
        tf.TensorSpec(shape, dtype) for dtype, shape in zip(dtypes.list.type, shapes.list.shape)
    ]


class UniqueNames:
    """Copies one graph's functions to the `library` that all share, named by their content."""

    def __init__(self, functions: Mapping[str, Any], library: dict[str, Any]) -> None:
        self._functions, self._library = functions, library
        self._renamed: dict[str, str] = {}

    def in_attr(self, attr: Any) -> Any:
        """Returns an attribute in which every function has its new name."""
        if not (attr.HasField("func") or attr.list.func):
            return attr
        copy = tf.compat.v1.AttrValue()
        copy.CopyFrom(attr)
        for function in [copy.func] if copy.HasField("func") else copy.list.func:
            function.name = self._unique_name(function.name)
        return copy

    def _unique_name(self, name: str) -> str:
        if name in self._functions and name not in self._renamed:
            function = private.FunctionDef()
            function.CopyFrom(self._functions[name])
            for node in function.node_def:
                node.op = self._unique_name(node.op)
                for attr in node.attr.values():
                    if (renamed := self.in_attr(attr)) is not attr:
                        attr.CopyFrom(renamed)
            digest = hashlib.sha256(function.SerializeToString(deterministic=True)).hexdigest()
            self._renamed[name] = function.signature.name = f"fedlean_{digest[:32]}"
            self._library[function.signature.name] = function
        return self._renamed.get(name, name)
