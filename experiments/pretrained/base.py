"""A frozen pretrained model. Its weights are files, which a round reads once for all its clients.

So no computation, state, checkpoint or client has a copy of them.
"""

import collections
import contextlib
import dataclasses
import functools
import math
import threading
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from experiments.pretrained import hub
from fed_core import files
from fed_core.compat import keras_internals, private
from fed_core.errors import UserError, cause
from fed_core.imports import keras, tf
from simple_fedavg.keras_model import keras_setup

_FORMAT = 1
_WITH_MATRIX = keras.layers.Dense, keras.layers.EinsumDense, keras.layers.Conv2D
_PATCHING = threading.RLock()  # All models on one base share its layers.


class Module(NamedTuple):
    """One matrix, `[fan_in, fan_out]`: the kernels of some layers, side by side."""

    name: str  # For text, the module's in PyTorch.
    layers: list[keras.Layer]

    @property
    def fan_in(self) -> int:
        """The matrix's rows."""
        layer = self.layers[0]
        shape = tuple(layer.kernel.shape)
        if not isinstance(layer, keras.layers.EinsumDense):
            return math.prod(shape[:-1])
        _, kernel, result = layer.equation.replace("->", ",").split(",")
        return math.prod(size for axis, size in zip(kernel, shape) if axis not in result)

    @property
    def widths(self) -> list[int]:
        """Each layer's columns."""
        return [math.prod(layer.kernel.shape) // self.fan_in for layer in self.layers]


@dataclasses.dataclass(frozen=True)
class Base:
    """A pretrained model for inputs of one shape.

    Attributes:
        source: Its files.
        cache: The folder in which its weights are kept as Keras has them.
        picture_size: The height and width of the pictures that it gets; empty for text.
    """

    source: hub.Source
    cache: Path
    picture_size: tuple[int, ...] = ()

    @property
    def backbone(self) -> keras.Model:
        """KerasHub's model. Its variables have values only within `frozen`."""
        return _without_values(self)

    def store(self) -> None:
        """Puts its weights into the cache, unless they are there."""
        _weight_files(self)

    def loaded(self) -> keras.Model:
        """Returns a new KerasHub model that holds the pretrained weights itself."""
        return self._built(load_weights=True)

    def modules(self) -> list[Module]:
        """Returns the matrices that an adapter may change."""
        family, backbone = self.source.family, self.backbone
        if not family.takes_text:
            layers = [
                each for each in private.layers_of(backbone) if isinstance(each, _WITH_MATRIX)
            ]
            return [Module(f"{each.name}.{i}", [each]) for i, each in enumerate(layers)]
        found = collections.defaultdict(list)
        for number, block in enumerate(backbone.transformer_layers):
            by_name = {each.name: each for each in private.layers_of(block)}
            for name, module in family.module_of.items():
                found[f"{family.block.format(number)}.{module}"].append(by_name[name])
        return [Module(*pair) for pair in found.items()]

    def array(self, variable: keras.Variable) -> np.ndarray:
        """Returns the pretrained value of one of the backbone's variables."""
        path = _weight_files(self)[id(variable)]
        return np.fromfile(path, np.float32).reshape(variable.shape)

    def matrix(self, module: Module) -> np.ndarray:
        """Returns a module's pretrained matrix."""
        return np.hstack([self.array(a.kernel).reshape(module.fan_in, -1) for a in module.layers])

    def derived(self, name: str, shape: tuple[int, ...], make: Callable[[], np.ndarray]) -> Path:
        """Returns the cache's file of this name, which first gets the values of `make()`."""
        path = self._folder / name

        def is_whole() -> bool:
            return path.is_file() and path.stat().st_size == 4 * math.prod(shape)

        if not is_whole():
            try:
                path.parent.mkdir(parents=True, exist_ok=True)
                with files.in_turn(path.with_name("lock")):
                    if not is_whole():  # Another run may have had the turn before.
                        with files.replacing(path) as partial:
                            np.asarray(make(), np.float32).tofile(partial)
            except OSError as error:
                raise UserError(
                    f"Cannot write {path}: {error.strerror}. Give another --cache_dir."
                ) from error
        return path

    @contextlib.contextmanager
    def frozen(self, changes: Mapping[int, tf.Tensor]) -> Iterator[keras.Model]:
        """Yields the backbone with its weights, plus any `changes` by the id of a variable."""
        paths, values = _weight_files(self), []
        for variable in self.backbone.weights:
            value = from_file(paths[id(variable)], variable.shape)
            values.append(value + changes[id(variable)] if id(variable) in changes else value)
        scope = keras.StatelessScope(zip(self.backbone.weights, values), initialize_variables=False)
        with _PATCHING, keras_setup.adapted(self.backbone), scope:
            yield self.backbone

    @property
    def _folder(self) -> Path:
        size = "".join(f"-{side}" for side in self.picture_size)
        return self.cache / f"base-{_FORMAT}-{self.source.digest[:16]}{size}"

    def _built(self, *, load_weights: bool) -> keras.Model:
        import keras_hub

        shape = {"image_shape": (*self.picture_size, 3)} if self.picture_size else {}
        try:
            with keras_internals.seeded(0):  # It uses up no caller's draws.
                build = keras_hub.models.Backbone.from_preset
                return build(str(self.source.folder), load_weights, **shape)
        except Exception as error:  # Safetensors has errors of its own.
            raise UserError(f"KerasHub cannot load {self.source.name}: {cause(error)}.") from error


def from_file(path: Path, shape: tuple[int, ...]) -> tf.Tensor:
    """Reads a file of float32 values. Mapped, it would crash the kernels that work in place."""
    return tf.reshape(tf.io.decode_raw(tf.io.read_file(str(path)), tf.float32), shape)


@functools.cache
def _without_values(base: Base) -> keras.Model:
    return keras_internals.without_values(base._built(load_weights=False))


@functools.cache
def _weight_files(base: Base) -> dict[int, Path]:
    """Returns the file of each of the backbone's variables, by its id."""
    real = functools.cache(base.loaded)

    def value(index: int) -> np.ndarray:
        return real().weights[index].numpy()

    return {
        id(each): base.derived(str(index), each.shape, functools.partial(value, index))
        for index, each in enumerate(base.backbone.weights)
    }
