"""The local runtime against TFF's own executor: the same values, in the same containers."""

import collections
import random

import attrs
import numpy as np
import pytest

import fed_runtime
from fed_core.imports import tf, tff
from fed_runtime.backends.tf_graph.compiler import Sizes

SGD = tff.learning.optimizers.build_sgdm
at_clients = lambda type_: tff.FederatedType(type_, tff.CLIENTS)
at_server = lambda type_: tff.FederatedType(type_, tff.SERVER)
tf_fn = tff.tensorflow.computation


def assert_same(found, expected):
    if isinstance(expected, tf.data.Dataset):
        assert found.element_spec == expected.element_spec
        return assert_same(*(list(d.as_numpy_iterator()) for d in (found, expected)))
    assert type(found) is type(expected)
    if attrs.has(type(expected)):
        assert_same(*(attrs.asdict(x, recurse=False) for x in (found, expected)))
    elif isinstance(expected, dict):
        assert list(found) == list(expected)
        assert_same(list(found.values()), list(expected.values()))
    elif isinstance(expected, list | tuple):
        for pair in zip(found, expected, strict=True):
            assert_same(*pair)
    else:
        found, expected = np.asarray(found), np.asarray(expected)
        assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
        if expected.dtype.kind == "f":
            np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-5)
        else:
            np.testing.assert_array_equal(found, expected)
    return None


@pytest.fixture
def agree(on_native):
    def check(run):
        with on_native():
            expected = run()
        assert_same(run(), expected)
        return expected

    return check


def datasets():
    rng = np.random.default_rng(0)
    arrays = [tuple(rng.normal(size=(n, d)).astype("f") for d in (3, 1)) for n in (5, 2, 9, 5)]
    return [tf.data.Dataset.from_tensor_slices(client).batch(2) for client in arrays]


def two_rounds(process, data):
    return process.next(process.next(process.initialize(), data).state, data)


algorithms = tff.learning.algorithms
ALGORITHMS = {
    "weighted": lambda model: algorithms.build_weighted_fed_avg(model, SGD(0.1, 0.9)),
    "unweighted": lambda model: algorithms.build_unweighted_fed_avg(model, SGD(0.1)),
    "iterator": lambda model: algorithms.build_weighted_fed_avg(
        model, SGD(0.1), loop_implementation=tff.learning.LoopImplementation.DATASET_ITERATOR
    ),
    "prox": lambda model: algorithms.build_weighted_fed_prox(model, 0.5, SGD(0.1)),
    "sgd": lambda model: algorithms.build_fed_sgd(model),
    "mime": lambda model: algorithms.build_weighted_mime_lite(model, SGD(0.1, 0.9)),
    "evaluation": lambda model: algorithms.build_fed_eval(model),
}


@pytest.mark.parametrize("name", ALGORITHMS)
def test_stock_algorithms(name, agree, variable_model):
    process = ALGORITHMS[name](variable_model)
    expected = agree(lambda: two_rounds(process, datasets()))
    pipelines = [data.map(lambda x, y: (x, y)) for data in datasets()]
    assert_same(two_rounds(process, pipelines), expected)


def test_k_means(agree):
    process = algorithms.build_fed_kmeans(2, (2,), random_seed=(1, 2))
    points = np.random.default_rng(0).normal(size=(3, 6, 2)).astype("f")
    agree(lambda: two_rounds(process, [tf.data.Dataset.from_tensor_slices(p) for p in points]))


VECTORS = list(np.random.default_rng(1).normal(size=(4, 21000)).astype("f"))


def aggregate_once(factory):
    types = [tff.TensorType(np.float32, [21000]), tff.TensorType(np.float32)]
    weighted = isinstance(factory, tff.aggregators.WeightedAggregationFactory)
    process = factory.create(*types[: 1 + weighted])
    return lambda: process.next(process.initialize(), VECTORS, *[[1.0, 2.0, 3.0, 4.0]] * weighted)


def test_robust_aggregator(agree):
    agree(aggregate_once(tff.learning.robust_aggregator()))


@pytest.mark.parametrize(
    "factory",
    [
        lambda: tff.learning.compression_aggregator(zeroing=False, clipping=False),
        lambda: tff.aggregators.DifferentiallyPrivateFactory.gaussian_fixed(0.1, 4.0, 200.0),
    ],
    ids=["compression", "private"],
)
def test_random_aggregators_have_the_same_noise(factory, on_native):
    run = aggregate_once(factory())
    local = [run().result for _ in range(2)]
    with on_native():
        native = [run().result for _ in range(2)]
    # Any two runs differ by the same independent noise; 21,000 values measure it to about 1%.
    spread = np.std(native[0] - native[1])
    assert np.std(local[0] - local[1]) == pytest.approx(spread, rel=0.05)
    assert np.std(local[0] - native[0]) == pytest.approx(spread, rel=0.05)


