"""Builds a Keras 3 model from a Keras 2 config.

Only Keras's own layers, the ops of a table and the user's `custom_objects` are made, so a config
cannot run code. What would compute something else under Keras 3 is refused.
"""

import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from fed_core.errors import UserError
from fed_core.imports import keras

Config = dict[str, Any]
ops = keras.ops


def _sliced(x: keras.KerasTensor, slice_spec: Any) -> keras.KerasTensor:
    parts = slice_spec if isinstance(slice_spec, list) else [slice_spec]
    return x[
        tuple(slice(p["start"], p["stop"], p["step"]) if isinstance(p, dict) else p for p in parts)
    ]


# TensorFlow's functions that a model may apply between its layers.
_OPS: dict[str, Callable] = {
    "__operators__.add": ops.add,
    "__operators__.getitem": _sliced,
    "cast": ops.cast,
    "concat": ops.concatenate,
    "expand_dims": ops.expand_dims,
    "math.add": ops.add,
    "math.multiply": ops.multiply,
    "math.reduce_max": ops.max,
    "math.reduce_mean": ops.mean,
    "math.reduce_sum": ops.sum,
    "math.sigmoid": ops.sigmoid,
    "math.subtract": ops.subtract,
    "math.tanh": ops.tanh,
    "math.truediv": ops.divide,
    "nn.relu": ops.relu,
    "nn.softmax": ops.softmax,
    "reshape": ops.reshape,
}
_OP_ARGUMENTS = {"y": "x2", "shape": "newshape"}
_RUN_CODE = ("Lambda", "TFSMLayer", "TorchModuleWrapper", "JaxLayer", "FlaxLayer")
_RENAMED = {"LeakyReLU": {"alpha": "negative_slope"}}
# Arguments that a Keras 3 layer may lack. It does not need these at all,
_NEEDLESS = {
    *("batch_input_shape", "input_length", "query_shape", "key_shape", "value_shape"),
    *("implementation", "kernel_initializer", "kernel_regularizer", "kernel_constraint"),
}
_USUAL = {"time_major": False, "groups": 1}  # and these only if they have another value.


class Converter:
    """Converts the layers of one file.

    Attributes:
        saved_order: The layers of each functional model, in the order of its config.
    """

    def __init__(self, custom_objects: Mapping[str, Callable]) -> None:
        self._custom = {**keras.saving.get_custom_objects(), **custom_objects}
        self._shared: dict[int, keras.Layer] = {}
        self.saved_order: dict[keras.Layer, list[keras.Layer]] = {}

    def built(self, saved: Config) -> keras.Model:
        """Returns the model, with its variables."""
        with keras.saving.custom_object_scope(self._custom):
            model = self._layer(saved)
            if not model.built:
                model(keras.Input(batch_shape=saved["build_config"]["input_shape"]))
        return model

    def _layer(self, saved: Config) -> keras.Layer:
        if (identity := saved.get("shared_object_id", id(saved))) not in self._shared:
            self._shared[identity] = self._new_layer(saved)
        return self._shared[identity]

    def _new_layer(self, saved: Config) -> keras.Layer:
        kind, config = self._class(saved), dict(saved["config"])
        if "layers" in config:
            if "input_layers" in config:
                return self._functional(kind, config)
            parts = [_input(e) if _is_input(e) else self._layer(e) for e in config["layers"]]
            return kind(parts, name=config["name"])
        if isinstance(config.get("dtype"), dict):
            config["dtype"] = config["dtype"]["config"]["name"]
        if "hard_sigmoid" in config.values():
            raise UserError("its hard_sigmoid has another slope in Keras 3")
        if issubclass(kind, keras.layers.BatchNormalization):
            [config["axis"]] = config["axis"]
        known = inspect.signature(kind.__init__).parameters
        renamed = _RENAMED.get(saved["class_name"], {})
        config = {
            renamed.get(name, name): value
            for name, value in config.items()
            if name in known or not (name in _NEEDLESS or (name, value) in _USUAL.items())
        }
        inner = [name for name in ("layer", "backward_layer", "cell") if config.get(name)]
        if inner:
            return kind(**config | {name: self._layer(config[name]) for name in inner})
        return kind.from_config(config)

    def _class(self, saved: Config) -> Any:
        name = saved["class_name"]
        if (saved.get("module") or "").partition(".")[0] != "keras":
            if kind := self._custom.get(saved["registered_name"]) or self._custom.get(name):
                return kind
            raise UserError(f"it needs your class {name} in Keras 3, among the custom objects")
        if name in ("Functional", "Sequential"):
            return keras.Model if name == "Functional" else keras.Sequential
        kind = getattr(keras.layers, name, None)
        if name in _RUN_CODE or not (isinstance(kind, type) and issubclass(kind, keras.Layer)):
            raise UserError(f"it has a {name} layer")
        return kind

    def _functional(self, kind: type, config: Config) -> keras.Model:
        tensors: dict[tuple[str, int], list[keras.KerasTensor]] = {}
        waiting, made = [], []
        for saved in config["layers"]:
            if _is_input(saved):
                tensors[saved["name"], 0] = [_input(saved)]
                continue
            if saved["class_name"] in ("TFOpLambda", "SlicingOpLambda"):
                function = _op(saved["config"]["function"])
            else:
                made.append(function := self._layer(saved))
            # A nested model's node 0 is the one that it was built from.
            first = int(any(map(_is_input, saved["config"].get("layers", [])[:1])))
            nodes = enumerate(saved["inbound_nodes"], first)
            waiting += [((saved["name"], number), function, node) for number, node in nodes]
        while waiting:
            for key, function, node in (before := waiting):
                if all(reference[:2] in tensors for reference in references(node)):
                    tensors[key] = keras.tree.flatten(_called(function, node, tensors))
            waiting = [each for each in before if each[0] not in tensors]
            if len(waiting) == len(before):
                raise UserError("its layers are not connected")
        inputs, outputs = (
            _single(_resolved(config[part], tensors)) for part in ("input_layers", "output_layers")
        )
        model = kind(inputs=inputs, outputs=outputs, name=config["name"])
        self.saved_order[model] = made
        return model


