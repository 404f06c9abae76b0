"""Every rule of both back ends against the plain op, on clients with different values.

A case is a function of a batch `x` and of weights `w`. Each client has weights of its own, and a
short last batch. The loop adds up a position-dependent summary of the case's value and gradients.
"""

import functools

import numpy as np
import pytest

import fed_runtime
from fed_core.imports import tf, tff
from fed_runtime.backends.tf_graph import vectorize
from fed_runtime.backends.xla import emit, rules

raw, nn, tm = tf.raw_ops, tf.nn, tf.math
ROW = (4, 6)
SEED = tf.constant([3, -7], tf.int64).numpy()
at_clients = lambda type_: tff.FederatedType(type_, tff.CLIENTS)
rows = lambda x: tf.shape(x)[0]
flat = lambda x: tf.reshape(x, [-1, 24])
ints = lambda x, count=4: tf.cast(tf.abs(x) * 100, tf.int32) % count
unit = lambda x: tf.tanh(x) * 0.9
image = lambda x: tf.reshape(tf.tile(x, [1, 3, 1]), [-1, 6, 6, 2])
volume = lambda x: tf.reshape(tf.tile(x, [1, 2, 1]), [-1, 4, 3, 2, 2])
kernel = lambda w, *shape: tf.reshape(tf.tile(tf.reshape(w, [-1]), [9])[: np.prod(shape)], shape)
seed = lambda w: SEED + tf.cast(ints(w[0, 0], 1000), tf.int64)


def each(names, make):
    return {name: functools.partial(make, getattr(raw, name)) for name in names.split()}


def called(op, *args):
    """Raw ops take their inputs only by name."""
    return op(**dict(zip(op.__wrapped__.__code__.co_varnames, args)))


unary = lambda prepare: lambda op, x, w: called(op, prepare(x + w))
binary = lambda prepare: lambda op, x, w: called(op, prepare(x), prepare(w[0]))
same = lambda x: x
positive = lambda x: tf.abs(x) + 1.1

