"""Ditto: Li et al., Fair and Robust Federated Learning Through Personalization, 2021."""

from fed_core.imports import tff
from simple_fedavg.clients import personal
from simple_fedavg.clients.local_training import ClientSettings
from simple_fedavg.clients.own_training import OwnTraining
from simple_fedavg.keras_model.pure_model import ModelWeights, PureModel


class Ditto(personal.Personal):
    """Each client also trains a personal model v, which is regularized towards the global model.

    On the round's batches, v descends ∇F(v) + λ(v - w), where w is the model that the client
    received. The training of the global model is unchanged. The paper initializes v before the
    first round; here v starts as the w of the client's first round, so a late client does not start
    from scratch.

    Args:
        model: The whole model.
        settings: The global model's training settings. v uses the same optimizer and weight decay.
        strength: λ.
    """

    def __init__(self, model: PureModel, settings: ClientSettings, strength: float) -> None:
        super().__init__(model)
        self._training = OwnTraining(
            model, settings.optimizer, strength, settings.weight_decay, settings.seed
        )
        self.client_specs = personal.own_specs(model.weight_specs)

    def next(
        self,
        start: tff.Value,
        instructions: tff.Value,
        kept: tff.Value,
        data: tff.Value,
        trained: tff.Value,
    ) -> tff.Value:
        return self._training.run(start, instructions, kept, data)

    def weights(self, global_weights: ModelWeights, kept: personal.Own) -> ModelWeights:
        return kept.weights if kept.rounds else global_weights
