import contextlib
import os
import sys
import time
import types

import numpy as np
import pandas as pd
import psutil
import pytest
from command_line import config

from experiments.jobs.dispatch import WorkerLost, train_whole
from experiments.jobs.processes import ProcessWorker
from experiments.runs import run
from fed_core import files
from fed_core.errors import UserError
from fed_data.preprocessing import sum_order

SOURCE = """
import os, pathlib, signal
import keras
import tensorflow as tf

def model():
    pathlib.Path("seen").write_text(f"{os.getpid()} {os.environ['CUDA_VISIBLE_DEVICES']}")
    if os.path.exists("die"):
        os.remove("die")
        os.kill(os.getpid(), signal.SIGKILL)
    return keras.Sequential([keras.layers.Flatten(), keras.layers.Dense(10)])
"""


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path[:])
    monkeypatch.chdir(tmp_path)
    (tmp_path / "own.py").write_text(SOURCE)


def settings(command):
    return config(*f"--output_dir=r --noprogress {command}".split())


def test_a_worker_is_replaced_when_it_dies_and_saves_when_it_is_stopped(tmp_path):
    endless = "--total_rounds=1000000 --checkpoint_seconds=9999 --train_clients_per_round=2"
    own = settings(f"--model=own.py:model --devices=CPU:0 {endless}")
    worker, log = ProcessWorker(tmp_path, "7"), tmp_path / "r/metrics.csv"
    (tmp_path / "die").touch()
    try:
        lost = worker.start(own, train_whole).exception()
        assert isinstance(lost, WorkerLost) and lost.out_of_memory
        running = worker.start(own, train_whole)
        while not (running.done() or (log.exists() and log.read_text().count("\n") > 4)):
            time.sleep(0.05)
    finally:
        worker.stop()
        worker.close()
    pid, gpu = (tmp_path / "seen").read_text().split()
    assert gpu == "7" and not psutil.pid_exists(int(pid))
    saved = max(int(path.stem[-8:]) for path in tmp_path.glob("r/checkpoints/round_*.npz"))
    assert saved >= max(2, pd.read_csv(log)["round"].max() - 1)


def test_the_fork_server_s_imports_start_no_runtime(tmp_path):
    """TensorFlow names the threads of its pools, and a fork would lack them."""
    worker = ProcessWorker(tmp_path, None)
    try:
        outcome = worker.start(settings("--data=absent.csv"), train_whole).result()
    finally:
        worker.stop()
        worker.close()
    assert outcome.failed and "absent.csv" in outcome.text
    (server,) = (p for p in psutil.Process().children() if "jobs.preload" in str(p.cmdline()))
    names = {psutil.Process(thread.id).name() for thread in server.threads()}
    assert names == {server.name()}


def test_a_node_that_does_not_share_the_files_is_refused_by_name(tmp_path):
    from experiments.jobs import ray_tasks

    (tmp_path / "token").touch()
    (tmp_path / "t.csv").write_text("x,label\n")
    own = settings("--data=t.csv --model=own.py:model")
    inputs = ray_tasks._inputs(own)

    def refused(message, token="token"):
        with pytest.raises(UserError, match=f"does not share them: .*{message}.* remove --jobs"):
            ray_tasks._train(own, None, os.fspath(tmp_path), tmp_path, token, inputs, 1)

    refused("Give a shared --output_dir", token="another")
    (tmp_path / "own.py").write_text(f"{SOURCE}# Changed.")
    refused("--model=own.py:model is missing there, or differs")
    (tmp_path / "t.csv").unlink()
    refused("--data=t.csv is missing there")


def test_a_node_needs_no_working_directory_and_waits_for_a_lost_node_s_lock(tmp_path, monkeypatch):
    from experiments.jobs import ray_tasks

    def train(config, work, folder):
        with files.locked(tmp_path / "run"):
            return "trained"

    (tmp_path / "token").touch()
    own = settings(f"--output_dir={tmp_path}/run")
    monkeypatch.setattr(ray_tasks, "_inside", lambda: types.SimpleNamespace(train=train))
    with contextlib.ExitStack() as lost_node:
        lost_node.enter_context(files.locked(tmp_path / "run"))
        monkeypatch.setattr(time, "sleep", lambda seconds: lost_node.close())
        assert ray_tasks._train(own, None, "absent", tmp_path, "token", {}, 1) == "trained"


def test_a_table_s_run_resumes_on_a_machine_with_other_cores():
    x = np.random.default_rng(0).normal(size=(300, 8))
    pd.DataFrame(x).add_prefix("x").assign(label=x[:, 0] > 0).to_csv("t.csv", index=False)

    def job(cores, more=""):
        with sum_order.in_shards(cores):
            return run.Run(settings(f"--data=t.csv --model=linear {more}"))

    with (begun := job(1)).folder.claimed(None):
        assert job(5).data.digest == begun.data.digest != job(5, "--output_dir=new").data.digest
