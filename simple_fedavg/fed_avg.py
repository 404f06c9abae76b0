"""Federated averaging as one federated computation.

McMahan et al., Communication-Efficient Learning of Deep Networks from Decentralized Data, 2017.
"""

import functools
import secrets
from collections.abc import Callable, Sequence
from typing import TypeAlias

from fed_core import collector, delivery, distribution, optimizers, seeds
from fed_core.checks import check_positive
from fed_core.errors import UserError
from fed_core.imports import keras, tff
from fed_core.weights import Nest
from simple_fedavg import block_statistics, combinations, downlink, process
from simple_fedavg.aggregation import tff_adapter
from simple_fedavg.aggregation.mean import MeanFactory
from simple_fedavg.aggregation.robust.factory import RobustFactory
from simple_fedavg.argument_types import Loss, MetricsFn
from simple_fedavg.attacks.forging import Forging
from simple_fedavg.attacks.kinds import Attack
from simple_fedavg.clients.ditto import Ditto
from simple_fedavg.clients.dp_sgd import DpSgd, PrivateTraining
from simple_fedavg.clients.fed_prox import FedProx
from simple_fedavg.clients.local_layers import Layers, LocalLayers, with_fresh_names
from simple_fedavg.clients.local_training import ClientSettings, LocalTraining
from simple_fedavg.clients.personal import Personal
from simple_fedavg.clients.rule import Chain, ClientRule, overrides
from simple_fedavg.coordinates import Change, Coordinates
from simple_fedavg.keras_model.pure_model import PureModel
from simple_fedavg.keras_model.shared_weights import SharedWeights
from simple_fedavg.relay import Relay, Relaying
from simple_fedavg.rounds import Round
from simple_fedavg.subspace import Subspace

Optimizer: TypeAlias = tff.learning.optimizers.Optimizer
_WEIGHTINGS = {"examples": True, "num_examples": True, "uniform": False}


