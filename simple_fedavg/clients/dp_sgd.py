"""DP-SGD at each client: every step descends (Σ clip(gᵢ) + N(0, z²C²I)) / B.

Abadi et al., Deep Learning with Differential Privacy, 2016. What a client sends depends only on its
noisy gradients and its number of steps, so any codec, sampler or aggregator may follow.
"""

import dataclasses
import math
from typing import Any, NamedTuple

from fed_core import seeds, validity
from fed_core.checks import check_positive, check_whole
from fed_core.errors import UserError
from fed_core.imports import tf
from fed_core.weights import Nest, Weights
from simple_fedavg.clients.local_training import ClientOutput, Instructions, LocalTraining, Progress
from simple_fedavg.keras_model import example_gradients
from simple_fedavg.keras_model.pure_model import ModelWeights, Pass, Tally


@dataclasses.dataclass(frozen=True)
class DpSgd:
    """The settings of DP-SGD, which protects each example. Give it to `build_fed_avg` as `dp_sgd`.

    The clients' batches must come from `fed_runtime.poisson_batched`.

    Attributes:
        clip_norm: C, the largest L2 norm of one example's gradient.
        noise_multiplier: z. The noise in a batch's sum has the standard deviation z·C.
        batch_size: B, the expected batch size. A batch's actual size is private, so it is not used.
    """

    clip_norm: float
    noise_multiplier: float
    batch_size: int

    def __post_init__(self) -> None:
        check_positive("clip_norm", self.clip_norm)
        check_positive("noise_multiplier", self.noise_multiplier, or_zero=True)
        check_whole("batch_size", self.batch_size, 1)


class _Counted(NamedTuple):
    progress: Progress  # That of plain training.
    steps: tf.Tensor


class PrivateTraining(LocalTraining):
    """Local training by DP-SGD. The arguments after the first are those of `LocalTraining`."""

    def __init__(self, dp_sgd: DpSgd, *args: Any) -> None:
        super().__init__(*args)
        self._dp_sgd = dp_sgd
        self._clipped_sum = example_gradients.trace(self._model, self._train, dp_sgd.clip_norm)
        self._train = self._noisy_pass

    def _noisy_pass(
        self, current: ModelWeights, tally: Tally, batch: Nest, seed: tf.Tensor, loss_scale: Nest
    ) -> tuple[Pass, Nest]:
        clip_norm, multiplier, batch_size = dataclasses.astuple(self._dp_sgd)
        # Constraints draw from seed + 1, and the examples from seed + 2 upwards.
        result = self._clipped_sum(current, tally, batch, seed + 2)
        gradients = tuple(
            total * (1 / batch_size) + _normal(total, clip_norm * multiplier / batch_size, seed - i)
            for i, total in enumerate(result.gradients)
        )
        return result._replace(gradients=gradients), loss_scale

    def _gradient_at(self, point: ModelWeights, *inputs: Nest) -> Weights:
        raise UserError(
            "The algorithm asks for a second gradient of each batch, which DP-SGD's noise and "
            "account do not cover. Remove one of them."
        )

    def _begin(self, start: ModelWeights, instructions: Instructions, kept: Nest) -> Nest:
        progress = super()._begin(start, instructions, kept)._replace(seed=seeds.secret())
        return _Counted(progress, tf.constant(0, tf.int64))

    def _step(self, counted: Nest, batch: Nest) -> Nest:
        progress = super()._step(counted.progress, batch)
        # Other offsets are added to both words of the seed, so this one makes each step's unique.
        return _Counted(progress._replace(seed=progress.seed + [0, 1]), counted.steps + 1)

    def _finish(
        self, start: ModelWeights, instructions: Instructions, kept: Nest, counted: Nest
    ) -> ClientOutput:
        """Finishes with a weight, validity and key that do not depend on the rows drawn."""
        end, steps = counted
        public = end.tally._replace(
            examples=steps * self._dp_sgd.batch_size, loss=tf.zeros_like(end.tally.loss)
        )
        blind = end._replace(tally=public, key=seeds.secret()[0])
        output = super()._finish(start, instructions, kept, blind)
        loss = tf.cast(end.tally.loss / tf.cast(end.tally.examples, tf.float64), tf.float32)
        return output._replace(
            sums=output.sums._replace(tally=validity.zero_unless(output.verdict.valid, end.tally)),
            summary=output.summary._replace(examples=end.tally.examples, loss=loss),
        )


def _normal(like: tf.Tensor, deviation: float, seed: tf.Tensor) -> tf.Tensor:
    """Returns Gaussian noise by the Box-Muller transform. TensorFlow's own op is slower."""
    size = like.shape.num_elements()
    uniform = tf.random.stateless_uniform([2, -(-size // 2)], seed, dtype=like.dtype, alg="philox")
    radius = tf.sqrt(tf.math.log(1 - uniform[0]) * (-2 * deviation**2))
    angle = uniform[1] * (2 * math.pi)
    values = tf.concat([radius * tf.sin(angle), radius * tf.cos(angle)], 0)
    return tf.reshape(values[:size], like.shape)
