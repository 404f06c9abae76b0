"""Reads Keras 2's model.weights.h5, whose groups follow the attributes of the layers."""

import collections
import re
from collections.abc import Iterable, Mapping

import h5py

from fed_core.errors import UserError
from fed_core.imports import keras

LAYERS = "_layer_checkpoint_dependencies"  # The group of a model's layers. It may also be `layers`.


def restore(
    model: keras.Model, root: h5py.Group, saved_order: Mapping[keras.Layer, list[keras.Layer]]
) -> None:
    """Sets every weight of the model. `saved_order` has the layers of its functional models."""
    seen: set[keras.Layer] = set()
    restored = 0

    def of_layer(layer: keras.Layer, group: h5py.Group) -> None:
        nonlocal restored
        seen.add(layer)
        if own := {name: _array(each) for name, each in group.get("vars", {}).items()}:
            layer.load_own_variables(own)
            restored += len(own)
        for name in sorted(group.keys() - {"vars"}):
            if name in (LAYERS, "layers"):
                part = saved_order.get(layer) or layer.layers
            else:
                part = getattr(layer, name, None)
            if isinstance(part, keras.Layer) and part not in seen:
                of_layer(part, group[name])
            elif isinstance(part, list | tuple | dict):
                of_list(part.values() if isinstance(part, dict) else part, group[name])

    def of_list(parts: Iterable[object], group: h5py.Group) -> None:
        """A list's layers are named by their class, and numbered from the second of each."""
        counts: collections.Counter[str] = collections.Counter()
        for part in parts:
            if isinstance(part, keras.Layer) and part not in seen:
                kind = _snake_case(type(part).__name__)
                of_layer(part, group.get(f"{kind}_{counts[kind]}" if counts[kind] else kind, {}))
                counts[kind] += 1

    of_layer(model, root)
    if restored != len(model.weights):
        raise UserError(f"{restored} of its {len(model.weights)} weights were found")


def _array(dataset: h5py.Dataset) -> object:
    if dataset.external or dataset.is_virtual:
        raise UserError("its weights refer to other files")
    return dataset[()]


def _snake_case(name: str) -> str:
    """Conv2D is conv2d, ReLU re_lu, and SimpleRNN simple_rnn."""
    return re.sub(r"(?<=.)(?=[A-Z][a-z])|(?<=[a-z])(?=[A-Z])", "_", name).lower()
