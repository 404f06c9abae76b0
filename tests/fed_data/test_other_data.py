"""Several labels or targets, none, sample weights, windows and words."""

import json

import numpy as np
import pandas as pd
import pytest

import fed_data
from fed_core.errors import UserError
from fed_data.words import WordTokenizer

RNG = np.random.default_rng(0)
X, IDS = RNG.normal(size=(60, 3)), np.repeat(["a", "b"], 30)


def test_several_labels_stay_with_their_rows():
    y = (X > 0).astype(float)
    y[7, 1] = np.nan
    data = fed_data.load((X, y, IDS), standardize=False)
    assert (data.is_multilabel, data.num_outputs) == (True, 3)
    assert "Left out 1 row with no label" in data.description
    for x, labels in (*data.clients.values(), data.test):
        np.testing.assert_array_equal(labels, (x > 0).astype(np.int32), strict=True)


def test_one_hot_labels_are_classes_unless_said_otherwise():
    source = X, np.eye(3)[X.argmax(1)], IDS
    assert fed_data.load(source, task="classification").test[1].shape == (12,)
    assert fed_data.load(source, task="multilabel").test[1].shape == (12, 3)


def test_each_target_is_standardized_by_the_training_rows():
    y = X[:, :2] * [1, 1000] + [5, 0]
    data = fed_data.load((X, y, IDS), test=(X[:2], y[:2] + 50))
    np.testing.assert_allclose([data.target_mean, data.target_scale], [y.mean(0), y.std(0)])
    np.testing.assert_allclose(
        data.test[1] * data.target_scale + data.target_mean, y[:2] + 50, 1e-5
    )


def test_an_autoencoder_s_targets_are_its_features(tmp_path):
    np.save(tmp_path / "x.npy", images := RNG.integers(256, size=(60, 4, 4), dtype=np.uint8))
    for source in (X, (X, None, IDS), {"a": X[:30], "b": X[30:]}, tmp_path / "x.npy"):
        x, y = (data := fed_data.load(source, task="reconstruction")).test
        np.testing.assert_array_equal(y, x.reshape(12, -1))
    assert (data.target_scale, data.partition) == (images.max(), "iid")
    digits = fed_data.load_dataset("digits", task="reconstruction", num_blocks=2)
    assert (digits.num_outputs, digits.blocks[1].name) == (64, "5 to 9")


def test_weights_stay_with_their_rows_and_are_no_feature():
    table = pd.DataFrame({"a": np.arange(1.0, 61), "site": IDS, "label": ["no", "yes"] * 30})
    roles = {"client_column": "site", "weight_column": "W", "test": table[:4]}
    for data in (
        fed_data.load(table.assign(w=3 * table.a), **roles, standardize=False, num_blocks=2),
        fed_data.load(
            (table[["a", "a"]], table.label, IDS, table.a),
            test=(X[:4, :2], table.label[:4]),
            standardize=False,
        ),
    ):
        for group in (data, *data.blocks):
            for x, _, weights in group.training_clients.values():
                np.testing.assert_allclose(weights, x[:, 0] / 30.5, 1e-6)
        assert len(data.training_spec) == 3 and x.shape[1] == 1 + (not data.blocks)
    other = fed_data.load((X, X[:, 0] > 0, IDS, np.arange(60)))
    assert other.digest != fed_data.load((X, X[:, 0] > 0, IDS, np.arange(60) + 1)).digest


def series(rng):
    """Interleaved series, in which a value is 1,000 times its series' number plus its time."""
    owners = rng.permutation(np.repeat(range(3), rng.integers(40, 70, 3)))
    values = 1000.0 * owners + pd.Series(owners).groupby(owners).cumcount()
    return pd.DataFrame({"site": owners, "minus": -values, "label": values})


