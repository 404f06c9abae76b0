import contextlib
import dataclasses
import gzip
import hashlib
import http.server
import inspect
import json
import lzma
import sqlite3
import threading
from pathlib import Path

import h5py
import numpy as np
import pytest

import fed_data
from fed_core.errors import UserError
from fed_core.imports import keras, tf, tff
from fed_data.readers import downloads, named_datasets

RNG = np.random.default_rng(0)
PIXELS = np.where(RNG.random((6, 28, 28)) < 0.2, np.float32(0.25), np.float32(1))
LABELS = np.array([0, 1, 2, 2, 1, 0])
TRAIN, TEST = {"007": slice(0, 3), "O'Brien": slice(3, 5)}, {"007": slice(5, 6)}
LINE = " To be, or not to be: that is the question." * 6


def fields(rows):
    return {"pixels": PIXELS[rows], "label": LABELS[rows]}


def write_sqlite(path, splits):
    """`splits` is {split: {client: {feature: rows}}}."""

    def feature(value):
        flat = np.ravel(value)
        kind = {"f": "float_list", "i": "int64_list", "S": "bytes_list"}[flat.dtype.kind]
        return tf.train.Feature(**{kind: {"value": flat.tolist()}})

    with contextlib.closing(sqlite3.connect(path)) as db, db:
        db.execute("CREATE TABLE examples (split_name, client_id, serialized_example_proto)")
        db.execute("CREATE TABLE client_metadata (client_id, split_name, num_examples)")
        for split, clients in splits.items():
            for client, columns in clients.items():
                rows = list(zip(*columns.values()))
                db.execute("INSERT INTO client_metadata VALUES (?,?,?)", (client, split, len(rows)))
                for row in rows:
                    features = {"feature": dict(zip(columns, map(feature, row)))}
                    proto = tf.train.Example(features=features).SerializeToString()
                    db.execute("INSERT INTO examples VALUES (?,?,?)", (split, client, proto))
    return path


def leaf(folder):
    for split, clients in (("train", TRAIN), ("test", TEST)):
        (folder / split).mkdir()
        for shard, (name, rows) in enumerate(clients.items()):
            user = {"x": PIXELS[rows].reshape(-1, 784).tolist(), "y": LABELS[rows].tolist()}
            content = {"users": [name], "num_samples": [len(user["y"])], "user_data": {name: user}}
            (folder / split / f"{shard}.json").write_text(json.dumps(content))
    return folder, None


def hdf5(folder):
    for split, clients in (("train", TRAIN), ("test", TEST)):
        with h5py.File(folder / f"emnist_{split}.h5", "w") as file:
            for name, rows in clients.items():
                file.create_group(f"examples/{name}").update(fields(rows))
    return folder, None


def sqlite(folder):
    splits = {"train": TRAIN, "test": TEST}
    splits = {s: {name: fields(rows) for name, rows in each.items()} for s, each in splits.items()}
    return write_sqlite(folder / "a b?.sqlite", splits), None


def npz(folder):
    train = {
        "x_train": PIXELS[:5],
        "y_train": LABELS[:5],
        "client_train": ["007"] * 3 + ["O'Brien"] * 2,
    }
    np.savez(folder / "a.npz", **train, x_test=PIXELS[5:], y_test=LABELS[5:], client_test=["007"])
    return folder / "a.npz", None


def npz_folders(folder):
    for split, clients in (("train", TRAIN), ("test", TEST)):
        (folder / split).mkdir()
        for name, rows in clients.items():
            np.savez(folder / split / name, x=PIXELS[rows], y=np.eye(3)[LABELS[rows]])
    return folder / "train", folder / "test"


def dicts(_):
    return [{name: (PIXELS[r], LABELS[r]) for name, r in each.items()} for each in (TRAIN, TEST)]


def client_data(_):
    make = tff.simulation.datasets.TestClientData
    return [make({name: fields(rows) for name, rows in each.items()}) for each in (TRAIN, TEST)]


def batched_client_data(_):
    pairs = lambda rows: rows.map(lambda row: (row["pixels"], row["label"])).batch(2)
    return [each.preprocess(pairs) for each in client_data(_)]


