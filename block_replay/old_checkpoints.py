"""Reads a replay's state from checkpoints of formats 1 to 3.

Those have arrays for each of the model's tensors, where there is now one vector for them all, and
they stack the blocks' memories, where each block now has its own.
"""

import itertools

import numpy as np

Arrays = dict[str, np.ndarray]
_LAYER = ("update", "weight", "sketch", "directions", "curvatures")


def upgrade(arrays: Arrays, prefix: str) -> None:
    """Rewrites the arrays whose names begin with `prefix`, if they are an old replay's state."""

    def taken(pattern: str) -> list[np.ndarray]:
        names = (prefix + pattern.format(index) for index in itertools.count())
        return [arrays.pop(name) for name in itertools.takewhile(arrays.__contains__, names)]

    if f"{prefix}active/layers/0/update" in arrays:
        fields, scalars = {name: f"layers/{{}}/{name}" for name in _LAYER}, ["rounds", "is_return"]
        new = {"others/update": _joined(taken("others/{}/update"))}
        by_block = {
            "directions": [matrix.T for matrix in taken("others/{}/directions")],
            "anchors": taken("others/{}/anchors"),
            "curvatures": taken("others/{}/curvatures"),
        }
    elif f"{prefix}active/mean/0" in arrays:
        fields, scalars = {name: f"{name}/{{}}" for name in ("mean", "variance")}, ["rounds"]
        new = {f"others/{side}": _joined(taken(f"others/{{}}/{side}")) for side in (0, 1)}
        by_block = {}
    else:
        return
    blocks = len(arrays[f"{prefix}sizes"])
    for name, parts in by_block.items():
        new[f"others/{name}"] = np.hstack([part.reshape(blocks, -1) for part in parts])
    for name, pattern in fields.items():
        new[f"active/{name}"] = _joined(taken(f"active/{pattern}"))
    for place, name in enumerate(scalars):
        new[f"stored/scalars/{place}"] = arrays.pop(f"{prefix}stored/{name}")
    stacks = [stack for pattern in fields.values() for stack in taken(f"stored/{pattern}")]
    for block in range(blocks):
        new[f"stored/vectors/{block}"] = _joined([stack[block] for stack in stacks])
    arrays.update({prefix + name: array for name, array in new.items()})


def _joined(parts: list[np.ndarray]) -> np.ndarray:
    return np.concatenate(parts, axis=None)
