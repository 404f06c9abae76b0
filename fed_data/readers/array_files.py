"""Readers of arrays: .npz, .npy, and TFF's HDF5, SQLite and ClientData."""

import contextlib
import re
import sqlite3
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from fed_core.errors import UserError
from fed_core.imports import tf
from fed_data import unpacking
from fed_data.phrases import listing
from fed_data.readers.arrays import Part, as_test, part

_SPLIT = re.compile(r"(?:^|_)(train|test)(?:$|_)", re.IGNORECASE)
_VALIDATION = re.compile(r"(^|_)(val|valid|validation|dev)($|_)", re.IGNORECASE)
_PROTO_TYPES = {"bytes_list": tf.string, "float_list": tf.float32, "int64_list": tf.int64}
_SHAPES = {1: (), 28 * 28: (28, 28), 32 * 32 * 3: (32, 32, 3), 84 * 84 * 3: (84, 84, 3)}
_ROWS_AT_ONCE = 4096


def npz(path: Path) -> list[Part]:
    """Reads an .npz. Names such as `x_train` and `x_test`, or `train_x`, give its own split."""
    train: dict[str, np.ndarray] = {}
    test: dict[str, np.ndarray] = {}
    unpacking.check_zip(path, unpacking.MAX_ARRAY_BYTES)
    with np.load(path) as file:  # It refuses pickles.
        if any(map(_SPLIT.search, file)) and (held := list(filter(_VALIDATION.search, file))):
            raise UserError(
                f"{path} has validation arrays, {listing(held)}. Remove them, or join them to the "
                "training arrays; `validation_fraction` splits off validation rows."
            )
        for name in file:
            try:
                array = file[name]
            except ValueError as error:
                raise UserError(
                    f"{path}: {name!r} is not a plain array ({error}). Save it again, after "
                    ".astype(str) or .astype(float)."
                ) from error
            split = _SPLIT.search(name)
            (test if split and split[1].lower() == "test" else train)[_SPLIT.sub("", name)] = array
    return [part(str(path), train), *as_test([part(f"{path}'s test set", test)] if test else [])]


def npy(path: Path) -> list[Part]:
    """Reads one array of features without labels, as a memory map."""
    return [part(str(path), {"x": np.load(path, mmap_mode="r")})]


def hdf5(path: Path) -> list[Part]:
    """Reads TFF's HDF5 layout, `/examples/<client>/<feature>`."""
    with h5py.File(path) as file:
        size = sum(array.nbytes for own in file["examples"].values() for array in own.values())
        unpacking.check(path, size, unpacking.MAX_ARRAY_BYTES)
        return [
            part(str(path), {name: array[()] for name, array in features.items()}, client)
            for client, features in file["examples"].items()
        ]


def sqlite(path: Path) -> list[Part]:
    """Reads TFF's table `examples(split_name, client_id, serialized_example_proto)`."""
    with contextlib.closing(sqlite3.connect(f"{path.resolve().as_uri()}?mode=ro", uri=True)) as db:
        splits = [name for (name,) in db.execute("SELECT DISTINCT split_name FROM examples")]
        train, test = ([s for s in splits if str(s).endswith(end)] for end in ("train", "test"))
        if len(splits) == 1:
            train, test = splits, []
        if len(train) != 1 or len(test) > 1 or len(splits) > len(train + test):
            raise UserError(
                f"{path} has the splits [{listing(splits)}], and one ending in 'train' is needed, "
                "with at most one in 'test' and no other. For TFF's EMNIST, use `load_dataset` "
                "and `data_dir`; otherwise give fed_data.load the ClientData of the right splits."
            )
        return _split(db, path, train[0]) + as_test(_split(db, path, test[0]) if test else [])


def _split(db: sqlite3.Connection, path: Path, split: str) -> list[Part]:
    query = "SELECT client_id, serialized_example_proto FROM examples WHERE split_name IS ?"
    cursor, spec, parts = db.execute(query, [split]), None, []
    while rows := cursor.fetchmany(_ROWS_AT_ONCE):
        ids, protos = zip(*rows)
        spec = spec or _spec(protos[0])
        parsed = part(
            str(path), {k: v.numpy() for k, v in tf.io.parse_example(protos, spec).items()}
        )
        parts.append(parsed._replace(owners=np.array([str(owner) for owner in ids], object)))
    return parts


def _spec(proto: bytes) -> dict[str, tf.io.FixedLenFeature]:
    """Returns a proto's feature spec. It has no shapes, so known image sizes are recognized."""
    spec = {}
    for name, feature in sorted(tf.train.Example.FromString(proto).features.feature.items()):
        kind = feature.WhichOneof("kind")
        size = len(getattr(feature, kind).value)
        shape = _SHAPES.get(size, (size,))
        spec[name] = tf.io.FixedLenFeature(shape, _PROTO_TYPES[kind])
    return spec


def client_data(name: str, source: Any) -> list[Part]:
    """Reads a `tff.simulation.datasets.ClientData` of dicts or `(x, y)` pairs, batched or not."""
    ids = list(source.client_ids)
    if not ids:
        raise UserError(f"{name} has no clients.")

    def batches(index: tf.Tensor, client: tf.Tensor) -> tf.data.Dataset:
        rows = source.serializable_dataset_fn(client)
        if all(spec.shape[:1].as_list() == [None] for spec in tf.nest.flatten(rows.element_spec)):
            rows = rows.unbatch()
        return tf.data.Dataset.zip(
            tf.data.Dataset.from_tensors(index).repeat(), rows.batch(_ROWS_AT_ONCE)
        )

    # One pipeline for all the clients: making one for each would trace its functions each time.
    everyone = tf.data.Dataset.from_tensor_slices(ids).enumerate().flat_map(batches)
    options = tf.data.Options()
    options.autotune.enabled = False  # Its threads cost more than parsing a row does.
    parts = []
    for index, rows in everyone.with_options(options).as_numpy_iterator():
        if hasattr(rows, "_asdict"):
            rows = rows._asdict()
        elif isinstance(rows, tuple) and len(rows) == 2:
            rows = dict(zip("xy", rows))
        parts.append(part(name, rows if isinstance(rows, Mapping) else {"x": rows}, ids[index]))
    return parts
