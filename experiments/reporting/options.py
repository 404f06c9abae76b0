"""What a report is asked: which target, at which cost, and against which variant."""

from typing import NamedTuple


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


class Options(NamedTuple):
    """The flags that `fedlean-report` and `fedlean-compare` share.

    Attributes:
        target: The test score to reach; None for one just short of the best variant's.
        cost: The key of `COSTS` that variants are ranked by.
        against: The variant that the others are compared with; None for the first.
    """

    target: float | None = None
    cost: str = "total"
    against: str | None = None
