"""Memory checks and evaluation in pieces, for images that are read lazily."""

import math
import os
from typing import Any

from experiments.config.settings import Plan
from fed_core.errors import UserError
from fed_data import FederatedData, lazy_images
from fed_data.federated_data import Rows

_COPIES = 3  # The cohort that trains, the runtime's packed copy of it, and the next one.


def check(plan: Plan, data: FederatedData) -> None:
    """Refuses a run whose rounds would not fit in the machine's memory."""
    if not data.is_lazy:
        return
    if data.reconstructs and plan.attack == "label_flip":
        raise UserError("--attack=label_flip would hold the images in memory. Use another attack.")
    sizes = [x.nbytes for x, _ in data.clients.values()]
    cohort = len(sizes) if plan.baseline else plan.train_clients_per_round
    needed = _COPIES * max(max(sizes), sum(sizes) * cohort / len(sizes)) * (1 + data.reconstructs)
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if needed > memory:
        fix = "Lower --train_clients_per_round or --image_size, or deal to more --num_clients"
        if plan.baseline:
            fix = f"--baseline={plan.baseline} holds them all; remove it, or lower --image_size"
        raise UserError(
            f"A round's images need about {needed / 1e9:,.1f} GB, and this machine has "
            f"{memory / 1e9:,.1f} GB of memory. {fix}."
        )


def pieces(rows: Rows) -> list[Any]:
    """Splits a central test set into small clients, without reading their images."""
    step = lazy_images.piece_rows(rows[0])
    spans = [slice(i * step, (i + 1) * step) for i in range(math.ceil(len(rows[0]) / step))]
    return [tuple(lazy_images.subset(part, span) for part in rows) for span in spans]
