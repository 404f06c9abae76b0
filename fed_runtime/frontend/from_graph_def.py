"""Reads the GraphDef of a TFF TensorFlow computation into our graph, with its calls inlined."""

import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from fed_core import order_statistics, padding, products, random_ops
from fed_core.compat import private
from fed_core.errors import UserError
from fed_core.imports import tf
from fed_runtime.frontend import graph_defs, pooling, seeded_draws, slices, sorting_network
from fed_runtime.ir import nodes as ir
from fed_runtime.ir.elements import Element
from fed_runtime.ir.graph import Graph
from fed_runtime.ir.nodes import Ref
from fed_runtime.values import aligned_copy, to_tensor

_HANDED_THROUGH = {"Identity", "IdentityN", "PlaceholderWithDefault", "PreventGradient"}
_HANDED_THROUGH |= {"NoOp", "Snapshot", "StopGradient"}
_LARGE_BYTES = 1 << 16
_CALLS = {"PartitionedCall", "StatefulPartitionedCall"}
# A resource that has a name is shared by all who run the op, but each client needs its own.
_ANONYMOUS = {
    "HashTableV2": "AnonymousHashTable",
    "MutableHashTableV2": "AnonymousMutableHashTable",
    "MutableHashTableOfTensorsV2": "AnonymousMutableHashTableOfTensors",
    "MutableDenseHashTableV2": "AnonymousMutableDenseHashTable",
}


def _truth(condition: tf.Tensor) -> tf.Tensor:
    """Reads a tensor that is not boolean as `If` does."""
    return tf.cast(condition, tf.bool) if condition.shape.rank == 0 else tf.size(condition) > 0


def _is_large(constant: Any) -> bool:
    return constant.dtype != tf.string and len(constant.tensor_content) >= _LARGE_BYTES


def _mark(function: Any) -> str:
    """Returns what a function says that it implements. The runtime has its own form of some."""
    return function.attr["_implements"].s.decode() if "_implements" in function.attr else ""


def _unrounded_product(dtype: tf.DType) -> ir.Op:
    attr = tf.compat.v1.AttrValue
    attrs = {each.name: each.default_value for each in graph_defs.op_def("MatMul").attr}
    attrs |= {"T": attr(type=dtype.as_datatype_enum), "transpose_a": attr(b=True)}
    return ir.Op("MatMul", attrs | {ir.UNROUNDED: attr(b=True)})


