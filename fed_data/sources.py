"""Chooses the reader of a source."""

from typing import Any

from fed_data import datasets
from fed_data.data import FederatedData
from fed_data.federate import federate
from fed_data.options import Options


def load_dataset(
    name: str, *, data_dir: Any = None, seed: int = 0, **options: Any
) -> FederatedData:
    """Returns a dataset that is known by name."""
    return federate(datasets.read(name, data_dir), Options(**options), seed)