def test_select(agree):
    @tff.federated_computation(
        at_clients(tff.TensorType(np.int32, [2])), at_server(tff.TensorType(np.float32, [4, 2]))
    )
    def select(keys, table):
        row = tf_fn(lambda table, key: tf.gather(table, key))
        rows = tff.federated_select(keys, tff.federated_value(3, tff.SERVER), table, row)
        return rows, tff.federated_map(tf_fn(lambda d: d.reduce(tf.zeros(2), tf.add)), rows)

    agree(lambda: select([[0, 3], [2, 2]], np.arange(8, dtype="f").reshape(4, 2)))


def test_structures_and_strings(agree):
    Pair = collections.namedtuple("Pair", "z a")
    member = collections.OrderedDict(
        text=np.str_, pair=Pair(np.int64, tff.TensorType(np.str_, [None])), more=[np.bool_, ()]
    )

    @tff.federated_computation(at_clients(member), at_server(np.str_))
    def shout(clients, mark):
        join = tf_fn(lambda a, b: a + b, np.str_, np.str_)
        texts = tff.federated_map(join, (clients.text, tff.federated_broadcast(mark)))
        same = tff.federated_computation(lambda x: x, np.str_)
        return {"all": tff.federated_aggregate(texts, "", join, join, same), "each": clients}

    client = lambda i: {"text": f"n{i}", "pair": Pair(i, ["x"] * (i + 1)), "more": [i > 1, ()]}
    agree(lambda: shout([collections.OrderedDict(client(i)) for i in range(5)], "!"))


def test_sparse_and_ragged(agree):
    # TFF takes them as structures of their parts.
    vector = lambda dtype, *more: tff.TensorType(dtype, [None, *more])
    sparse_type = collections.OrderedDict(
        indices=vector(np.int64, 2), values=vector(np.float32), dense_shape=vector(np.int64)
    )
    ragged_type = collections.OrderedDict(
        flat_values=vector(np.int32), nested_row_splits=(vector(np.int64),)
    )

    @tf_fn(sparse_type, ragged_type)
    def work(sparse, ragged):
        rows = tf.data.Dataset.from_tensor_slices(tf.RaggedTensor.from_nested_row_splits(**ragged))
        longest = rows.ragged_batch(2).reduce(
            0, lambda n, r: tf.maximum(n, r.bounding_shape(1, out_type=tf.int32))
        )
        return tf.sparse.to_dense(tf.SparseTensor(**sparse)), longest

    mapped = tff.federated_computation(
        lambda s, r: tff.federated_map(work, (s, r)),
        at_clients(sparse_type),
        at_clients(ragged_type),
    )
    sparse = [tf.SparseTensor([[0, 1], [n, 0]], [1.0, 2.0], [n + 1, 2]) for n in (1, 3)]
    ragged = [tf.ragged.constant([[1] * n, [], [3]]) for n in (2, 4)]
    parts = lambda xs, type_: [
        collections.OrderedDict((k, getattr(x, k)) for k in type_) for x in xs
    ]
    expected = agree(lambda: mapped(parts(sparse, sparse_type), parts(ragged, ragged_type)))
    assert_same(mapped(sparse, ragged), expected)


@pytest.mark.parametrize("clients", [[], [2.5], [1.0, -4.0, 6.0]])
def test_reductions_also_of_no_clients(clients, agree):
    @tff.federated_computation(at_clients(np.float32))
    def reduce(x):
        ones = tff.federated_eval(tf_fn(lambda: tf.constant(1)), tff.CLIENTS)
        extremes = tff.federated_min(x), tff.federated_max(x)
        means = tff.federated_mean(x), tff.federated_mean(x, x)
        return tff.federated_sum(ones), tff.federated_sum(x), extremes, means

    agree(lambda: reduce(clients))


def test_sequences(agree):
    element = collections.OrderedDict(a=np.float32, z=np.int32)
    sequence = tff.SequenceType(element)

    @tff.federated_computation(sequence)
    def work(items):
        step = tf_fn(
            lambda total, item: total * item["a"] + tf.cast(item["z"], tf.float32),
            np.float32,
            element,
        )
        doubled = tff.sequence_map(tf_fn(lambda item: item["z"] * 2, element), items)
        doubled = tff.sequence_reduce(
            doubled, 0, tf_fn(lambda a, b: 10 * a + b, np.int32, np.int32)
        )
        first = tf_fn(lambda d: d.repeat().take(3).map(lambda item: item["a"]))(items)
        return tff.sequence_reduce(items, 1.0, step), doubled, first

    items = [collections.OrderedDict(a=i / 2, z=i) for i in (3, 5)]
    agree(lambda: work(items))
    everywhere = tff.federated_computation(
        lambda x: tff.federated_map(work, x), at_clients(sequence)
    )
    agree(lambda: everywhere([items, items[:1]]))


