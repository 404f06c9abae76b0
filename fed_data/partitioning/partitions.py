"""Partitions rows among simulated clients. Each function returns the client of every row.

Every row is dealt once, and every client gets at least one. `size_skew` is the sigma of a
log-normal factor on each client's share.
"""

import numpy as np

from fed_core.errors import UserError


def iid(
    labels: np.ndarray, num_clients: int, rng: np.random.Generator, size_skew: float = 0.0
) -> np.ndarray:
    """Assigns the rows uniformly at random, whatever their labels."""
    shares = rng.lognormal(0, size_skew, (1, num_clients))
    return _deal(np.zeros(len(labels), int), shares, rng, at_least=1)


def dirichlet(
    labels: np.ndarray,
    num_clients: int,
    rng: np.random.Generator,
    size_skew: float = 0.0,
    alpha: float = 0.5,
) -> np.ndarray:
    """Divides each label's rows among the clients in Dirichlet(alpha) shares."""
    labels = np.unique(labels, return_inverse=True)[1]
    shape = (labels.max() + 1, num_clients)
    # Gamma(alpha) is Gamma(alpha + 1) U^(1/alpha); as logarithms, small alphas cannot underflow.
    logs = np.log(rng.gamma(alpha + 1, size=shape)) - rng.exponential(size=shape) / alpha
    logs += rng.normal(0, size_skew, num_clients)
    owners = _deal(labels, np.exp(logs - logs.max(1, keepdims=True)), rng, at_least=0)
    empty = np.setdiff1d(np.arange(num_clients), owners)
    order = rng.permutation(len(owners))
    spare = np.delete(order, np.unique(owners[order], return_index=True)[1])
    owners[spare[: len(empty)]] = empty
    return owners


def by_labels(
    labels: np.ndarray,
    num_clients: int,
    rng: np.random.Generator,
    size_skew: float = 0.0,
    labels_per_client: int = 2,
) -> np.ndarray:
    """Gives each client rows of exactly `labels_per_client` labels."""
    _, labels, sizes = np.unique(labels, return_inverse=True, return_counts=True)
    if not len(sizes) / num_clients <= labels_per_client <= len(sizes):
        raise UserError(
            f"`labels_per_client` must be from {-(-len(sizes) // num_clients)} to {len(sizes)} "
            f"for {len(sizes)} labels and {num_clients} clients, not {labels_per_client}."
        )
    holds = np.zeros((len(sizes), num_clients))
    holders = np.zeros(len(sizes))
    for client in range(num_clients):  # Each takes the labels that the fewest hold so far.
        priority = np.where(holders < sizes, holders + rng.random(len(sizes)), np.inf)
        taken = np.argsort(priority)[:labels_per_client]
        holds[taken, client] = 1
        holders[taken] += 1
    if (holders > sizes).any():
        raise UserError(
            f"{len(labels):,} rows are too few to give {num_clients} clients {labels_per_client} "
            "labels each; lower `num_clients` or `labels_per_client`."
        )
    return _deal(labels, holds * rng.lognormal(0, size_skew, num_clients), rng, at_least=1)


def alike(
    labels: np.ndarray, known_labels: np.ndarray, owners: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Gives each new row to the client of a random known row with its label, or -1 if none has."""
    order = np.argsort(known_labels, kind="stable")
    first, stop = (np.searchsorted(known_labels[order], labels, side) for side in ("left", "right"))
    picks = first + (rng.random(len(labels)) * (stop - first)).astype(int)
    return np.where(stop > first, owners[order.take(picks, mode="clip")], -1)


def _deal(
    labels: np.ndarray, shares: np.ndarray, rng: np.random.Generator, at_least: int
) -> np.ndarray:
    """Divides label i's rows in proportion to `shares[i]`, with `at_least` for a share above 0."""
    owners = np.empty(len(labels), np.int64)
    for label, share in enumerate(shares):
        rows = rng.permutation(np.flatnonzero(labels == label))
        counts = at_least * (share > 0)
        ends = np.cumsum(share)
        ends = np.rint(ends / ends[-1] * (len(rows) - counts.sum())).astype(int)
        owners[rows] = np.repeat(np.arange(len(share)), counts + np.diff(ends, prepend=0))
    return owners
