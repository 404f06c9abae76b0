"""Each of the CPU back end's faster forms against the plain op, which eager TensorFlow runs."""

import collections

import numpy as np
import pytest
from keras.src.backend import rnn

import fed_runtime
import simple_fedavg
from fed_core.imports import keras, tf, tff
from fed_runtime.backends.tf_graph import functions, kernels
from fed_runtime.backends.tf_graph.compiler import Sizes

layers = keras.layers
rng = np.random.default_rng(0)
normal = lambda *shape: rng.normal(size=shape).astype("f")


def with_gradients(function):
    def run(*args):
        floats = [arg for arg in args if arg.dtype.is_floating]
        with tf.GradientTape() as tape:
            tape.watch(floats)
            value = function(*args)
            loss = tf.reduce_sum(tf.sin(value))
        return [value, *map(tf.convert_to_tensor, tape.gradient(loss, floats))]

    return run


def computation(function, arrays):
    """The first argument is a batch, whose size is not known."""
    specs = [tf.TensorSpec(a.shape, a.dtype) for a in arrays]
    specs[0] = tf.TensorSpec([None, *arrays[0].shape[1:]], arrays[0].dtype)
    traced = tf.function(function, autograph=False)
    return tff.tensorflow.computation(lambda args: traced(*args), tuple(specs))


@pytest.fixture
def emitted(monkeypatch):
    """The ops that the back end's results need, each with how many loops are around it."""
    found, original = [], functions.Function.__init__

    def walk(graph, depth):
        seen, pending = set(), [tensor.op for tensor in graph.outputs]
        while pending:
            if (op := pending.pop()) not in seen:
                seen.add(op)
                found.append((op, depth))
                pending += [*(tensor.op for tensor in op.inputs), *op.control_inputs]
                if op.type.endswith("While"):
                    walk(functions.private.loop_body(op), depth + 1)

    def watched(self, *args):
        original(self, *args)
        walk(self._traced.graph, 0)

    monkeypatch.setattr(functions.Function, "__init__", watched)
    with fed_runtime.LocalContext("CPU:0", threads=1):
        yield found


def count(emitted, depth=0):
    return collections.Counter(op.type for op, at in emitted if at == depth)


def assert_as_plain(function, *arrays, error=1e-5, batches=(None,)):
    function = with_gradients(function)
    compiled = computation(function, arrays)
    for size in batches:
        args = arrays[0][:size], *arrays[1:]
        for a, b in zip(compiled(args), function(*map(tf.constant, args)), strict=True):
            assert a.shape == b.shape
            np.testing.assert_allclose(a, b, atol=error * np.abs(b).max(initial=0))
    return compiled


@pytest.mark.parametrize(
    "size, window, padding",
    [
        ((14, 13), (5, 5), "SAME"),
        ((9, 16), (3, 3), "VALID"),
        ((7, 10), (4, 3), "SAME"),
        ((12, 9), (7, 6), "SAME"),
    ],
)
def test_winograd_s_method(size, window, padding, emitted):
    convolve = lambda x, w: tf.nn.conv2d(x, w, 1, padding)
    x, w = normal(3, *size, 40), normal(*window, 40, 48) / 30
    compiled = assert_as_plain(convolve, x, w, error=2e-5, batches=(3, 1))
    # oneDNN's plain op gives an empty batch the wrong shape, so it is no oracle for one.
    value, of_x, of_w = compiled((x[:0], w))
    assert value.shape == (0, *convolve(x, w).shape[1:]) and of_x.shape == x[:0].shape
    np.testing.assert_array_equal(of_w, np.zeros_like(w), strict=True)
    assert not any("Conv2D" in op for op in count(emitted))


@pytest.mark.parametrize("padding", ["SAME", "VALID"])
def test_winograd_s_outputs_are_zero_where_the_window_is(padding, emitted):
    convolve = with_gradients(lambda x, w: tf.nn.conv2d(x, w, 1, padding))
    arrays = normal(2, 12, 11, 48), normal(5, 4, 48, 48) / 30
    arrays[0][0, 2:9, :6] = 0
    found = computation(convolve, arrays)(arrays)[0]
    expected = convolve(*map(tf.constant, arrays))[0].numpy()
    np.testing.assert_allclose(found, expected, atol=1e-5 * np.abs(expected).max())
    assert (found == 0).any() and ((found == 0) == (expected == 0)).all()
    assert not any("Conv2D" in op for op in count(emitted))


