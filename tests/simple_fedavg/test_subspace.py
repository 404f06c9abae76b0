"""The seeded subspace, and the downlink of the change, against NumPy."""

import hypothesis
import numpy as np
import pytest
from hypothesis import strategies as st

import block_replay
import compression
import fed_runtime
import simple_fedavg
from fed_core.errors import UserError
from fed_core.imports import keras, tf, tff

SPEC = tf.TensorSpec([None, 40]), tf.TensorSpec([None, 30])
SHAPES = [tf.TensorSpec([40, 30]), tf.TensorSpec([30])]
RATE, DECAY, SEED = 0.5, 0.4, 7
rng = np.random.default_rng(0)
ROWS = {
    name: (x := np.float32(rng.normal(size=(size, 40))), x[:, :30] + shift)
    for shift, (name, size) in enumerate({"a": 5, "b": 20, "c": 11, "d": 2}.items())
}


def model_fn():
    return keras.Sequential([keras.layers.Dense(30, input_shape=[40])])


def build(model=model_fn, **options):
    optimizer = tff.learning.optimizers.build_sgdm(RATE)
    return simple_fedavg.build_fed_avg(
        model, "mse", SPEC, client_optimizer=optimizer, weight_decay=DECAY, seed=SEED, **options
    )


def cohort(names):
    return {name: fed_runtime.batched(ROWS[name], 20) for name in names}


def seeded_start():
    keras.utils.set_random_seed(SEED)
    return model_fn().get_weights()


def update(weights, name):
    """One step on all of a client's rows. With the decay, it depends on every weight."""
    (x, y), (kernel, bias) = ROWS[name], weights
    slope = 2 * (x @ kernel + bias - y) / y.size
    return [RATE * (x.T @ slope + DECAY * kernel), RATE * (slope.sum(0) + DECAY * bias)]


def assert_close(found, expected):
    for a, b in zip(found, expected, strict=True):
        np.testing.assert_allclose(a, b, atol=1e-5)


@hypothesis.settings(max_examples=10)
@hypothesis.given(st.integers(4, 900), st.integers(0, 2**32))
def test_the_basis_is_orthonormal_for_kernels_embeddings_and_scalars(size, seed):
    shapes = [(3, 3, 4, 8), (50, 9), (), (0, 3), (8,)]
    basis = simple_fedavg.SubspaceBasis(list(map(tf.TensorSpec, shapes)), size, seed)
    count = sum(spec.shape.num_elements() for spec in basis.specs)
    assert min(size, 747) - len(shapes) < count <= size
    theta = [tf.constant(rng.normal(size=spec.shape), tf.float32) for spec in basis.specs]
    expanded = basis.expand(theta)
    assert [t.shape for t in expanded] == shapes
    assert_close(basis.project(expanded), theta)
    np.testing.assert_allclose(tf.linalg.global_norm(expanded), tf.linalg.global_norm(theta), 1e-5)


def test_a_seed_fixes_the_basis():
    def signs(seed):
        basis = simple_fedavg.SubspaceBasis([tf.TensorSpec([32])], 1, seed)
        return "".join("+" if v > 0 else "-" for v in basis.expand([tf.ones(1)])[0])

    # Stored runs resume in this very subspace.
    assert signs(0) == "-++++-+------++++-++--+++++++-+-" != signs(1)


@pytest.fixture(scope="module")
def in_subspace():
    momentum = tff.learning.optimizers.build_sgdm(1.0, 0.5)
    return build(subspace=200, server_optimizer=block_replay.CycleAverage(3, momentum))


@pytest.mark.parametrize("runtime", ["local", "on_native", "on_xla"])
def test_rounds_in_a_subspace_match_numpy(in_subspace, runtime, request, local_context):
    basis, start = simple_fedavg.SubspaceBasis(SHAPES, 200, SEED), seeded_start()
    sizes = [spec.shape.num_elements() for spec in basis.specs]
    gains = [(1200 / sizes[0]) ** 0.75, (30 / sizes[1]) ** 0.75]
    expected, velocity, history = start, [0, 0], []
    install = lambda: tff.framework.get_context_stack().install(local_context)
    with (install if runtime == "local" else request.getfixturevalue(runtime))():
        state = in_subspace.initialize()
        for names in ["ab", "bcd", "ad"]:
            state, metrics = in_subspace.next(state, list(cohort(names).values()))
            counts = [len(ROWS[name][0]) for name in names]
            updates = zip(*(update(expected, name) for name in names))
            mean = [tf.constant(np.average(each, 0, counts), tf.float32) for each in updates]
            velocity = [0.5 * v + g * m for v, g, m in zip(velocity, gains, basis.project(mean))]
            expected = [w - step.numpy() for w, step in zip(expected, basis.expand(velocity))]
            history.append(expected)
            assert_close(state.global_model_weights.trainable, expected)
            # The coordinates, and beside them a seed down and a weight up.
            each = 4 * sum(sizes) + 4
            assert metrics["downlink_bytes"] == metrics["uplink_bytes"] == each * len(names)
            assert metrics["client_setup_bytes"] == 0
    averaged = block_replay.averaged_weights(in_subspace, state).trainable
    assert_close(averaged, [np.mean(each, 0) for each in zip(*history)])


