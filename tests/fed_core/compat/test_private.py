"""Canaries: each shows that a private name still does what fedlean relies on."""

import ast
import collections
import concurrent.futures
import contextlib
import ctypes
import os
import re
from pathlib import Path

import numpy as np
import pytest

from fed_core.compat import (
    autograph,
    dataset_internals,
    inlining,
    keras_internals,
    kernel_threads,
    private,
)
from fed_core.imports import keras, tf, tff

ROOT = Path(__file__).parents[3]


def test_every_private_name_has_a_canary():
    names = {name for name in vars(private) if not name.startswith("__")} - {"fed_core", "operator"}
    assert names - set(re.findall(r"private\.(\w+)", Path(__file__).read_text())) == set()


def test_only_compat_imports_private_modules():
    inner = re.compile(r"^\s*(from|import) (keras\.src|tensorflow\w*\.(python|compiler))", re.M)
    packages = [path.parent for path in ROOT.glob("*/__init__.py")]
    files = [path for package in packages for path in package.rglob("*.py")]
    folders = {path.parent for path in files if inner.search(path.read_text())}
    assert folders == {ROOT / "fed_core/compat"}


def test_only_compat_reads_private_attributes():
    packages = [path.parent for path in ROOT.glob("*/__init__.py")]
    files = [path for package in packages for path in package.rglob("*.py")]
    trees = [ast.parse(path.read_text()) for path in files if path.parent.name != "compat"]
    ours, read = {"_exit", *dir(collections.namedtuple("Any", ""))}, set()  # Public in Python.
    for node in (node for tree in trees for node in ast.walk(tree)):
        match node:
            case ast.FunctionDef(name) | ast.Name(name) | ast.Attribute(_, name, ast.Store()):
                ours.add(name)
            case ast.Attribute(ast.Name("self" | "cls")):
                pass
            case ast.Attribute(_, name) if re.match("_[a-z]|__internal__", name):
                read.add(name)
    assert read - ours == set(), "Reach these through fed_core/compat, and give each a canary."


def test_where_keras_and_tensorflow_keep_their_seeds(monkeypatch):
    context = private.eager_context.context()
    for name in ("_seed", "_rng"):
        monkeypatch.setattr(context, name, None, raising=False)
    kept = private.keras_state.get_global_attribute
    before = kept("global_random_seed"), kept("global_seed_generator")
    with keras_internals.seeded(5):
        keras.random.normal([1])
        assert context._seed == kept("global_random_seed") == 5 and context._rng
        assert keras_internals.is_seed(kept("global_seed_generator").state)
    assert before == (kept("global_random_seed"), kept("global_seed_generator"))


def test_where_keras_counts_the_names_of_layers():
    keras.layers.Dense(1)
    with keras_internals.fresh_names():
        assert [keras.layers.Dense(1).name for _ in range(2)] == ["dense", "dense_1"]
    assert keras.layers.Dense(1).name != "dense"


def test_batch_norm_trains_by_what_its_moments_method_returns():
    layer = keras.layers.BatchNormalization(epsilon=0.0)
    vars(layer).update(keras_internals.with_moments(layer, lambda mean, *_: (mean - 6, mean - 3)))
    assert layer(tf.constant([[7.0]]), training=True).numpy().item() == pytest.approx(3)


def test_where_a_model_keeps_its_compiled_loss():
    model = keras.Sequential([keras.Input([1]), keras.layers.Dense(1)])
    assert keras_internals.compiled_loss(model) == (None, None)
    model.compile(loss="mse", loss_weights=[2.0])
    assert keras_internals.compiled_loss(model) == ("mse", [2.0])
    vars(model).update(keras_internals.with_loss(lambda *_: 7))
    assert model.compute_loss() == 7
    assert isinstance(keras.losses.MeanSquaredError(), private.LossFunctionWrapper)
    assert keras_internals.loss_of_function(lambda y, p: y - p)(tf.ones(2), tf.zeros(2)) == 1