@pytest.mark.parametrize("shared", [False, True])
def test_pooling_before_the_bias_and_the_relu(shared, emitted):
    def pool(x, kernel, bias):
        active = tf.nn.relu(tf.nn.bias_add(tf.nn.conv2d(x, kernel, 1, "SAME"), bias))
        pooled = tf.nn.max_pool2d(active, 3, 2, "SAME")
        return pooled + active[:, ::2, ::2] if shared else pooled

    arrays = normal(2, 7, 6, 2), normal(1, 1, 2, 5), normal(5) - 1
    assert_as_plain(pool, *arrays)
    sizes = {op.inputs[0].shape[1] for op, _ in emitted if op.type.startswith(("Relu", "BiasAdd"))}
    assert sizes == ({4, 7} if shared else {4})
    arrays[0][1] = np.nan
    is_nan = np.isnan(computation(pool, arrays)(arrays))
    assert is_nan[1].all() and not is_nan[0].any()


@pytest.mark.parametrize(
    "window, stride, padding",
    [((3, 3), 1, "VALID"), ((3, 3), 2, "SAME"), ((5, 2), 1, "SAME"), ((1, 4), 3, "VALID")],
)
def test_depthwise_convolutions_in_one_dnn(window, stride, padding, emitted):
    """The oracle is a dense convolution, as eager TensorFlow may use the same kernels as we do."""
    depthwise = lambda x, w: tf.nn.depthwise_conv2d(x, w, [1, stride, stride, 1], padding)
    dense = lambda x, w: tf.nn.conv2d(x, w * tf.eye(19), stride, padding)
    x, w = normal(3, 8, 9, 19), normal(*window, 19, 1) / 3
    compiled = computation(with_gradients(depthwise), [x, w])
    expected = with_gradients(dense)(tf.constant(x), tf.constant(w))
    for a, b in zip(compiled((x, w)), expected, strict=True):
        np.testing.assert_allclose(a, b, atol=1e-5 * np.abs(b).max(), strict=True)
    value, of_x, of_w = compiled((x[:0], w))
    assert value.shape == expected[0][:0].shape and of_x.shape == x[:0].shape
    np.testing.assert_array_equal(of_w, np.zeros_like(w), strict=True)
    assert [op[:4] for op in count(emitted) if "Depthwise" in op] == ["_Mkl"] * 3


@pytest.mark.parametrize("length, op", [(20, ""), (200, "_MklNative")])
def test_only_a_large_convolution_goes_to_one_dnn(length, op, emitted):
    convolve = lambda x, w: tf.nn.conv1d(x, w, 1, "VALID")
    assert_as_plain(convolve, normal(3, length, 16), normal(3, 16, 20) / 7)
    found = {name for name in count(emitted) if "Conv2D" in name}
    assert found == {f"{op}Conv2D{part}" for part in ("", "BackpropFilter", "BackpropInput")}


def test_the_gradient_of_a_window_larger_than_its_image_avoids_one_dnn(emitted):
    convolve = lambda x, w: tf.nn.conv2d(x, w, 2, "SAME")
    assert_as_plain(convolve, normal(3, 2, 2, 128), normal(3, 3, 128, 128) / 30)
    assert {"_MklNativeConv2D", "Conv2DBackpropFilter"} <= count(emitted).keys()


@pytest.mark.parametrize("rows", [0, 1, 10, 33, 200])
@pytest.mark.parametrize("stacks", [((3,), (3,)), ((3,), ()), ((), (3,))])
@pytest.mark.parametrize("is_gradient", [False, True])
def test_a_group_s_wide_products(rows, stacks, is_gradient):
    left = normal(*stacks[0], rows, 360)
    right = normal(*stacks[1], rows if is_gradient else 360, 7)
    multiply = tf.function(kernels.group_product, autograph=False)
    found = multiply(tf.constant(left), tf.constant(right), is_gradient, False)
    expected = (left.swapaxes(-1, -2) if is_gradient else left) @ right
    np.testing.assert_allclose(found, expected, atol=1e-4, strict=True)


