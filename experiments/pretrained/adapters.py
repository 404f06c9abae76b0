"""What is trained of a pretrained model, besides its head.

LoRA (Hu et al., 2021) adds a product of two thin matrices to some of the base's. A core (LoRA-XS:
Bałazy et al., 2024) adds U·R·Vᵀ to all of them, where U and V are the matrix's own leading singular
vectors, and only the small square R is trained. Here each change is also scaled by the size of the
matrix that it is added to, so that one learning rate serves every layer and every model.
"""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import scipy.linalg
import threadpoolctl

from experiments.pretrained.base import Base, Module, from_file
from fed_core.errors import UserError
from fed_core.imports import keras, tf
from simple_fedavg.keras_model import keras_setup

LORA_RANK = 8  # PEFT's default.
_CORE_SHARE = 1 / 6  # Of LoRA's numbers, at the default ranks.
# A change's scale, relative to a column's norm, a leading singular value and a weight.
_LORA_GAIN, _CORE_GAIN, _FULL_GAIN = 2.0, 3.0, 0.5
_CORE_RANK = 18  # Past it the gain falls, as the norm of Adam's step grows with the rank.

Initial = tuple[tuple[int, ...], keras.Initializer | str]  # A weight's shape and initializer.
_libraries = functools.cache(threadpoolctl.ThreadpoolController)


class Factors(NamedTuple):
    """A module's change, `left · right`."""

    module: Module
    left: tf.Tensor
    right: tf.Tensor


@dataclasses.dataclass(frozen=True)
class Adapter:
    """Changes nothing, so that the head alone is trained. Subclasses have weights."""

    base: Base
    rank: int = 0

    @property
    def highest_rank(self) -> int:
        """That of the base's largest matrix."""
        return max(min(module.fan_in, sum(module.widths)) for module in self.base.modules())

    def initial(self) -> list[Initial]:
        """Returns its weights' shapes and initializers. At their start they change nothing."""
        return []

    def factors(self, weights: Sequence[tf.Tensor]) -> list[Factors]:
        """Returns the changes of low rank that these values of its weights make."""
        return []

    def changes(self, weights: Sequence[tf.Tensor]) -> dict[int, tf.Tensor]:
        """Returns the other changes, by the id of the base's variable."""
        return {}

    @contextlib.contextmanager
    def applied(self, weights: Sequence[tf.Tensor]) -> Iterator[keras.Model]:
        """Yields the base's backbone, which within the block computes with the changes."""
        factors = self.factors(weights)
        with self.base.frozen(self.changes(weights)) as backbone, contextlib.ExitStack() as stack:
            for module, left, right in factors:
                for layer, part in zip(module.layers, tf.split(right, module.widths, 1)):
                    call = functools.partial(_with_factors, layer, layer.activation, left, part)
                    own = {"call": call, "activation": None}
                    stack.enter_context(keras_setup.attributes(layer, own))
            yield backbone

    def merged(self, weights: Sequence[tf.Tensor]) -> keras.Model:
        """Returns a new KerasHub model whose own weights include the changes."""
        backbone, changes = self.base.loaded(), self.changes(weights)
        for module, left, right in self.factors(weights):
            for layer, part in zip(module.layers, tf.split(right, module.widths, 1)):
                changes[id(layer.kernel)] = tf.reshape(left @ part, layer.kernel.shape)
        for frozen, own in zip(self.base.backbone.weights, backbone.weights, strict=True):
            if id(frozen) in changes:
                own.assign_add(changes[id(frozen)])
        backbone.trainable = False  # BatchNorm then keeps its statistics, as it did in training.
        return backbone


class Lora(Adapter):
    """Trains both factors. They start as in PEFT."""

    def initial(self) -> list[Initial]:
        found: list[Initial] = []
        for module in _lora_modules(self.base):
            bound = module.fan_in**-0.5
            found.append(
                ((module.fan_in, self.rank), keras.initializers.RandomUniform(-bound, bound))
            )
            found.append(((self.rank, sum(module.widths)), "zeros"))
        return found

    def factors(self, weights: Sequence[tf.Tensor]) -> list[Factors]:
        parts = zip(_lora_modules(self.base), weights[::2], weights[1::2], _column_norms(self.base))
        gain = _LORA_GAIN * self.base.source.family.sturdiness
        return [Factors(module, a, gain * norm * b) for module, a, b, norm in parts]


