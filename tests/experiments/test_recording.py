import json

import pytest

import fed_data
import fed_runtime
import simple_fedavg
from experiments import train
from experiments.recording import recorded_trainer
from experiments.reporting import report_tables, report_text, results
from fed_core.errors import UserError
from fed_core.imports import keras, tff

LOSS = keras.losses.SparseCategoricalCrossentropy(from_logits=True)


def model_fn():
    layers = keras.layers
    return keras.Sequential([layers.Flatten(input_shape=(8, 8, 1)), layers.Dense(10)])


@pytest.fixture(scope="module")
def make():
    data = fed_data.load_dataset("digits")
    counting = simple_fedavg.build_fed_avg(model_fn, LOSS, data.input_spec, seed=0)
    metrics = lambda: simple_fedavg.classification_metrics(10)
    evaluation = simple_fedavg.build_fed_eval(model_fn, LOSS, data.input_spec, metrics_fn=metrics)
    tests = [fed_runtime.batched(data.test, 500)]
    cohort = {name: fed_runtime.batched(data.clients[name], 10) for name in list(data.clients)[:3]}

    def make(folder, rounds=4, aggregator=None, **given):
        process = counting
        if aggregator:
            spec = data.input_spec
            process = simple_fedavg.build_fed_avg(model_fn, LOSS, spec, aggregator=aggregator)
        score = simple_fedavg.scorer(process, evaluation, tests)
        given = {"evaluate": score, "name": "mine", "rounds_per_eval": 2} | given
        return recorded_trainer(folder, data, process, cohort, rounds, progress=False, **given)

    return make


def test_runs_are_grouped_by_name_and_settings_with_their_bytes(make, tmp_path):
    for seed, beta in [(0, 1), (1, 1), (0, 2)]:
        make(tmp_path / f"{beta}_{seed}", seed=seed, settings={"beta": beta}).run()
    make(tmp_path / "stock", aggregator=tff.aggregators.MeanFactory(), name="stock").run()
    study = results.load([tmp_path])
    assert [len(variant.runs) for variant in study.variants] == [2, 1, 1]
    sent = {row["variant"]: row["uplink_bytes"] for row in report_tables.totals(study)}
    whole = 4 * 3 * (650 * 4 + 4)
    assert sent == {"mine beta=1": whole, "mine beta=2": whole, "stock": None}
    assert "stock does not count its bytes" in " ".join(report_text.warnings(study))


def test_a_stopped_run_is_unfinished_and_resumes_to_the_same_summary(make, tmp_path):
    def summary(name):
        return json.loads((tmp_path / name / "summary.json").read_text()) | {"seconds_per_round": 0}

    make(tmp_path / "whole").run()
    make(tmp_path / "parts", rounds=2).run()
    trainer = make(tmp_path / "parts", sinks=[lambda record: trainer.stop()])
    trainer.run()
    assert trainer.round == 3 and not (tmp_path / "parts/summary.json").exists()
    for _ in range(2):
        make(tmp_path / "parts").run()
        assert summary("parts") == summary("whole")


def test_another_run_s_folder_and_a_missing_score_are_refused(make, tmp_path):
    make(tmp_path / "a")
    with pytest.raises(UserError, match="seed was 0 and is now 1"):
        make(tmp_path / "a", seed=1)
    with pytest.raises(UserError, match="holds a run of recorded_trainer"):
        train.main([f"--output_dir={tmp_path / 'a'}"])
    with pytest.raises(UserError, match="must return test_accuracy, and gave test_loss"):
        make(tmp_path / "b", evaluate=lambda state: {"test_loss": 1.0}).run()