# These have a rule on both back ends.
DENSE = {
    **each(
        "Abs Ceil Elu Erf Exp Expm1 Floor IsFinite IsInf IsNan LeakyRelu LogSoftmax Neg OnesLike "
        "Relu Relu6 Round Selu Sigmoid Sign Softmax Softplus Square Tanh ZerosLike L2Loss",
        unary(same),
    ),
    **each("Asinh Atan Cos Cosh Erfc Rint Sin Sinh Softsign", unary(same)),
    **each("Log Log1p Reciprocal Rsqrt Sqrt", unary(positive)),
    **each(
        "Add AddV2 Equal Greater GreaterEqual Less LessEqual Maximum Minimum Mul MulNoNan NotEqual "
        "SquaredDifference Sub BiasAdd",
        binary(same),
    ),
    **each("DivNoNan Pow RealDiv", binary(positive)),
    **each("BitwiseAnd FloorDiv FloorMod", binary(lambda x: 2 * ints(x) - 3)),
    **each("LogicalAnd LogicalOr", binary(lambda x: x > 0)),
    **each(
        "EluGrad LeakyReluGrad ReciprocalGrad Relu6Grad ReluGrad RsqrtGrad SeluGrad SigmoidGrad "
        "SoftplusGrad SqrtGrad TanhGrad",
        lambda op, x, w: called(op, positive(x), positive(x * w)),
    ),
    **each("Max Mean Min Sum", lambda op, x, w: called(op, x * w, [0, -1])),
    **each("ArgMax ArgMin Prod", lambda op, x, w: called(op, x * w, 0)),
    **each("All Any", lambda op, x, w: called(op, x > w - 1, 0)),
    "not": lambda x, w: ~(x > w),
    "add_n": lambda x, w: tf.add_n([x, x * w, x * x]),
    "where": lambda x, w: [tf.where(x > 0, x, w), tf.compat.v1.where(x > w, x, x * w)],
    "bits": lambda x, w: [
        tf.bitcast(x, tf.int32) % 7,
        tf.bitcast(tf.bitcast(x, tf.uint8), tf.float32),
    ],
    "bias_gradient": lambda x, w: raw.BiasAddGrad(out_backprop=x * w),
    "shapes": lambda x, w: [tf.size(x), *raw.ShapeN(input=[x, w]), raw.Shape(input=x)],
    "reshape": lambda x, w: [flat(x * w), tf.reshape(w, [-1])],
    "broadcast": lambda x, w: tf.broadcast_to(w[0], tf.shape(x)),
    "join": lambda x, w: [tf.concat([x, x * w], -1), tf.stack([x, x * w], 1)],
    "unstack": lambda x, w: [*tf.unstack(x * w, axis=1), tf.unstack(x * w, axis=-1)[4]],
    "axes": lambda x, w: tf.transpose(tf.squeeze(tf.expand_dims(x * w, -2), [2]), [2, 0, 1]),
    "slices": lambda x, w: [x[:, 1:, ::-2], x[..., 2], w[tf.newaxis, -1], tf.tile(x, [1, 2, 1])],
    "products": lambda x, w: [
        tf.matmul(x[:, 0], w, transpose_b=True),
        tf.matmul(x[:, 0], x[:, 1], transpose_a=True),
    ],
    "cross_entropy": lambda x, w: [
        *raw.SoftmaxCrossEntropyWithLogits(features=x[:, 0], labels=nn.softmax(x[:, 1] * w[0])),
        *raw.SoftmaxCrossEntropyWithLogits(features=x[:, 0], labels=positive(x[:, 1, :1])),
        *raw.SparseSoftmaxCrossEntropyWithLogits(features=x[:, 0], labels=ints(x[:, 1, 0], 6)),
    ],
    "gather": lambda x, w: [tf.gather(w, ints(x)), tf.gather(np.float32([1, 5, 2, 7]), ints(x))],
    "segments": lambda x, w: tm.unsorted_segment_sum(x * w, ints(x[:, :, 0]) - 1, 3),
}
conv = lambda shape, *args, **options: (
    lambda x, w: nn.conv2d(image(x), kernel(w, *shape), *args, **options)
)
norm = lambda training, layout: (
    lambda x, w: tf.compat.v1.nn.fused_batch_norm(
        image(x),
        *(positive(kernel(w + n, 2 if layout == "NHWC" else 6)) for n in range(4)),
        data_format=layout,
        is_training=training,
        exponential_avg_factor=0.3,
    )
)
DIFFERENTIATED = {
    "elementwise": {
        **each("Asinh Atan Cos Cosh Erfc Rint Sin Sinh Softsign", unary(same)),
        **each("Acos Asin Atanh Tan", unary(unit)),
        "Acosh": functools.partial(unary(positive), raw.Acosh),
        **each("Atan2 Div Xdivy Xlog1py Xlogy", binary(positive)),
        **each(
            "BitwiseAnd BitwiseOr BitwiseXor LeftShift Mod RightShift",
            binary(lambda x: ints(x) + 1),
        ),
        "Lgamma": lambda x, w: tf.stop_gradient(tm.lgamma(positive(x))),
        "Invert": lambda x, w: raw.Invert(x=ints(x)),
        "clip": lambda x, w: tf.stop_gradient(called(raw.ClipByValue, x, -0.5, positive(w[0, 0]))),
        "select": lambda x, w: tf.compat.v1.where(x[:, 0, 0] > 0, x, x * w),
        "checked": lambda x, w: tf.ensure_shape(tf.debugging.check_numerics(x, "x"), [None, *ROW]),
    },
    "rows": {
        "pad": lambda x, w: [
            tf.pad(x, [[0, 0], [1, 2], [0, 1]]),
            tf.pad(x, [[0, 0], [1, 0], [0, 0]], constant_values=2.0),
            tf.stop_gradient(tf.pad(x, [[0, 0], [1, 2], [0, 1]], "REFLECT")),
        ],
        "cut": lambda x, w: [
            *tf.split(x, 2, 1),
            *tf.split(x, [1, 5], -1),
            *tf.unstack(x, axis=1)[:2],
            tf.slice(x, [0, 1, 2], [-1, 2, 3]),
            tf.reverse(x, [1])[:, ::2],
        ],
        "made": lambda x, w: tf.fill([rows(x), 2], w[0, 0]) * tf.one_hot(ints(x[:, 0, 0]), 2),
        "band": lambda x, w: tf.linalg.band_part(x, -1, 0),
        "cumulative": lambda x, w: [tf.cumsum(x), tf.cumsum(x, reverse=True), tf.cumsum(x, 2)],
        "pairs": lambda x, w: nn.softmax(tf.matmul(flat(x * w), flat(x), transpose_b=True) / 9),
        "moments": lambda x, w: nn.moments(x * w, [0, 1]),
        "batched": lambda x, w: [
            tf.matmul(x, x * w, transpose_b=True),
            tf.einsum("b...i,bjk->...ik", x, x * w),
        ],
        "time_major": lambda x, w: tf.stop_gradient(
            tf.reduce_max(tf.reshape(tf.transpose(x, [1, 0, 2]), [-1, 6]), 0)
        ),
        "doubled": lambda x, w: tf.stop_gradient(
            tf.reduce_mean(tf.concat([x, x * w], 0) + tf.tile(x, [2, 1, 1]), 0)
        ),
        "picked": lambda x, w: tf.stop_gradient(
            tf.gather_nd(x, tf.stack([tf.range(rows(x)), ints(x[:, 0, 0])], 1))
        ),
        "top": lambda x, w: nn.in_top_k(ints(x[:, 0, 0]), x[:, 1], 2),
        "embedding": lambda x, w: tf.gather(w, ints(x[:, 0])) + tf.gather(w, ints(x[:, 1])),
        "branch": lambda x, w: tf.cond(tf.reduce_sum(x) > 0, lambda: x * w, lambda: tf.sin(x)),
    },
    "windows": {
        "same": conv((3, 3, 2, 3), 1, "SAME"),
        "strided": conv((2, 3, 2, 1), 2, "SAME"),
        "skipping": conv((1, 1, 2, 3), 2, "VALID"),
        "dilated": lambda x, w: [  # TensorFlow's CPU kernels have no gradient for the first.
            tf.stop_gradient(conv((2, 2, 2, 2), 1, "VALID", dilations=2)(x, w)),
            nn.convolution(image(x), kernel(w, 2, 2, 2, 2), dilations=2),
        ],
        "transposed": lambda x, w: nn.conv2d_transpose(
            image(x), kernel(w, 2, 2, 1, 2), [rows(x), 12, 12, 1], 2
        ),
        "depthwise": lambda x, w: nn.depthwise_conv2d(
            image(x), kernel(w, 2, 2, 2, 2), [1] * 4, "SAME", dilations=[2, 2]
        ),
        "volume": lambda x, w: nn.conv3d(volume(x), kernel(w, 2, 2, 1, 2, 2), [1] * 5, "VALID"),
        "pools": lambda x, w: [
            nn.max_pool2d(image(x), 3, 2, "SAME"),
            nn.max_pool2d(
                tf.round(image(x)) + image(x) - tf.stop_gradient(image(x)), 2, 2, "VALID"
            ),
            nn.avg_pool2d(image(x), 3, 2, "SAME"),
            nn.max_pool3d(volume(x * w), [2, 1, 1], [2, 1, 1], "VALID"),
            nn.avg_pool3d(volume(x), 2, 1, "VALID"),
        ],
        "training": lambda x, w: norm(True, "NHWC")(x, w)[0],
        "moving": lambda x, w: [tf.stop_gradient(y) for y in norm(True, "NCHW")(x, w)],
        "frozen": lambda x, w: norm(False, "NHWC")(x, w)[0],
    },
    "random": {
        "floats": lambda x, w: [
            tf.random.stateless_uniform(tf.shape(x), seed(w), dtype=dtype, alg="philox")
            for dtype in (tf.float32, tf.float64, tf.float16)
        ],
        "normal": lambda x, w: tf.random.stateless_normal([rows(x), 3], seed(w)),
        "integers": lambda x, w: [
            tf.random.stateless_uniform([rows(x)], seed(w), -3, 9, tf.int32, alg="philox"),
            tf.random.stateless_uniform([2], seed(w), None, None, tf.int64, alg="philox") % 99,
        ],
    },
}


