import numpy as np
import pytest
import scipy.special
from sklearn.utils import class_weight

from fed_core.errors import UserError
from fed_core.imports import keras, tf
from simple_fedavg import ClassWeightedLoss, balanced_class_weights

losses = keras.losses
WEIGHTS = np.array([0.5, 2, 7])


def test_balanced_weights_are_those_of_the_pooled_labels():
    clients = [np.array([0, 0, 0, 3]), np.array([[0, 1], [1, 0]])]
    pooled = np.concatenate([own.ravel() for own in clients])
    expected = class_weight.compute_class_weight("balanced", classes=np.unique(pooled), y=pooled)
    assert balanced_class_weights(clients, 4) == pytest.approx(np.insert(expected, 2, 1))


@pytest.mark.parametrize("shape", [(6,), (6, 3), (6, 5)])
@pytest.mark.parametrize("form", ["numbers", "column", "one-hot"])
def test_each_example_counts_by_its_class_and_by_its_own_weight(shape, form):
    rng = np.random.default_rng(0)
    y, logits, own = rng.integers(3, size=shape), rng.normal(size=(*shape, 3)), rng.random(6)
    each = -(scipy.special.log_softmax(logits, -1) * np.eye(3)[y]).sum(-1) * WEIGHTS[y]
    labels = {"numbers": y, "column": y[..., None], "one-hot": np.eye(3)[y]}[form]
    kind = "CategoricalCrossentropy" if form == "one-hot" else "SparseCategoricalCrossentropy"
    loss = ClassWeightedLoss(getattr(losses, kind)(from_logits=True), WEIGHTS)
    assert float(loss(labels, tf.constant(logits))) == pytest.approx(each.mean(), 1e-5)
    assert float(loss(labels, tf.constant(logits), own)) == pytest.approx(
        (each.T * own).mean(), 1e-5
    )


def test_one_output_stands_for_two_classes():
    loss = ClassWeightedLoss(losses.BinaryCrossentropy(), [1, 3])
    found = loss(np.float32([[0], [1]]), tf.constant([[0.2], [0.5]]))
    assert float(found) == pytest.approx(-(np.log(0.8) + 3 * np.log(0.5)) / 2, 1e-5)


def test_weights_that_would_not_apply_are_refused():
    class OfBatch(losses.Loss):
        def call(self, y_true, y_pred):
            return tf.reduce_mean(y_pred)

    batch = np.array([0, 1]), tf.ones([2, 3])
    with pytest.raises(UserError, match="a loss for each example"):
        ClassWeightedLoss(OfBatch(), WEIGHTS)(*batch)
    with pytest.raises(UserError, match="2 class weights, and the model has 3 outputs"):
        ClassWeightedLoss(losses.SparseCategoricalCrossentropy(), [1, 2])(*batch)
    for wrong in ({0: 1, 1: 2}, [1, -1], [np.nan, 1], []):
        with pytest.raises(UserError, match="a number for each class"):
            ClassWeightedLoss(losses.BinaryCrossentropy(), wrong)
