"""The private container in which a compiled Keras model keeps its losses."""

from collections.abc import Mapping
from typing import Any

from fed_core.compat import private
from fed_core.errors import UserError
from fed_core.imports import tf


def compiled(model: tf.keras.Model) -> tuple[Any, Any]:
    """Returns the `loss` and the `loss_weights` that `compile` was given, each or None."""
    given = model.compiled_loss
    return (None, None) if given is None else (given._user_losses, given._user_loss_weights)


class _NoMean:
    """Stands in for the metric in which Keras keeps the running loss."""

    def update_state(self, *_: Any, **__: Any) -> None:
        pass


class Losses(private.keras_compile_utils.LossesContainer):
    """Keras's loss container without its metrics. It refuses lists that Keras would truncate."""

    def __init__(self, losses: Any, weights: Any, output_names: Any) -> None:
        super().__init__(losses, weights, output_names, total_loss_mean=_NoMean())

    def of_outputs(self, outputs: Any) -> list[tf.keras.losses.Loss | None]:
        """Returns each output's loss, as an object."""
        if not self.built:
            self.build(outputs)
        return self._losses

    def by_output(self, labels: Any, outputs: Any) -> list[tuple[tf.Tensor | None, tf.Tensor]]:
        """Returns (labels, output) for each output, with the labels as Keras gives a metric."""
        labels = self._conform_to_outputs(outputs, labels)
        match = private.keras_compile_utils.match_dtype_and_rank
        return [
            (None if label is None else match(label, output, None)[0], output)
            for label, output in zip(tf.nest.flatten(labels), tf.nest.flatten(outputs))
        ]

    @tf.autograph.experimental.do_not_convert
    def __call__(
        self, y_true: Any, y_pred: Any, sample_weight: Any = None, regularization_losses: Any = None
    ) -> tf.Tensor | None:
        reductions = {loss.reduction == "none" for loss in self.of_outputs(y_pred) if loss}
        if True in reductions and (regularization_losses or False in reductions):
            raise UserError(
                "Keras cannot add a loss with reduction='none' to a regularizer or to a reduced "
                "loss. Use reduction='sum', which gives the same gradient."
            )
        return super().__call__(y_true, y_pred, sample_weight, regularization_losses)

    def _create_metrics(self) -> None:
        self._per_output_metrics = [None] * len(self._losses)

    def _conform_to_outputs(self, outputs: Any, given: Any) -> Any:
        names = list(outputs) if isinstance(outputs, Mapping) else self._output_names
        names = names or private.keras_compile_utils.create_pseudo_output_names(outputs)
        flat, count = tf.nest.flatten(given), len(tf.nest.flatten(outputs))
        by_name = isinstance(given, Mapping) and set(given) <= set(names)
        if len(flat) == 1 and not by_name and (count == 1 or not isinstance(given, Mapping)):
            given = flat[0]
        elif not by_name and (isinstance(given, Mapping) or len(flat) != count):
            found = list(given) if isinstance(given, Mapping) else len(flat)
            raise UserError(
                f"The model's outputs are {names}. Give labels, losses and loss weights once, as "
                f"one for each in that order, or by those names; found {found}."
            )
        return super()._conform_to_outputs(outputs, given)