def summary(value):
    value = tf.cast(value, tf.float32)
    for axis in range(rank := value.shape.rank):
        places = tf.cast(tf.range(tf.shape(value)[axis]), tf.float32)
        value *= tf.reshape(tf.cos(places + axis), [-1] + [1] * (rank - axis - 1))
    return tf.reduce_sum(value)


def summaries(cases, x, w, gradients):
    results = []
    for case in cases.values():
        with tf.GradientTape() as tape:
            tape.watch([x, w] if gradients else [])
            total = tf.add_n([summary(y) for y in tf.nest.flatten(case(x, w))])
        if gradients:
            for gradient in tape.gradient(total, [x, w], unconnected_gradients="zero"):
                total += summary(tf.convert_to_tensor(gradient))
        results.append(total)
    return tf.stack(results)


def federated(step, size):
    weights, batch = tff.TensorType(np.float32, ROW), tff.TensorType(np.float32, [None, *ROW])
    start = tff.tensorflow.computation(lambda w: (w, tf.zeros(size)), weights)
    advance = lambda state, x: (state[0], state[1] + step(x, state[0]))
    advance = tff.tensorflow.computation(advance, start.type_signature.result, batch)
    loop = lambda w, data: tff.sequence_reduce(data, start(w), advance)[1]
    client = tff.federated_computation(loop, weights, tff.SequenceType(batch))
    return tff.federated_computation(
        lambda w, data: tff.federated_map(client, (w, data)),
        at_clients(weights),
        at_clients(tff.SequenceType(batch)),
    )


