"""The datasets that are known by name."""

import gzip
import os
import zlib
from pathlib import Path

import numpy as np
import sklearn.datasets

from fed_core.errors import UserError
from fed_data import downloads
from fed_data.encoders import Scaler
from fed_data.examples import Examples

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
_DIGITS = tuple("0123456789")


def read(name: str, data_dir: str | os.PathLike | None) -> Examples:
    """Reads a dataset from `data_dir`, by default the user's cache, and downloads what is missing."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "fedlean", name)
    return READERS[name](Path(data_dir or cache).expanduser())


def _digits(_: Path) -> Examples:
    x, y = sklearn.datasets.load_digits(return_X_y=True)
    encoder = Scaler((64,), (8, 8, 1), scale=(16.0,))
    return Examples("digits", "images", x, y, encoder=encoder, class_names=_DIGITS)


def _fashion_mnist(folder: Path) -> Examples:
    arrays = []
    for name, sha256 in FASHION_FILES.items():
        unpacked = (folder / name).with_suffix("")
        path = unpacked if unpacked.is_file() else folder / name
        arrays.append(_idx(downloads.fetch(FASHION_URL + name, path, sha256)))
    x, y, test_x, test_y = arrays
    if (x.shape, test_x.shape) != ((*y.shape, 28, 28), (*test_y.shape, 28, 28)):
        raise UserError(f"The images and labels in {folder} do not match; delete the four files.")
    return Examples(
        "fashion_mnist",
        "images",
        np.concatenate([x, test_x]),
        np.concatenate([y, test_y]),
        is_test=np.repeat([False, True], [len(y), len(test_y)]),
        encoder=Scaler((28, 28), (28, 28, 1), scale=(255.0,)),
        class_names=_DIGITS,
    )


def _idx(path: Path) -> np.ndarray:
    """Reads an IDX file of bytes: a magic number that ends in the rank, the shape, the values."""
    try:
        content = gzip.decompress(path.read_bytes()) if path.suffix else path.read_bytes()
        shape = np.frombuffer(content, ">u4", count=content[3], offset=4)
        return np.frombuffer(content, np.uint8, offset=4 + shape.nbytes).reshape(shape)
    except (OSError, EOFError, zlib.error, IndexError, ValueError) as error:
        raise UserError(f"{path} is damaged ({error}); delete it to download it again.") from error


READERS = {"digits": _digits, "fashion_mnist": _fashion_mnist}
