"""Fits encoders to the training rows."""

from typing import Any

import numpy as np

from fed_data.encoders import Encoder, Scaler
from fed_data.examples import Examples


def features(
    examples: Examples, raw: Any, clients: list[slice], standardize: bool
) -> tuple[Encoder, list[str]]:
    """Returns the encoder of `raw`, whose first rows are the `clients`', and notes on it."""
    assert examples.encoder
    return examples.encoder, []


def scaler(raw: np.ndarray, clients: list[slice], standardize: bool) -> Scaler:
    """Returns the scaler of the columns of `raw`."""
    raise NotImplementedError