def cohort(sizes):
    rng = np.random.default_rng(0)
    draw = lambda *shape: rng.normal(size=(*shape, *ROW)).astype("f")
    return list(draw(len(sizes))), [fed_runtime.batched(draw(size), 3) for size in sizes]


def assert_as_plain(cases, sizes, gradients):
    step = functools.partial(summaries, cases, gradients=gradients)
    weights, data = cohort(sizes)
    found = federated(step, len(cases))(weights, data)
    for w, batches, result in zip(weights, data, found):
        expected = sum(step(tf.constant(x), tf.constant(w)).numpy() for x in batches)
        wrong = ~np.isclose(result, expected, rtol=2e-4, atol=2e-4)
        assert not wrong.any(), (np.array(list(cases))[wrong], result[wrong], expected[wrong])


def spy(monkeypatch, owner, name, place):
    seen, original = set(), getattr(owner, name)
    watched = lambda *args: seen.add(args[place].op) or original(*args)
    monkeypatch.setattr(owner, name, watched)
    return seen


def test_every_rule_of_a_group_on_the_cpu(monkeypatch):
    seen = spy(monkeypatch, vectorize, "apply", 0)
    with fed_runtime.LocalContext("CPU:0", threads=1):
        assert_as_plain(DENSE, [4, 5, 4, 5, 4], gradients=False)
    assert seen == set(vectorize.RULES)


def test_a_group_sums_over_axes_that_only_the_batch_s_size_tells(monkeypatch):
    seen = spy(monkeypatch, vectorize, "apply", 0)

    def summed(x, w):
        axes, _ = raw.BroadcastGradientArgs(s0=[1, 24], s1=[rows(x), 24])
        return tf.sinh(0.1 * tf.reshape(tf.reduce_sum(flat(x * w), axes), [24]))

    with fed_runtime.LocalContext("CPU:0", threads=1):
        assert_as_plain({"summed": summed}, [4, 5, 4, 5, 4], gradients=False)
    assert "Sinh" in seen


def test_the_cpu_s_own_kernels():
    assert_as_plain(DIFFERENTIATED["windows"], [4, 2], gradients=True)


def test_every_rule_of_xla(xla, on_xla, monkeypatch):
    seen = spy(monkeypatch, emit.Emitter, "_by_rule", 1)
    (device,) = xla.xla_devices
    for cases in [DENSE, *DIFFERENTIATED.values()]:
        before = device.busy_steps
        with on_xla():
            assert_as_plain(cases, [4, 2, 6], gradients=cases is not DENSE)
        assert device.busy_steps == before + 5, xla.describe()
    assert seen == set(rules.RULES)


