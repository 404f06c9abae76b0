"""Upgrades the rows of a metrics.csv that an earlier release wrote."""

import contextlib
from typing import Any


def with_total(row: dict[str, Any]) -> dict[str, Any]:
    """Sums a row's `total_bytes` anew. Earlier releases had no such column, or left set-up out."""
    with contextlib.suppress(KeyError, TypeError, ValueError):  # The bytes are not known.
        sent = row["total_uplink_bytes"], row["total_downlink_bytes"], row.get("setup_bytes") or 0
        return row | {"total_bytes": f"{sum(map(float, sent)):.0f}"}
    return row