def test_a_mask_and_a_late_metric():
    embedded = keras.layers.Embedding(3, 1, mask_zero=True)(tf.constant([[2, 0]]))
    assert keras_internals.mask_of(embedded).numpy().tolist() == [[True, False]]
    late = keras.metrics.AUC(multi_label=True)
    assert not keras_internals.is_built(late)
    late.update_state(tf.eye(2), tf.eye(2))
    assert keras_internals.is_built(late)


def test_functions_are_inlined_in_one_thread_only():
    is_plain = tf.function(lambda: tf.executing_eagerly(), autograph=False)
    with concurrent.futures.ThreadPoolExecutor(1) as other, inlining.nested_functions():
        assert is_plain() and not other.submit(is_plain).result()
    assert private.eager_function_run.RUN_FUNCTIONS_EAGERLY is False


def test_autograph_converts_inside_a_trace_that_does_not():
    def magnitude(x):
        if x < 0:
            x = -x
        return x

    converted = autograph.converted(magnitude)
    assert tf.function(lambda x: converted(x), autograph=False)(tf.constant(-2)) == 2


def test_a_dataset_shows_its_arrays_batches_and_seeds():
    batches = tf.data.Dataset.from_tensor_slices([1, 2, 3]).batch(2)
    source, shuffled = batches._input_dataset, batches.shuffle(2, seed=4)
    assert type(batches) is private.BatchDataset and type(source) is private.TensorSliceDataset
    assert source._tensors[0]._numpy().tolist() == [1, 2, 3]
    assert batches._batch_size == 2 and not batches._drop_remainder
    assert isinstance(shuffled, private.ShuffleDataset) and shuffled._inputs() == [batches]
    assert 4 in (int(shuffled._seed), int(shuffled._seed2))


def test_a_dataset_is_seen_through():
    batches = tf.data.Dataset.from_tensor_slices([1, 2, 3]).batch(2, drop_remainder=True)
    (tensor,), *rest = dataset_internals.batched_slices(batches)
    assert rest == [tf.TensorSpec([], tf.int32), 2, True]
    assert private.array_view(tensor).tolist() == [1, 2, 3]
    assert np.shares_memory(private.array_view(tensor), private.array_view(tensor))
    assert dataset_internals.has_seeded_shuffle(batches.shuffle(2, seed=4).take(1))
    assert not dataset_internals.has_seeded_shuffle(batches)


def test_nests_can_be_cut_short():
    nest = {"a": (1, 2), "b": [3]}
    outline = private.get_traverse_shallow_structure(lambda part: type(part) is not tuple, nest)
    assert private.flatten_up_to(outline, nest) == [(1, 2), 3]
    assert private.list_to_tuple(nest) == {"a": (1, 2), "b": (3,)}


def test_a_weighted_aggregator_keeps_the_unweighted_one():
    inner = tff.aggregators.SumFactory()
    assert private.unweighted_factory(tff.aggregators.as_weighted_aggregator(inner)) is inner


def test_an_op_runs_by_name_and_can_be_cancelled():
    context, manager = private.eager_context.context(), private.CancellationManager()
    value = private.EagerTensor(np.float32(2), device=context.device_name)
    call = b"Neg", 1, [value], ("T", tf.float32.as_datatype_enum), context
    assert private.execute(*call) == private.execute_with_cancellation(*call, manager) == [-2]
    manager.start_cancel()
    with pytest.raises(tf.errors.CancelledError):
        private.execute_with_cancellation(*call, manager)


def test_an_op_s_definition_and_a_function_s():
    assert "seed2" in [attr.name for attr in private.op_def_registry.get("RandomUniform").attr]
    assert private.op_def_registry.get("NoSuchOp") is None
    assert type(tf.compat.v1.GraphDef().library.function.add()) is private.FunctionDef


def test_a_callback_replaces_an_op_s_outputs():
    def replace(kind, inputs, attrs, outputs, *_, **__):
        return [tf.constant(7.0)] if kind == "Neg" else outputs

    private.op_callbacks.add_op_callback(replace)
    try:
        traced = tf.function(lambda x: -x, autograph=False).get_concrete_function(tf.ones([]))
    finally:
        private.op_callbacks.remove_op_callback(replace)
    assert float(traced(tf.ones([]))) == 7


