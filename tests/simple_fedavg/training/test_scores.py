import functools

import hypothesis
import numpy as np
import pytest
import scipy.special
from hypothesis import strategies as st
from sklearn import metrics

import fed_runtime
import simple_fedavg
from fed_core.errors import UserError
from fed_core.imports import keras, tf, tff
from simple_fedavg.training import scores

SIZES = st.lists(st.integers(0, 60), min_size=1, max_size=4).map(lambda sizes: [100, *sizes])


@functools.cache
def evaluator(classes):
    """Scores outputs that it is given: the model passes its features through."""
    width = classes or 1
    model_fn = lambda: keras.Sequential([keras.layers.Dense(width, None, False, input_dim=width)])
    if classes:
        loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        labels = tf.TensorSpec([None], tf.int32)
        metrics_fn = lambda: simple_fedavg.classification_metrics(classes, confusion=True)
    else:
        loss, labels = keras.losses.MeanSquaredError(), tf.TensorSpec([None, 1])
        metrics_fn = lambda: simple_fedavg.regression_metrics(target_scale=10.0)
    spec = (tf.TensorSpec([None, width]), labels)
    evaluation = simple_fedavg.build_fed_eval(model_fn, loss, spec, metrics_fn=metrics_fn)
    weights = tff.learning.models.ModelWeights((np.eye(width, dtype=np.float32),), ())

    def evaluate(outputs, y, sizes):
        parts = zip(*(np.split(part, np.cumsum(sizes)[:-1]) for part in (outputs, y)))
        return evaluation(weights, [fed_runtime.batched(part, 16) for part in parts])

    return evaluate


@pytest.mark.parametrize("classes", [2, 4])
@hypothesis.given(sizes=SIZES, seed=st.integers(0, 99), spread=st.sampled_from([0.5, 3]))
def test_classification_agrees_with_scikit_learn(classes, sizes, seed, spread):
    rng = np.random.default_rng(seed)
    y = rng.integers(classes, size=sum(sizes), dtype=np.int32)
    logits = np.float32(spread * (rng.normal(size=(len(y), classes)) + np.eye(classes)[y]))
    p = scipy.special.softmax(logits.astype(float), 1)
    result = evaluator(classes)(logits, y, sizes)
    pooled, last = result["pooled"], slice(sum(sizes[:-1]), None)
    average = {"average": "binary" if classes == 2 else "macro", "zero_division": 0}
    expected = metrics.precision_recall_fscore_support(y, p.argmax(1), **average)[:3]
    assert [pooled[name] for name in ("precision", "recall", "f1")] == pytest.approx(expected)
    if 1 in y[last]:  # A small client lacks some classes.
        f1 = metrics.f1_score(y[last], p[last].argmax(1), **average)
        assert result["clients"]["f1"][-1] == pytest.approx(f1)
    ranked = (y, p[:, 1]) if classes == 2 else (np.eye(classes)[y], p)
    assert pooled["pr_auc"] == pytest.approx(metrics.average_precision_score(*ranked), abs=5e-3)
    assert (pooled["confusion"] == metrics.confusion_matrix(y, p.argmax(1))).all()
    assert "confusion" not in result["clients"]
    assert pooled["accuracy"] == pytest.approx(np.mean(p.argmax(1) == y))
    auc = metrics.roc_auc_score(y, p[:, 1] if classes == 2 else p, multi_class="ovr")
    assert pooled["auc"] == pytest.approx(auc, abs=2e-3)


@hypothesis.given(sizes=SIZES, seed=st.integers(0, 99))
def test_regression_agrees_with_scikit_learn(sizes, seed):
    y, noise = np.random.default_rng(seed).normal(3, size=(2, sum(sizes), 1)).astype(np.float32)
    pooled = evaluator(0)(y + noise, y, sizes)["pooled"]
    assert pooled["rmse"] == pytest.approx(10 * np.sqrt(np.mean(noise**2)), 1e-5)
    assert pooled["mae"] == pytest.approx(10 * np.mean(np.abs(noise)), 1e-5)
    assert pooled["r2"] == pytest.approx(metrics.r2_score(y, y + noise), 1e-5)


def of_two_clients(name, **options):
    result = {"clients": {"num_examples": [1, 1], name: [0.0, 1.0]}}
    return scores.client_scores(result, **options)


def test_the_worst_client_is_the_worst_under_every_metric_of_keras():
    errors = """BinaryCrossentropy CategoricalCrossentropy CategoricalHinge FalseNegatives
        FalsePositives Hinge KLDivergence LogCoshError MeanAbsoluteError MeanAbsolutePercentageError
        MeanSquaredError MeanSquaredLogarithmicError Poisson RootMeanSquaredError SquaredHinge
        SparseCategoricalCrossentropy"""
    gains = """AUC Accuracy BinaryAccuracy BinaryIoU CosineSimilarity F1Score FBetaScore Precision
        R2Score Recall SparseTopKCategoricalAccuracy TrueNegatives TruePositives"""
    named = lambda classes: [getattr(keras.metrics, each)().name for each in classes.split()]
    for names, worst in (([*named(errors), "mse", "MAPE", "kld"], 1), ([*named(gains), "acc"], 0)):
        assert {of_two_clients(name)[f"worst_client_{name}"] for name in names} == {worst}


def test_a_score_of_unknown_direction_is_not_guessed():
    assert of_two_clients("gap") == {
        "mean_client_gap": 0.5,
        "min_client_gap": 0,
        "max_client_gap": 1,
    }
    assert of_two_clients("gap", higher_is_better={"gap": False})["worst_client_gap"] == 1
    with pytest.raises(UserError, match="names 'gaps'"):
        of_two_clients("gap", higher_is_better={"gaps": False})


def test_mean_and_worst_skip_clients_without_a_score():
    logits, y = np.float32([[1, 0], [0, 1], [1, 0], [0, 1], [0, 1]]), np.int32([0, 1, 1, 1, 1])
    result = evaluator(2)(logits, y, [2, 0, 3])
    row = scores.pooled_scores(result) | scores.client_scores(result)
    assert row["test_accuracy"] == pytest.approx(4 / 5)
    assert row["mean_client_accuracy"] == pytest.approx(5 / 6)
    assert row["worst_client_accuracy"] == pytest.approx(2 / 3)
    assert row["worst_client_loss"] > row["mean_client_loss"]
    assert row["mean_client_auc"] == 1  # The last client has one class, and so no AUC.
    assert np.isnan(evaluator(0)(*np.float32([[[1], [2]], [[0.3], [0.3]]]), [2])["pooled"]["r2"])
