"""The flags that choose the data. Defining them imports nothing heavy."""

import ast
import contextlib
import dataclasses
import re
import shlex
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from absl import flags

from fed_core.errors import UserError

if TYPE_CHECKING:
    import fed_data

_TEXT, _LIST = flags.DEFINE_string, flags.DEFINE_list
_WHOLE, _REAL = flags.DEFINE_integer, flags.DEFINE_float

# Each is a keyword of `fed_data.load` or `fed_data.load_dataset`. Unset, it follows the data.
# A third item is the flag's `before`, as in `train_flags._flag`.
_FLAGS: dict[str, tuple[Any, ...]] = {
    "dataset": (
        _TEXT,
        "digits (the default), fashion_mnist, emnist (its digits), emnist_all, cifar100 or "
        "shakespeare.",
    ),
    "data_dir": (_TEXT, "Holds or caches the files of --dataset; unset, ~/.tff."),
    "data": (
        _TEXT,
        "Your own data: a CSV, Excel or Parquet table, a folder with one for each client, a "
        "folder of pictures, .npz, LEAF JSON, TFF's HDF5 or SQLite, or a play's text.",
    ),
    "test_data": (_TEXT, "Test data in the format of --data. Unset, it is split off --data."),
    "client_column": (_TEXT, "The column that says whose a row is."),
    "label_column": (
        _TEXT,
        "The column to predict, or its place in a file with no header. Unset, the one named "
        "label, target or y.",
    ),
    "column_names": (_LIST, "The names of the columns, for files that have no header."),
    "drop_columns": (_LIST, "Columns to leave out."),
    "categorical_columns": (_LIST, "Columns whose values are categories, even if numbers."),
    "missing": (_LIST, "More marks of a missing value: VALUE, or COLUMN=VALUE for one column."),
    "domains": (
        _LIST,
        "NAME=LOW:HIGH or NAME=A|B|C for each column, * for the rest and label for the label. "
        "Nothing is then fitted to the rows, as --dp needs.",
    ),
    "decimal": (_TEXT, "The decimal mark of a table, '.' or ',', where it is ambiguous."),
    "encoding": (_TEXT, "The encoding of text files, such as cp1252. Unset, it is detected."),
    "skip_rows": (_WHOLE, "Lines to skip at the top of each table, if its header is not found."),
    "sheet": (_TEXT, "The sheet of a workbook. Unset, the only one that has the label."),
    "date_order": (_TEXT, "dmy, mdy or ymd, for dates that could be read in several ways."),
    "alike_clients": (
        _TEXT,
        "merge or keep, for client ids such as Bern and bern, or 7 and 7.0.",
        lambda run: "keep" if run["flags"]["data"] else None,
    ),
    "numeric_ids": (
        _TEXT,
        "ids (the default) reads a column such as user_id or zip, and codes such as 01234, as "
        "categories, and 20240320 as a date. amounts reads them all as numbers. Given ids, an "
        "array [rows, length] holds tokens.",
        lambda run: "amounts" if run["flags"]["data"] else None,
    ),
    "legacy_reading": (
        flags.DEFINE_bool,
        "Reads --data as releases did in which one odd cell could decide how its column is read. "
        "Their run folders set it, to resume.",
        lambda run: True if run["flags"]["data"] else None,
    ),
    "task": (
        _TEXT,
        "classification or regression, where the label could be either; multilabel; or "
        "reconstruction, for an autoencoder.",
    ),
    "weight_column": (_TEXT, "The column or array of each row's weight in the training loss."),
    "window": (_WHOLE, "Cuts each client's rows, in order, into windows of this many."),
    "horizon": (_WHOLE, "How many rows after its last a window predicts the label. Unset, 1."),
    "image_size": (
        _TEXT,
        "What pictures are resized to, as 64, 48x64 or 48x64x1. Unset, 64, or their own size if "
        "they share one of up to 128.",
    ),
    "image_memory": (
        _WHOLE,
        "8-bit images whose floats pass this many MB are read as they are drawn. Unset, 1000.",
    ),
    "cache_dir": (_TEXT, "Keeps decoded pictures. Unset, ~/.cache/fedlean."),
    "label_threshold": (_REAL, "Makes two classes: labels above this, and the rest."),
    "outliers": (
        _TEXT,
        "limit clips outliers and scales down rare large values; keep leaves them. Unset, limit, "
        "unless --nostandardize.",
        lambda run: "keep" if run["flags"]["data"] else None,  # The built-in datasets have none.
    ),
    "split": (
        _TEXT,
        "What is held out: random rows of each client (the default), ordered (its last rows; the "
        "default for text) or whole clients.",
    ),
    "group_column": (
        _TEXT,
        "Rows with one value in this column, such as a patient's, stay on one side of the split. "
        "Copies of a picture or a text do anyway. none lets both repeated ids and copies cross.",
        lambda run: "none" if run["flags"]["data"] else None,
    ),
    "test_fraction": (_REAL, "The share held out for testing. Unset, 0.2."),
    "validation_fraction": (_REAL, "The share held out for validation. Unset, none."),
    "partition": (
        _TEXT,
        "natural, iid, dirichlet or labels. Unset, natural if the data has clients, or dirichlet.",
    ),
    "num_clients": (
        _WHOLE,
        "Simulated clients to split the rows over. Unset, 50, or fewer for small data.",
    ),
    "dirichlet_alpha": (_REAL, "Smaller gives each client fewer labels. Unset, 0.5."),
    "labels_per_client": (_WHOLE, "For --partition=labels. Unset, 2."),
    "size_skew": (_REAL, "The sigma of log-normal client sizes. Unset, 0."),
    "num_blocks": (_WHOLE, "Splits the labels into this many blocks, which take turns."),
    "block_column": (
        _TEXT,
        "Makes a block of each value of this column, or of a date's COLUMN.hour, .weekday, "
        ".month or .season.",
    ),
    "blocks": (_TEXT, "Groups the values of --block_column, as in 'day:6-17,night:18-5'."),
}
# Where the Python interface has another name than the flag.
_RENAMED = {
    "load": "--data",
    "source": "--data",
    "test": "--test_data",
    "load_dataset": "--dataset",
    "trained=()": "--nokeep_split",
    "standardize=False": "--nostandardize",
}
_KEYWORD = re.compile(r"`((\w+)(?:=([^`]+))?)`")


