import errno
import json
import pathlib
import shlex
import shutil
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from command_line import config

import fedlean
import simple_fedavg
from experiments import train
from experiments.fingerprints import Cache
from experiments.methods.schedule import Schedule
from experiments.runs import run, single
from fed_core import files
from fed_core.errors import UserError
from fed_core.imports import keras, tf

SAMPLE = pathlib.Path(__file__).parent / "run_v1"
EVERYTHING = shlex.split("""
    --model=linear --num_clients=12 --train_clients_per_round=8 --total_rounds=8
    --expected_clients_per_round=4 --compression=drive --measure_error --downlink_bits=8
    --num_blocks=2 --rounds_per_block=3 --rounds_per_eval=2 --replay=gaussian
    --server_optimizer=momentum --checkpoint_seconds=0""")
IDS = ["007", "7", "NA", "O'Brien", "=1+1", "<script>alert(1)</script>"]


def trained(reuse, folder, *args):
    """Trains, and leaves out the report, which takes longer than these few rounds."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(run.report_page, "write", lambda *_, **__: None)
        return run.Run(config(*args, f"--output_dir={folder}", "--noprogress"), reuse).train()


def metrics(folder):
    return pd.read_csv(folder / "metrics.csv", index_col="round").drop(columns="seconds")


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def assert_same_run(folder, expected):
    pd.testing.assert_frame_equal(metrics(folder), metrics(expected), check_exact=True)
    assert (folder / "clients.csv").read_bytes() == (expected / "clients.csv").read_bytes()
    last = lambda root: dict(np.load(max(root.glob("checkpoints/*.npz"))))
    np.testing.assert_equal(last(folder), last(expected))


@pytest.fixture(scope="module")
def reuse():
    return Cache()


@pytest.fixture(scope="module")
def whole(tmp_path_factory, reuse):
    trained(reuse, folder := tmp_path_factory.mktemp("whole"), *EVERYTHING)
    return folder


@pytest.fixture
def table(tmp_path):
    """The flags of a regression whose clients have awkward ids, and each an offset of its own."""
    rng = np.random.default_rng(0)
    owners, x = np.arange(300) % len(IDS), rng.normal(1000, 10, 300)
    frame = pd.DataFrame({"who": np.array(IDS)[owners], "x": x, "y": 3 * x + 5 * owners + 0.5})
    frame.to_csv(tmp_path / "table.csv", index=False)
    return [f"--data={tmp_path}/table.csv", "--client_column=who", "--model=linear"]


def test_the_default_run_learns_and_writes_the_whole_folder(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    train.main([])
    (folder,) = pathlib.Path("runs").iterdir()
    summary, rows = json.loads((folder / "summary.json").read_text()), metrics(folder)
    assert summary["test_accuracy"] == pytest.approx(rows["test_accuracy"][100])
    assert summary["test_accuracy"] >= 0.93
    assert not summary["at_chance"]
    assert summary["uplink_bytes"] == rows["total_uplink_bytes"][100] == 100 * 32 * (55_210 + 1) * 4
    assert list(rows["test_loss"].dropna().index) == list(range(0, 101, 10))
    assert len(pd.read_csv(folder / "clients.csv")) == 3200
    names = (
        ".lock checkpoints client_test.csv clients.csv figures flags.txt metrics.csv model.keras"
    )
    names += " report.html run.json summary.json tables tensorboard"
    assert sorted(path.name for path in folder.iterdir()) == names.split()
    assert "Warning" not in "".join(capsys.readouterr())

    before = contents(folder)
    train.main([f"--flagfile={folder}/flags.txt"])
    assert "finished already" in capsys.readouterr().out
    assert contents(folder) == before
    place = lambda *args: run.Run(config(*args)).folder.path
    assert place("--total_rounds=200") == folder
    assert len({folder, place("--total_rounds=2"), place("--random_seed=1")}) == 3


def test_bytes_blocks_and_forgetting(whole):
    rows, clients = metrics(whole), pd.read_csv(whole / "clients.csv")
    assert list(rows["block"][1:]) == [0, 0, 0, 1, 1, 1, 0, 0]
    assert list(clients.groupby("round")["uplink_bytes"].sum()) == list(rows["uplink_bytes"][1:])
    assert rows["uplink_bytes"].max() < 8 * 650 / 4
    assert rows["downlink_bytes"].max() < 8 * 650 * 1.2
    assert 0 < rows["aggregate_error"].max() < 1
    np.testing.assert_allclose(clients.groupby("round")["probability"].sum(), 4, rtol=1e-3)
    first, second = rows["block_0_accuracy"], rows["block_1_accuracy"]
    assert rows["worst_block_accuracy"][8] == min(first[8], second[8])
    assert rows["forgetting"][8] == pytest.approx(second[6] - second[8])
    left_at_3 = rows["block_0_forgetting"] + first  # Round 3 has no evaluation of its own.
    assert left_at_3[4] == pytest.approx(left_at_3[6])
    assert np.isnan(rows["forgetting"][2])


def test_a_run_that_is_cut_again_and_again_ends_the_same(whole, reuse, tmp_path, monkeypatch):
    """Each cut falls inside a checkpoint's writing, when that round's rows are out already."""

    def dies_at(number):
        def savez(path, **arrays):
            if int(path.stem[-8:]) >= number:
                path.write_bytes(b"PK")
                raise OSError(errno.ENOSPC, "No space left on device")
            return real(path, **arrays)

        return savez

    real = np.savez
    for number in (0, 2, 5, 7):
        with monkeypatch.context() as patch, pytest.raises(UserError, match="No space left"):
            patch.setattr(np, "savez", dies_at(number))
            trained(reuse, tmp_path, *EVERYTHING)
    (tmp_path / "checkpoints/round_00000006.npz").write_bytes(b"damaged")
    with open(tmp_path / "metrics.csv", "a") as file:
        file.write("1")
    trained(reuse, tmp_path, *EVERYTHING)
    assert_same_run(tmp_path, whole)
    [file] = (tmp_path / "tensorboard").iterdir()
    events = tf.compat.v1.train.summary_iterator(str(file))
    steps = [
        each.step for each in events for value in each.summary.value if value.tag == "train_loss"
    ]
    assert steps == list(range(1, 9))


def test_flags_txt_repeats_a_run_and_more_rounds_extend_it(whole, reuse, tmp_path):
    trained(reuse, tmp_path, f"--flagfile={whole}/flags.txt", "--total_rounds=4")
    assert trained(reuse, tmp_path, *EVERYTHING)["rounds"] == 8
    assert_same_run(tmp_path, whole)


@pytest.mark.parametrize(
    ("method", "most_up", "down"),
    [
        ("--algorithm=scaffold", 2600 + 12, 2 * 2600),
        ("--algorithm=fednova --compression=float16 --error_feedback=ef21", 1400, 2600),
    ],
)
def test_a_run_whose_clients_remember_resumes_exactly(reuse, tmp_path, method, most_up, down):
    args = [*EVERYTHING[:4], "--rounds_per_eval=3", *method.split()]
    trained(reuse, tmp_path / "whole", *args)
    trained(reuse, tmp_path / "cut", *args, "--total_rounds=3")
    trained(reuse, tmp_path / "cut", *args)
    assert_same_run(tmp_path / "cut", tmp_path / "whole")
    rows = metrics(tmp_path / "cut")
    assert rows["uplink_bytes"][8] <= 8 * most_up and rows["downlink_bytes"][8] == 8 * down
    assert (tmp_path / "cut/checkpoints/clients.sqlite").exists()


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ("--error_feedback=ef21", "needs a codec"),
        ("--error_feedback=classic --compression=shared_step", "shared_step is not one"),
        ("--algorithm=scaffold --baseline=local_only", "--algorithm needs a server"),
    ],
)
def test_an_algorithm_or_feedback_that_could_not_act_is_refused(args, message):
    with pytest.raises(UserError, match=message):
        run.Run(config(*args.split()))


def test_a_folder_of_another_run_or_of_anything_else_is_left_alone(whole, reuse, tmp_path):
    before = contents(whole)
    (tmp_path / "thesis.txt").write_text("mine")
    for folder, flag, message in [
        (whole, "--batch_size=7", "--batch_size was 10 and is now 7"),
        (whole, "--total_rounds=4", "at round 8"),
        (whole / "inner", "--total_rounds=4", "inside the run folder"),
        (tmp_path, "--total_rounds=4", "such as thesis.txt"),
        (tmp_path / "thesis.txt", "--total_rounds=4", "is a file"),
    ]:
        with pytest.raises(UserError, match=message):
            trained(reuse, folder, *EVERYTHING, flag)
    with files.locked(whole), pytest.raises(UserError, match="Another run is using"):
        trained(reuse, whole, *EVERYTHING, "--total_rounds=9")
    assert contents(whole) == before
    assert contents(tmp_path) == {tmp_path / "thesis.txt": b"mine"}


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ("--train_clients_per_round=51", "only 50 clients"),
        ("--expected_clients_per_round=0", "must be above 0"),
        ("--replay=gaussian --num_blocks=1", "two or more blocks"),
        ("--compression=zip", "--compression must be none, float16, .* not 'zip'"),
        ("--compression=drive --bits=2", "--compression=drive takes no --bits"),
        ("--bits=2", "needs a codec"),
        ("--client_learning_rate=nan", "must be above 0"),
        ("--client_epochs_per_round=2 --client_steps_per_round=2", "not both"),
        ("--baseline=centralized --compression=drive", "--baseline has none"),
        ("--total_round=5", "Did you mean: total_rounds"),
        ("--server_optimizer=lion", "must be sgd, momentum"),
        ("--downlink_bits=99", "downlink_bits"),
        ("--flagfile=absent.txt", "absent.txt"),
        ("digits", "Unexpected argument"),
    ],
)
def test_impossible_flags_write_nothing(args, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UserError, match=message):
        train.main(args.split())
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("binary", ["train", "compare", "frontier", "report"])
def test_help_and_errors_come_without_tensorflow(binary, tmp_path):
    command = [sys.executable, "-X", "importtime", "-m", f"experiments.{binary}"]
    call = lambda arg: subprocess.run([*command, arg], capture_output=True, text=True, cwd=tmp_path)
    helped, refused = call("--help"), call("--total_rounds=0")
    assert (helped.returncode, refused.returncode) == (0, 1)
    assert "--output_dir" in helped.stdout
    assert "tensorflow" not in helped.stderr + refused.stderr
    (line,) = (line for line in refused.stderr.splitlines() if not line.startswith("import time"))
    assert line.startswith("Error: ")


def test_a_table_keeps_its_ids_and_its_model_takes_raw_features(table, tmp_path):
    folder = tmp_path / "run"
    args = [*table, "--split=ordered", "--total_rounds=60", f"--output_dir={folder}"]
    train.main(args)
    summary = json.loads((folder / "summary.json").read_text())
    for name in ("clients.csv", "client_test.csv"):
        ids = set(pd.read_csv(folder / name, dtype=str, keep_default_na=False)["id"])
        assert ids == {"'=1+1" if name == "=1+1" else name for name in IDS}
    assert set(fedlean.load(folder).clients["id"]) == set(IDS)
    page = (folder / "report.html").read_text()
    assert "<script" not in page
    assert "&lt;script" in page

    frame = pd.read_csv(tmp_path / "table.csv", keep_default_na=False)
    test = frame.tail(60)
    predicted = keras.models.load_model(folder / "model.keras")({"x": test["x"].to_numpy()})
    errors = np.ravel(predicted) - test["y"]
    assert summary["test_rmse"] == pytest.approx(np.sqrt(np.mean(errors**2)), 1e-4)
    assert summary["test_r2"] > 0.85
    assert summary["worst_client_rmse"] > summary["mean_client_rmse"]

    assert f"--data={tmp_path}/table.csv\n" in (folder / "flags.txt").read_text()
    frame.assign(x=frame["x"][::-1].to_numpy()).to_csv(tmp_path / "table.csv", index=False)
    with pytest.raises(UserError, match="the data has changed"):
        train.main(args)


def test_baselines_send_nothing_and_local_models_fit_their_own_offsets(table, tmp_path):
    reuse, args = Cache(), [*table, "--total_rounds=20", "--client_learning_rate=0.05"]
    pooled, local = (
        trained(reuse, tmp_path / name, *args, f"--baseline={name}")
        for name in ("centralized", "local_only")
    )
    assert pooled["uplink_bytes"] is local["uplink_bytes"] is None
    assert pooled["test_rmse"] == pytest.approx(5 * np.arange(6).std(), rel=0.1)
    assert local["test_rmse"] < 0.5
    assert local["test_r2"] > 0.999


def test_chance_is_named_and_divergence_keeps_a_sound_checkpoint(table, tmp_path):
    reuse = Cache()
    frame = pd.read_csv(tmp_path / "table.csv", keep_default_na=False)
    frame.assign(x=frame["x"][::-1].to_numpy()).to_csv(tmp_path / "table.csv", index=False)
    stuck = trained(reuse, tmp_path / "a", *table, "--total_rounds=20")  # x no longer tells y.
    assert "stuck at chance" in single.last_line(stuck)
    with pytest.raises(UserError, match=r"Training stopped at round 10.*Round 0 is saved"):
        trained(reuse, tmp_path / "b", *table, "--client_learning_rate=1000")
    assert simple_fedavg.Checkpoints(tmp_path / "b/checkpoints").rounds() == [0]
    assert not (tmp_path / "b/summary.json").exists()


def test_a_plug_in_codec_and_the_cycle_average(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path[:])
    source = tmp_path / "own_codec.py"
    source.write_text(
        "import compression\nmake = lambda num_levels: compression.Uniform(num_levels)"
    )
    args = "--model=linear --num_levels=4 --num_blocks=2 --rounds_per_block=2 --total_rounds=4"
    args = [*args.split(), "--cycle_average", f"--compression={source}:make"]
    summary = trained(Cache(), tmp_path / "run", *args)
    assert 650 / 4 < summary["uplink_bytes"] / (4 * 32) < 650 / 3
    saved = np.load(tmp_path / "run/checkpoints/round_00000004.npz")
    exported = keras.models.load_model(tmp_path / "run/model.keras").trainable_weights[0]
    sums = next(saved[name] for name in saved if name.endswith("sums/0"))
    np.testing.assert_allclose(exported, sums.sum(0) / 4, atol=1e-7)
    source.write_text(source.read_text() + "\n# Changed.")
    with pytest.raises(UserError, match="the codec's source has changed"):
        trained(Cache(), tmp_path / "run", *args)


def test_cohorts_follow_the_seed_and_the_block_but_not_the_method():
    def cohort(number, *args):
        job = run.Run(config("--partition=labels", "--num_blocks=5", *args))
        batches = Schedule(job.plan, job.data).cohort(number)
        return {name: np.concatenate([y for _, y in own]).tolist() for name, own in batches.items()}

    assert cohort(6) == cohort(6, "--compression=drive", "--server_optimizer=adam") != cohort(7)
    assert set(sum(cohort(6).values(), [])) == {2, 3}


def test_a_run_folder_of_version_1_still_resumes(tmp_path):
    folder = shutil.copytree(SAMPLE, tmp_path / "run")
    trained(Cache(), folder, f"--flagfile={folder}/flags.txt", "--total_rounds=3")
    for name in ("metrics.csv", "clients.csv"):  # Each gains columns, and keeps every cell.
        old, new = (pd.read_csv(root / name, dtype=str) for root in (SAMPLE, folder))
        pd.testing.assert_frame_equal(new[old.columns].head(len(old)), old)
    assert list(metrics(folder).index) == [0, 1, 2, 3]