def references(part: Any) -> Iterator[tuple[str, int, int]]:
    """Yields the layer, node and output of each tensor that a node takes, its first one first."""
    if _is_reference(part):
        if part[1] >= 0:  # Or else it is a constant.
            yield tuple(part[:3])
        yield from references(part[3:])
    elif isinstance(part, list | dict):
        for each in part.values() if isinstance(part, dict) else part:
            yield from references(each)


def _is_reference(part: Any) -> bool:
    return isinstance(part, list) and len(part) in (3, 4) and isinstance(part[0], str)


def _resolved(part: Any, tensors: Mapping[tuple[str, int], list]) -> Any:
    """Replaces each reference by its tensor or its constant."""
    if _is_reference(part):
        return part[2] if part[1] < 0 else tensors[part[0], part[1]][part[2]]
    if isinstance(part, dict):
        return {name: _resolved(each, tensors) for name, each in part.items()}
    return [_resolved(each, tensors) for each in part] if isinstance(part, list) else part


def _called(function: Callable, node: Any, tensors: Mapping[tuple[str, int], list]) -> Any:
    """Calls a layer or an op. Each reference in a node ends with the same keyword arguments."""
    first = node
    while not _is_reference(first):
        first = next(iter(first.values() if isinstance(first, dict) else first))
    given = _resolved(node, tensors)
    given = _single(given) if isinstance(function, keras.Layer) else given
    return function(given, **_resolved(first[3], tensors))


def _single(part: Any) -> Any:
    return part[0] if isinstance(part, list) and len(part) == 1 else part


def _op(name: str) -> Callable:
    if name not in _OPS:
        raise UserError(f"it applies tf.{name}")

    def apply(first: Any, **arguments: Any) -> keras.KerasTensor:
        given = {key: value for key, value in arguments.items() if value is not None}
        given.pop("name", None)
        return _OPS[name](first, **{_OP_ARGUMENTS.get(k, k): value for k, value in given.items()})

    return apply


def _is_input(saved: Config) -> bool:
    return saved["class_name"] == "InputLayer"


def _input(saved: Config) -> keras.KerasTensor:
    config = saved["config"]
    shape = config["batch_input_shape"]
    return keras.Input(batch_shape=shape, dtype=config["dtype"], name=config["name"])