@collector.paused()
def build_fed_avg(
    model_fn: Callable[[], keras.Model],
    loss: Loss,
    input_spec: Nest,
    *,
    algorithm: ClientRule | Sequence[ClientRule] | None = None,
    client_optimizer: Optimizer | None = None,
    server_optimizer: Optimizer | None = None,
    aggregator: tff.aggregators.AggregationFactory | None = None,
    distributor: downlink.Distributor | Relay | None = None,
    subspace: int | None = None,
    metrics_fn: MetricsFn | None = None,
    client_weighting: tff.learning.ClientWeighting | str = "examples",
    proximal_strength: float = 0.0,
    weight_decay: float = 0.0,
    clip_norm: float | None = None,
    local_layers: Layers | None = None,
    ditto_strength: float | None = None,
    dp_sgd: DpSgd | None = None,
    attack: Attack | None = None,
    seed: int | None = None,
) -> process.StatelessProcess | process.StatefulProcess:
    """Returns the TFF process of FedAvg for any Keras model. docs/python.md lists its metrics.

    The result is a `StatefulProcess` if the algorithm, the aggregator or a personal model keeps a
    state for each client, and otherwise a `LearningProcess`.

    Args:
        model_fn: Returns the model with its initial weights. With a `ChangeDistributor`, a subspace
            or local layers it is called again, to tell pretrained weights from seeded ones.
        loss: Anything that `compile` takes as its loss, or None for the model's compiled loss.
        input_spec: The `(features, labels)` specs of one batch.
        algorithm: A `ClientRule`, such as `Scaffold(num_clients)` or `FedProx(μ)`; FedAvg by
            default. In a list of rules, all but one may only change a step's `direction`.
        client_optimizer: A TFF optimizer, started afresh each round; SGD at 0.01 by default.
        server_optimizer: A TFF optimizer, given the mean update; SGD at 1.0 by default, or at
            a robust rule's own rate.
        aggregator: Averages the updates of the trainable weights; the plain mean by default.
        distributor: A `ChangeDistributor`, a `Relay`, or a function from the trainable weights'
            type to the process that sends them out.
        subspace: Trains in a seeded subspace of this many dimensions, and sends only coordinates.
        metrics_fn: Returns Keras metrics: a list for the first output, or a dict of lists by name.
        client_weighting: "examples" or "uniform", or a `tff.learning.ClientWeighting`.
        proximal_strength: Adds `FedProx` of this μ to the algorithm.
        weight_decay: Adds this times w to each gradient.
        clip_norm: Scales a client's update down to this L2 norm, before any sampling.
        local_layers: Layers that stay with each client: their names, or N for the last N.
        ditto_strength: Ditto's λ. Each client then also trains a whole model of its own.
        dp_sgd: Clips each example's gradient and adds noise, at each client; see docs/privacy.md.
        attack: What the attackers that a cohort marks send; see docs/privacy.md.
        seed: Fixes the starting weights and the dropout masks.
    """
    weighting = str(getattr(client_weighting, "name", client_weighting)).lower()
    if weighting not in _WEIGHTINGS:
        raise UserError(f"client_weighting is 'examples' or 'uniform', not {client_weighting!r}.")
    rules = [algorithm] if not isinstance(algorithm, Sequence | None) else [*(algorithm or ())]
    if check_positive("proximal_strength", proximal_strength, or_zero=True):
        rules.append(FedProx(proximal_strength))
    if not isinstance(dp_sgd, DpSgd | None):
        raise UserError(f"dp_sgd is a simple_fedavg.DpSgd or None, not {dp_sgd!r}.")
    if attack is not None and not (isinstance(attack, Attack) and attack.forges):
        raise UserError(
            f"attack must be one that forges updates, such as SignFlip(), not {attack!r}. One that "
            f"changes labels needs only Attackers.relabel."
        )
    training = functools.partial(PrivateTraining, dp_sgd) if dp_sgd else LocalTraining
    settings = ClientSettings(
        optimizers.or_sgd("client_optimizer", client_optimizer, 0.01),
        Chain.of(rules),
        _WEIGHTINGS[weighting],
        check_positive("weight_decay", weight_decay, or_zero=True),
        None if clip_norm is None else check_positive("clip_norm", clip_norm),
        seeds.check(seed),
    )
    aggregator, server_rate = tff_adapter.screening(aggregator or MeanFactory()), 1.0
    local_layers = None if local_layers == 0 else local_layers
    methods = combinations.Methods(
        settings.rules.main,
        settings.optimizer,
        server_optimizer,
        aggregator,
        attack,
        has_subspace=subspace is not None,
        has_local_layers=local_layers is not None,
        has_ditto=ditto_strength is not None,
        has_dp_sgd=dp_sgd is not None,
        has_relay=isinstance(distributor, Relay),
    )
    combinations.check(methods)
    if isinstance(aggregator, RobustFactory):
        distributor = distributor or aggregator.rule.downlink()
        server_rate = aggregator.rule.server_rate
    server_optimizer = optimizers.or_sgd("server_optimizer", server_optimizer, server_rate)
    if not isinstance(local_layers, int | None):
        model_fn = with_fresh_names(model_fn)
    sends_change = subspace is not None or isinstance(distributor, distribution.SendsChange | Relay)
    start_seed = secrets.randbits(32) if seed is None and sends_change else seed
    model = PureModel(model_fn, loss, input_spec, metrics_fn, start_seed)
    if not model.weight_specs.trainable:
        raise UserError("The model has nothing to train. Set trainable=True on at least one layer.")
    if any(spec.dtype.size < 4 for spec in model.weight_specs.trainable):
        raise UserError(
            "16-bit weights would overflow in the mean. Use the policy 'mixed_float16' or "
            "'mixed_bfloat16', which computes in 16 bits and keeps float32 weights."
        )
    personal = _personal(model, settings, local_layers, ditto_strength)
    shared = personal.shared
    coordinates = _coordinates(model, shared, subspace, start_seed if sends_change else None)
    travelling = shared.weight_specs._replace(trainable=coordinates.specs)
    statistics = block_statistics.choose(model, shared, server_optimizer)
    model = statistics.model
    local = training(model, settings, aggregator, shared, coordinates)
    create = aggregator.create_screened
    if overrides(local.rule, "after_upload") or methods.has_relay:
        create = functools.partial(delivery.mean_of, aggregator)
    parts = Round(
        model,
        statistics,
        personal,
        coordinates,
        Relaying(travelling, local.statistics, server_optimizer)
        if isinstance(distributor, Relay)
        else downlink.choose(travelling, local.statistics, distributor),
        local,
        Forging(attack, aggregator, local.statistics, seed) if attack else None,
        create(tff.types.tensorflow_to_type(travelling).trainable),
        server_optimizer,
    )
    combinations.check(methods, parts)
    return process.build(parts, methods)


def _coordinates(
    model: PureModel, shared: SharedWeights, subspace: int | None, start_seed: int | None
) -> Coordinates:
    """`start_seed` is None where the weights travel as they are."""
    if start_seed is None:
        return Coordinates(shared)
    reseeded = model.weights_from(int(start_seed) + 1)
    if subspace is None:
        return Change(shared, reseeded)
    return Subspace(shared, reseeded, subspace, int(start_seed))


def _personal(
    model: PureModel, settings: ClientSettings, layers: Layers | None, strength: float | None
) -> Personal:
    if strength is None:
        return Personal(model) if layers is None else LocalLayers(model, layers, settings.seed)
    return Ditto(model, settings, check_positive("ditto_strength", strength, or_zero=True))
