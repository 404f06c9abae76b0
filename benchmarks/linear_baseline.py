"""Compares fedlean-train's defaults with scikit-learn's linear model, on the same rows.

Usage: python benchmarks/linear_baseline.py FOLDER... [--cases=heart,bike] [--seeds=3] [--flags=...]

The folders hold the files that `_CASES` names; see docs/studies/methods.md. Each seed is one
run of fedlean-train, and one logistic or ridge regression on the pooled training rows of that run,
with a strength that cross-validation chooses.
"""

import argparse
import base64
import contextlib
import io
import json
import shlex
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import sparse
from sklearn import datasets, linear_model, metrics, model_selection, preprocessing
from sklearn.feature_extraction.text import TfidfVectorizer

from experiments import cli, train
from experiments.config.settings import Config
from experiments.runs import sources
from fed_data import FederatedData
from fed_data.phrases import key

_HEART = "age,sex,cp,trestbps,chol,fbs,restecg,thalach,exang,oldpeak,slope,ca,thal,num"
# Each case's file, and the flags that say what its columns are. None of them tunes anything.
_CASES = {
    "silos": "silos.csv --client_column=hospital --label_column=readmitted",
    "zip": "zip.csv --label_column=price",
    "ratings": "ratings.csv --client_column=userId --label_column=rating --group_column=none",
    "meter": "meter.csv --label_column=kw --window=24",
    "reviews": "reviews.csv --client_column=shop",
    "fraud": "fraud.csv --label_column=fraud",
    "heart": f"heart --column_names={_HEART} --label_column=num --label_threshold=0",
    "cleveland": "cleveland_bom_crlf.csv",
    "student": "student-mat.csv --client_column=school --label_column=G3 --task=regression",
    "parkinsons": "parkinsons_updrs.data --client_column=subject# --label_column=total_UPDRS "
    "--drop_columns=motor_UPDRS",
    "bike": "bike_hour.csv --client_column=dteday --label_column=cnt --task=regression "
    "--drop_columns=instant,casual,registered",
    "mushrooms": "mushrooms.libsvm --client_column=client",
    "banking77": "banking77/train.csv --label_column=category",
    "cebab": "cebab/train.csv --client_column=writer --label_column=sentiment "
    "--drop_columns=stars,original_id",
    "shakespeare": "shakespeare.txt",
}
_CONTEXT = 8  # The characters from which the linear model predicts the next.
_MOST_SEARCHED = 50_000  # The rows on which the strength is chosen. The final fit has them all.

Matrix = np.ndarray | sparse.csr_matrix
Rows = tuple[Matrix, np.ndarray]


