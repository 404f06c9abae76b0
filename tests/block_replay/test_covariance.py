import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from block_replay import CovarianceReplay, sketch
from fed_core.imports import tf, tff

optimizers = tff.learning.optimizers


@pytest.mark.parametrize("options", [{}, {"adaptive": False}, {"rank": 1}])
def test_known_answer(drive, options):
    run = drive(CovarianceReplay(num_blocks=2, **options), np.zeros((2, 1)))
    path = []
    for block, update in [(0, (1, 0)), (0, (3, 0)), (1, (0, 2)), (1, (0, 2))]:
        run.step(np.reshape(update, (2, 1)), block)
        path.append(run.weights[:, 0])
    np.testing.assert_allclose(path, [(-1, 0), (-4, 0), (-1.85, -1), (-1.635, -2)], atol=1e-6)


@pytest.mark.parametrize(("adaptive", "blocks"), [(True, [2, 0, 1]), (False, [2, 0, 1, 0, 2, 1])])
def test_first_visits_follow_the_equation_with_the_exact_covariance(drive, adaptive, blocks):
    rng, sizes, visits = np.random.default_rng(0), [3, 1, 2], {}
    run = drive(CovarianceReplay(3, adaptive=adaptive), np.zeros((2, 3, 4)))
    for block in blocks:
        visits[block] = []
        for _ in range(4):
            w, g = run.weights.reshape(6, 4), rng.normal(size=(6, 4))
            expected = sizes[block] * g
            for other in visits.keys() - {block}:
                weights, updates = np.swapaxes(visits[other], 0, 1)
                errors = np.hstack(updates - updates.mean(0))
                covariance = errors @ errors.T / np.linalg.norm(errors, 2) ** 2
                guess = updates.mean(0) + 1.8 * covariance @ (w - weights.mean(0))
                expected += sizes[other] * guess
            visits[block].append((w, g))
            step = run.step(g.reshape(2, 3, 4), block, sizes[block]).reshape(6, 4)
            np.testing.assert_allclose(step, expected / sum(sizes[b] for b in visits), atol=1e-4)


@pytest.mark.parametrize(("curvature", "used"), [(0.01, 0.01), (0.5, 0.5), (2.5, 1.8)])
def test_a_second_visit_measures_the_curvature_up_to_the_stable_limit(drive, curvature, used):
    run = drive(CovarianceReplay(2), [1.0])
    for block in [0, 0, 1, 1, 0, 0]:
        run.step(0.3 if block else curvature * run.weights, block)
    before = run.weights
    first = run.step(0, block=1)
    between = run.weights
    second = run.step(0)
    assert 2 * (second - first) / (between - before) == pytest.approx(used, rel=1e-2)


@pytest.mark.parametrize(
    ("inner", "scale", "visit"),
    [
        (None, 1, 20),
        (None, 0.02, 20),
        (None, 1, 1),
        (optimizers.build_sgdm(10.0), 0.1, 20),
        (optimizers.build_sgdm(1.0, momentum=0.9), 0.1, 20),
        (optimizers.build_adam(0.05, epsilon=0.1), 1, 20),
    ],
)
def test_quadratic_blocks_settle_at_their_joint_optimum(inner, scale, visit):
    rng, sizes = np.random.default_rng(0), np.array([8, 1, 1])
    roots, targets = rng.normal(size=(3, 4, 12)), rng.normal(size=(3, 4, 3))
    hessians = roots @ roots.transpose(0, 2, 1) / 30
    best = np.linalg.solve(*(np.tensordot(sizes, m, 1) for m in (hessians, hessians @ targets)))
    optimizer = CovarianceReplay(3, inner)

    def step(done, state, weights):
        block = done // visit % 3
        size, hessian, target = (
            tf.constant(a, tf.float32)[block] for a in (sizes, hessians, targets)
        )
        state = optimizer.set_hparams(state, {"block": block, "block_size": size})
        return done + 1, *optimizer.next(state, weights, scale * hessian @ (weights - target))

    start = 0, optimizer.initialize(tf.TensorSpec([4, 3])), tf.zeros([4, 3])
    train = lambda: tf.while_loop(lambda done, *_: done < 900, step, start)[-1]
    end = tf.function(train, autograph=False)()
    assert np.linalg.norm(end - best) < 0.05 * np.linalg.norm(best)


@pytest.mark.parametrize("scale", [1e-25, 1e25])
def test_the_path_does_not_depend_on_the_unit_of_the_weights(drive, scale):
    run, paths = drive(CovarianceReplay(2, rank=2), np.zeros((5, 3))), []
    for unit in (1, scale):
        run.reset()
        for done, update in enumerate(np.random.default_rng(0).normal(size=(12, 5, 3))):
            run.step(unit * update, done // 3 % 2)
        paths.append(run.weights / np.float32(unit))
    np.testing.assert_allclose(*paths, atol=1e-2)


@given(st.integers(1, 12), st.integers(1, 12), st.integers(1, 6), st.integers(0, 1000))
def test_a_sketch_never_overstates_and_is_exact_if_wide_enough(rows, width, rank, seed):
    rng, rank = np.random.default_rng(seed), min(rank, rows)
    old, new = (rng.normal(size=(rows, n)).astype(np.float32) for n in (rank, width))
    result = sketch.add(tf.constant(old), tf.constant(new), 0.5).numpy()
    lost = np.linalg.eigvalsh(old @ old.T + new @ new.T / 4 - result @ result.T)
    assert lost.min() > -1e-4
    assert rank < rows or lost.max() < 1e-3


def test_a_sketch_keeps_nearly_as_much_as_the_exact_top_directions():
    stream = np.random.default_rng(0).normal(size=(20, 100, 40)) / np.arange(1, 101)[:, None] ** 0.5
    result = tf.zeros([100, 16])
    for columns in stream:
        result = sketch.add(result, tf.constant(columns, tf.float32), 1.0)
    best = np.linalg.svd(np.hstack(stream), compute_uv=False)[:16]
    assert np.sum(np.square(result)) > 0.9 * np.sum(best**2)
