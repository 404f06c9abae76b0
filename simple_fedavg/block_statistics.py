"""BatchNorm's statistics under block replay: kept for each block, and pooled over the blocks.

Normalizing a batch by its own mean and variance removes what distinguishes its block from the
others, so the model learns a function that no fixed statistics reproduce. Clients therefore train
with the pooled moments of all blocks, and the global model holds the same moments.
"""

import collections
from typing import Any, NamedTuple

from fed_core.compat import private
from fed_core.imports import keras, tf, tff
from simple_fedavg.keras_model.mixed_norm import MixedNormModel, Moments
from simple_fedavg.keras_model.pure_model import PureModel
from simple_fedavg.keras_model.shared_weights import SharedWeights

KEY = "block_statistics"  # The memory's name in the state's `client_work`.
_LEAST_STEP = 0.1  # A block's moments are the mean of its rounds, and later a moving average.


class Memory(NamedTuple):
    """The server's statistics of each block. All fields but `share` have a row for each block."""

    share: Any  # The active block's share of the rows, among the blocks seen so far.
    sizes: Any
    rounds: Any
    moments: Any  # For each layer.


class Statistics:
    """The default handling of BatchNorm's statistics: the server keeps the clients' mean.

    Attributes:
        model: The model that the clients train.
    """

    def __init__(self, model: PureModel) -> None:
        self.model = model

    def initialize(self) -> dict[str, Any]:
        """Returns its entries of the first state's `client_work`."""
        return {}

    def before(self, state: tff.Value) -> tff.Value:
        """Returns the server's state with the statistics that the clients are to receive."""
        return state

    def block_share(self, work: collections.OrderedDict) -> Any:
        """Returns the active block's share of the rows for the clients, or `()` if unused."""
        return ()

    def after(self, before: Any, stepped: Any, updated: tf.Tensor) -> Any:
        """Returns the state to keep, given the states before and after the server's step."""
        return stepped


class BlockStatistics(Statistics):
    """Sends the inactive blocks' pooled moments down, and keeps those of all blocks in the model.

    Args:
        model: The model, with the layers whose statistics these are.
        replay: The server optimizer, whose hyperparameters name the active block and its size.
    """

    model: MixedNormModel

    def __init__(self, model: MixedNormModel, replay: Any) -> None:
        super().__init__(model)
        self._replay = replay

    def initialize(self) -> dict[str, Any]:
        count, specs = self._replay.num_blocks, self.model.weight_specs.non_trainable
        stacked = lambda place: tf.zeros([count, *specs[place].shape], specs[place].dtype)
        moments = tf.nest.map_structure(stacked, self.model.places)
        return {KEY: Memory(tf.ones([]), tf.zeros([count]), tf.zeros([count]), moments)}

    def before(self, state: tff.Value) -> tff.Value:
        @tff.tensorflow.computation
        def leave_out_active(state: Any) -> Any:
            memory, (is_active, size) = state.client_work[KEY], self._active(state)
            others = tf.where(is_active, 0.0, memory.sizes)
            memory = memory._replace(share=size / (size + tf.reduce_sum(others)))
            return self._with_pooled(state, memory, others)

        return tff.federated_map(leave_out_active, state)

    def block_share(self, work: collections.OrderedDict) -> Any:
        return work[KEY].share

    def after(self, before: Any, stepped: Any, updated: tf.Tensor) -> Any:
        memory, (is_active, size) = before.client_work[KEY], self._active(before)
        measured = is_active & updated
        rounds = memory.rounds + tf.cast(measured, tf.float32)
        step = tf.where(measured, tf.maximum(1 / tf.maximum(rounds, 1), _LEAST_STEP), 0.0)

        def remember(old: Moments, sent: Moments, received: Moments) -> Moments:
            variance = tf.nn.relu(received.variance - (received.mean - sent.mean) ** 2)
            rate, gap = _by_block(step, old.mean), received.mean - old.mean
            return Moments(
                old.mean + rate * gap, (1 - rate) * (old.variance + rate * gap**2) + rate * variance
            )

        moments = list(map(remember, memory.moments, self._of(before), self._of(stepped)))
        sizes = tf.where(measured, size, memory.sizes)
        return self._with_pooled(stepped, Memory(memory.share, sizes, rounds, moments), sizes)

    def _active(self, state: Any) -> tuple[tf.Tensor, tf.Tensor]:
        hparams = self._replay.get_hparams(state.finalizer)
        is_active = tf.equal(tf.range(self._replay.num_blocks), hparams["block"])
        return is_active, hparams["block_size"]

    def _of(self, state: Any) -> list[Moments]:
        others = state.global_model_weights.non_trainable
        return tf.nest.map_structure(lambda place: others[place], self.model.places)

    def _with_pooled(self, state: Any, memory: Memory, sizes: tf.Tensor) -> Any:
        """Stores `memory` in the state, and sets the model's statistics to its pooled ones."""
        others, total = list(state.global_model_weights.non_trainable), tf.reduce_sum(sizes)
        new = [pooled(layer, tf.math.divide_no_nan(sizes, total)) for layer in memory.moments]
        for place, value in zip(*map(tf.nest.flatten, (self.model.places, new))):
            others[place] = tf.where(total > 0, value, others[place])
        return state._replace(
            global_model_weights=state.global_model_weights._replace(non_trainable=tuple(others)),
            client_work=collections.OrderedDict(state.client_work, **{KEY: memory}),
        )


def choose(model: PureModel, shared: SharedWeights, server_optimizer: Any) -> Statistics:
    """Returns `BlockStatistics` if a replay meets shared, trainable BatchNorm; else the default."""
    whole = model.keras_model.trainable_weights, model.keras_model.non_trainable_weights
    travelling = set(map(id, shared.of(whole).non_trainable))
    layers = [
        layer
        for layer in private.layers_of(model.keras_model)
        if isinstance(layer, keras.layers.BatchNormalization)
        and layer.built
        and layer.trainable
        and id(layer.moving_mean) in travelling
    ]
    is_replay = bool(getattr(server_optimizer, "num_blocks", 0))
    if layers and is_replay:
        return BlockStatistics(MixedNormModel(model, layers), server_optimizer)
    return Statistics(model)


def pooled(blocks: Moments, shares: tf.Tensor) -> Moments:
    """Returns the moments of the blocks together: the variance within them, plus that between."""
    shares = _by_block(shares, blocks.mean)
    mean = tf.reduce_sum(shares * blocks.mean, 0)
    return Moments(mean, tf.reduce_sum(shares * (blocks.variance + (blocks.mean - mean) ** 2), 0))


def _by_block(vector: tf.Tensor, like: tf.Tensor) -> tf.Tensor:
    return tf.reshape(tf.cast(vector, like.dtype), [-1] + [1] * (like.shape.rank - 1))
