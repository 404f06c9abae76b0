"""Makes VERSION.tar.xz: what a release that ran on Keras 2 wrote for small inputs.

Usage: PYTHONPATH=CHECKOUT python make_fixtures.py VERSION

It runs on TensorFlow 2.14, with a checkout of dec4fc9 (0.1.0) or d268040 (0.2.0). The archive has:

    commands.json      Each run's flags. They are relative to the archive's root.
    stopped/NAME       A run that was interrupted after round 2.
    finished/NAME      The same run, resumed to its end.
    zoo/NAME.keras     A built-in model with patterned weights, which compress well.
    expected/NAME.npz  The `outputs` of a model for raw inputs, under Keras 2.
    expected/NAME.csv  What fedlean-predict wrote, in the release that had it.
    comparison         A comparison of two variants, of which one was interrupted.
"""

import contextlib
import json
import os
import shutil
import sys
import tarfile
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
import PIL.Image
import tensorflow as tf

import fed_data
import simple_fedavg
from experiments import compare, models, train

COMMON = "--total_rounds=4 --checkpoint_seconds=0 --train_clients_per_round=3 --noprogress"
TABLE = "--client_column=site --model=linear --categorical_columns=zone --missing=dose=-1"
ARRAYS = "--data=arrays.npz --num_clients=3"
BLOCKS = "--num_blocks=2 --rounds_per_block=1"
BOTH = {
    "table": f"--data=table.csv --label_column=cost {TABLE}",
    "replay": f"{ARRAYS} --model=linear {BLOCKS} --replay=covariance --server_optimizer=adam",
    "own": f"{ARRAYS} --model=own.py:mixed",
    "own_file": f"{ARRAYS} --model=own.keras",
    "characters": "--data=play.txt --model=own.py:of_text",
}
SECOND = {
    "wide": f"--data=wide.csv --label_column=label {TABLE}",
    "pictures": "--data=pictures --image_size=4 --model=linear --algorithm=scaffold",
    "window": "--data=series.csv --client_column=site --label_column=load --window=3 "
    "--model=linear",
    "words": "--data=sentences.npz --num_clients=3 --model=own.py:of_text",
    "lean": f"{ARRAYS} --model=linear --lean",
    "personal": f"{ARRAYS} --model=own.py:mixed --local_layers=1 --export_clients=0",
    "private": "--data=series.csv --client_column=site --label_column=load --model=linear "
    "--dp=example --epsilon=8 --domains=kind=u|v,heat=-3:3,load=0:20",
}
OWN = """
import keras

layers = keras.layers


def mixed(input_shape, num_outputs):
    images = keras.Input(input_shape)
    rows = layers.Reshape((4, 4))(layers.BatchNormalization()(images))
    frozen = keras.Sequential([layers.Dense(4), layers.BatchNormalization()])
    frozen.trainable = False
    part = keras.Input((4, 4))
    nested = keras.Model(part, layers.LayerNormalization()(layers.Dense(4, "tanh")(part)))
    recurrent = layers.Bidirectional(layers.LSTM(2, return_sequences=True))(frozen(rows))
    attended = layers.MultiHeadAttention(2, 2)(nested(rows), recurrent)
    joined = layers.Concatenate()([attended + rows, layers.Dense(4)(nested(recurrent))])
    return keras.Model(images, layers.Dense(num_outputs, "softmax")(layers.GRU(3)(joined)))


def of_text(data, num_outputs):
    tokens = layers.Embedding(len(data.encoder.characters) + 2, 3)
    recurrent = layers.SimpleRNN(3, return_sequences=data.test[1].ndim > 1)
    first = keras.Input((None,), dtype="int32")
    return keras.Sequential([first, tokens, recurrent, layers.Dense(num_outputs)])
"""
LINE = "To be, or not to bé: that is the question.\n" * 10
WORDS = ["Good", "bad!", "Wéll", "很好", "it's", "not", "so", "ÉTÉ", "x-ray", "42"]


def write_inputs():
    """Writes the data and the user's models. Returns raw inputs for each kind of model."""
    rng = np.random.default_rng(0)

    def sentences(count):
        return [" ".join(rng.choice(WORDS, rng.integers(5, 9))) for _ in range(count)]

    def table(rows):
        return pd.DataFrame(
            {
                "site": np.arange(rows) % 3,
                "time (s)": 1e9 + rng.integers(100, size=rows) / 4,
                "dose": rng.choice([-1, 1.5, 2.5, 3.25], rows),
                "zone": rng.integers(3, size=rows),
                "diet": rng.choice(["fish", "Pâté", "a=b"], rows),
            }
        )

    plain = table(60).assign(cost=(1e7 + rng.normal(size=60)).round(2))
    plain.to_csv("table.csv", index=False)
    days = pd.Timestamp("2024-01-01") + pd.to_timedelta(rng.integers(300, size=1200), "D")
    wide = table(1200).assign(
        day=days.strftime("%d/%m/%Y"),
        note=sentences(1200),
        film_id=rng.integers(270, size=1200),
        weight=rng.normal(size=1200).round(1),
        label=rng.choice(["ill", "well"], 1200),
    )
    wide.loc[1, "weight"] = 9999
    wide.to_csv("wide.csv", index=False)
    wide[:20].to_csv("wide_new.csv", index=False)
    series = {"site": np.arange(60) % 3, "kind": rng.choice(["u", "v"], 60)}
    series |= {"heat": rng.normal(size=60).round(2), "load": rng.normal(10, 2, 60).round(2)}
    pd.DataFrame(series).to_csv("series.csv", index=False)
    x = rng.integers(256, size=(60, 4, 4), dtype=np.uint8)
    np.savez("arrays.npz", x=x, y=np.arange(60) % 4)
    texts = np.array(sentences(60))
    np.savez("sentences.npz", x=texts, y=np.arange(60) % 2)
    Path("play.txt").write_text("".join(f"{name}:\n{LINE}\n" for name in "ABC"))
    for i in range(30):
        folder = Path("pictures", "abc"[i % 3], str(i % 2))
        folder.mkdir(parents=True, exist_ok=True)
        PIL.Image.fromarray(x[i]).save(folder / f"{i}.png")
    Path("own.py").write_text(OWN)
    own = {}
    exec(OWN, own)
    own["mixed"]((4, 4, 1), 4).save("own.keras")
    columns = {name: plain[name].to_numpy()[:9] for name in ("time (s)", "dose", "zone", "diet")}
    raw = dict.fromkeys(["replay", "own", "own_file", "resnet", "cnn"], {"x": x[:3]})
    text = {"x": np.array([LINE[:30], LINE[30:60]])}
    return raw | {"table": columns} | dict.fromkeys(["characters", "gru", "transformer"], text)


