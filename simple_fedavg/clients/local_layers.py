"""Local layers: Arivazhagan et al., Federated Learning with Personalization Layers, 2019."""

import functools
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, TypeAlias

from fed_core import weights
from fed_core.compat import keras_internals
from fed_core.errors import UserError
from fed_core.imports import keras, tf, tff
from simple_fedavg.clients import personal
from simple_fedavg.clients.local_training import ClientOutput
from simple_fedavg.keras_model.pure_model import ModelWeights, PureModel
from simple_fedavg.keras_model.shared_weights import SharedWeights, is_pretrained

Layers: TypeAlias = int | str | Sequence[str]


class LocalLayers(personal.Personal):
    """Each client trains some layers along with the shared ones, but never uploads them.

    The server's copy of those layers never changes. It initializes them in each client's first
    round.

    Args:
        model: The whole model.
        layers: The layers' names, or a number N for the last N layers that have weights.
        seed: The seed of the model's initial weights.
    """

    def __init__(self, model: PureModel, layers: Layers, seed: int | None) -> None:
        local = local_variables(model.keras_model, layers)
        self.shared = SharedWeights(model, local)
        if not self.shared.weight_specs.trainable:
            raise UserError(
                f"local_layers={layers!r} leaves no trainable weights to share. Keep fewer layers "
                f"local; to train clients apart, fedlean-train has --baseline=local_only."
            )
        self.client_specs = personal.own_specs(self.shared.local(model.weight_specs))
        self._first = model.initial_weights
        reseeded = model.weights_from(int(seed or 0) + 1)
        self._pretrained = tf.nest.map_structure(is_pretrained, self._first, reseeded)

    def setup_bytes(self, assigned: Collection[int]) -> int:
        """Counts the local weights that are pretrained or frozen, as frozen shared ones count."""
        others = enumerate(self._pretrained.non_trainable)
        sent = self._pretrained._replace(non_trainable=[p or i not in assigned for i, p in others])
        pairs = zip(*(tf.nest.flatten(self.shared.local(each)) for each in (self._first, sent)))
        return weights.num_bytes([weight for weight, is_sent in pairs if is_sent])

    def outgoing(self, model_weights: tff.Value) -> tff.Value:
        return tff.federated_map(tff.tensorflow.computation(self.shared.of), model_weights)

    def start(self, received: Any, model_weights: tff.Value, kept: tff.Value) -> Any:
        # A client generates these from the seed or got them as set-up, so no bytes are counted.
        first = tff.federated_map(tff.tensorflow.computation(self.shared.local), model_weights)

        @tff.tensorflow.computation
        def join(received: ModelWeights, first: ModelWeights, kept: personal.Own) -> ModelWeights:
            return self.shared.joined(received, personal.own_or(kept, first))

        return tff.federated_map(join, (received, tff.federated_broadcast(first), kept))

    def next(
        self, start: Any, instructions: Any, kept: Any, data: Any, trained: ClientOutput
    ) -> tff.Value:
        renew = tff.tensorflow.computation(personal.renewed)
        return tff.federated_map(renew, (kept, trained.local, trained.summary.valid))

    def weights(self, global_weights: ModelWeights, kept: personal.Own) -> ModelWeights:
        if not kept.rounds:
            return global_weights
        return self.shared.joined(self.shared.of(global_weights), kept.weights)


def with_fresh_names(model_fn: Callable[[], keras.Model]) -> Callable[[], keras.Model]:
    """Returns a `model_fn` whose unnamed layers are dense, dense_1 and so on, in every call.

    Keras otherwise counts on from all the layers that the program has made.

    Names in `local_layers` would then depend on what was built before.
    """

    @functools.wraps(model_fn)
    def build() -> keras.Model:
        with keras_internals.fresh_names():
            return model_fn()

    return build


def local_variables(model: keras.Model, layers: Layers) -> list[keras.Variable]:
    """Returns the weights of the layers that stay with each client."""
    return [variable for layer in _chosen(model, layers) for variable in layer.weights]


def _chosen(model: keras.Model, layers: Any) -> list[keras.layers.Layer]:
    weighted = [layer for layer in _nested(model) if layer.weights]
    if type(layers) is int and layers > 0:
        return [layer for layer in weighted if not isinstance(layer, keras.Model)][-layers:]
    names = [layers] if isinstance(layers, str) else layers
    if not (isinstance(names, Sequence) and names and all(isinstance(n, str) for n in names)):
        raise UserError(f"local_layers is a whole number or layers' names, not {layers!r}.")
    known = [layer.name for layer in weighted]
    if unknown := [name for name in names if name not in known]:
        raise UserError(
            f"local_layers names {unknown[0]!r}, but the layers that have weights are "
            f"{', '.join(known)}."
        )
    return [layer for layer in weighted if layer.name in names]


def _nested(model: keras.Model) -> Iterator[keras.layers.Layer]:
    """Yields the layers in order, including those of nested models."""
    for layer in model.layers:
        yield layer
        if isinstance(layer, keras.Model):
            yield from _nested(layer)