@pytest.mark.parametrize(
    "write", [leaf, hdf5, sqlite, npz, npz_folders, dicts, client_data, batched_client_data]
)
def test_every_format_gives_the_same_clients(write, tmp_path):
    source, test = write(tmp_path)
    data = fed_data.load(source, test=test)
    assert (data.kind, data.num_classes) == ("images", 3)
    for found, expected in ((data.clients, TRAIN), (data.client_test, TEST)):
        assert found.keys() == expected.keys()
        for name, rows in expected.items():
            np.testing.assert_array_equal(found[name][0], 1 - PIXELS[rows, ..., np.newaxis])
            np.testing.assert_array_equal(found[name][1], LABELS[rows])


@pytest.mark.parametrize("name", ["a.npz", "a.h5", "a.sqlite", "a.json", "a.xlsx", "a.txt"])
@pytest.mark.parametrize("content", [b"", b"[1, 2]", b"PK\x03\x04 cut short"])
def test_a_file_of_another_format_is_named(name, content, tmp_path):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UserError, match=name):
        fed_data.load(tmp_path / name)


def test_pickles_are_not_loaded(tmp_path):
    np.savez(tmp_path / "a.npz", x=np.array([{}, {}]), y=[0, 1])
    with pytest.raises(UserError, match="'x' is not a plain array.*astype"):
        fed_data.load(tmp_path / "a.npz")


@pytest.mark.parametrize(
    "more, message",
    [
        ({"x_val": PIXELS[:2], "y_val": LABELS[:2]}, "validation arrays, x_val, y_val"),
        ({"x_test": PIXELS[:, 0], "y_test": LABELS}, r"'x' is of shape \(28,\) in \S+ test set"),
        ({"x_test": PIXELS}, "'y' is absent in"),
        ({"client": [1, 1, np.nan, 2, 2, 2]}, "row 2: 'client' is NaN"),
    ],
)
def test_a_wrong_array_of_an_npz_is_named(tmp_path, more, message):
    np.savez(tmp_path / "a.npz", x_train=PIXELS, y_train=LABELS, **more)
    with pytest.raises(UserError, match=message):
        fed_data.load(tmp_path / "a.npz")


@pytest.mark.parametrize(
    "source, message",
    [
        ((PIXELS, LABELS[:5]), "one row for each example"),
        (([[1, 2], [3]], [0, 1]), "numbers of one shape"),
        ((np.ones((6, 3, 8, 8)), LABELS), "channels last"),
        ((np.array([[1, 2], [3, np.inf]]), [0, 1]), r"not finite in row 1, at \[1\]"),
        ((PIXELS, np.ones((6, 3))), "is the same in every row"),
        ((PIXELS, [np.nan] * 6), "no rows with a label"),
        ({"a": (PIXELS, LABELS), "b": (PIXELS[:, :9], LABELS)}, "client 'b'"),
        ((PIXELS[:0], LABELS[:0]), "no training rows"),
        ((["ab", "c"], [0, 1]), "1 to 2 characters"),
        ((["01.jpg", "02.JPG"], [0, 1]), "names of files, such as '01.jpg'"),
        ([1, 2, 3], "found list"),
        ("", "path of the data is empty"),
        ("nowhere.csv", "no file or folder"),
    ],
)
def test_bad_arrays_are_refused(source, message):
    with pytest.raises(UserError, match=message):
        fed_data.load(source)


def test_arrays_of_single_values_are_a_table(tmp_path):
    np.savez(tmp_path / "a.npz", site=[1, 2] * 5, age=range(10), diet=["a", "b"] * 5, y=[0, 1] * 5)
    data = fed_data.load(tmp_path / "a.npz", client_column="site")
    assert (list(data.clients), data.test[0].shape) == (["1", "2"], (2, 3))


def spelled(data, tokens):
    return "".join(data.class_names[token] for token in tokens)


def test_a_play_is_split_by_speaker(tmp_path):
    play = f"A PLAY\n\nHAMLET:\n{LINE}\n\nGhost:\n\nOld Man:\n{LINE}\n\n\nHAMLET:\n{LINE}\n"
    (tmp_path / "play.txt").write_text(play.replace("\n", " \n"), newline="\r\n")
    data = fed_data.load(tmp_path / "play.txt")
    assert (list(data.clients), data.kind) == (["HAMLET", "Old Man"], "text")
    (x, y), said = data.clients["HAMLET"], f"{LINE}\n{LINE}"
    assert (spelled(data, x.ravel()), spelled(data, y.ravel())) == (said[:400], said[1:401])
    assert spelled(data, data.client_test["HAMLET"][0][0]) == said[400:480]
    assert "1 client with under 81" in data.description
    assert "1 paragraph with no speaker" in data.description


