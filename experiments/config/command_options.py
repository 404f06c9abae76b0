"""The options of a comparison, a report and a prediction, beside those of their runs."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from experiments.config.fields import POSITIVE, Range, between, option
from experiments.config.method_options import CLOCK
from experiments.config.objects import Path
from fed_core.errors import UserError
from fed_core.metrics import METRICS

_POINTS = between(0, 99)
_MINUTES = Range(lambda value: 0 < value <= 10**5, "above 0, and at most 100,000")


class Cost(NamedTuple):
    """Something that a run spends, which `--cost` can name.

    Attributes:
        key: Its name in summary.json and in a report's tables.
        column: The column of metrics.csv that has its sum so far.
        title: Its name in a sentence.
        axis: The label of a figure's axis.
    """

    key: str
    column: str
    title: str
    axis: str


COSTS = {
    "total": Cost("total_bytes", "total_bytes", "total bytes", "Total bytes: up, down, set-up"),
    "training": Cost("training_bytes", "training_bytes", "training bytes", "Bytes without set-up"),
    "uplink": Cost("uplink_bytes", "total_uplink_bytes", "uplink bytes", "Uplink bytes"),
    "downlink": Cost("downlink_bytes", "total_downlink_bytes", "downlink bytes", "Downlink bytes"),
    "seconds": Cost(
        "simulated_seconds", "simulated_seconds", "simulated seconds", "Simulated seconds"
    ),
}
# The options of a run's data that `fedlean-predict` takes too, for the format of the new file.
FILE_FORMAT = (
    *("column_names", "missing", "decimal", "encoding"),
    *("skip_rows", "sheet", "date_order"),
)


@dataclasses.dataclass(frozen=True)
class Question:
    """[What a report answers](compare.md#the-cost)"""

    target: float | None = option(None, POSITIVE)
    """The test score, in --metric, to count bytes and rounds to; an accuracy is from 0 to 1. Unset,
    97% of the way from chance to the best variant's score."""
    cost: str = option("total", names=COSTS)
    """What variants are ranked by and drawn against: all bytes; those of training, without the
    set-up that each client is sent once; those of training one way; or simulated seconds. The CSV
    files have them all."""
    against: str | None = option(None)
    """The variant that savings and differences are against. Unset, the first."""
    within: float | None = option(None, _POINTS)
    """Sets the target this many points below the final score of the variant of --against; for an
    error, this many percent above."""

    def __post_init__(self) -> None:
        if self.target is not None and self.within is not None:
            raise UserError("--target and --within both set the target. Give one of them.")

    def check(self, names: Sequence[str], without_clock: Sequence[str]) -> None:
        """Refuses a question that the variants with these names cannot answer."""
        if self.against is not None and self.against not in names:
            raise UserError(f"--against={self.against} names no variant; use one of {_all(names)}.")
        if self.cost == "seconds" and without_clock:
            raise UserError(
                f"--cost=seconds needs simulated seconds, and there is no clock in "
                f"{_all(without_clock)}. Train with one of --{', --'.join(CLOCK)}, or choose "
                f"another --cost."
            )


def _all(names: Sequence[str]) -> str:
    return ", ".join(map(repr, dict.fromkeys(names)))


@dataclasses.dataclass(frozen=True)
class ComparisonOptions:
    """[Variants](compare.md)"""

    variant: Mapping[str, object] | None = option(None)
    """'NAME: FLAGS', added to the base flags. Repeat it for each variant."""
    grid: Mapping[str, object] | None = option(None)
    """FLAG=A,B: each variant tries each value, and keeps the best on validation data. Repeat it for
    more flags; inside a variant it is that variant's own."""
    seeds: Sequence[str] | None = option(None)
    """Every variant runs with each. Unset, 0,1,2."""
    jobs: int | None = option(None, between(1, 4096))
    """How many runs train at a time; it changes no result. Unset, what the cores, memory and GPUs
    allow. With --runtime=ray, the cluster gets whole runs, up to so many."""


@dataclasses.dataclass(frozen=True)
class FrontierOptions:
    """[The search](lean.md#searching-for-the-fewest-bytes)"""

    within: float | None = option(None, _POINTS)
    """How many points the answer may end below the best conventional score; for an error, how many
    percent above. Unset, 1, unless there is a budget."""
    cost: str = option("total", names=("total", "training"))
    """The bytes to save: all, or those of training, without the set-up that each client is sent
    once, such as a pretrained model."""
    minutes: float = option(2.5, _MINUTES)
    """About how long to take. A larger number searches on."""
    seeds: Sequence[str] | None = option(None)
    """The fresh seeds that confirm the answer. Unset, the three after --random_seed."""
    jobs: int | None = option(None, between(1, 4096))
    """How many runs train at a time. Unset, what the cores, memory and GPUs allow. With
    --runtime=ray, the cluster gets whole runs, up to so many."""


@dataclasses.dataclass(frozen=True)
class ReportOptions:
    """The report"""

    output_dir: Path | None = option(None)
    """Where the report goes. Unset, into DIR if that is one run or comparison, or under runs/."""
    metric: str | None = option(None, names=METRICS)
    """The score to judge by. Unset, the one that the runs were started with."""


@dataclasses.dataclass(frozen=True)
class PredictionOptions:
    """[Predicting](models.md#predicting)"""

    data: Path | None = option(None)
    """The rows to predict: a table, a folder of tables, arrays, or pictures."""
    output: Path | None = option(None)
    """The CSV file to write."""
    custom_objects: Sequence[str] | None = option(None)
    """module:name, or file.py:name, of each class or function of your own that Keras needs to load
    the model."""
    progress: bool = option(True)
    """Shows a line for each slow step."""
