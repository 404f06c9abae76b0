"""Decoded pictures in one file on disk, which is made once and read a few rows at a time.

The file is a line of JSON, padded to 4,096 bytes; every picture's pixels; each one's 64-bit XXH3
hash; and each one's brightest value. The JSON has the `format`, a checksum of the `files`' names,
sizes and times, the levels that were `asked` for, the pixels' `shape` and `levels`, and the
reader's `notes`. A file of another format, or for other files, is made again.
"""

import json
import math
import os
import shutil
import tempfile
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from fed_core import files
from fed_core.errors import UserError
from fed_data.images import decoding

FORMAT = 1
_HEADER_BYTES, _HASH_BYTES = 4096, 8
_QUICK_BYTES, _QUICK_FILES = 10**7, 1000  # So few files are decoded anew each time.


class CachedImages:
    """A cache file as an array `[n, height, width, channels]`, read when it is indexed.

    Attributes:
        levels: What the pictures were decoded to, and so whether they are uint8 or uint16.
        hashes: Each picture's hash, which is checked whenever the picture is read.
        peaks: Each picture's brightest value.
        notes: Sentences on how the files were decoded.
    """

    def __init__(self, path: Path) -> None:
        # The file stays open, so that another run may replace or remove it.
        self._path, self._file = path, os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._file)
        header = json.loads(os.pread(self._file, _HEADER_BYTES, 0))
        self.shape, self.notes = tuple(header["shape"]), list(header["notes"])
        self.levels: decoding.Levels = header["levels"]
        self.dtype = _dtype(header)
        self._row_bytes, count = math.prod(self.shape[1:]) * self.dtype.itemsize, self.shape[0]
        start = _HEADER_BYTES + count * self._row_bytes
        index = os.pread(self._file, _file_bytes(header) - start, start)
        self.hashes = np.frombuffer(index, "<u8", count)
        self.peaks = np.frombuffer(index, self.dtype, count, self.hashes.nbytes)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: np.ndarray) -> np.ndarray:
        # A memory map would count every page that was ever touched towards the process.
        result = np.empty((len(rows), *self.shape[1:]), self.dtype)
        for picture, row in zip(result, rows.tolist()):
            os.preadv(self._file, [picture], _HEADER_BYTES + row * self._row_bytes)
            if xxhash.xxh3_64_intdigest(picture) != self.hashes[row]:
                raise UserError(f"The cache {self._path} is damaged. Remove it, and run again.")
        return result

    def take(self, rows: np.ndarray, axis: int = 0) -> np.ndarray:
        """Returns these rows, as an array's method of this name does."""
        return self[rows]


def of_files(
    paths: Sequence[str],
    asked: decoding.Shape,
    source: Any,
    folder: str | None,
    levels: decoding.Levels | None = None,
) -> CachedImages:
    """Returns these pictures from the cache in `folder`, and first decodes them if needed.

    Args:
        paths: The files, in order.
        asked: As for `decoding.common_shape`.
        source: Names the data. The folder keeps one cache for each source and size.
        folder: Holds the caches. By default it is the user's, and small data needs none.
        levels: What to decode to. By default that follows the files.
    """
    listed, size = xxhash.xxh3_128(), 0
    for path in paths:
        status = os.stat(path)
        stamp = os.path.abspath(path), status.st_size, status.st_mtime_ns, status.st_ctime_ns
        listed.update(ascii(stamp).encode())
        size += status.st_size
    header = {"format": FORMAT, "files": listed.hexdigest(), "asked": levels}
    if folder is None and size < _QUICK_BYTES and len(paths) < _QUICK_FILES:
        with tempfile.TemporaryDirectory() as scratch:
            return _cached(Path(scratch, "images"), header, paths, asked)
    name = f"{xxhash.xxh3_64_hexdigest(ascii((source, asked)).encode())}.images"
    file = files.cache_folder(folder) / name
    cached = _cached(file, header, paths, asked)
    cached.notes.append(f"The pictures are cached in {file}.")
    return cached


def _cached(file: Path, header: dict, paths: Sequence[str], asked: decoding.Shape) -> CachedImages:
    try:
        if not _is_current(file, header):
            file.parent.mkdir(0o700, parents=True, exist_ok=True)
            with files.in_turn(file.with_suffix(".lock")):
                if not _is_current(file, header):
                    _write(file, header, paths, asked)
        return CachedImages(file)
    except OSError as error:
        raise UserError(
            f"Cannot write the pictures' cache in {file.parent} ({error.strerror}). Name another "
            "folder in `cache_dir`."
        ) from error


def _is_current(file: Path, wanted: dict) -> bool:
    try:
        with file.open("rb") as opened:
            header = json.loads(opened.read(_HEADER_BYTES))
        same = all(header[name] == value for name, value in wanted.items())
        return same and file.stat().st_size == _file_bytes(header)
    except (OSError, ValueError, LookupError, TypeError):
        return False


def _dtype(header: dict) -> np.dtype:
    return np.dtype(np.uint16 if header["levels"] == "16-bit" else np.uint8)


def _file_bytes(header: dict) -> int:
    count, values = header["shape"][0], math.prod(header["shape"])
    return _HEADER_BYTES + (values + count) * _dtype(header).itemsize + count * _HASH_BYTES


def _write(file: Path, header: dict, paths: Sequence[str], asked: decoding.Shape) -> None:
    shape, notes = decoding.common_shape(paths, asked)
    levels = header["asked"] or decoding.common_levels(paths)
    header = header | {"shape": [len(paths), *shape], "levels": levels, "notes": notes}
    file.unlink(missing_ok=True)  # It is out of date, and its room may be needed.
    hashes: list[int] = []
    peaks = []
    with files.replacing(file) as partial, partial.open("wb") as output:
        partial.chmod(0o600)  # Others may have no right to the pictures.
        needed, free = _file_bytes(header), shutil.disk_usage(file.parent).free
        if needed > free:
            raise UserError(
                f"The pictures' cache needs {needed / 1e9:,.1f} GB, and {file.parent} has "
                f"{free / 1e9:,.1f} GB free. Give another `cache_dir`, or a smaller `image_size`."
            )
        output.write(json.dumps(header).encode().ljust(_HEADER_BYTES - 1) + b"\n")
        for chunk in decoding.decoded(paths, shape, levels):
            output.write(chunk.data)
            hashes += map(xxhash.xxh3_64_intdigest, chunk)
            peaks.append(chunk.max((1, 2, 3)))
        output.write(np.array(hashes, "<u8").tobytes() + np.concatenate(peaks).tobytes())
