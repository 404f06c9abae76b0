"""How a source is to be read, split and dealt to clients.

Messages and the summary name a keyword in backticks, as Python takes it: `label_column`, or
`task='regression'`. A program that has other names for them can then translate.
"""

import dataclasses
import math
import numbers
import re

from fed_core.errors import UserError
from fed_data.base_inputs import Pictures, Subwords

_LISTS = ("column_names", "drop_columns", "categorical_columns", "missing", "domains")
_CHOICES = {
    "task": ("classification", "regression", "multilabel", "reconstruction"),
    "split": ("random", "ordered", "clients"),
    "partition": ("natural", "iid", "dirichlet", "labels"),
    "decimal": (".", ","),
    "outliers": ("limit", "keep"),
    "date_order": ("dmy", "mdy", "ymd"),
    "alike_clients": ("merge", "keep"),
    "numeric_ids": ("ids", "amounts"),
}
_COUNT = (lambda v: isinstance(v, numbers.Integral) and int(v) >= 1, "a whole number from 1")
_WHOLE = (lambda v: isinstance(v, numbers.Integral) and int(v) >= 0, "a whole number from 0")
_IMAGE_SIZE, _MAX_SIDE = re.compile(r"(\d+)(?:x(\d+)(?:x([13]))?)?"), 2048
_RANGES = {
    "label_threshold": (math.isfinite, "a finite number"),
    "test_fraction": (lambda v: 0 < v < 1, "above 0 and below 1"),
    "validation_fraction": (lambda v: 0 <= v < 1, "at least 0 and below 1"),
    "dirichlet_alpha": (lambda v: 0 < v < math.inf, "above 0"),
    "size_skew": (lambda v: 0 <= v <= 10, "from 0 to 10"),
    "skip_rows": _WHOLE,
    "window": _COUNT,
    "horizon": _WHOLE,
    "image_memory": _WHOLE,
    "num_clients": _COUNT,
    "labels_per_client": _COUNT,
    "num_blocks": _COUNT,
}


@dataclasses.dataclass(frozen=True)
class Options:
    """The keywords of `fed_data.load`. None or an empty tuple leaves the choice to the data.

    Each has the name and the meaning of a flag of `fedlean-train`. See docs/data.md.
    """

    client_column: str | None = None
    label_column: str | None = None
    column_names: tuple[str, ...] = ()
    drop_columns: tuple[str, ...] = ()
    categorical_columns: tuple[str, ...] = ()
    missing: tuple[str, ...] = ()
    domains: tuple[str, ...] = ()
    decimal: str | None = None
    encoding: str | None = None
    skip_rows: int | None = None
    task: str | None = None
    label_threshold: float | None = None
    standardize: bool = True
    outliers: str | None = None
    split: str | None = None
    test_fraction: float | None = None
    validation_fraction: float | None = None
    partition: str | None = None
    num_clients: int | None = None
    dirichlet_alpha: float | None = None
    labels_per_client: int | None = None
    size_skew: float | None = None
    num_blocks: int | None = None
    block_column: str | None = None
    blocks: str | None = None
    sheet: str | None = None
    date_order: str | None = None
    alike_clients: str | None = None
    numeric_ids: str | None = None
    weight_column: str | None = None
    window: int | None = None
    horizon: int | None = None
    image_size: str | int | None = None
    image_memory: int | None = None
    cache_dir: str | None = None
    legacy_reading: bool | None = None
    group_column: str | None = None
    base: Subwords | Pictures | None = None  # What a pretrained model takes. It has no flag.

    def __post_init__(self) -> None:
        for name in _LISTS:
            value = getattr(self, name) or ()
            items = value.split(",") if isinstance(value, str) else value
            object.__setattr__(self, name, tuple(str(item).strip() for item in items))
        for name, choices in _CHOICES.items():
            if (value := getattr(self, name)) not in (None, *choices):
                raise UserError(f"`{name}` must be one of {choices}, not {value!r}.")
        for name, (holds, rule) in _RANGES.items():
            value = getattr(self, name)
            if value is not None and not (isinstance(value, numbers.Real) and holds(value)):
                raise UserError(f"`{name}` must be {rule}, not {value!r}.")
        if self.label_threshold is not None and self.task == "regression":
            raise UserError("`label_threshold` makes classes; remove it or `task='regression'`.")
        if not self.block_column:
            self.refuse("blocks", because="without `block_column`")
        if self.image_size is not None and not min(self.image_shape, default=0) > 0:
            raise UserError(
                f"`image_size` must be as 64, 48x64 (height first) or 48x64x1 (1 or 3 channels), "
                f"with sides up to {_MAX_SIDE:,}, not {self.image_size!r}."
            )
        if not self.window:
            self.refuse("horizon", because="without `window`")
        elif self.split == "random":
            raise UserError("Windows overlap, so `split='random'` would train on test values.")
        elif self.grouped_by:
            raise UserError("A series is split by time, so `window` takes no `group_column`.")
        elif self.domains:
            raise UserError("`window` does not go with `domains`; remove one.")

    @property
    def image_shape(self) -> tuple[int, ...]:
        """The height and width that `image_size` has, and the channels if it has those."""
        if not (match := _IMAGE_SIZE.fullmatch(str(self.image_size).lower())):
            return ()
        shape = tuple(map(int, filter(None, (match[1], match[2] or match[1], match[3]))))
        return shape if max(shape) <= _MAX_SIDE else ()

    @property
    def grouped_by(self) -> str | None:
        """The column that `group_column` names, if it names one."""
        return None if self.group_column == "none" else self.group_column

    @property
    def reads_by_domains(self) -> bool:
        """Whether the options and the header alone decide how a cell is read, as privacy needs."""
        return bool(self.domains) and not self.legacy_reading

    @property
    def limits_outliers(self) -> bool:
        """Whether outliers are replaced. By default they are, if the data is standardized."""
        return self.outliers == "limit" if self.outliers else self.standardize

    def refuse_table_options(self, because: str) -> None:
        """Raises if an option that applies only to a table's columns is set."""
        self.refuse("date_order", because=because)
        for name, value in (("alike_clients", "merge"), ("numeric_ids", "ids")):
            if getattr(self, name) == value:
                self.refuse(name, because=because)

    def refuse(self, *names: str, because: str) -> None:
        """Raises if one of these options is set, as it would be ignored."""
        for name in names:
            if getattr(self, name) not in (None, ()):
                raise UserError(f"`{name}` has no effect {because}; remove it.")
