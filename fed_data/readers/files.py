"""Finds the data files at a path, and reads them by their format."""

import dataclasses
import sqlite3
import zipfile
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
from google.protobuf.message import DecodeError

from fed_core.errors import UserError
from fed_core.imports import tf
from fed_data import unpacking
from fed_data.options import Options
from fed_data.phrases import listing
from fed_data.raw_examples import Examples
from fed_data.readers import array_files, arrays, leaf, pictures, texts
from fed_data.tables import csv_files, parquet_files, table_examples, workbooks
from fed_data.tables.sheets import Sheet, TrainingTable


class _Format(NamedTuple):
    name: str
    suffixes: tuple[str, ...]
    read: Callable[[Path], list[arrays.Part]] | None = None
    read_table: Callable[[Path, Options, TrainingTable | None], Sheet] | None = None


_TABLE = _Format("a table", (".csv", ".tsv", ".tab", ".data", ".dat"), None, csv_files.read)
_PACKED = tuple(a + b for a in (*_TABLE.suffixes, ".txt") for b in unpacking.OPENERS)
_WORKBOOK = _Format("a table", workbooks.SUFFIXES, None, workbooks.read)
_SPLIT_SUFFIXES = (".train", ".test")  # As in the UCI repository, where adult.test has adult.data.
_TEXT = _Format("text", (".txt", ""))
_FORMATS = (  # A folder is read as the first of these that it has files of.
    _TABLE,
    _Format("an .npz of plain arrays", (".npz",), array_files.npz),
    _Format("TFF's HDF5", (".h5", ".hdf5"), array_files.hdf5),
    _Format("TFF's SQLite", (".sqlite", ".sqlite3", ".db"), array_files.sqlite),
    _TABLE._replace(suffixes=_PACKED + _SPLIT_SUFFIXES),
    _Format("a table", parquet_files.SUFFIXES, None, parquet_files.read),
    _Format("LEAF's JSON", (".json",), leaf.read),
    _WORKBOOK,
    _TEXT,
    _Format("an .npy of a plain array", (".npy",), array_files.npy),
)
_DAMAGE = (
    OSError,
    EOFError,
    ValueError,
    LookupError,
    TypeError,
    AttributeError,
    RecursionError,
    zlib.error,
    zipfile.BadZipFile,
    sqlite3.Error,
    DecodeError,
    tf.errors.OpError,
)


class _Files(NamedTuple):
    format: _Format
    clients: dict[Path, str | None]  # In a folder, each file's name is its client's.
    strays: list[str]


def read(path: Path, test: Path | None, options: Options) -> Examples:
    """Reads a file or a folder, and perhaps another as the test set."""
    read_files = lambda: _read_files(path, test, options)
    return (
        pictures.or_other_data(path, test, options, read_files) if path.is_dir() else read_files()
    )


def _read_files(path: Path, test: Path | None, options: Options) -> Examples:
    source, beside = str(path), []
    if test is None and path.is_dir():
        folder, (path, test) = path, _own_split(path)
        if path != folder:  # Such as val/ beside train/ and test/.
            beside = sorted(e.name for e in folder.glob("[!.]*") if e not in (path, test))
    train, held = _list(path, test), _list(test, path) if test else None
    is_table = bool(train.format.read_table or options.label_column or options.column_names)
    if train.format == _TEXT and not is_table:
        is_table = texts.has_label_column(next(iter(train.clients)), options.encoding)
    names = {"a table", "text"} if is_table and not train.format.read else {train.format.name}
    if test and held and (held.format.name not in names or test.samefile(path)):
        raise UserError(f"{test} must be {train.format.name} like {path}, with other rows.")
    tested = held.clients if held else {}
    notes = []
    if strays := beside + train.strays + (held.strays if held else []):
        notes.append(f"Not read: {listing(strays)}.")

    if train.format.read:
        parts = [part for file in train.clients.items() for part in _parts(train.format, *file)]
        extra = [part for file in tested.items() for part in _parts(train.format, *file)]
        if test and any(part.is_test for part in parts):
            raise UserError(f"{path} has a test set of its own; remove `test`.")
        found = arrays.examples(source, parts + arrays.as_test(extra), options)
    elif is_table:
        if _WORKBOOK not in (train.format, held and held.format):
            options.refuse("sheet", because=f"on {path}, which is no workbook")
        tables = _sheets(train, options), _sheets(held, options) if held else []
        found = table_examples.examples(source, *tables, options)
    else:
        parts = []
        for file in (*train.clients, *tested):
            speakers, speeches, remarks = texts.speeches(file, options.encoding)
            part = arrays.part(
                str(file), {"client": speakers, "speech": np.array(speeches, object)}
            )
            parts.append(part._replace(is_test=file in tested))
            notes += remarks
        found = arrays.examples(source, parts, dataclasses.replace(options, encoding=None))
    return dataclasses.replace(found, notes=(*found.notes, *notes))


