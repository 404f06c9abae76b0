"""Compares the default model with logistic or ridge regression on small tables, split by split.

Usage: python benchmarks/small_tables.py validation --decays=0,5,20 [--tables=...] [--data_dir=DIR]
       python benchmarks/small_tables.py test [--flags=--lean] [--tables=...] [--data_dir=DIR]

`validation` scores a fifth of the rows that is held out beside the test rows, with a weight decay
of each of `--decays` over the training rows. `test` scores the defaults. The process and the
cohorts are those of fedlean-train, but one process, with its starting weights, serves all splits.
DIR holds heart/, cleveland.csv and student-mat.csv; see docs/studies/public-data.md.
"""

import argparse
import shlex
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from absl import flags
from sklearn import datasets, linear_model

import block_replay
import simple_fedavg
from experiments import models
from experiments.config import data_flags, train_flags
from experiments.runs import methods
from experiments.runs.schedule import Schedule

_HEART = "age,sex,cp,trestbps,chol,fbs,restecg,thalach,exang,oldpeak,slope,ca,thal,num"
_FILES = {
    "heart": f"heart --column_names={_HEART} --label_column=num --label_threshold=0",
    "cleveland": "cleveland.csv",
    "student": "student-mat.csv --client_column=school --label_column=G3 --task=regression",
}
_OF_SCIKIT_LEARN = {
    "breast_cancer": "classification",
    "wine": "classification",
    "diabetes": "regression",
}


def source_flags(table: str, data_dir: Path, scratch: Path) -> list[str]:
    """Returns the flags that read a table. Those of scikit-learn are dealt to 4 clients."""
    if table in _FILES:
        file, *others = _FILES[table].split()
        return [f"--data={data_dir / file}", *others]
    path = scratch / f"{table}.csv"
    getattr(datasets, f"load_{table}")(as_frame=True).frame.to_csv(path, index=False)
    return [f"--data={path}", f"--task={_OF_SCIKIT_LEARN[table]}", "--num_clients=4"]


def settings_of(args: list[str]) -> train_flags.Settings:
    """Returns the settings of fedlean-train with these flags."""
    values = train_flags.define(flags.FlagValues())
    values(["", *args])
    return train_flags.settings(values)


def score(data: Any, predicted: np.ndarray, labels: np.ndarray) -> float:
    """Returns the accuracy in percent, or the RMSE in the target's units."""
    if data.num_classes:
        return 100 * np.mean(predicted == labels)
    return data.target_scale * np.sqrt(np.mean(np.square(predicted.ravel() - labels.ravel())))


def linear_score(data: Any, part: str) -> float:
    """Returns the score of scikit-learn's default fit to the pooled training rows."""
    make = linear_model.LogisticRegression if data.num_classes else linear_model.Ridge
    fitted = make(max_iter=1000).fit(*map(np.concatenate, zip(*data.clients.values())))
    x, y = getattr(data, part)
    return score(data, fitted.predict(x), y)


def federated_scores(given: train_flags.Settings, splits: dict[int, Any], part: str) -> list[float]:
    """Returns the score after the last round, for each seed's split."""
    processes, scores = {}, []
    for seed, data in splits.items():
        model = models.choose(given.model, data)
        settings, _ = methods.resolve(given.with_values({"random_seed": seed}), data, model)
        if data.input_spec not in processes:
            parts = methods.client_parts(settings, data, model)
            processes[data.input_spec] = methods.build(settings, data, model, parts)
        process = processes[data.input_spec]
        state = simple_fedavg.Trainer(
            process,
            Schedule(settings, data).cohort,
            settings.total_rounds,
            initial_state=methods.first_state(process, settings),
            progress=False,
        ).run()
        x, y = getattr(data, part)
        final = block_replay.averaged_weights(process, state) if settings.recent_average else state
        outputs = simple_fedavg.to_keras_model(model.model_fn, final)(x).numpy()
        scores.append(score(data, outputs.argmax(1) if data.num_classes else outputs, y))
    return scores


def compare(table: str, args: argparse.Namespace, scratch: Path) -> None:
    """Prints each setting's mean score, and its mean difference from the linear fit's."""
    base = source_flags(table, args.data_dir, scratch)
    base += ["--validation_fraction=0.2"] * (args.part == "validation")
    splits = {seed: data_flags.load(settings_of(base).source, seed) for seed in range(args.seeds)}
    linear = [linear_score(data, args.part) for data in splits.values()]
    rows = sum(len(y) for _, y in splits[0].clients.values())
    print(f"{table}, {rows} training rows: scikit-learn {np.mean(linear):.3f}", flush=True)
    tried = {f"decay {c}": f"--weight_decay={float(c) / rows}" for c in args.decays}
    for name, own in (tried or {each or "defaults": each for each in args.flags or [""]}).items():
        scores = federated_scores(settings_of(base + shlex.split(own)), splits, args.part)
        gaps = np.subtract(scores, linear)
        error = gaps.std(ddof=1) / np.sqrt(len(gaps))
        print(f"  {name}: {np.mean(scores):.3f}, {gaps.mean():+.3f} ± {error:.3f}", flush=True)


def main() -> None:
    """Runs the comparison on each table."""
    parser = argparse.ArgumentParser(description=__doc__)
    listed = lambda text: text.split(",")
    parser.add_argument("part", choices=["validation", "test"])
    parser.add_argument("--tables", type=listed, default=[*_FILES, *_OF_SCIKIT_LEARN])
    parser.add_argument("--decays", type=listed, default=[])
    parser.add_argument("--flags", action="append", help="Of fedlean-train. It may be repeated.")
    parser.add_argument("--data_dir", type=Path, default=Path())
    parser.add_argument("--seeds", type=int, default=10)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, methods.context(settings_of([])):
        for table in args.tables:
            compare(table, args, Path(scratch))


if __name__ == "__main__":
    main()
