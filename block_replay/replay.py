"""What the replays share: the blocks, their sizes, and a memory for each."""

import abc
import math
import numbers
from typing import Any, NamedTuple

import numpy as np

from block_replay import memories, old_checkpoints, wrapper
from block_replay.memories import Memories, Stored
from fed_core import packed
from fed_core.checks import check_whole
from fed_core.errors import UserError
from fed_core.imports import tf, tff
from fed_core.packed import Matrices

MAX_BLOCKS = 1000


class ReplayState(NamedTuple):
    """A round touches `active` and `others`; `stored` is touched only when the block changes."""

    block: tf.Tensor  # The block of the next round.
    block_size: tf.Tensor
    last_block: tf.Tensor  # The block of the last round.
    sizes: tf.Tensor  # 0 for a block that has had no round.
    rounds: tf.Tensor
    active: Any  # The memory of `last_block`.
    stored: Stored
    others: Any  # The inactive blocks' memories, weighted and combined.
    inner: Any

    @staticmethod
    def upgrade_checkpoint(arrays: dict[str, np.ndarray], prefix: str) -> None:
        """`Checkpoints` calls this with the arrays of a checkpoint before format 4."""
        old_checkpoints.upgrade(arrays, prefix)


class Replay(wrapper.Wrapper):
    """Gives `inner` the update a_b·g + Σ_{j≠b} a_j·(a guess at block j's update).

    Block b is active, and a is the sizes of the blocks seen so far, normalised. A visit is a run of
    rounds in one block. A subclass says what is remembered of a block, and how the guess is made.
    It sees all the weights as one float32 vector, and the update as another, so that neither its
    graph nor the number of tensors in its state grows with the model's depth. `model` is the layout
    of those vectors: a kernel is a matrix [fan_in, out], and a bias is [1, out].
    """

    _HPARAMS = ("block", "block_size")

    def __init__(self, num_blocks: int, inner: tff.learning.optimizers.Optimizer | None) -> None:
        super().__init__(inner)
        self._num_blocks = check_whole("num_blocks", num_blocks, 2, MAX_BLOCKS)

    @property
    def num_blocks(self) -> int:
        return self._num_blocks

    @abc.abstractmethod
    def _blank(self, model: Matrices) -> Any:
        """Returns the memory of a block that has had no round. `memories` describes its form."""

    @abc.abstractmethod
    def _observe(self, model: Matrices, memory: Any, weights: tf.Tensor, update: tf.Tensor) -> Any:
        """Returns the active block's memory after one more round."""

    def _close(self, model: Matrices, state: ReplayState, before: Any) -> Any:
        """Returns what is stored of `state.active` as its visit ends; it began as `before`."""
        return state.active

    @abc.abstractmethod
    def _combine(self, model: Matrices, stored: Memories, shares: tf.Tensor) -> Any:
        """Returns what `_recall` needs of all blocks; the active one has a share of 0."""

    @abc.abstractmethod
    def _recall(self, model: Matrices, state: ReplayState, weights: tf.Tensor) -> tf.Tensor:
        """Returns the weighted sum of the guesses, from `state.others`."""

    def initialize(self, specs: Any) -> ReplayState:
        model, sizes = _layout(specs), tf.zeros([self._num_blocks])
        active = self._blank(model)
        stored = memories.repeated(active, self._num_blocks)
        return ReplayState(
            block=tf.constant(0),
            block_size=tf.constant(1.0),
            last_block=tf.constant(0),
            sizes=sizes,
            rounds=tf.constant(0, tf.int64),
            active=active,
            stored=stored,
            others=self._combine(model, Memories(stored, active), sizes),
            inner=self._inner.initialize(specs),
        )

    def next(self, state: ReplayState, weights: Any, gradients: Any) -> tuple[ReplayState, Any]:
        gradients = tf.nest.map_structure(tf.convert_to_tensor, gradients)
        model, shapes = _layout(gradients), [own.shape for own in _filled(gradients)]
        state = self._enter(model, state)
        w, g = map(_as_vector, (weights, gradients))
        share = state.block_size / tf.reduce_sum(state.sizes)
        recalled = iter(packed.split(self._recall(model, state, w), shapes))
        mix = lambda own: tf.cast(share, own.dtype) * own + tf.cast(next(recalled), own.dtype)
        update = tf.nest.map_structure(lambda t: mix(t) if _filled(t) else t, gradients)
        inner, weights = self._inner.next(state.inner, weights, update)
        active = self._observe(model, state.active, w, g)
        return state._replace(rounds=state.rounds + 1, active=active, inner=inner), weights

    def _enter(self, model: Matrices, state: ReplayState) -> ReplayState:
        """Brings the memories in line with the hyperparameters, if those have changed."""
        block, size = tf.cast(state.block, tf.int32), tf.cast(state.block_size, tf.float32)
        is_active = tf.equal(tf.range(self._num_blocks), block)
        valid = tf.reduce_any(is_active) & (size > 0) & tf.math.is_finite(size)
        rule = f"block must be from 0 to {self._num_blocks - 1}, and block_size positive; found"
        with tf.control_dependencies([tf.debugging.Assert(valid, [rule, block, size])]):
            sizes = tf.where(is_active, size, state.sizes)
        same_block = tf.equal(block, state.last_block) | ~valid  # So no other error comes first.

        def switch() -> tuple:
            stored = Memories(state.stored, state.active)
            closed = self._close(model, state, stored[state.last_block])
            return stored[block], stored.replaced(state.last_block, closed)

        def change() -> tuple:
            active, stored = tf.cond(same_block, lambda: (state.active, state.stored), switch)
            shares = tf.where(is_active, 0.0, sizes / tf.reduce_sum(sizes))
            return active, stored, self._combine(model, Memories(stored, active), shares)

        same = same_block & tf.reduce_all(tf.equal(sizes, state.sizes))
        unchanged = lambda: (state.active, state.stored, state.others)
        active, stored, others = tf.cond(same, unchanged, change)
        return ReplayState(
            block, size, block, sizes, state.rounds, active, stored, others, state.inner
        )


