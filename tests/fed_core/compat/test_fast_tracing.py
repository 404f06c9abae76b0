import contextlib
import inspect
import typing

import pytest
from tensorflow.python.framework import auto_control_deps, func_graph, op_def_library
from tensorflow.python.util import tf_contextlib, tf_stack

from fed_core.compat import fast_tracing
from fed_core.imports import tf


def test_the_patched_names_are_those_that_are_called():
    assert inspect.getsource(func_graph).count("tf_contextlib.") == 1
    assert "@tf_contextlib.contextmanager" in inspect.getsource(func_graph.FuncGraph.as_default)
    assert func_graph.tf_contextlib is contextlib
    assert "_get_resource_inputs(op)" in inspect.getsource(
        auto_control_deps.AutomaticControlDependencies.__exit__
    )
    assert inspect.isfunction(tf.Graph.create_op) and not hasattr(tf.Graph.create_op, "__wrapped__")
    hits = typing._get_protocol_attrs.cache_info().hits
    for _ in range(2):
        assert not isinstance(1, tf.types.experimental.SupportsTracingProtocol)
    assert typing._get_protocol_attrs.cache_info().hits > hits


def test_a_graph_with_effects_is_the_stock_one(monkeypatch):
    variable = tf.Variable(1)
    counted = tf.data.Dataset.range(3)

    def effects():
        variable.assign_add(1)
        reads = counted.map(lambda _: variable.read_value())
        total = reads.reduce(0, tf.add)  # It reaches the variable through the dataset alone.
        variable.assign(tf.cond(total > 0, lambda: variable + total, lambda: 0))
        return variable * 2

    def ops():
        graph = tf.function(effects, autograph=False).get_concrete_function().graph
        return [
            (op.name, [each.name for each in op.inputs], {each.name for each in op.control_inputs})
            for op in graph.get_operations()
        ]

    patched = ops()
    monkeypatch.setattr(func_graph, "tf_contextlib", tf_contextlib)
    monkeypatch.setattr(
        auto_control_deps, "_get_resource_inputs", fast_tracing._stock_resource_inputs
    )
    assert patched == ops()
    assert any(name == "ReduceDataset" and waits for name, _, waits in patched)


def test_ops_that_were_checked_before_are_the_stock_ones(monkeypatch):
    def step(x, y):
        with tf.GradientTape() as tape, tf.name_scope("outer"), tf.device("CPU:0"):
            tape.watch(x)
            product = tf.matmul(x, x, transpose_a=True) + tf.matmul(x, x, name="plain")
            loss = tf.reduce_sum(tf.nn.relu(product) * 2) + tf.cast(y + y, tf.float32)
        halves = tf.split(tape.gradient(loss, x), 2)
        return tf.cond(loss > 0, lambda: halves[0] + halves[1], lambda: tf.identity(halves[0]))

    def nodes():
        specs = tf.TensorSpec([2, 2]), tf.TensorSpec([], tf.int32)
        graph = tf.function(step, autograph=False).get_concrete_function(*specs).graph
        branch = next(op for op in graph.get_operations() if op.type == "StatelessIf")
        operations = [*graph.get_operations(), *branch._true_graph.get_operations()]
        return [op.node_def for op in operations if op is not branch]

    nodes()
    assert any(key[0] == "MatMul" and op for key, op in fast_tracing._checked_ops.items())
    patched = nodes()
    with tf.Graph().as_default(), pytest.raises(TypeError, match="not in list of allowed values"):
        tf.raw_ops.Sqrt(x=tf.constant(1))
    monkeypatch.setattr(op_def_library, "_apply_op_helper", fast_tracing._stock_apply_op)
    assert patched == nodes()


@pytest.mark.parametrize("shared", [False, True])
def test_ops_keep_their_own_tracebacks_outside_the_block(shared, monkeypatch):
    def make():
        return [frame.name for frame in tf.constant(1).op.traceback]

    with tf.Graph().as_default():
        with fast_tracing.one_traceback() if shared else contextlib.nullcontext():
            assert ("make" in make()) != shared
        patched = make()
        monkeypatch.setattr(tf_stack, "extract_stack", fast_tracing._stock_extract_stack)
        assert patched == make()
