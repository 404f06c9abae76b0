"""Local training whose result stays with the client, for Ditto and for fine-tuning."""

from fed_core.imports import tf, tff
from simple_fedavg.aggregation.mean import MeanFactory
from simple_fedavg.clients import personal
from simple_fedavg.clients.fed_prox import FedProx
from simple_fedavg.clients.local_training import (
    ClientSettings,
    Instructions,
    LocalTraining,
    Progress,
)
from simple_fedavg.clients.rule import Chain
from simple_fedavg.keras_model.pure_model import ModelWeights, PureModel
from simple_fedavg.keras_model.shared_weights import SharedWeights


class OwnTraining(LocalTraining):
    """Trains a client's own weights, with FedProx's proximal term towards the given ones.

    `run` takes and returns each client's `personal.Own`. A client with no weights of its own starts
    from those given. One that is empty, or whose training is not finite, keeps what it had.
    """

    def __init__(
        self,
        model: PureModel,
        optimizer: tff.learning.optimizers.Optimizer,
        pull: float,
        weight_decay: float,
        seed: int | None,
    ) -> None:
        rules = Chain.of([FedProx(pull)] if pull else [])
        settings = ClientSettings(optimizer, rules, True, weight_decay, None, seed)
        super().__init__(model, settings, MeanFactory(), SharedWeights(model))

    def _begin(
        self, start: ModelWeights, instructions: Instructions, kept: personal.Own
    ) -> Progress:
        progress = super()._begin(start, instructions, ())
        return progress._replace(current=personal.own_or(kept, start))

    def _finish(  # type: ignore[override]
        self, start: ModelWeights, instructions: Instructions, kept: personal.Own, end: Progress
    ) -> personal.Own:
        valid = (end.tally.examples > 0) & tf.math.is_finite(end.tally.loss)
        return personal.renewed(kept, end.current, valid)
