"""One run on a table with every kind of column, and what `fedlean-predict` makes of it."""

import csv
import json
import sys

import numpy as np
import pandas as pd
import pytest

import fed_data
from experiments import cli, models, predict, train
from experiments.reporting import report_page
from experiments.runs import predictions
from fed_core.errors import UserError
from fed_core.imports import keras
from fed_data import stock_layers


def table(rows, seed):
    rng = np.random.default_rng(seed)
    smoker, film = rng.choice(["yes", "no"], rows), rng.integers(270, size=rows)
    days = pd.Timestamp("2024-01-01") + pd.to_timedelta(rng.integers(300, size=rows), "D")
    return pd.DataFrame(
        {
            "ref": [f"00{seed}x{i}" for i in range(rows)],
            "smoker": smoker,
            "share": [f"{n}%" for n in rng.integers(100, size=rows)],
            "dose": rng.choice([-1, 1.5, 2.5, -3.5], rows),
            "zone": rng.integers(3, size=rows),
            "day": days.strftime("%d/%m/%Y"),
            "note": [f"Seen {i} times, 很好 and quite Wéll" for i in range(rows)],
            "film_id": film,
            "label": np.where((smoker == "yes") ^ (rng.random(rows) < 0.2), "=ill", "well"),
        }
    )


TEST = table(60, 1)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("predict")
    table(1200, 0).to_csv(folder / "train.csv", index=False)
    TEST.to_csv(folder / "test.csv", index=False)
    flags = "--missing=dose=-1 --categorical_columns=zone --model=linear --total_rounds=3"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(report_page, "write", lambda *_, **__: None)
        train.main([f"--data={folder}", f"--output_dir={folder}/run", *flags.split()])
        model = predictions.load(folder / "run/model.keras", {})
        patch.setattr(predictions, "load", lambda *_: model)  # Once is enough.
        yield folder / "run"


@pytest.fixture
def predicted(run, tmp_path):
    def predicted(frame, *flags, **saving):
        frame.to_csv(tmp_path / "new.csv", index=False, **saving)
        predict.main([str(run), f"--data={tmp_path}/new.csv", f"--output={tmp_path}/o.csv", *flags])
        with open(tmp_path / "o.csv", newline="", encoding="utf-8") as file:
            return pd.DataFrame(csv.DictReader(file))

    return predicted


def test_the_test_rows_reproduce_the_run_s_score(run, predicted):
    output, summary = predicted(TEST), json.loads((run / "summary.json").read_text())
    assert (output.prediction == output.label).mean() == pytest.approx(summary["test_accuracy"])
    well = output.probability_well.astype(float)
    loss = -np.log(np.where(TEST.label == "well", well, 1 - well)).mean()
    assert loss == pytest.approx(summary["test_loss"], rel=1e-5)


def test_another_spelling_or_layout_changes_no_prediction(predicted):
    again = TEST.assign(smoker=TEST.smoker.str.title(), film_id=TEST.film_id.astype(float))
    again["note"] = TEST.note.str.upper().str.normalize("NFD")
    again = again.drop(columns=["label", "ref"]).iloc[:, ::-1].rename(columns=str.upper)
    other = predicted(again, sep=";", decimal=",", encoding="utf-16")
    assert other.probability_well.tolist() == predicted(TEST).probability_well.tolist()


def test_one_row_is_read_by_the_run_s_decisions(predicted):
    row = TEST[:1].assign(day="03/04/2024", share="20%")
    plain = row.assign(day="2024-04-03", share=0.2)
    assert predicted(row).probability_well[0] == predicted(plain).probability_well[0]


def test_unseen_categories_are_named_and_text_stays_text(predicted, caplog):
    rows = TEST[:3].assign(smoker=["often", "often", "no"], zone=[0, 1, 7], dose=-3.5, label="")
    output = predicted(rows.assign(ref=["007", "=1+1", "NA"]))
    assert "in smoker: 'often' (2 rows)" in caplog.text and "in zone: '7' (1 row)" in caplog.text
    assert output.ref.tolist() == ["007", "'=1+1", "NA"] and output.dose[0] == "-3.5"
    assert set(output.prediction) <= {"'=ill", "well"}


@pytest.mark.parametrize(
    "frame, message",
    [
        (TEST.drop(columns=["dose", "day"]), "lacks the column 'd..e?', 'd..e?'"),
        (TEST.assign(share=20), "'20' is unlike the model's training rows, which were in %"),
        (TEST[:1].assign(dose="high"), "'high' is not a number.*--missing=dose=-1,dose=high"),
        (TEST[:0], "no rows to predict"),
    ],
)
def test_rows_that_do_not_fit_are_refused(predicted, frame, message):
    with pytest.raises(UserError, match=message):
        predicted(frame)


def test_no_data_is_overwritten(run):
    for output in (run.parent / "test.csv", run / "metrics.csv"):
        with pytest.raises(UserError, match="among the data or the run's files"):
            predict.main([str(run), f"--data={run.parent}/test.csv", f"--output={output}"])


def test_a_doubt_ends_with_the_whole_command(run, tmp_path, monkeypatch):
    TEST[:1].assign(dose="a b").to_csv(tmp_path / "a.csv", index=False)
    command = [
        "fedlean-predict",
        str(run),
        f"--data={tmp_path}/a.csv",
        f"--output={tmp_path}/o.csv",
    ]
    monkeypatch.setattr(sys, "argv", command)
    monkeypatch.setattr(cli.gc, "freeze", lambda: None)
    with pytest.raises(SystemExit) as stopped:
        cli.run(predict.main)
    assert str(stopped.value).endswith(f"\n{' '.join(command)} --missing='dose=-1,dose=a b'")


def test_arrays_are_predicted_in_their_order(tmp_path):
    x = np.random.default_rng(0).integers(256, size=(30, 4, 4))
    data = fed_data.load((x, np.arange(30) % 3))
    model = models.choose("linear", data).model_fn()
    np.savez(tmp_path / "new.npz", x=x, name=np.arange(30))
    exported = models.exportable(model, data)
    rows = predictions.read(exported, tmp_path / "new.npz", {}, {})
    wanted = np.argmax(model(data.encoder(x)), 1).astype(str)
    assert predictions.predict(exported, rows)["prediction"].tolist() == wanted.tolist()
    assert rows.cells.name.tolist() == list(range(30))


def test_an_export_has_as_many_layers_for_many_text_columns_as_for_few():
    def layers(count):
        frame = pd.DataFrame({f"c{i}": np.roll(["a", "B", "c"] * 9, i) for i in range(count)})
        encoder = fed_data.load(frame.assign(y=["n", "y", "y"] * 9)).encoder
        model = keras.Model(*stock_layers.encoding(encoder))
        shouted = {name: frame[name].str.upper().to_numpy() for name in frame}
        np.testing.assert_array_equal(model(shouted), encoder(frame))
        return len(model.operations) - count

    assert layers(2) == layers(12)