def test_a_loop_s_body_is_a_graph_whose_first_input_counts():
    def step(number, total):
        graph = tf.compat.v1.get_default_graph()
        assert isinstance(graph, private.WhileBodyFuncGraph)
        return number + 1, total + graph.inputs[0]

    @tf.function(autograph=False)
    def loop():
        return tf.while_loop(lambda number, _: number < 14, step, (10, 0))[1]

    assert int(loop()) == 0 + 1 + 2 + 3
    (op,) = (op for op in loop.get_concrete_function().graph.get_operations() if "While" in op.type)
    assert isinstance(private.loop_body(op), private.WhileBodyFuncGraph)


def test_the_limit_on_one_thread_s_kernels_is_exported():
    library = ctypes.CDLL(f"{tf.sysconfig.get_lib()}/libtensorflow_framework.so.2")
    assert hasattr(library, "_ZN10tensorflow26SetPerThreadMaxParallelismEi")


def test_xla_s_slices_and_its_serialized_module():
    @tf.function(jit_compile=True, autograph=False)
    def second_pair(values):
        changed = private.xla.dynamic_update_slice(values, [7.0], [1])
        return private.xla.dynamic_slice(changed, [1], [2])

    values = tf.range(4.0)
    assert second_pair(values).numpy().tolist() == [7, 2]
    serialized = second_pair.experimental_get_compiler_ir(values)(stage="hlo_serialized")
    assert private.HloModuleProto.FromString(serialized).computations


def test_tff_s_conversions():
    scalar = tff.TensorType(np.int32)
    assert private.type_to_tf_structure(scalar) == tf.TensorSpec([], tf.int32)
    assert list(private.make_data_set_from_elements(None, [1, 2], scalar)) == [1, 2]
    constant = tff.federated_computation(lambda: tff.federated_value(np.int32(3), tff.SERVER))
    call = constant.to_building_block().result.locals[0][1]
    assert private.array_from_proto(call.argument.proto.literal.value) == 3
    assert private.to_call_dominant(constant.to_building_block()).type_signature == (
        constant.type_signature
    )
    compiled = private.desugar_and_transform_to_native(constant)
    assert compiled.type_signature == constant.type_signature


def test_a_model_s_layers_include_those_of_an_rnn_that_has_drawn_masks():
    rnn = keras.layers.LSTM(2, dropout=0.5)
    model = keras.Sequential([keras.layers.Input([3, 1]), rnn])
    for training in (True, False):
        tf.function(model)(tf.ones([1, 3, 1]), training=training)
    assert {model, rnn, rnn.cell} <= set(private.layers_of(model))


def test_one_op_runs_by_its_name():
    context, one = private.eager_context.context(), tf.constant(1)
    assert private.execute(b"AddV2", 1, [one, one], ("T", tf.int32), context)[0] == 2


def test_xla_s_own_ops_are_written_as_an_hlo_proto():
    def shifted(x, start):
        return private.xla.dynamic_update_slice(x, private.xla.dynamic_slice(x, start, [1]), [0])

    specs = tf.TensorSpec([3]), tf.TensorSpec([1], tf.int32)
    write = tf.function(shifted, jit_compile=True).experimental_get_compiler_ir(*specs)
    module = private.HloModuleProto.FromString(write(stage="hlo_serialized"))
    opcodes = {op.opcode for each in module.computations for op in each.instructions}
    assert {"dynamic-slice", "dynamic-update-slice"} <= opcodes


def test_an_added_device_has_a_pool_of_one_thread_and_changes_nothing_else():
    """`private.add_cpu_devices` makes it."""
    cores, confined = os.sched_getaffinity(0), 0
    with tf.device(kernel_threads.with_one_thread("CPU:0")):
        assert (tf.ones(2) + 1).device.endswith("CPU:1")
    assert len(tf.config.list_logical_devices("CPU")) == 1 and os.sched_getaffinity(0) == cores
    for thread in os.listdir("/proc/self/task"):
        with contextlib.suppress(ProcessLookupError):
            confined += os.sched_getaffinity(int(thread)) != cores
    assert confined == (len(cores) > 1)  # That pool's thread has the one core that sized it.