def test_weights_that_a_user_sets_are_a_start_to_send_once_or_are_refused(in_subspace):
    state, data = in_subspace.initialize(), list(cohort("ab").values())
    own = state.global_model_weights._replace(trainable=(np.ones([40, 30], "f"), np.zeros(30, "f")))
    state, metrics = in_subspace.next(in_subspace.set_model_weights(state, own), data)
    assert metrics["client_setup_bytes"] == 4 * 1200
    loss = np.mean([(x.sum(1, keepdims=True) - y) ** 2 for x, y in [ROWS["a"]]])
    assert metrics["clients"]["loss"][0] == pytest.approx(loss, 1e-5)
    in_subspace.set_model_weights(state, own)  # The start lies in its own subspace.
    with pytest.raises(Exception, match="outside the subspace"):
        in_subspace.set_model_weights(state, own._replace(trainable=tuple(seeded_start())))


class KeepsUpdate(simple_fedavg.ClientRule):
    def client_specs(self, trainable):
        return trainable

    def finish(self, result, message, state):
        return simple_fedavg.Outcome(result.update, state=result.update)


@pytest.mark.parametrize(
    ("codec", "subspace"), [(compression.ChangeCoder(3), 200), (compression.Drive(), None)]
)
def test_a_client_starts_from_the_bytes_that_it_was_sent_and_nothing_else(codec, subspace):
    downlink = compression.ChangeDistributor(codec, last_copy=True, keep_messages=True, seed=0)
    process = build(distributor=downlink, subspace=subspace, algorithm=KeepsUpdate())
    basis = simple_fedavg.SubspaceBasis(SHAPES, subspace or 1230, SEED)
    state, kept, copies = process.initialize(), {}, {}
    sizes = {False: [], True: []}
    for names in ["ab", "ab", "bc", "abc", "bd", "abcd"]:
        states = [kept.get(name, process.initial_client_state()) for name in names]
        state, metrics, states = process.next(state, list(cohort(names).values()), states)
        kept.update(zip(names, states))
        sent = metrics["distributor"]
        charged = metrics["clients"]["downlink_bytes"]
        for name, message, count, short in zip(
            names, sent["messages"], charged, sent["against_copy"]
        ):
            assert count == len(message) + 4  # The seed.
            assert name in copies or not short
            sizes[bool(short)].append(len(message))
            copies[name] = downlink.read(message, basis.specs, copies.get(name))
            start = [w + t.numpy() for w, t in zip(seeded_start(), basis.expand(copies[name]))]
            assert_close(kept[name].algorithm, update(start, name))
    assert len(sizes[True]) >= 3
    assert min(sizes[True]) < (0.8 if subspace else 1.1) * max(sizes[False])


def test_a_pretrained_tensor_is_set_up_and_a_seeded_one_is_not():
    def half_pretrained():
        model = model_fn()
        model.layers[0].bias.assign(np.arange(30))
        return model

    process = build(
        half_pretrained, distributor=compression.ChangeDistributor(compression.Float("float16"))
    )
    _, metrics = process.next(process.initialize(), list(cohort("a").values()))
    assert metrics["client_setup_bytes"] == 4 * 30


def test_what_a_subspace_would_break_is_refused():
    constrained = keras.layers.Dense(30, input_shape=[40], kernel_constraint="non_neg")
    with pytest.raises(UserError, match="constraints"):
        build(lambda: keras.Sequential([constrained]), subspace=200)
    with pytest.raises(UserError, match="needs whole updates"):
        build(subspace=200, algorithm=simple_fedavg.Scaffold(4))
    with pytest.raises(UserError, match="each layer's matrix"):
        replay = block_replay.RecentAverage(block_replay.CovarianceReplay(2))
        build(subspace=200, server_optimizer=replay)
    low_rank = compression.CompressedMeanFactory(compression.LowRank(1))
    sampled = simple_fedavg.UniformSamplingFactory(2, low_rank)
    for aggregator in (sampled, compression.PowerSgdFactory()):
        with pytest.raises(UserError, match="factors each layer's matrix"):
            build(subspace=200, aggregator=aggregator)
    with pytest.raises(UserError, match="at least 2"):
        build(subspace=1)