class FlagsNeeded(UserError):
    """The data is ambiguous. `flags` has the flags to add to the command so that it loads.

    `other_flags` are those of another reading that is as likely, if there is one.
    """

    def __init__(self, message: str, flags: str = "", other_flags: str = "") -> None:
        super().__init__(message)
        self.flags, self.other_flags = flags, other_flags


@dataclasses.dataclass(frozen=True)
class DataConfig:
    """The data flags' values. Exactly one of `dataset` and `data` is set."""

    dataset: str | None
    data_dir: str | None
    data: str | None
    test_data: str | None
    options: "fed_data.Options"


def values_before() -> dict[str, Any]:
    """Returns each flag's value for a run folder that is older than the flag."""
    return {name: before[0] if before else None for name, (_, _, *before) in _FLAGS.items()}


def define_some(flag_values: flags.FlagValues, names: Iterable[str]) -> None:
    """Adds the data flags of these names."""
    for name in names:
        define_flag, text, *_ = _FLAGS[name]
        define_flag(name, None, text, flag_values=flag_values, module_name=__name__)


def define(flag_values: flags.FlagValues) -> None:
    """Adds the data flags."""
    define_some(flag_values, _FLAGS)
    text = "Scales features and regression targets, by statistics of the training rows."
    flags.DEFINE_bool("standardize", True, text, flag_values=flag_values, module_name=__name__)


def with_flag_names(text: str) -> str:
    """Rewrites a `fed_data` message's keywords as flags, such as --task=regression."""

    def flag(match: re.Match) -> str:
        whole, name, literal = match.groups()
        if whole in _RENAMED or name not in _FLAGS:
            return _RENAMED.get(whole, match[0])
        if literal is None:
            return f"--{name}"
        try:
            value = ast.literal_eval(literal)
        except (SyntaxError, ValueError):  # It is the user's own text.
            return match[0]
        if isinstance(value, list):
            value = flags.CsvListSerializer(",").serialize(value)
        return f"--{name}={shlex.quote(str(value))}"

    return _KEYWORD.sub(flag, text)


@contextlib.contextmanager
def flag_names() -> Iterator[None]:
    """Rewrites the keywords in any `fed_data` error of the block as flags."""
    try:
        yield
    except UserError as error:
        from fed_data import ambiguity

        message = with_flag_names(str(error))
        if isinstance(error, ambiguity.AmbiguityError) and error.fix:
            fixes = error.fix, error.otherwise and error.fix | error.otherwise
            raise FlagsNeeded(
                message, *(with_flag_names(ambiguity.keywords(fix)) for fix in fixes)
            ) from None
        raise UserError(message) from error.__cause__


def config(flag_values: flags.FlagValues) -> DataConfig:
    """Returns the parsed flags, refusing those that contradict each other. Imports TensorFlow."""
    values = {name: flag_values[name].value for name in (*_FLAGS, "standardize")}
    # An empty value is likely an unset shell variable, unless it makes way for the other source.
    replaced_by = {"data": "dataset", "dataset": "data", "data_dir": "data"}
    for name, value in values.items():
        if value == "" and not values.get(replaced_by.get(name, name)):
            raise UserError(f"--{name} is empty; give it a value, or remove the flag.")
    values = {name: None if value == "" else value for name, value in values.items()}
    dataset, data_dir, data, test_data = (
        values.pop(name) for name in ("dataset", "data_dir", "data", "test_data")
    )
    if data and (dataset or data_dir):
        raise UserError("--data names your own files; remove it, or --dataset and --data_dir.")
    if test_data and not data:
        raise UserError("--test_data needs --data.")
    import fed_data

    dataset = None if data else dataset or "digits"
    with flag_names():
        return DataConfig(dataset, data_dir, data, test_data, fed_data.Options(**values))


@flag_names()
def load(config: DataConfig, seed: int, trained: Sequence[Any] = ()) -> "fed_data.FederatedData":
    """Reads the data. The seed decides the split and the partition; see `fed_data.load`."""
    import fed_data

    options = dataclasses.asdict(config.options) | {"trained": trained}
    if config.dataset:
        data = fed_data.load_dataset(config.dataset, data_dir=config.data_dir, seed=seed, **options)
    else:
        data = fed_data.load(config.data, test=config.test_data, seed=seed, **options)
    return dataclasses.replace(data, description=with_flag_names(data.description))