@pytest.mark.parametrize("shape", [(50, 45), (2, 50, 45), (1, 1, 50, 45)])
def test_batched_products_in_one_dnn(shape, emitted):
    multiply = lambda x, w: tf.matmul(x, w)
    assert_as_plain(multiply, normal(3, 2, 48, 50), normal(*shape) / 7, batches=(3, 1, 0))
    assert count(emitted)["_MklBatchMatMulV2"] == 3


@pytest.mark.parametrize(
    "slices, is_joined",
    [
        (np.s_[2:5, :2, 5:], True),
        (np.s_[:3, 3:9, 9:], True),
        (np.s_[:2, 3:], False),
        (np.s_[:4, 2:], False),
        (np.s_[:2, 2:5], False),
        (np.s_[:2, 2::2], False),
        (np.s_[:2, 2:, 2:4], False),
        (np.s_[:-9, -9:], False),
    ],
)
def test_the_gradients_of_slices_that_cover_a_matrix_are_joined(slices, is_joined, emitted):
    gates = lambda x: tf.concat([x[:, each] * (1 + n) for n, each in enumerate(slices)], 1)
    assert_as_plain(gates, normal(3, 7))
    assert ("StridedSliceGrad" not in count(emitted)) == is_joined


def emitted_for(model, x, emitted):
    """Returns the ops of a round of a Keras model."""
    loss, y = keras.losses.SparseCategoricalCrossentropy(from_logits=True), np.zeros(len(x), "i")
    specs = tf.TensorSpec([None, *x.shape[1:]]), tf.TensorSpec([None], tf.int32)
    process = simple_fedavg.build_fed_avg(lambda: model, loss, specs)
    with fed_runtime.LocalContext("CPU:0", threads=1, sizes=Sizes(group_bytes=0)):
        process.next(process.initialize(), [fed_runtime.batched((x, y), 2)])
    return collections.Counter(op.type for op, _ in emitted)


def test_keras_s_convolutions_pooling_and_loss_are_rewritten(emitted):
    stack = [layers.Conv2D(48, 5, padding="same", activation="relu"), layers.MaxPool2D()]
    model = keras.Sequential([*stack, layers.GlobalAvgPool2D(), layers.Dense(300)])
    ops = emitted_for(model, normal(2, 14, 14, 40), emitted)
    assert "LogSoftmax" in ops and not any("Conv2D" in op for op in ops)
    assert {op.inputs[0].shape[1] for op, _ in emitted if op.type.startswith("Relu")} == {7}


@pytest.mark.parametrize("dropout, stock", [(0, "Einsum"), (0.1, "BatchMatMulV2")])
def test_keras_s_attention_is_rewritten(dropout, stock, emitted):
    x = keras.Input((48, 64))
    y = layers.MultiHeadAttention(2, 32, dropout=dropout)(x, x)
    ops = emitted_for(keras.Model(x, layers.Flatten()(y)), normal(2, 48, 64), emitted)
    assert "_MklBatchMatMulV2" in ops and stock not in ops


def test_keras_s_cells_are_rewritten(emitted):
    model = keras.Sequential([layers.Dense(4), layers.GRU(8)])
    emitted_for(model, normal(2, 5, 3), emitted)
    over_time = count(emitted, depth=3)
    assert over_time["MatMul"] + over_time["_MklMatMul"] == 2
    assert over_time["TensorListPopBack"] == 1 and "StridedSliceGrad" not in over_time


def test_einsum_as_a_product(emitted):
    def attend(x, w):
        queries = tf.einsum("abc,cde->abde", x, w)
        scores = tf.einsum("aecd,abcd->acbe", queries, tf.tanh(queries))
        return tf.einsum("abcd,ecd->abe", tf.einsum("acbe,aecd->abcd", scores, queries), w) / 99

    assert_as_plain(attend, normal(3, 48, 50) / 7, normal(50, 3, 12) / 3, batches=(3, 0))
    assert "Einsum" not in count(emitted)