class TensorFlowFunction:
    """A TFF `TensorFlow` proto, as a function of flat references."""

    def __init__(self, graph: Graph, proto: Any) -> None:
        self._graph, self._proto = graph, proto
        self._graph_def = tf.compat.v1.GraphDef.FromString(proto.graph_def.value)
        self._functions = {f.signature.name: f for f in self._graph_def.library.function}
        self._names = graph_defs.UniqueNames(self._functions, graph.library)
        self._depth = graph.depth  # Of the call in progress, as are the seeded ops' counters.
        self._counters: dict[tuple[Any, ...], Ref] = {}

    def __call__(self, args: Sequence[Ref]) -> list[Ref]:
        proto = self._proto
        self._depth, self._counters = self._graph.depth, {}
        given = dict(zip(graph_defs.bound_names(proto.parameter), args, strict=True))
        if proto.session_token_tensor_name:
            token = self._graph.traced(lambda: tf.constant("fedlean"), tf.string)
            given[proto.session_token_tensor_name] = token
        first = [proto.initialize_op] if proto.initialize_op else []
        results = graph_defs.bound_names(proto.result)
        return self._graph.with_effects(
            lambda: self._inline(self._graph_def.node, given, results, first, outermost=True)
        )

    def _call(
        self, name: str, args: Sequence[Ref], wanted: Iterable[int] | None = None
    ) -> list[Ref]:
        function = self._functions[name]
        signature = function.signature
        given = {arg.name: ref for arg, ref in zip(signature.input_arg, args, strict=True)}
        results = [function.ret[arg.name] for arg in signature.output_arg]
        results = results if wanted is None else [results[port] for port in wanted]
        effects = [function.control_ret[name] for name in signature.control_output]
        return self._inline(function.node_def, given, results, effects)

    def _inline(
        self,
        node_defs: Any,
        given: Mapping[str, Ref],
        results: list[str],
        effects: list[str],
        outermost: bool = False,
    ) -> list[Ref]:
        values = {graph_defs.producer(name): [ref] for name, ref in given.items()}
        at_server = self._depth == ir.SHARED
        offsets: dict[tuple[str, str], int] = {}
        nodes = {node.name: node for node in node_defs}
        order = list(graph_defs.in_order(nodes, [*effects, *results], values))
        used = {*results, *(name for node in order for name in node.input)}

        def value(name: str) -> Ref:
            # A GraphDef says node or node:port, and a FunctionDef node:output:index.
            producer, *path = name.split(":")
            port = int(path[-1]) if path else 0
            return values[producer][port + (offsets.get((producer, path[0]), 0) if path else 0)]

        for node in order:
            try:
                inputs = [value(name) for name in node.input if name[0] != "^"]
            except KeyError:
                raise UserError(
                    "This computation has a TensorFlow 1 while loop, which only the native runtime "
                    "runs. Leave control flow v2 enabled."
                ) from None
            if node.op in self._functions:
                values[node.name] = self._call(node.op, inputs)
                continue
            attrs = {a.name: a.default_value for a in graph_defs.op_def(node.op).attr}
            attrs = {name: node.attr.get(name, default) for name, default in attrs.items()}
            dtypes: list[tf.DType] = []
            for output, types in graph_defs.output_dtypes(node.op, attrs).items():
                offsets[node.name, output] = len(dtypes)
                dtypes += types
            if node.op.removeprefix("Stateless") in ("If", "Case", "While"):
                # Outside a tf.function these also return every intermediate, for gradients.
                ports = graph_defs.ports(node, used)
                values[node.name] = self._control_flow(inputs, attrs, ports)
            elif seeded_draws.is_seeded(node.op, attrs) and not (outermost and at_server):
                values[node.name] = self._seeded_draw(node, inputs, dtypes, attrs)
            else:
                values[node.name] = self._node(node.op, inputs, dtypes, attrs)
        return [value(name) for name in results]

    def _control_flow(self, inputs: list[Ref], attrs: dict[str, Any], ports: list[int]) -> Any:
        """Returns the outputs at `ports` of a branch or a loop, by their port."""
        shapes = dict(enumerate(map(tf.TensorShape, attrs["output_shapes"].list.shape)))
        if "body" in attrs:
            outputs = self._while(inputs, attrs, ports, shapes)
        else:
            sides = [attrs[side].func for side in ("then_branch", "else_branch") if side in attrs]
            names = [function.name for function in sides or attrs["branches"].list.func]
            test = _truth if sides else None
            outputs = dict(zip(ports, self._branch(inputs[0], inputs[1:], names, ports, test)))
        return {port: ir.declare(outputs[port], shapes.get(port)) for port in ports}

    def _branch(
        self,
        choice: Ref,
        args: list[Ref],
        names: list[str],
        ports: list[int],
        test: Any,
        index: int = 0,
    ) -> list[Ref]:
        """Builds nested `Cond`s: branch `index` if `choice` selects it, else a later one."""
        graph = self._graph
        # A branch that only has effects still needs a result to tie them to.
        call = lambda params: (
            self._call(names[index], params, ports)
            or [graph.traced(lambda: tf.constant(True), tf.bool)]
        )
        if index == len(names) - 1:
            return call(args)
        if test and choice.dtype == tf.bool:
            predicate = choice
        else:
            predicate = graph.traced(test or (lambda k: tf.equal(k, index)), tf.bool, choice)
        later = lambda params: self._branch(choice, params, names, ports, test, index + 1)
        specs = [tf.TensorSpec(ref.shape, ref.dtype) for ref in args]
        cond = ir.Cond(graph.body(specs, call), graph.body(specs, later))
        return graph.add(cond, [predicate, *args], [ref.dtype for ref in cond.yes.results])

    def _while(
        self, start: list[Ref], attrs: dict[str, Any], ports: list[int], shapes: dict
    ) -> Any:
        specs = [tf.TensorSpec(shapes.get(i), ref.dtype) for i, ref in enumerate(start)]
        test, step = (
            self._graph.body(specs, functools.partial(self._call, attrs[name].func.name))
            for name in ("cond", "body")
        )
        changed = {i for i, param in enumerate(step.params) if step.results[i] != param}
        has_effects = any(node.stateful for node in step.nodes)
        live = changed if has_effects else {*ports, *test.used}
        while True:
            places = sorted(live & changed)
            needed = ir.Body.of(step.params, [step.results[i] for i in places], step.depth)
            if needed.used <= live:
                break
            live = live | needed.used
        dtypes = [specs[i].dtype for i in places]
        ends = self._graph.add(ir.While(test, needed, places), start, dtypes)
        return {**dict(enumerate(start)), **dict(zip(places, ends))}

    def _node(self, op: str, inputs: list[Ref], dtypes: list, attrs: dict[str, Any]) -> list[Ref]:
        if op in _HANDED_THROUGH:
            return inputs
        if op in _CALLS:
            name = attrs["f"].func.name
            mark = _mark(self._functions[name])
            if mark == order_statistics.MEAN_OF_RANKS and self._depth == ir.SHARED:
                return self._graph.add(ir.Traced(sorting_network.mean_of_ranks), inputs, dtypes)
            if mark == products.UNROUNDED:
                return self._graph.add(_unrounded_product(dtypes[0]), inputs, dtypes)
            if mark == padding.UNPADS and self._graph.static_shapes:
                return inputs[:1]
            return self._call(name, inputs)
        if op == "Const" and self._depth == ir.SHARED and _is_large(attrs["value"].tensor):
            array = aligned_copy(tf.make_ndarray(attrs["value"].tensor))
            return [self._graph.large_constant(to_tensor(array))]
        if op == "ReduceDataset":
            return self._reduce(inputs, attrs)
        if (reordered := pooling.reordered(self._graph, op, attrs, inputs)) is not None:
            return [reordered]
        if op == "AddN" and (joined := slices.joined_gradients(self._graph, inputs)) is not None:
            return [joined]
        if op == "VarHandleOp":
            anonymous = private.eager_context.anonymous_name().encode()
            attrs["shared_name"] = tf.compat.v1.AttrValue(s=anonymous)
        elif op in _ANONYMOUS:
            op = _ANONYMOUS[op]
            attrs = {attr.name: attrs[attr.name] for attr in graph_defs.op_def(op).attr}
        attrs = {name: self._names.in_attr(attr) for name, attr in attrs.items()}
        # A random op is stateful, but only a generator's has an effect that others could see.
        random = random_ops.is_random(op) and not random_ops.look_up(op).advances_generator
        stateful = graph_defs.op_def(op).is_stateful and not random
        return self._graph.add(ir.Op(op, attrs), inputs, dtypes, stateful=stateful, random=random)

    def _seeded_draw(self, node: Any, inputs: list[Ref], dtypes: list, attrs: Any) -> list[Ref]:
        key = node.name, attrs["seed"].i, attrs["seed2"].i
        if key not in self._counters:
            with self._graph.at(self._depth):
                self._counters[key] = self._graph.traced(seeded_draws.new_counter, tf.resource)
        draw = functools.partial(seeded_draws.draw, node.op, attrs)
        inputs = [self._counters[key], *inputs]
        return self._graph.add(ir.Traced(draw), inputs, dtypes, stateful=True)

    def _reduce(self, inputs: list[Ref], attrs: dict[str, Any]) -> list[Ref]:
        """Makes a plain loop of `ReduceDataset`, which is slow to start and can deadlock."""
        state_specs = graph_defs.specs(attrs["output_types"], attrs["output_shapes"])
        start, captured = inputs[1 : 1 + len(state_specs)], inputs[1 + len(state_specs) :]
        name = attrs["f"].func.name
        function = self._functions[name]
        args = function.signature.input_arg
        shapes = list(function.attr["_input_shapes"].list.shape) or [None] * len(args)
        specs = [tf.TensorSpec(shape, arg.type) for shape, arg in zip(shapes, args)]
        element = Element.of_components(specs[len(start) : len(args) - len(captured)])
        step = lambda state, components: self._call(name, [*state, *components, *captured])
        return self._graph.reduce(inputs[0], start, state_specs, element, step)