@pytest.fixture
def served(monkeypatch):
    """The datasets' host, on loopback: {file name: (content, the length that is announced)}."""
    files = {}

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            if self.path[1:] not in files:
                return self.send_error(404)
            content, length = files[self.path[1:]]
            self.send_response(200)
            self.send_header("Content-Length", length or len(content))
            self.end_headers()
            return self.wfile.write(content)

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        monkeypatch.setenv("no_proxy", "*")
        for name in ("FASHION_URL", "TFF_URL"):
            monkeypatch.setattr(named_datasets, name, f"http://127.0.0.1:{server.server_port}/")
        yield files
        server.shutdown()


DEBIAN_FASHION = Path("/usr/share/datasets/fashion-mnist")


@pytest.mark.skipif(not DEBIAN_FASHION.is_dir(), reason="needs Debian's dataset-fashion-mnist")
def test_the_real_fashion_mnist_is_downloaded_once_however_it_is_packed(served, tmp_path):
    for file in DEBIAN_FASHION.glob("*.gz"):
        served[file.name] = (gzip.compress(gzip.decompress(file.read_bytes()), 0), None)
    data = fed_data.load_dataset("fashion_mnist", data_dir=tmp_path / "new")
    train = np.concatenate([y for _, y in data.clients.values()])
    assert (list(np.bincount(train)), list(np.bincount(data.test[1]))) == ([6000] * 10, [1000] * 10)
    assert data.test[0].shape == (10_000, 28, 28, 1)
    # The mean that is quoted for normalizing Fashion-MNIST.
    total = sum(x.sum(dtype=float) for x, _ in data.clients.values())
    assert total / (60_000 * 784) == pytest.approx(0.2860, abs=1e-4)

    served.clear()
    packed = tmp_path / "new" / "t10k-labels-idx1-ubyte.gz"
    packed.with_suffix("").write_bytes(gzip.decompress(packed.read_bytes()))
    packed.unlink()
    assert fed_data.load_dataset("fashion_mnist", data_dir=tmp_path / "new").digest == data.digest


IDX = bytes([0, 0, 8, 3, 0, 0, 0, 1, 0, 0, 0, 28, 0, 0, 0, 28]) + bytes(784)


@pytest.mark.parametrize("content", [gzip.compress(IDX), gzip.compress(IDX)[:-12], b"<html>"])
def test_other_files_with_fashion_mnist_s_names_are_refused(served, tmp_path, content):
    """MNIST's files have the same names and format."""
    served[name := "train-images-idx3-ubyte.gz"] = (content, None)
    with pytest.raises(UserError, match=f"Could not download .*{name}"):
        fed_data.load_dataset("fashion_mnist", data_dir=tmp_path)
    assert not list(tmp_path.iterdir())
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UserError, match=f"{name} is damaged, or is of another dataset"):
        fed_data.load_dataset("fashion_mnist", data_dir=tmp_path)


def test_the_addresses_are_those_of_keras_and_tff():
    assert f'"{named_datasets.FASHION_URL}"' in inspect.getsource(
        keras.datasets.fashion_mnist.load_data
    )
    for file, loader, _ in named_datasets._TFF_DATASETS.values():
        source = inspect.getsource(getattr(loader, "func", loader))
        assert f"'{named_datasets.TFF_URL}{file}.lzma'" in source


@pytest.mark.parametrize(
    "name, reply",
    [("a", (b"cut", 100)), ("a", (b"other", None)), ("a.lzma", (lzma.compress(b"x")[:-9], None))],
)
def test_a_failed_download_leaves_nothing(served, tmp_path, name, reply):
    served[name] = reply
    checksum = None if name.endswith("lzma") else hashlib.sha256(b"whole").hexdigest()
    with pytest.raises(UserError, match="Could not download"):
        downloads.fetch(named_datasets.TFF_URL + name, tmp_path / "a", checksum)
    assert not list(tmp_path.iterdir())


def test_without_the_host_the_message_says_what_to_put_where(served, tmp_path):
    with pytest.raises(UserError, match=f"cifar100.sqlite.lzma.*xz -d.*{tmp_path}/cifar100.sqlite"):
        fed_data.load_dataset("cifar100", data_dir=tmp_path)


