"""The datasets that are known by name."""

import dataclasses
import functools
import gzip
import os
import zlib
from collections.abc import Callable
from pathlib import Path

import numpy as np
import sklearn.datasets

from fed_core.errors import UserError
from fed_core.imports import tff
from fed_data import array_files, arrays, downloads
from fed_data.encoders import Scaler
from fed_data.examples import Examples
from fed_data.options import Options

FASHION_URL = "https://storage.googleapis.com/tensorflow/tf-keras-datasets/"
FASHION_FILES = {
    "train-images-idx3-ubyte.gz": (
        "b0564c3eedabfbf835052cff8503ea422014ce006caf5b757f851416ee8300c7"
    ),
    "train-labels-idx1-ubyte.gz": (
        "0ae29f65d86684f32d1b9c85147786c547b9c6aebcaf235f0400a0cce308b056"
    ),
    "t10k-images-idx3-ubyte.gz": "cc1d090a38ace84dfa1aa66e3ada7c336ef481a96936906477e6dd344da56eaa",
    "t10k-labels-idx1-ubyte.gz": "8d3605d196f4be44669e46906da9733c8131fef761fdbfec72c424d5222f1a05",
}
TFF_URL = "https://storage.googleapis.com/tff-datasets-public/"
_TFF = tff.simulation.datasets
_TFF_DATASETS = {  # The file, TFF's loader of it, and the number of classes.
    "emnist": ("emnist_all.sqlite", _TFF.emnist.load_data, 10),
    "emnist_all": ("emnist_all.sqlite", functools.partial(_TFF.emnist.load_data, False), 62),
    "cifar100": ("cifar100.sqlite", _TFF.cifar100.load_data, 100),
    "shakespeare": ("shakespeare.sqlite", _TFF.shakespeare.load_data, 0),
}
NAMES = ("digits", "fashion_mnist", *_TFF_DATASETS)


def read(name: str, data_dir: str | os.PathLike | None, options: Options) -> Examples:
    """Reads a dataset from `data_dir`, by default TFF's cache, and downloads what is missing."""
    if name not in NAMES:
        raise UserError(
            f"--dataset must be one of {', '.join(NAMES)}, not {name!r}; --data takes your own."
        )
    unused = ["client_column", "column_names", "drop_columns", "categorical_columns", "missing"]
    unused += ["decimal", "encoding", "skip_rows", "label_column"]
    unused += [] if name == "cifar100" else ["block_column"]  # It has `coarse_label`.
    options.refuse(*unused, because=f"with --dataset={name}")
    folder = Path(data_dir or "~/.tff").expanduser()
    if name == "digits":
        if data_dir:
            raise UserError("--data_dir has no effect on digits; remove it, or give --dataset.")
        x, y = sklearn.datasets.load_digits(return_X_y=True)
        found, classes = Examples(name, "images", x, y, encoder=Scaler((64,), (8, 8, 1))), 10
    elif name == "fashion_mnist":
        found, classes = arrays.examples(name, _fashion_mnist(folder), options), 10
    else:
        file, loader, classes = _TFF_DATASETS[name]
        # TFF's own download leaves half a file when it is interrupted, and trusts it afterwards.
        path = downloads.fetch(f"{TFF_URL}{file}.lzma", folder / file)
        found = arrays.examples(name, _from_tff(loader, path), options)
    names = tuple(map(str, range(classes)))
    return dataclasses.replace(found, class_names=names) if classes else found


def _from_tff(loader: Callable, path: Path) -> list[arrays.Part]:
    try:
        train, test = loader(cache_dir=str(path.parent))
        parts = array_files.client_data(f"{path}, training split", train)
        return parts + arrays.as_test(array_files.client_data(f"{path}, test split", test))
    except Exception as error:  # The loader's own error type is private.
        raise _damaged(path, error) from error


def _fashion_mnist(folder: Path) -> list[arrays.Part]:
    contents = []
    for name, sha256 in FASHION_FILES.items():
        unpacked = (folder / name).with_suffix("")
        path = unpacked if unpacked.is_file() else folder / name
        contents.append(_idx(downloads.fetch(FASHION_URL + name, path, sha256)))
    train, test = (arrays.part(str(folder), dict(zip("xy", contents[i:]))) for i in (0, 2))
    return [train, *arrays.as_test([test])]


def _idx(path: Path) -> np.ndarray:
    """Reads an IDX file of bytes: a magic number that ends in the rank, the shape, the values."""
    try:
        content = gzip.decompress(path.read_bytes()) if path.suffix else path.read_bytes()
        shape = np.frombuffer(content, ">u4", count=content[3], offset=4)
        return np.frombuffer(content, np.uint8, offset=4 + shape.nbytes).reshape(shape)
    except (OSError, EOFError, zlib.error, IndexError, ValueError) as error:
        raise _damaged(path, error) from error


def _damaged(path: Path, error: Exception) -> UserError:
    cause = str(error).partition("\n")[0]
    return UserError(f"{path} is damaged ({cause}); delete it to download it again.")
