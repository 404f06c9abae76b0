"""The options that choose the data. Most are keywords of `fed_data.load`, which checks them."""

import dataclasses
import functools
from collections.abc import Sequence

from experiments.config.fields import SAFE, Coverage, Need, option
from experiments.config.objects import Data, Path

_OWN_DATA = Need(lambda run: run.data is not None, "--data")
_of_data = functools.partial(option, None, dp=SAFE)


def _unsafe(reason: str) -> Coverage:
    return Coverage((), f"{reason}. Remove it")


_BLOCKS = _unsafe("would choose who trains by the data, where the account assumes equal chances")


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class DataOptions:
    """[Data](data.md)"""

    dataset: str | None = _of_data()
    """digits (the default), fashion_mnist, emnist (its digits), emnist_all, cifar100 or
    shakespeare."""
    data_dir: Path | None = _of_data(free=True)
    """Holds or caches the files of --dataset; unset, ~/.tff."""
    data: Path | Data | None = _of_data(free=True)  # A run checks its data by content.
    """Your own data: a CSV, Excel or Parquet table, a folder with one for each client, a folder of
    pictures, .npz, LEAF JSON, TFF's HDF5 or SQLite, or a play's text."""
    test_data: Path | Data | None = _of_data(_OWN_DATA, free=True)
    """Test data in the format of --data. Unset, it is split off --data."""
    client_column: str | None = _of_data()
    """The column that says whose a row is."""
    label_column: str | None = _of_data()
    """The column to predict, or its place in a file with no header. Unset, the one named label,
    target or y."""
    column_names: Sequence[str] | None = _of_data()
    """The names of the columns, for files that have no header."""
    drop_columns: Sequence[str] | None = _of_data()
    """Columns to leave out."""
    categorical_columns: Sequence[str] | None = _of_data()
    """Columns whose values are categories, even if numbers."""
    missing: Sequence[str] | None = _of_data()
    """More marks of a missing value: VALUE, or COLUMN=VALUE for one column."""
    domains: Sequence[str] | None = _of_data()
    """NAME=LOW:HIGH or NAME=A|B|C for each column, * for the rest and label for the label. Nothing
    is then fitted to the rows, as --dp needs."""
    decimal: str | None = _of_data()
    """The decimal mark of a table, '.' or ',', where it is ambiguous."""
    encoding: str | None = _of_data()
    """The encoding of text files, such as cp1252. Unset, it is detected."""
    skip_rows: int | None = _of_data()
    """Lines to skip at the top of each table, if its header is not found."""
    sheet: str | None = _of_data()
    """The sheet of a workbook. Unset, the only one that has the label."""
    date_order: str | None = _of_data()
    """dmy, mdy or ymd, for dates that could be read in several ways."""
    alike_clients: str | None = _of_data()
    """merge or keep, for client ids such as Bern and bern, or 7 and 7.0."""
    numeric_ids: str | None = _of_data()
    """ids (the default) reads a column such as user_id or zip, and codes such as 01234, as
    categories, and 20240320 as a date. amounts reads them all as numbers. Given ids, an array
    [rows, length] holds tokens."""
    legacy_reading: bool | None = _of_data(dp=_unsafe("lets one cell decide how others are read"))
    """Reads --data as releases did in which one odd cell could decide how its column is read. Their
    run folders set it, to resume."""
    task: str | None = _of_data()
    """classification or regression, where the label could be either; multilabel; or reconstruction,
    for an autoencoder."""
    weight_column: str | None = _of_data(dp=_unsafe("scales by a mean that has no noise"))
    """The column or array of each row's weight in the training loss."""
    window: int | None = _of_data(dp=_unsafe("puts each row in several examples"))
    """Cuts each client's rows, in order, into windows of this many."""
    horizon: int | None = _of_data()
    """How many rows after its last a window predicts the label. Unset, 1."""
    image_size: str | int | None = _of_data()
    """What pictures are resized to, as 64, 48x64 or 48x64x1. Unset, 64, or their own size if they
    share one of up to 128."""
    image_memory: int | None = _of_data(free=True)
    """8-bit images whose floats pass this many MB are read as they are drawn. Unset, 1000."""
    cache_dir: Path | None = _of_data(free=True)
    """Keeps decoded pictures and pretrained weights. Unset, ~/.cache/fedlean."""
    label_threshold: float | None = _of_data()
    """Makes two classes: labels above this, and the rest."""
    outliers: str | None = _of_data()
    """limit clips outliers and scales down rare large values; keep leaves them. Unset, limit,
    unless --nostandardize."""
    split: str | None = _of_data()
    """What is held out: random rows of each client (the default), ordered (its last rows; the
    default for text) or whole clients."""
    group_column: str | None = _of_data()
    """Rows with one value in this column, such as a patient's, stay on one side of the split.
    Copies of a picture or a text do anyway. none lets both repeated ids and copies cross."""
    test_fraction: float | None = _of_data()
    """The share held out for testing. Unset, 0.2."""
    validation_fraction: float | None = _of_data()
    """The share held out for validation. Unset, none."""
    partition: str | None = _of_data()
    """natural, iid, dirichlet or labels. Unset, natural if the data has clients, or dirichlet."""
    num_clients: int | None = _of_data()
    """Simulated clients to split the rows over. Unset, 50, or fewer for small data."""
    dirichlet_alpha: float | None = _of_data()
    """Smaller gives each client fewer labels. Unset, 0.5."""
    labels_per_client: int | None = _of_data()
    """For --partition=labels. Unset, 2."""
    size_skew: float | None = _of_data()
    """The sigma of log-normal client sizes. Unset, 0."""
    num_blocks: int | None = _of_data(dp=_BLOCKS)
    """Splits the labels into this many blocks, which take turns."""
    block_column: str | None = _of_data(dp=_BLOCKS)
    """Makes a block of each value of this column, or of a date's COLUMN.hour, .weekday, .month or
    .season."""
    blocks: str | Sequence[str] | None = _of_data(items=True)
    """Groups the values of --block_column, as in 'day:6-17,night:18-5'."""
    standardize: bool = option(True, dp=SAFE)
    """Scales features and regression targets, by statistics of the training rows."""
