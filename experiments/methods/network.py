"""Turns the flags of the clock and of dropout into a `Network`."""

import hashlib
import json
from pathlib import Path

from experiments.config.settings import Plan
from experiments.methods import client_speeds
from experiments.methods.client_speeds import SPEEDS
from fed_core.errors import UserError
from fed_data import FederatedData
from fed_data.phrases import listing
from simple_fedavg import Buffer, Network, Speeds

_NUMBERS = (*SPEEDS, "speed_skew", "deadline", "client_dropout")


def build(plan: Plan, data: FederatedData) -> Network:
    """Returns the run's network, which without any of these flags does nothing."""
    numbers = {name: getattr(plan, name) for name in _NUMBERS}
    own = None if plan.client_speeds is None else _own_speeds(plan, data)
    return Network(**numbers, client_speeds=own, seed=plan.random_seed)


def buffer(plan: Plan) -> Buffer | None:
    """Returns the trainer's `buffer`; None for synchronous rounds."""
    return Buffer(plan.buffer_size, plan.staleness_exponent) if plan.buffer_size else None


def digests(network: Network) -> dict[str, str]:
    """Returns the checksum of the clients' own speeds, if they have any, for run.json."""
    if not network.client_speeds:
        return {}
    content = json.dumps(network.client_speeds, sort_keys=True).encode()
    return {"file of --client_speeds": hashlib.sha256(content).hexdigest()}


def _own_speeds(plan: Plan, data: FederatedData) -> dict[str, Speeds]:
    source = plan.client_speeds
    path = Path(source).expanduser() if isinstance(source, str) else "the DataFrame"
    table = client_speeds.read(
        path if isinstance(path, Path) else source, data.clients, data.client_test
    )
    for name in SPEEDS:
        given = getattr(plan, name)
        empty = [id_ for id_ in data.clients if table[id_].get(name, given) is None]
        if empty and not given and name in table[empty[0]]:
            raise UserError(
                f"--client_speeds: {path} has no {name} for {listing(map(repr, empty))}. Fill "
                f"those cells, or give --{name} for them."
            )
        if given and all(table[id_].get(name) for id_ in data.clients):
            raise UserError(f"{path} has every client's {name}: remove --{name}, or that column.")
    return {id_: Speeds(**table[id_]) for id_ in data.clients}