CIFAR = {"image": RNG.integers(0, 256, (6, 32, 32, 3)), "label": LABELS, "coarse_label": LABELS}


@pytest.mark.parametrize(
    "name, file, prefix, columns, shape, classes",
    [
        ("emnist", "emnist_all", "digits_only_", fields(slice(6)), (6, 28, 28, 1), 10),
        ("emnist_all", "emnist_all", "all_", fields(slice(6)), (6, 28, 28, 1), 62),
        ("cifar100", "cifar100", "", CIFAR, (6, 32, 32, 3), 100),
        ("shakespeare", "shakespeare", "", {"snippets": [b"ab" * 50] * 2}, (2, 80), 5),
    ],
)
def test_tff_s_datasets(served, tmp_path, name, file, prefix, columns, shape, classes):
    splits = {prefix + "train": {"a": columns, "b": columns}, prefix + "test": {"a": columns}}
    content = write_sqlite(tmp_path / "made", splits).read_bytes()
    served[f"{file}.sqlite.lzma"] = (lzma.compress(content, preset=0), None)
    data = fed_data.load_dataset(name, data_dir=tmp_path)
    tested = "test/a" if name == "cifar100" else "a"
    assert (list(data.clients), list(data.client_test)) == (["a", "b"], [tested])
    assert (data.clients["b"][0].shape, data.num_classes) == (shape, classes)
    (tmp_path / f"{file}.sqlite").write_bytes(content[:200])
    with pytest.raises(UserError, match="is damaged"):
        fed_data.load_dataset(name, data_dir=tmp_path)


def cifar_clients(count, rows, **more):
    columns = {"image": RNG.integers(0, 256, (rows, 2, 2, 3)), "label": np.arange(rows) % 3}
    return {str(i): columns | {k: np.full(rows, v) for k, v in more.items()} for i in range(count)}


def test_cifar_s_test_clients_are_other_clients_in_every_form(tmp_path):
    train, test = cifar_clients(3, 100, coarse_label=1), cifar_clients(2, 100, coarse_label=1)
    for split, clients in (("train", train), ("test", test)):
        with h5py.File(tmp_path / f"fed_cifar100_{split}.h5", "w") as file:
            for name, columns in clients.items():
                file.create_group(f"examples/{name}").update(columns)
    make = tff.simulation.datasets.TestClientData
    for data in (fed_data.load(tmp_path), fed_data.load(make(train), test=make(test))):
        assert (list(data.clients), list(data.client_test)) == (list("012"), ["test/0", "test/1"])
        assert "not those that train" in data.description

    pairs = lambda clients: {name: tuple(columns.values()) for name, columns in clients.items()}
    whole = fed_data.load(pairs(cifar_clients(500, 100)), test=pairs(cifar_clients(100, 100)))
    assert len(whole.client_test) == 100 and not whole.client_test.keys() & whole.clients.keys()
    # Run folders hold the digest of the data under the source's own ids.
    merged = {name.removeprefix("test/"): rows for name, rows in whole.client_test.items()}
    assert dataclasses.replace(whole, client_test=merged).digest == whole.digest


def test_cifar_s_training_clients_split_by_the_user_keep_their_test_rows():
    make = tff.simulation.datasets.TestClientData
    train, test = (make(cifar_clients(2, rows, coarse_label=1)) for rows in (80, 20))
    assert list(fed_data.load(train, test=test).client_test) == ["0", "1"]


def test_a_third_split_is_never_passed_over_in_silence(tmp_path):
    splits = dict.fromkeys(["train", "heldout", "test"], {"a": fields(slice(6))})
    with pytest.raises(UserError, match="heldout.*no other"):
        fed_data.load(write_sqlite(tmp_path / "a.sqlite", splits))
    (tmp_path / "a.sqlite").unlink()
    (tmp_path / "val").mkdir()
    assert "Not read: val." in fed_data.load(leaf(tmp_path)[0]).description


@pytest.mark.parametrize("shape", [(32, 32, 3), (84, 84, 3)])
def test_the_pictures_of_tff_s_sqlite_files_get_their_shape(tmp_path, shape):
    columns = {"image": RNG.integers(0, 256, (6, *shape)), "label": LABELS}
    data = fed_data.load(write_sqlite(tmp_path / "a.sqlite", {"train": {"a": columns}}))
    assert (data.kind, data.test[0].shape[1:]) == ("images", shape)