def test_the_cross_entropy_of_many_classes(emitted):
    loss = lambda x, y: tf.nn.sparse_softmax_cross_entropy_with_logits(y, x)
    logits, labels = normal(4, 300), np.int32([0, 299, 7, 8])
    logits[1, :9], logits[2, 0] = -np.inf, 200
    assert_as_plain(loss, logits, labels)
    assert "LogSoftmax" in count(emitted)
    for wrong in (300, -1):
        with pytest.raises(Exception, match=f"label value of {wrong} which is outside"):
            computation(loss, [logits, labels])((logits, np.int32([0, wrong, 1, 2])))


@pytest.mark.parametrize("masked", [False, True])
def test_only_the_recurrent_products_stay_in_a_loop(masked, emitted):
    def recur(x, kernel, recurrent, bias):
        def step(item, state):
            mixed = tf.tanh(tf.nn.bias_add(item @ kernel + state[0] @ recurrent, bias))
            return mixed, [mixed[:, :5] * mixed[:, -5:]]

        first, mask = [tf.zeros([tf.shape(x)[0], 5])], x[..., 0] > -0.5 if masked else None
        return rnn(step, x, first, go_backwards=masked, mask=mask)[1]

    arrays = normal(3, 4, 40), normal(40, 512) / 6, normal(5, 512) / 4, normal(512)
    assert_as_plain(recur, *arrays, batches=(3, 1))
    inside = count(emitted, depth=1)
    assert inside["MatMul"] + inside["_MklMatMul"] == 2  # One forwards, and one backwards.
    assert inside["TensorListPopBack"] == inside["OptionalFromValue"] == 1


def test_the_gradient_of_a_loop_of_no_steps(emitted):
    def repeat(x, w, steps):
        step = lambda i, h: (i + 1, tf.tanh(h @ w))
        return tf.while_loop(lambda i, _: i < steps, step, (0, x + w[0]))[1]

    for steps in (0, 3):
        assert_as_plain(repeat, normal(2, 4), normal(4, 4), np.int32(steps))
    assert "TensorListConcat" in count(emitted)


def test_stacks_that_no_gradient_pops(emitted):
    def collect(x):
        raw, options = tf.raw_ops, {"element_shape": -1, "element_dtype": tf.float32}
        push = lambda handle, item: raw.TensorListPushBack(input_handle=handle, tensor=item)
        step = lambda i, a, b: (i + 1, push(a, x[i]), push(b, -x[i, 0]))
        empty = raw.EmptyTensorList(max_num_elements=-1, **options)
        lists = tf.while_loop(lambda i, *_: i < 3, step, (0, empty, empty))[1:]
        return [raw.TensorListStack(input_handle=handle, **options) for handle in lists]

    x = normal(3, 2)
    rows, firsts = computation(collect, [x])((x,))
    assert (rows == x).all() and (firsts == -x[:, 0]).all()
    assert "OptionalGetValue" in count(emitted, depth=1)


def test_the_gradient_of_a_loop_in_a_loop(emitted):
    def nested(x, w):
        repeat = lambda step, h: tf.while_loop(
            lambda i, _: i < 2, lambda i, h: (i + 1, step(h)), (0, h)
        )[1]
        return repeat(lambda h: h * repeat(lambda g: tf.tanh(g @ w), h), x)

    assert_as_plain(nested, normal(2, 4), normal(4, 4))


def products(dtype):
    def multiply(x, w):
        x, w = tf.cast(x, dtype), tf.cast(w, dtype)
        x = tf.nn.conv2d(x, w, 1, "SAME")
        x = tf.einsum("abcd,de->abce", tf.matmul(x, x, transpose_a=True), w[0, 0])
        return tf.cast(tf.reshape(x, [-1, 4]) @ w[1, 1], tf.float32)

    return with_gradients(multiply), (normal(2, 5, 5, 4) / 3, normal(3, 3, 4, 4) / 3)


def test_bfloat16_products_are_computed_in_float32(emitted):
    function, arrays = products(tf.bfloat16)
    expected = products(tf.float32)[0](*map(tf.constant, arrays))
    for a, b in zip(computation(function, arrays)(arrays), expected, strict=True):
        np.testing.assert_allclose(a, b, atol=0.05 * np.abs(b).max())
    types = {op.outputs[0].dtype for op, _ in emitted if "Conv2D" in op.type}
    assert types == {tf.float32}
