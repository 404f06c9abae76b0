"""A folder with what the host sent its XLA worker, and what the CPU back end answered.

Equal sections are stored once. One with few distinct words, as images are, is stored as bytes.
"""

import hashlib
import json
from pathlib import Path
from typing import Any

import numpy as np

VERSION = 1
SAMPLE = 4096  # How many values of each answer are kept.


def sample(array: Any) -> np.ndarray:
    """Returns the same values of any array of this size."""
    flat = np.ravel(array).astype(np.float64)
    return flat[np.linspace(0, flat.size - 1, min(flat.size, SAMPLE)).astype(int)]


def error(arrays: Any, samples: Any) -> float:
    """Returns the largest relative distance between some arrays and samples of the right ones.

    An array that is only noise, as is the update of a bias before BatchNorm, counts against the
    size of the others.
    """
    least = np.median([np.linalg.norm(right) for right in samples]) / 1000
    pairs = zip(map(sample, arrays), samples, strict=True)
    return float(np.max([np.linalg.norm(a - b) / max(np.linalg.norm(b), least) for a, b in pairs]))


class Arrays(dict):
    """Arrays by the hash of their content."""

    def add(self, array: np.ndarray) -> str:
        """Stores an array, and returns its name."""
        name = hashlib.sha256(array.tobytes()).hexdigest()[:16]
        self[name] = array
        return name


def save(folder: Path, facts: dict[str, Any], arrays: Arrays) -> None:
    """Writes a recording."""
    stored = {}
    for name, array in arrays.items():
        palette = np.unique(array)
        if len(palette) <= 256 < array.size:
            stored[f"{name}.palette"] = palette
            array = np.searchsorted(palette, array).astype(np.uint8)
        stored[name] = array
    folder.mkdir(parents=True, exist_ok=True)
    text = json.dumps({"version": VERSION, **facts}).encode()
    np.savez_compressed(folder / "recording.npz", facts=np.frombuffer(text, np.uint8), **stored)


def load(folder: Path) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """Reads a recording."""
    with np.load(folder / "recording.npz") as file:
        stored = dict(file)
    facts = json.loads(stored.pop("facts").tobytes())
    if facts["version"] != VERSION:
        raise SystemExit(f"{folder} is of version {facts['version']}. Record it again.")
    whole = lambda name, array: (
        stored[f"{name}.palette"][array] if f"{name}.palette" in stored else array
    )
    return facts, {name: whole(name, array) for name, array in stored.items()}