def read_all(path: Path, options: Options, trained_on: TrainingTable) -> tuple[list, list[str]]:
    """Returns a path's sheets or arrays with no split, and the files that were not read."""
    found = _list(path, None)
    if found.format != _WORKBOOK:
        options.refuse("sheet", because=f"on {path}, which is no workbook")
    if not found.format.read:
        return _sheets(found, options, trained_on), found.strays
    parts = [part for file in found.clients.items() for part in _parts(found.format, *file)]
    return parts, found.strays


def _sheets(
    files: _Files, options: Options, trained_on: TrainingTable | None = None
) -> list[Sheet]:
    read_one = files.format.read_table or csv_files.read
    if read_one != csv_files.read:
        options.refuse("encoding", because=f"on {next(iter(files.clients))}, which is not text")
    owned = files.clients.items()
    return [read_one(file, options, trained_on)._replace(client=client) for file, client in owned]


def _parts(kind: _Format, path: Path, client: str | None) -> list[arrays.Part]:
    assert kind.read
    try:
        parts = kind.read(path)
    except UserError:
        raise
    except _DAMAGE as error:
        cause = f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"
        raise UserError(f"{path} is not {kind.name} ({cause}).") from error
    if not parts:
        raise UserError(f"{path} has no clients.")
    named = lambda part: arrays.part(part.name, part.fields, client)._replace(is_test=part.is_test)
    return [named(part) if part.owners is None else part for part in parts]


def _own_split(folder: Path) -> tuple[Path, Path | None]:
    """Finds `train/` and `test/`, or a pair of files as `train.csv`, `a_test.h5` or `a.test`."""
    if (folder / "train").is_dir():
        return folder / "train", folder / "test" if (folder / "test").is_dir() else None
    for test in sorted(folder.glob("[!.]*.test")):
        pair = [file for file in map(test.with_suffix, (".data", ".train")) if file.is_file()]
        if pair and list(_list(folder, test).clients) == pair:
            return pair[0], test
        if pair:
            raise UserError(
                f"{folder} has {pair[0].name} and {test.name} among other files. Name them in "
                "`source` and `test`, or sort the files into train/ and test/."
            )
    listed = _list(folder, None).clients
    files = {_stem(file).lower().rpartition("_")[2]: file for file in listed}
    if sorted(files) == ["test", "train"] and len(listed) == 2:
        return files["train"], files["test"]
    if "test" in files and "train" in files:
        raise UserError(
            f"{folder} has {files['train'].name} and {files['test'].name} among other files. Name "
            "them in `source` and `test`, or sort the files into train/ and test/."
        )
    return folder, None


def _list(path: Path, other: Path | None) -> _Files:
    """Returns the files to read. It leaves out `other`, so a test file is never trained on."""
    if not path.exists():
        raise UserError(f"There is no file or folder {path}.")
    entries = [path]
    if path.is_dir():
        entries = sorted(
            entry for entry in path.iterdir() if not entry.name.startswith((".", "~$"))
        )
        entries = [entry for entry in entries if not (other and entry.resolve() == other.resolve())]
    for kind in _FORMATS:
        files = [e for e in entries if _suffix(e) in kind.suffixes and not e.is_dir()]
        if not files:
            continue
        clients = {file: _stem(file) if path.is_dir() else None for file in files}
        owned: dict[str | None, Path] = {}
        for file, client in clients.items():
            if owned.setdefault(client, file) != file:
                raise UserError(f"{file} and {owned[client]} name the same client; remove one.")
        return _Files(kind, clients, [entry.name for entry in entries if entry not in clients])
    if folders := [entry.name for entry in entries if entry.is_dir()]:
        raise UserError(
            f"{path} has its files in folders ({listing(folders)}), which are not read. Put each "
            f"client's file directly in it, under the client's name, as in {folders[0]}.csv."
        )
    known = (s for kind in _FORMATS for s in kind.suffixes if s and s not in _PACKED)
    raise UserError(
        f"{path} has no data of a known format ({listing(known, 30)}). Unpack it, or save as CSV."
    )


def _stem(file: Path) -> str:
    return unpacking.inner_name(file).stem


def _suffix(file: Path) -> str:
    return file.name.removeprefix(_stem(file)).lower()
