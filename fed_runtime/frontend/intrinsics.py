"""What each of TFF's intrinsics adds to the graph."""

import functools
import warnings
from collections.abc import Callable
from typing import Any

from fed_core.imports import tf, tff
from fed_runtime import values
from fed_runtime.ir import nodes
from fed_runtime.ir.elements import Element
from fed_runtime.ir.graph import Graph
from fed_runtime.ir.nodes import Ref
from fed_runtime.values import flat


class Intrinsics:
    """Each public method is the intrinsic of its name, for one type signature."""

    def __init__(self, graph: Graph, type_proto: Any) -> None:
        self._graph, self._type_proto = graph, type_proto

    @functools.cached_property
    def _type(self) -> tff.FunctionType:
        return tff.types.deserialize_type(self._type_proto)

    def _result(self, refs: list[Ref]) -> Any:
        return values.nested(self._type.result, iter(refs))

    def federated_broadcast(self, value: Any) -> Any:
        return value

    federated_value_at_clients = federated_value_at_server = federated_broadcast
    federated_zip_at_clients = federated_zip_at_server = federated_broadcast

    def federated_apply(self, arg: Any) -> Any:
        return arg[0](arg[1])

    federated_map_all_equal = federated_apply

    def federated_map(self, arg: Any) -> Any:
        with self._graph.at(nodes.CLIENT):
            return arg[0](arg[1])

    def federated_eval_at_server(self, fn: Any) -> Any:
        return fn(())

    def federated_eval_at_clients(self, fn: Any) -> Any:
        return self.federated_map((fn, ()))

    def federated_aggregate(self, arg: Any) -> Any:
        value, zero, accumulate, merge, report = arg
        state_type = self._type.parameter[2].parameter[0]
        state = lambda refs: values.nested(state_type, iter(refs))
        specs = values.leaf_specs(state_type)
        total = self._fold(
            flat(zero),
            specs,
            lambda refs: flat(accumulate((state(refs), value))),
            lambda refs: flat(merge((state(refs), state(refs[len(specs) :])))),
        )
        return report(state(total))

    def _fold(
        self, zero: list[Ref], specs: list, accumulate: Callable, merge: Callable
    ) -> list[Ref]:
        graph = self._graph
        with graph.at(nodes.CLIENT):
            body = graph.body(specs, accumulate)
        apart = [self._simple_fold(*leaf) for leaf in zip(zero, body.params, body.results)]
        if all(apart) and not any(node.stateful for node in body.nodes):
            totals = [ref for ref in apart if ref]
        else:
            fold = nodes.Fold(body, graph.body(specs * 2, merge))
            totals = graph.add(fold, zero, [spec.dtype for spec in specs])
        return [nodes.declare(ref, spec.shape) for ref, spec in zip(totals, specs)]

    def _simple_fold(self, zero: Ref, state: Ref, result: Ref) -> Ref | None:
        """Recognizes `state + term` and `concat([state, rows])`, which need no loop-carried op."""
        op, inputs = result.node.op, list(result.node.inputs)
        if state not in inputs or sum(ref.node.depth > nodes.CLIENT for ref in inputs) > 1:
            return None
        if op in ("Add", "AddV2") and state.shape.is_fully_defined() and state.dtype.is_numeric:
            inputs.remove(state)
            return self._graph.op(op, zero, self._sum(inputs[0], state.shape))
        if op == "ConcatV2" and len(inputs) == 3 and inputs[0] == state:
            axis = inputs[2].node
            if axis.op == "Const" and tf.make_ndarray(axis.attrs["value"].tensor) == 0:
                return self._graph.add(nodes.Concat(), [zero, inputs[1]], [state.dtype])[0]
        return None

    def _sum(self, term: Ref, shape: tf.TensorShape) -> Ref:
        zeros = self._graph.traced(lambda: tf.zeros(shape, term.dtype), term.dtype)
        return nodes.declare(self._graph.add(nodes.Sum(), [zeros, term], [term.dtype])[0], shape)

    def _sums(self, terms: list[Ref]) -> list[Ref]:
        specs = values.leaf_specs(self._type.result)
        return [self._sum(term, spec.shape) for term, spec in zip(terms, specs)]

    def federated_sum(self, value: Any) -> Any:
        return self._result(self._sums(flat(value)))

    def federated_mean(self, value: Any) -> Any:
        one = self._graph.traced(lambda: tf.constant(1.0), tf.float32)
        return self.federated_weighted_mean((value, one))

    def federated_weighted_mean(self, arg: Any) -> Any:
        (value, weight), graph = arg, self._graph
        factors = {ref.dtype: graph.cast(weight, ref.dtype) for ref in flat(value)}
        totals = {dtype: self._sum(ref, tf.TensorShape([])) for dtype, ref in factors.items()}
        sums = self._sums([graph.op("Mul", ref, factors[ref.dtype]) for ref in flat(value)])
        return self._result([graph.op("RealDiv", ref, totals[ref.dtype]) for ref in sums])

    def _extreme(self, value: Any, op: str, limit: str) -> Any:
        graph, specs = self._graph, values.leaf_specs(self._type.result)
        fill = lambda spec: tf.fill(
            spec.shape, spec.dtype.as_numpy_dtype(getattr(spec.dtype, limit))
        )
        zero = [graph.traced(functools.partial(fill, spec), spec.dtype) for spec in specs]
        pairwise = lambda left, right: [graph.op(op, *pair) for pair in zip(left, right)]
        accumulate = lambda refs: pairwise(refs, flat(value))
        merge = lambda refs: pairwise(refs, refs[len(specs) :])
        return self._result(self._fold(zero, specs, accumulate, merge))

    def federated_min(self, value: Any) -> Any:
        return self._extreme(value, "Minimum", "max")

    def federated_max(self, value: Any) -> Any:
        return self._extreme(value, "Maximum", "min")

    def federated_secure_sum(self, arg: Any) -> Any:
        return self._secure_sum(arg[0], arg[1], lambda limit: limit)

    def federated_secure_sum_bitwidth(self, arg: Any) -> Any:
        ones = lambda bits: tf.bitwise.right_shift(tf.constant(2**63 - 1), tf.maximum(63 - bits, 0))
        return self._secure_sum(arg[0], arg[1], ones)

    def federated_secure_modular_sum(self, arg: Any) -> Any:
        _warn_of_simulation()
        graph, terms, results = self._graph, flat(arg[0]), []
        specs = values.leaf_specs(self._type.result)
        wrap = lambda value, modulus: tf.cast(value, tf.int64) % tf.cast(modulus, tf.int64)
        for term, modulus, spec in zip(terms, _for_each(arg[1], terms), specs):
            total = self._sum(graph.traced(wrap, tf.int64, term, modulus), spec.shape)
            results.append(graph.cast(graph.traced(wrap, tf.int64, total, modulus), term.dtype))
        return self._result(results)

    def _secure_sum(self, value: Any, bounds: Any, to_limit: Callable) -> Any:
        _warn_of_simulation()

        def checked(term: tf.Tensor, bound: tf.Tensor) -> tf.Tensor:
            return _in_range(term, to_limit(tf.cast(bound, tf.int64)), "A secure sum takes values")

        pairs = zip(flat(value), _for_each(bounds, flat(value)), strict=True)
        return self._result(
            self._sums([self._graph.traced(checked, t.dtype, t, b) for t, b in pairs])
        )

    def federated_select(self, arg: Any) -> Any:
        keys, max_key, source, select = arg

        def as_dataset(keys: tf.Tensor, max_key: tf.Tensor) -> tf.Tensor:
            keys = _in_range(keys, max_key, "federated_select takes keys")
            return tf.data.experimental.to_variant(tf.data.Dataset.from_tensor_slices(keys))

        key_type = tff.TensorType(keys.dtype.as_numpy_dtype)
        with self._graph.at(nodes.CLIENT):
            sequence = self._graph.traced(as_dataset, tf.variant, keys, max_key)
            fn = lambda key: select((source, key))
            return self._map(fn, sequence, key_type, self._type.result.member.element)

    def federated_secure_select(self, arg: Any) -> Any:
        _warn_of_simulation()
        return self.federated_select(arg)

    def _map(self, fn: Callable, sequence: Ref, source: tff.Type, target: tff.Type) -> Ref:
        elements = Element.of_type(source), Element.of_type(target)
        build = lambda params: flat(fn(values.nested(source, iter(params))))
        body = self._graph.body(elements[0].specs, build)
        return self._graph.add(nodes.Map(body, *elements), [sequence], [tf.variant])[0]

    def sequence_map(self, arg: Any) -> Any:
        return self._map(arg[0], arg[1], self._type.parameter[1].element, self._type.result.element)

    def sequence_reduce(self, arg: Any) -> Any:
        sequence, start, op = arg
        element_type = self._type.parameter[0].element
        state_type = self._type.parameter[2].parameter[0]

        def step(state: list[Ref], element: list[Ref]) -> list[Ref]:
            pair = (
                values.nested(state_type, iter(state)),
                values.nested(element_type, iter(element)),
            )
            return flat(op(pair))

        specs, element = values.leaf_specs(state_type), Element.of_type(element_type)
        return self._result(self._graph.reduce(sequence, flat(start), specs, element, step))

    def sequence_sum(self, sequence: Ref) -> Any:
        graph, element = self._graph, Element.of_type(self._type.result)
        zeros = lambda spec: tf.zeros(spec.shape, spec.dtype)
        start = [graph.traced(functools.partial(zeros, spec), spec.dtype) for spec in element.specs]
        step = lambda state, terms: [graph.op("AddV2", *pair) for pair in zip(state, terms)]
        return self._result(graph.reduce(sequence, start, element.specs, element, step))


def _for_each(bounds: Any, terms: list[Ref]) -> list[Ref]:
    """Returns one bound for each term, given either that or a single bound for all."""
    return flat(bounds) * (len(terms) // len(flat(bounds)))


def _in_range(value: tf.Tensor, limit: tf.Tensor, subject: str) -> tf.Tensor:
    wide = tf.cast(value, tf.int64)
    fits = tf.reduce_all((wide >= 0) & (wide <= tf.cast(limit, tf.int64)))
    message = [f"{subject} from 0 to", limit, "but was given", value]
    with tf.control_dependencies([tf.raw_ops.Assert(condition=fits, data=message)]):
        return tf.identity(value)


def _warn_of_simulation() -> None:
    warnings.warn(
        "fedlean simulates secure aggregation: it checks the ranges, and encrypts nothing.",
        stacklevel=1,
    )
