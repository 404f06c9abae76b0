"""The model that clients train on a pretrained base: an adapter and a head. And its export."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from experiments.config.settings import Settings
from experiments.pretrained import adapters, hub, real_tokens
from experiments.pretrained.base import Base
from fed_core import files, padding
from fed_core.errors import UserError
from fed_core.imports import keras, tf
from fed_data import FederatedData, Options

layers, ops = keras.layers, keras.ops
MODEL = "fedlean_fine_tuned"  # Its name tells it from a model of the user's own.
ADAPTER, HEAD = "adapter", "head"  # The names of the layers that have weights.
_FEATURE_NORM = (
    8.0  # The head's input is scaled to a fixed length, so that its rate suits any base.
)
_MOST_GAIN = 4.0


class Request(NamedTuple):
    """What the flags ask of a pretrained model."""

    source: hub.Source
    adapter: str
    rank: int | None
    cache: Path
    picture_size: tuple[int, ...]

    @classmethod
    def of(cls, source: hub.Source, given: Settings) -> "Request":
        """Returns the request in a run's options."""
        size = Options(image_size=given.image_size).image_shape[:2]
        cache = files.cache_folder(given.cache_dir)
        return cls(source, str(given.adapter), given.adapter_rank, cache, size)


@dataclasses.dataclass(frozen=True)
class Tuning:
    """Builds the models of one base, adapter and task.

    Attributes:
        adapter: What `--adapter` stands for.
        input_shape: That of an example; `(None,)` for tokens.
        outputs: The head's width; None where the base predicts the next token itself.
    """

    adapter: adapters.Adapter
    input_shape: tuple[int | None, ...]
    outputs: int | None

    @classmethod
    def of(cls, request: Request, data: FederatedData) -> "Tuning":
        """Returns what the request means for this data."""
        source, is_text = request.source, request.source.family.takes_text
        if data.reconstructs:
            raise UserError("--task=reconstruction needs a decoder, which --model lacks.")
        continues = data.continues_text
        if continues and request.adapter == "head":
            raise UserError("--adapter=head has nothing to train, as the next token needs no head.")
        size = () if is_text else request.picture_size or (source.preprocessing().side,) * 2
        base = Base(source, request.cache, size)
        base.store()
        adapter = adapters.choose(base, request.adapter, request.rank)
        shape = (None,) if is_text else data.test[0].shape[1:]
        return cls(adapter, shape, None if continues else data.num_outputs)

    @property
    def source(self) -> hub.Source:
        """The base's files."""
        return self.adapter.base.source

    @property
    def head_gain(self) -> float:
        """How much faster the head learns with many classes, which need larger logits."""
        return min((self.outputs or 1) ** 0.5, _MOST_GAIN)

    @property
    def feature_norm(self) -> float:
        """The length of the head's input."""
        return _FEATURE_NORM * self.head_gain

    @property
    def scoring_rows(self) -> int:
        """How many rows to score at a time. The next token has 50,000 logits at each position."""
        return 32 if self.outputs else 4

    def build(self) -> keras.Model:
        """Returns the model to train, whose weights are the adapter's and the head's."""
        return self._around(_Adapted(self))

    def merged(self, trained: keras.Model) -> keras.Model:
        """Returns a trained model in Keras's and KerasHub's own layers, with all its weights."""
        own = list(map(tf.constant, trained.get_layer(ADAPTER).get_weights()))
        body = self.adapter.merged(own)
        if not self.outputs:  # In one graph, as Keras saves no layer that two models share.
            body = keras.Model(body.input, body.token_embedding(body.output, reverse=True))
        model = self._around(functools.partial(self.read, body))
        if self.outputs:
            model.get_layer(HEAD).set_weights(trained.get_layer(HEAD).get_weights())
        return model

    def read(self, backbone: keras.Model, x: tf.Tensor) -> tf.Tensor:
        """Returns a vector for each example, or with no head for each position."""
        if not self.source.family.takes_text:
            features = backbone(tf.nest.map_structure(lambda _: x, backbone.input), training=False)
            return features[:, 0] if len(features.shape) == 3 else ops.mean(features, (1, 2))
        mask = ops.cast(ops.not_equal(x, padding.PADDING), "int32")
        given = {"token_ids": x * mask, "padding_mask": mask, "segment_ids": 0 * mask}
        features = backbone({name: given[name] for name in backbone.input}, training=False)
        features = features["sequence_output"] if isinstance(features, dict) else features
        if self.outputs is None:
            return features
        return ops.sum(features * ops.expand_dims(ops.cast(mask, "float32"), -1), 1)

    def _around(self, body: Callable[[tf.Tensor], tf.Tensor]) -> keras.Model:
        is_text = self.source.family.takes_text
        inputs = keras.Input(self.input_shape, dtype="int32" if is_text else "float32")
        x = body(inputs if is_text else self._preprocessed(inputs))
        if self.outputs:
            x = layers.Rescaling(self.feature_norm)(layers.UnitNormalization()(x))
            x = layers.Dense(self.outputs, kernel_initializer="zeros", name=HEAD)(x)
        return keras.Model(inputs, x, name=MODEL)

    def _preprocessed(self, pixels: keras.KerasTensor) -> keras.KerasTensor:
        own, size = self.source.preprocessing(), self.adapter.base.picture_size
        if pixels.shape[1:3] == (own.resized,) * 2 and size == (own.side,) * 2:
            margin = (own.resized - own.side) // 2
            pixels = pixels[:, margin : margin + own.side, margin : margin + own.side]
        elif pixels.shape[1:3] != size:
            pixels = layers.Resizing(*size)(pixels)
        if pixels.shape[-1] == 1:
            pixels = ops.concatenate([pixels] * 3, -1)
        scale = 1 / np.array(own.deviation)
        return layers.Rescaling(scale.tolist(), (-scale * own.mean).tolist())(pixels)


class _Adapted(keras.Layer):
    """The base with its adapter. It runs as in inference: no dropout, and fixed statistics."""

    def __init__(self, tuning: Tuning) -> None:
        super().__init__(name=ADAPTER)
        self._tuning = tuning
        self._own = [self.add_weight(*initial) for initial in tuning.adapter.initial()]
        self.built = True

    def compute_output_spec(self, x: keras.KerasTensor) -> keras.KerasTensor:
        backbone = self._tuning.adapter.base.backbone
        if self._tuning.outputs is None:
            return keras.KerasTensor((*x.shape, backbone.vocabulary_size))
        return keras.KerasTensor((x.shape[0], backbone.outputs[0].shape[-1]))

    def call(self, x: tf.Tensor) -> tf.Tensor:
        tuning = self._tuning
        with contextlib.ExitStack() as stack:
            own = list(map(tf.convert_to_tensor, self._own))
            backbone = stack.enter_context(tuning.adapter.applied(own))
            if tuning.source.family.takes_text and tuning.outputs:
                x = padding.trimmed(x)
                stack.enter_context(real_tokens.only(tuning.adapter.base, x))
            found = tuning.read(backbone, x)
            return found if tuning.outputs else backbone.token_embedding(found, reverse=True)