def test_each_client_has_its_own_variables_and_tables(agree):
    @tf_fn(np.int32)
    def work(x):
        count = tf.Variable(10)
        table = tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer([1, 2], [5, 7]), -1)

        @tf.function
        def run():
            for _ in tf.range(x):
                count.assign_add(table.lookup(x))
            return count.read_value()

        return run()

    mapped = tff.federated_computation(lambda x: tff.federated_map(work, x), at_clients(np.int32))
    assert agree(lambda: mapped([1, 2, 3, 2])) == [15, 24, 7, 24]


def test_seeded_draws_and_shuffles_start_afresh_in_each_call(agree):
    @tf_fn(tff.SequenceType(np.int64))
    def work(data):
        def step(total, x):
            noise = tf.random.normal([3], seed=1) + tf.random.uniform([3], seed=2)
            return 2 * total + noise * tf.cast(
                x + tf.random.uniform([], 0, 9, tf.int64, 3), "float"
            )

        return data.reduce(tf.zeros(3), step)

    mapped = tff.federated_computation(
        lambda x: tff.federated_map(work, x), at_clients(tff.SequenceType(np.int64))
    )
    data = [tf.data.Dataset.range(5).shuffle(5, seed=1)] * 3
    assert_same(agree(lambda: mapped(data)), mapped(data))


def test_a_seeded_draw_at_the_server_goes_on(agree):
    draw = tf_fn(lambda: tf.random.normal([2], seed=7))
    first, second = agree(lambda: (draw(), draw()))
    assert list(first) != list(second)


LOCAL_OPS = [
    lambda a, b: a + b,
    lambda a, b: tf.tanh(a) * b,
    lambda a, b: tf.cond(tf.reduce_sum(a) > 0, lambda: a - b, lambda: b),
    lambda a, b: tf.sort(a, 0) + tf.reduce_max(b),
    lambda a, b: tf.nn.softmax(a @ tf.transpose(b)) @ b,
    lambda a, b: tf.concat([a[:1], b[1:]], 0) / (1 + tf.nn.l2_loss(b)),
    lambda a, b: tf.while_loop(lambda x: tf.reduce_max(abs(x)) > 0.5, lambda x: [x / 2], [a + b])[
        0
    ],
]


def random_computation(rng):
    matrix = tff.TensorType(np.float32, [2, 3])
    op = lambda: tf_fn(rng.choice(LOCAL_OPS), matrix, matrix)
    # The native worker crashes if the start of a reduce is used again, so it gets a copy.
    copy = tf_fn(lambda x: x, matrix)
    fold = lambda: tff.federated_computation(lambda s, x: tff.sequence_reduce(s, copy(x), op()))

    @tff.federated_computation(
        at_server(matrix), at_clients(matrix), at_clients(tff.SequenceType(matrix))
    )
    def program(start, values, sequences):
        server, clients = [start], [values]
        for _ in range(10):
            a, b = rng.choice(clients[-3:]), rng.choice(clients)
            match rng.randrange(6):
                case 0:
                    clients.append(tff.federated_map(op(), (a, b)))
                case 1:
                    clients.append(
                        tff.federated_map(op(), (a, tff.federated_broadcast(server[-1])))
                    )
                case 2:
                    server.append(rng.choice([tff.federated_mean, tff.federated_max])(a))
                case 3:
                    server.append(tff.federated_map(op(), (server[-1], rng.choice(server))))
                case 4:
                    clients.append(tff.federated_map(fold(), (sequences, a)))
                case 5:
                    add, same = tf_fn(LOCAL_OPS[0], matrix, matrix), tf_fn(lambda x: x, matrix)
                    server.append(tff.federated_aggregate(a, np.ones([2, 3], "f"), add, add, same))
        return server, clients[-2:]

    return program


@pytest.mark.parametrize("seed", range(12))
def test_random_computations(seed, agree):
    program = random_computation(random.Random(seed))
    draw = lambda *shape: (
        np.random.default_rng([seed, *shape]).normal(size=(*shape, 2, 3)).astype("f")
    )
    args = draw(), list(draw(7)), [list(draw(7, 3)[i, : i % 3]) for i in range(7)]
    expected = agree(lambda: program(*args))
    other = [Sizes(1 << 28, 1 << 28), Sizes(group_bytes=0, chunk_bytes=1)][seed % 2]
    with fed_runtime.LocalContext(threads=3, sizes=other):
        assert_same(program(*args), expected)


def test_epochs_with_short_last_batches(agree, variable_model):
    rng = np.random.default_rng(0)
    arrays = [(rng.normal(size=(n, 3)), rng.normal(size=(n, 1))) for n in (5, 2, 7)]
    data = [fed_runtime.batched(client, 3, epochs=2, shuffle_seed=0) for client in arrays]
    process = ALGORITHMS["weighted"](variable_model)
    agree(lambda: two_rounds(process, data))