OUT_OF_RANGE = [
    lambda x, bad: tf.gather(tf.reduce_sum(x, 0), 4 * bad),
    lambda x, bad: tf.gather(tf.reduce_sum(x, 0), -bad),
    lambda x, bad: tm.unsorted_segment_sum(x, 2 * bad, 2),
    lambda x, bad: tm.unsorted_segment_sum(x, tf.cast(bad, tf.int64) * 2**32, 2),
    lambda x, bad: raw.SparseSoftmaxCrossEntropyWithLogits(features=x[:, 0], labels=6 * bad)[0],
    lambda x, bad: 5 // (1 - bad),
    lambda x, bad: 5 % (1 - bad),
    lambda x, bad: 2 ** (1 - 2 * bad),
]
ONLY_XLA = [
    lambda x, bad: tf.gather_nd(x, tf.stack([bad * rows(x), 0 * bad], 1)),
    lambda x, bad: tf.debugging.check_numerics(1 / tf.cast(1 - bad, tf.float32), "x"),
    lambda x, bad: tf.function(lambda: [tf.debugging.assert_equal(bad, 0), bad][1])(),
]


@pytest.mark.parametrize("backend", ["cpu", "xla"])
def test_what_tensorflow_rejects_names_its_client(backend, xla, on_xla, local_context):
    cases = OUT_OF_RANGE + ONLY_XLA * (backend == "xla")
    bad = lambda x, number: tf.cast(tf.equal(x[:, 0, 0], 100 + number), tf.int32)
    step = lambda x, w: tf.stack([summary(case(x, bad(x, n))) for n, case in enumerate(cases)])
    run = federated(step, len(cases))
    with tff.framework.get_context_stack().install(xla if backend == "xla" else local_context):
        before = xla.xla_devices[0].busy_steps
        run(*cohort([4] * 8))
        assert (xla.xla_devices[0].busy_steps > before) == (backend == "xla"), xla.describe()
        for number in range(len(cases)):
            weights, data = cohort([4] * 8)
            data[2].leaves[0][3, 0, 0] = 100 + number
            with pytest.raises(fed_runtime.ClientError, match="Client 2 "):
                run(weights, data)


@pytest.mark.parametrize(
    "case",
    [
        lambda x, w: x[::-1] * x,
        lambda x, w: x[1:],
        lambda x, w: x[-1],
        lambda x, w: tf.reverse(x, [0]) * x,
        lambda x, w: tf.pad(x, [[1, 0], [0, 0], [0, 0]]),
        lambda x, w: tf.concat([w[tf.newaxis], x], 0),
        lambda x, w: tf.random.stateless_normal([2, rows(x)], seed(w), alg="philox"),
        lambda x, w: tf.sort(x, 0),
    ],
)
def test_what_padding_would_change_runs_on_the_cpu(case, xla, on_xla):
    before = xla.xla_devices[0].steps
    with on_xla():
        assert_as_plain({"case": case}, [4, 2], gradients=False)
    assert xla.xla_devices[0].steps == before


@pytest.mark.parametrize(("dtype", "size"), [(np.float16, 1000), (np.float32, 1e36)])
def test_a_scaled_product_does_not_overflow(dtype, size):
    column, scalar = tff.TensorType(dtype, [None, 2]), tff.TensorType(dtype)

    @tff.tensorflow.computation(tff.SequenceType(column), scalar)
    def work(data, factor):
        product = lambda x: factor * tf.matmul(x[:, :1], x[:, 1:], transpose_a=True)
        return data.reduce(tf.zeros([1, 1], dtype), lambda total, x: total + product(x))

    run = tff.federated_computation(
        lambda data, factor: tff.federated_map(work, (data, tff.federated_broadcast(factor))),
        at_clients(tff.SequenceType(column)),
        tff.FederatedType(scalar, tff.SERVER),
    )
    data = [fed_runtime.batched(dtype([[n / size, size]]), 1) for n in range(1, 9)]
    for factor in (1000, 0.5):
        np.testing.assert_allclose(np.ravel(run(data, dtype(factor))), factor * np.r_[1:9], 2e-3)