@pytest.mark.parametrize("seed", range(4))
def test_no_held_out_value_is_in_a_training_window(seed):
    rng = np.random.default_rng(seed)
    length, horizon = int(rng.integers(1, 9)), seed
    data = fed_data.load(
        table := series(rng),
        client_column="site",
        task="regression",
        standardize=False,
        validation_fraction=0.2,
        window=length,
        horizon=horizon,
        **([{}, {"partition": "iid"}, {"split": "clients"}, {}][seed]),
    )
    sets = [*data.clients.values(), data.validation, data.test]
    for x, y in sets:
        np.testing.assert_array_equal(-x[:, :, 0], y - horizon + np.arange(1 - length, 1))
        assert x.shape[2] == 1 + (horizon > 0)  # The label is no feature of its own row.
    assert sum(len(y) for _, y in sets) == len(table) - 3 * (length + horizon - 1)
    trained = {abs(v) for rows in data.clients.values() for part in rows for v in part.ravel()}
    assert trained.isdisjoint([*data.test[1].ravel(), *data.validation[1].ravel()])


DAYS = pd.DataFrame({"day": pd.date_range("2024-01-01", periods=60), "label": X[:, 0]})


@pytest.mark.parametrize(
    "source, options, message",
    [
        (X, {}, "`label_column` is needed.*`task='reconstruction'`"),
        ((X, RNG.integers(5, size=(60, 2))), {}, "2 whole numbers a row.* `task='regression'`"),
        ((X, X), {"task": "multilabel"}, "must each be 0 or 1"),
        ((X, X[:, 0] > 0), {"task": "multilabel"}, "is one class or value a row"),
        ((X, X > 0), {"partition": "dirichlet"}, "needs one label for each row"),
        ((X, X > 0), {"domains": "*=0:1"}, "`domains` has no effect with several labels"),
        ((X, X[:, 0], None, X[:, 1]), {}, r"The weight of row \d+ is -"),
        ((X, X[:, 0], None, np.zeros(60)), {}, "has the weight 0"),
        ((X, X[:, 0]), {"image_size": 8}, "`image_size` has no effect"),
        ((X, X), {"window": 3}, "`window` needs one label a row"),
        (DAYS, {"task": "reconstruction"}, "is a table"),
        (DAYS, {"horizon": 3}, "`horizon` has no effect without `window`"),
        (DAYS, {"window": 3, "split": "random"}, "would train on test values"),
        (DAYS, {"window": 3, "split": "clients"}, "would train on test values"),
        (DAYS, {"window": 48}, "span 49 rows, .* more than 48 up to its last training row"),
        (DAYS[::-1], {"window": 3}, "is earlier than a row above it"),
    ],
)
def test_what_cannot_work_is_named(source, options, message):
    with pytest.raises(UserError, match=message):
        fed_data.load(source, **options)


def test_a_short_text_is_padded_whatever_texts_come_with_it():
    tokenizer = WordTokenizer(("a", "b"), 4)
    assert tokenizer(np.array(["b a"])).tolist() == [[0, 0, 3, 2]]
    assert tokenizer(np.array(["b a", "a c a a b"])).tolist() == [[0, 0, 3, 2], [2, 1, 2, 2]]


def test_sent140_is_read_as_words(tmp_path):
    date = "Mon Apr 06 22:19:45 PDT 2009"
    for split, texts in {"train": ["Good day!", "bad day"] * 3, "test": ["GOOD new"]}.items():
        x = [["1", date, "NO_QUERY" if split == "train" else "nike", "a", t, split] for t in texts]
        rows = {"x": x, "y": [int(text != "bad day") for text in texts]}
        (tmp_path / split).mkdir()
        (tmp_path / split / "a.json").write_text(
            json.dumps({"users": ["a"], "user_data": {"a": rows}})
        )
    data = fed_data.load(tmp_path)
    assert data.encoder.characters == ("!", "bad", "day", "good")  # Of the training rows only.
    x, y = data.clients["a"]
    assert (x[:2].tolist(), y[:2].tolist()) == ([[5, 4, 2], [0, 3, 4]], [1, 0])
    assert data.test[0].tolist() == [[0, 5, 1]]