class Core(Adapter):
    """Trains R. The mean of clients' cores is exact, which that of LoRA's factors is not."""

    def initial(self) -> list[Initial]:
        return [((sum(self._sizes()),), "zeros")]  # As one vector, they share a message's header.

    def factors(self, weights: Sequence[tf.Tensor]) -> list[Factors]:
        gain = _CORE_GAIN * self.base.source.family.sturdiness * min(1, _CORE_RANK / self.rank)
        found = []
        for module, flat in zip(self.base.modules(), tf.split(gain * weights[0], self._sizes())):
            rank = self._rank_of(module)
            shape, core = (module.fan_in + sum(module.widths), rank), tf.reshape(flat, [rank, rank])
            both = from_file(self._vectors(module, shape), shape)
            left, right = both[: module.fan_in], both[module.fan_in :]
            found.append(Factors(module, left, tf.matmul(core, right, transpose_b=True)))
        return found

    def _sizes(self) -> list[int]:
        return [self._rank_of(module) ** 2 for module in self.base.modules()]

    def _rank_of(self, module: Module) -> int:
        return min(self.rank, module.fan_in, sum(module.widths))

    def _vectors(self, module: Module, shape: tuple[int, int]) -> Path:
        def make() -> np.ndarray:
            with _libraries().limit(limits=1):  # On a busy machine BLAS's threads take minutes.
                left, values, right = leading_vectors(self.base.matrix(module), shape[1])
            return np.vstack([left, right * values.mean()])

        return self.base.derived(f"{module.name}-{shape[1]}", shape, make)


class Full(Adapter):
    """Trains a change of every weight, but for tables of tokens and BatchNorm's statistics."""

    def initial(self) -> list[Initial]:
        return [(tuple(variable.shape), "zeros") for variable in _changeable(self.base)]

    def changes(self, weights: Sequence[tf.Tensor]) -> dict[int, tf.Tensor]:
        parts = zip(_changeable(self.base), _weight_sizes(self.base), weights, strict=True)
        return {id(variable): _FULL_GAIN * size * w for variable, size, w in parts}


def choose(base: Base, kind: str, rank: int | None) -> Adapter:
    """Returns the adapter that `--adapter` and `--adapter_rank` ask for."""
    if (rank or 0) > (most := Adapter(base).highest_rank):
        raise UserError(
            f"--adapter_rank is {rank}, and no matrix of the model has more than {most}."
        )
    if kind == "lora":
        return Lora(base, rank or LORA_RANK)
    if kind == "core":
        numbers = sum(math.prod(shape) for shape, _ in Lora(base, LORA_RANK).initial())
        return Core(base, rank or round(math.sqrt(_CORE_SHARE * numbers / len(base.modules()))))
    return Full(base) if kind == "none" else Adapter(base)


def leading_vectors(matrix: np.ndarray, rank: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns U, the singular values and V. Their signs are fixed, so that all clients agree."""
    if matrix.shape[0] < matrix.shape[1]:
        return leading_vectors(matrix.T, rank)[::-1]
    matrix, width = matrix.astype(np.float64), matrix.shape[1]
    energies, right = scipy.linalg.eigh(
        matrix.T @ matrix, subset_by_index=(width - rank, width - 1)
    )
    values, right = np.sqrt(energies[::-1].clip(1e-24)), right[:, ::-1]
    right *= np.sign(right[np.abs(right).argmax(0), np.arange(rank)])
    return matrix @ right / values, values, right


def _lora_modules(base: Base) -> list[Module]:
    names = base.source.family.lora_layers
    return [each for each in base.modules() if names is None or each.layers[0].name in names]


@functools.cache
def _column_norms(base: Base) -> list[float]:
    matrices = map(base.matrix, _lora_modules(base))
    return [float(np.sqrt(np.square(each, dtype=float).sum(0).mean())) for each in matrices]


def _changeable(base: Base) -> list[keras.Variable]:
    if not base.source.family.takes_text:
        return base.backbone.trainable_weights
    return [each for block in base.backbone.transformer_layers for each in block.trainable_weights]


@functools.cache
def _weight_sizes(base: Base) -> list[float]:
    return [float(np.sqrt(np.mean(np.square(base.array(each))))) for each in _changeable(base)]


def _with_factors(
    layer: keras.Layer,
    activation: keras.Layer | None,
    left: tf.Tensor,
    right: tf.Tensor,
    inputs: tf.Tensor,
    **_: object,
) -> tf.Tensor:
    """Calls a layer as if its kernel had the change, which is never multiplied out."""
    outputs, rank = type(layer).call(layer, inputs), left.shape[1]
    if isinstance(layer, keras.layers.Conv2D):
        thin = layer.convolution_op(inputs, tf.reshape(left, [*layer.kernel.shape[:-1], rank]))
        thin = tf.reshape(thin, [-1, rank])
    else:
        thin = tf.reshape(inputs, [-1, left.shape[0]]) @ left
    outputs += tf.reshape(thin @ right, tf.shape(outputs))
    return activation(outputs) if activation else outputs