@contextlib.contextmanager
def interrupted(saves):
    """Stops the command in the block, as Ctrl-C would, once it has saved round 2 this often."""
    save, rounds = simple_fedavg.Checkpoints.save, []

    def save_and_stop(self, checkpoint, *args, **kwargs):
        save(self, checkpoint, *args, **kwargs)
        rounds.append(checkpoint.round)
        if rounds.count(2) == saves:
            raise KeyboardInterrupt

    with (
        mock.patch.object(simple_fedavg.Checkpoints, "save", save_and_stop),
        contextlib.suppress(KeyboardInterrupt, SystemExit),
    ):
        yield


def write_expected(name, path, raw):
    inputs = {
        key: each.astype(object) if each.dtype.kind == "U" else each for key, each in raw.items()
    }
    outputs = tf.keras.models.load_model(path)(inputs.get("x", inputs)).numpy()
    plain = {key: each.astype(str) if each.dtype == object else each for key, each in raw.items()}
    np.savez(f"expected/{name}.npz", outputs=outputs, **plain)


def patterned(model):
    """Gives each trainable weight values that follow from its place in the list."""
    for place, weight in enumerate(model.trainable_weights):
        values = np.sin(np.arange(7) * (place + 1) + place) / 8
        weight.assign(np.resize(values, weight.shape).astype(np.float32))
    return model


def main(version):
    second = version != "0.1.0"
    raw = write_inputs()
    runs = BOTH | (SECOND if second else {})
    threads = " --threads=1" if second else ""
    commands = {name: f"{flags} {COMMON}" for name, flags in runs.items()}
    commands["comparison"] = (
        f"{ARRAYS} {COMMON} --model=linear --seeds=0 --output_dir=comparison "
        "--variant=plain: --variant=small:--compression=uniform"
    )
    Path("commands.json").write_text(json.dumps(commands, indent=1))
    for folder in ("expected", "zoo"):
        Path(folder).mkdir()
    for name in runs:
        flags = f"{commands[name]}{threads} --output_dir=finished/{name}".split()
        with interrupted(1):
            train.main(flags)
        shutil.copytree(f"finished/{name}", f"stopped/{name}")
        train.main(flags)
        if name in raw:
            write_expected(name, f"finished/{name}/model.keras", raw[name])
    if second:
        from experiments import predict

        new = {"wide": "wide_new.csv", "table": "table.csv", "pictures": "pictures"}
        new |= {"window": "series.csv", "private": "series.csv", "words": "sentences.npz"}
        for name, data in new.items():
            predict.main([f"finished/{name}", f"--data={data}", f"--output=expected/{name}.csv"])
        personal = "finished/personal/personal_models/client_0.keras"
        predict.main([personal, "--data=arrays.npz", "--output=expected/personal.csv"])
    for name in ("resnet", "transformer") if second else ("cnn", "gru"):
        data = fed_data.load("arrays.npz" if name in ("resnet", "cnn") else "play.txt")
        model = patterned(models.choose(name, data).model_fn())
        models.exportable(model, data).save(f"zoo/{name}.keras")
        write_expected(name, f"zoo/{name}.keras", raw[name])
    with interrupted(2):
        compare.main([*commands["comparison"].split(), *["--jobs=1"] * second])


def pack(archive):
    """Leaves out the reports, which are large and can be made again."""
    with tarfile.open(archive, "w:xz") as tar:
        for path in sorted(Path().rglob("*"), key=lambda each: (each.name, each)):
            drawn = path.suffix in (".html", ".pdf", ".svg", ".tex", ".pyc", ".png")
            if path.is_file() and (not drawn or path.parts[0] == "pictures"):
                info = tarfile.TarInfo(str(path))
                info.size = path.stat().st_size
                with path.open("rb") as file:
                    tar.addfile(info, file)


if __name__ == "__main__":
    archive = Path(__file__).resolve().with_name(f"{sys.argv[1]}.tar.xz")
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        main(sys.argv[1])
        pack(archive)