def source_flags(path: Path, scratch: Path) -> list[str]:
    """Returns the flags that name a file. LIBSVM's becomes a table, dealt in order to 100."""
    if path.suffix == ".libsvm":
        x, y = datasets.load_svmlight_file(str(path))
        table = pd.DataFrame(x.toarray()).add_prefix("x")
        path = scratch / "libsvm.csv"
        table.assign(label=y, client=np.arange(len(y)) * 100 // len(y)).to_csv(path, index=False)
    test = [f"--test_data={path.with_name('test.csv')}"] if path.name == "train.csv" else []
    return [f"--data={path}", *test]


def tf_idf(source: Config, data: FederatedData) -> tuple[Rows, Rows]:
    """Returns the training and the test rows of a table whose one feature is free text."""
    table, [column] = pd.read_csv(source.data), data.encoder.texts
    marks = np.frombuffer(base64.b64decode(data.trained.marks), np.uint8)
    trained = np.unpackbits(marks)[: len(table)].astype(bool)
    held = pd.read_csv(source.test_data) if source.test_data else table[~trained]
    texts = table[column][trained].map(key)
    parts = table[trained], held[~held[column].map(key).isin(texts)] if source.test_data else held
    assert list(map(len, parts)) == [len(pooled(data)[1]), len(data.test[1])]
    words, label = TfidfVectorizer().fit(parts[0][column]), source.label_column or "label"
    training, test = ((words.transform(part[column]), part[label].to_numpy()) for part in parts)
    return training, test


def one_hot(data: FederatedData) -> tuple[Rows, Rows]:
    """Returns the training and the test rows, as standardized numbers and one-hot categories."""
    (x, y), (test_x, test_y) = pooled(data), data.test
    hot = preprocessing.OneHotEncoder(handle_unknown="ignore")
    if data.kind == "text":
        x, test_x = map(contexts, (x, test_x))
        return (hot.fit_transform(x), y.ravel()), (hot.transform(test_x), test_y.ravel())
    if data.window:  # The past of each number that is not a date, and the last row.
        past = [i for i, name in enumerate(data.encoder.numeric) if not name.endswith(".days")]
        x, test_x = (np.c_[a[:, :-1, past].reshape(len(a), -1), a[:, -1]] for a in (x, test_x))
    elif count := len(data.encoder.embedded):
        hot.fit(x[:, -count:])
        x, test_x = (
            sparse.hstack([a[:, :-count], hot.transform(a[:, -count:])], "csr") for a in (x, test_x)
        )
    return (x, y.ravel()), (test_x, test_y.ravel())


def contexts(tokens: np.ndarray) -> np.ndarray:
    """Returns each position's last tokens, with 0 before its line begins."""
    padded = np.pad(tokens, ((0, 0), (_CONTEXT - 1, 0)))
    return np.lib.stride_tricks.sliding_window_view(padded, _CONTEXT, 1).reshape(-1, _CONTEXT)


def pooled(data: FederatedData) -> tuple[np.ndarray, np.ndarray]:
    """Returns the training rows of all clients."""
    x, y = map(np.concatenate, zip(*data.clients.values()))
    return x, y


def linear_score(args: list[str], metric: str) -> float:
    """Returns the linear model's score on the test rows of the run that has these flags."""
    config = Config(**cli.parse(train.FLAGS, args)[0])
    data = sources.load(sources.of(config), config.random_seed)
    has_words = data.kind == "table" and data.encoder.texts
    (x, y), (test_x, test_y) = tf_idf(config, data) if has_words else one_hot(data)
    if metric == "rmse":
        model, grid = linear_model.Ridge(), {"alpha": np.logspace(-2, 4, 13)}
    else:
        model, grid = linear_model.LogisticRegression(max_iter=300), {"C": np.logspace(-3, 2, 11)}
    scoring = {"rmse": "neg_mean_squared_error", "auc": "roc_auc"}.get(metric, metric)
    some = np.random.default_rng(0).permutation(len(y))[:_MOST_SEARCHED]
    search = model_selection.GridSearchCV(model, grid, scoring=scoring, refit=False, cv=5)
    model.set_params(**search.fit(x[some], y[some]).best_params_).fit(x, y)
    score = metrics.get_scorer(scoring)(model, test_x, test_y)
    return data.target_scale * np.sqrt(-score) if metric == "rmse" else score


def trained(args: list[str], folder: Path) -> dict:
    """Runs fedlean-train, and returns its summary."""
    with contextlib.redirect_stdout(io.StringIO()):
        train.main([*args, f"--output_dir={folder}", "--threads=1", "--noprogress"])
    return json.loads((folder / "summary.json").read_text())


def compare(case: str, options: argparse.Namespace, scratch: Path) -> None:
    """Prints both mean scores, and fedlean's lead in points or in percent of the RMSE."""
    file, *columns = _CASES[case].split()
    paths = [folder / file for folder in options.folders if (folder / file).exists()]
    if not paths:
        print(f"{case}: no folder has {file}")
        return
    scores, seconds, recalls = [], [], []
    for seed in range(options.seeds):
        args = [*source_flags(paths[0], scratch), *columns, f"--random_seed={seed}"]
        start = time.process_time()
        summary = trained([*args, *shlex.split(options.flags)], scratch / f"{case}_{seed}")
        seconds.append(time.process_time() - start)
        metric = summary["metric"]
        scores.append((summary[f"test_{metric}"], linear_score(args, metric)))
        recalls += [summary["rare_class_recall"]] if metric == "auc" else []
    ours, linear = np.transpose(scores)
    leads = 100 * (1 - ours / linear if metric == "rmse" else ours - linear)
    recall = f", recall {np.mean(recalls):.0%}" if recalls else ""
    print(
        f"{case}: {metric} {ours.mean():.4g}{recall}, linear {linear.mean():.4g}, lead "
        f"{leads.mean():+.1f} ({leads.min():+.1f} to {leads.max():+.1f}), {min(seconds):.0f} s",
        flush=True,
    )


def main() -> None:
    """Runs the comparison on each case."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", type=Path, nargs="+")
    parser.add_argument("--cases", default=",".join(_CASES))
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--flags", default="", help="More flags of fedlean-train, such as --lean.")
    options = parser.parse_args()
    warnings.filterwarnings("ignore", module="sklearn")  # Weak penalties do not converge.
    for case in options.cases.split(","):
        with tempfile.TemporaryDirectory() as scratch:
            compare(case, options, Path(scratch))


if __name__ == "__main__":
    main()
