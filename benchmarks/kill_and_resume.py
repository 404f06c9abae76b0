"""Kills a run with SIGKILL at 20 random moments, and compares it with one that ran through.

    python benchmarks/kill_and_resume.py [KILLS]

Sampling, compression, error feedback, replay and momentum are on. Every attempt is a fork of this
process, which has imported everything and run nothing.
"""

import filecmp
import io
import multiprocessing
import random
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd

from experiments import train
from experiments.runs import run  # noqa: F401  (`run` brings in what takes seconds to import.)

ROUNDS = 200
FLAGS = f"""--model=linear --train_clients_per_round=12 --expected_clients_per_round=4
    --compression=drive --num_blocks=2 --replay=gaussian --server_optimizer=momentum
    --error_feedback=classic --total_rounds={ROUNDS} --checkpoint_seconds=0.02
    --noprogress""".split()


def attempt(folder: Path) -> multiprocessing.process.BaseProcess:
    def quietly() -> None:
        sys.stdout = io.StringIO()
        train.main([*FLAGS, f"--output_dir={folder}"])

    process = multiprocessing.get_context("fork").Process(target=quietly)
    process.start()
    return process


def rounds_written(folder: Path) -> int:
    path = folder / "metrics.csv"
    return path.read_bytes().count(b"\n") - 2 if path.exists() else -1


def kill_at(folder: Path, target: int, delay: float) -> None:
    """Kills an attempt `delay` seconds after it has claimed the folder and met round `target`."""
    claim = lambda: (
        (folder / "flags.txt").stat().st_mtime_ns if (folder / "flags.txt").exists() else 0
    )
    before, process = claim(), attempt(folder)
    while process.is_alive() and (claim() == before or rounds_written(folder) < target):
        time.sleep(0.001)
    time.sleep(delay)
    process.kill()
    process.join()
    saved = [int(path.stem[6:]) for path in folder.glob("checkpoints/round_*.npz")]
    print(
        f"status {process.exitcode}: rows to round {rounds_written(folder)}, saved {sorted(saved)}"
    )
    if process.exitcode != -9:
        sys.exit("The attempt ended before it was killed.")


def main(kills: int) -> None:
    rng = random.Random(0)
    with tempfile.TemporaryDirectory() as root:
        whole, cut = Path(root, "whole"), Path(root, "cut")
        attempt(whole).join()
        # The first dies while the folder is being set up, and the last while the model is written.
        targets = [-1, *sorted(rng.sample(range(ROUNDS - 10), kills - 2)), ROUNDS]
        for target in targets:
            kill_at(cut, target, rng.uniform(0, 0.02))
        attempt(cut).join()

        last = lambda folder: np.load(folder / f"checkpoints/round_{ROUNDS:08d}.npz")
        raw = lambda folder: {name: array.tobytes() for name, array in last(folder).items()}
        rows = lambda folder: pd.read_csv(folder / "metrics.csv", dtype=str).drop(columns="seconds")
        same = {
            "state": raw(cut) == raw(whole),
            "metrics.csv": rows(cut).equals(rows(whole)),
            **{
                name: filecmp.cmp(cut / name, whole / name, shallow=False)
                for name in ("clients.csv", "client_test.csv")
            },
        }
    print(f"Identical after {kills} kills: {same}")
    sys.exit(not all(same.values()))


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 20)
