"""DP-SGD's Poisson sampling rate and steps, shared by the batches and the privacy accountant."""

from typing import NamedTuple

from fed_core.checks import check_whole


class Sampling(NamedTuple):
    """In each of `steps` steps, each unit is drawn on its own with probability `rate`."""

    rate: float
    steps: int


def of_rows(size: int, batch_size: int, epochs: int = 1, steps: int | None = None) -> Sampling:
    """Returns one round's sampling of `size` rows. By default it has as many steps as `epochs`."""
    batch_size, epochs = check_whole("batch_size", batch_size, 1), check_whole("epochs", epochs, 1)
    steps = epochs * -(-size // batch_size) if steps is None else check_whole("steps", steps, 1)
    return Sampling(batch_size / max(size, batch_size), steps)
