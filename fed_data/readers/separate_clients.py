"""Keeps a source's test clients apart from its training clients where only their ids are alike."""

import dataclasses

import pandas as pd

from fed_data.federated_data import TEST_CLIENT_PREFIX
from fed_data.raw_examples import Examples

_CIFAR_CLIENTS = (500, 100)  # In training and in the test, each numbered from 0.
_CIFAR_ROWS = 100


def is_tff_cifar(found: Examples, has_coarse_label: bool) -> bool:
    """Recognizes TFF's CIFAR-100 in any format: whole, or some clients with all their arrays.

    Its test clients were drawn apart from its training clients. Each has exactly 100 rows, so a
    client whose own rows were split in two is not mistaken for a pair of them.
    """
    if found.kind != "images" or found.owners is None or found.is_test is None:
        return False
    sizes = [
        pd.Series(found.owners[rows]).value_counts() for rows in (~found.is_test, found.is_test)
    ]
    whole = all(set(s.index) == set(map(str, range(n))) for s, n in zip(sizes, _CIFAR_CLIENTS))
    return (whole or has_coarse_label) and all(len(s) and (s == _CIFAR_ROWS).all() for s in sizes)


def renamed(found: Examples) -> Examples:
    """Renames the test clients, so that none is taken for the training client of the same id."""
    assert found.owners is not None and found.is_test is not None
    owners = found.owners.copy()
    owners[found.is_test] = TEST_CLIENT_PREFIX + owners[found.is_test]
    note = f"The test clients are not those that train; their ids begin {TEST_CLIENT_PREFIX!r}."
    return dataclasses.replace(found, owners=owners, notes=(*found.notes, note))