def _filled(nest: Any) -> list[Any]:
    """Returns the tensors or specs that have elements; there is nothing to remember of others."""
    return [leaf for leaf in tf.nest.flatten(nest) if 0 not in leaf.shape]


def _layout(nest: Any) -> Matrices:
    shapes = [tuple(leaf.shape) or (1,) for leaf in _filled(nest)]
    return Matrices([(math.prod(shape[:-1]), shape[-1]) for shape in shapes])


def _as_vector(nest: Any) -> tf.Tensor:
    return packed.join([tf.cast(leaf, tf.float32) for leaf in _filled(nest)])


def change_block(
    process: tff.templates.IterativeProcess, state: Any, block: int, size: float
) -> Any:
    """Returns `state` with the replay's hyperparameters `block` and `block_size` set.

    It does what `process.set_hparams` would, but checks the values, copies no tensor and runs no
    computation. Naming the active block again changes nothing but its size. The blocks' stored
    memories become read-only, which lets the states of later rounds share them.

    Args:
        process: A process whose server optimizer is a replay, or wraps one.
        state: Its state.
        block: The block that the next rounds' data comes from, counted from 0.
        size: That block's weight in the objective, in any unit: its examples, for instance.
    """
    del process  # Its state says all.
    replay = wrapper.find(state, ReplayState, "GaussianReplay or CovarianceReplay")
    block = check_whole("block", block, 0, len(replay.sizes) - 1)
    if not (isinstance(size, numbers.Real) and 1e-30 <= float(size) <= 1e30):
        raise UserError(f"size must be a positive number, from 1e-30 to 1e30, not {size!r}.")
    changed = replay._replace(
        block=np.int32(block), block_size=np.float32(float(size)), stored=replay.stored.read_only()
    )
    return wrapper.replace(state, replay, changed)
