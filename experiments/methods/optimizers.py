"""The clients' and the server's optimizers, with the server's replay and averages."""

import block_replay
import simple_fedavg
from experiments import models
from experiments.config.settings import Plan, Settings
from experiments.methods import user_parts
from fed_core.imports import tff
from fed_data import FederatedData
from simple_fedavg.fed_avg import Optimizer
from simple_fedavg.process import CohortProcess
from simple_fedavg.rounds import State

_SERVER_RATES = {"momentum": 0.3, "nesterov": 0.7, "adam": 0.01, "yogi": 0.01, "adagrad": 0.01}
_ADAPTER_RATES = {"adam": 0.005, "yogi": 0.005}
_ADAPTIVE_CLIENT_RATE = 0.003
_OF_ADAPTERS = {"beta_1": 0.8, "epsilon": 1e-7}  # Their updates are tiny, and their runs short.
_ADAMW_DECAY, _ADAMW_BETA_2 = 0.1, 0.95  # The usual ones for language models.
_PRIOR = 30  # A prior on the weights counts as one over the rows.
_MOST_DECAY = 0.05  # Far more shrinks the model to a constant.


def defaults(given: Settings, data: FederatedData, model: models.Choice) -> dict[str, float]:
    """Returns the rates, and the weight decay that keeps `wide_deep` from learning a table's noise.

    A private run has no decay: its noise bounds what it learns of a row, and its count is secret.
    """
    client_rates = {
        "momentum": float(f"{model.learning_rate * (1 - given.client_momentum) ** 0.5:.3g}"),
        "adam": _ADAPTIVE_CLIENT_RATE,
        "yogi": _ADAPTIVE_CLIENT_RATE,
        "adamw": _ADAPTIVE_CLIENT_RATE,
    }
    server_rates = _SERVER_RATES | (_ADAPTER_RATES if model.tuning else {})
    decay = min(_PRIOR / sum(labels.size for _, labels in data.clients.values()), _MOST_DECAY)
    decays = model.name == "wide_deep" and given.dp == "none"
    decay = _ADAMW_DECAY if given.client_optimizer == "adamw" else decay * decays
    return {
        "client_learning_rate": client_rates.get(str(given.client_optimizer), model.learning_rate),
        "server_learning_rate": server_rates.get(str(given.server_optimizer), 1.0),
        "weight_decay": float(f"{decay:.2g}"),
    }


def of_clients(plan: Plan, rate: float) -> Optimizer:
    """Returns the clients' optimizer. A user's has the plan's rate, and a built-in one `rate`."""
    if plugin := plan.plugins.get("client_optimizer"):
        return user_parts.optimizer(plugin, plan.client_learning_rate)
    if plan.client_optimizer == "adamw":
        return _built_in("adamw", rate, 0, beta_2=_ADAMW_BETA_2, weight_decay=plan.weight_decay)
    return _built_in(str(plan.client_optimizer), rate, plan.client_momentum)


def gradient_decay(plan: Plan) -> float:
    """Returns the weight decay that is added to gradients. AdamW has its own."""
    return 0.0 if plan.client_optimizer == "adamw" else plan.weight_decay


def of_server(plan: Plan, num_blocks: int) -> Optimizer:
    """Returns the server's optimizer, inside its replay and its average.

    A built-in one gets its rate and momentum from `with_rates`.
    """
    if plugin := plan.plugins.get("server_optimizer"):
        optimizer = user_parts.optimizer(plugin, plan.server_learning_rate)
    else:
        name = str(plan.server_optimizer)
        # An update is far smaller than a gradient, and often exactly 0 under sampling.
        small = {"beta_2": 0.99, "epsilon": 1e-3} | (_OF_ADAPTERS if plan.is_pretrained else {})
        small = {"initial_preconditioner_value": 1e-6} if name == "adagrad" else small
        optimizer = _built_in(name, 1.0, 0.9, **small)
    if plan.replay == "gaussian":
        optimizer = block_replay.GaussianReplay(num_blocks, optimizer, seed=plan.random_seed)
    elif plan.replay == "covariance":
        optimizer = block_replay.CovarianceReplay(num_blocks, optimizer)
    if plan.recent_average:
        optimizer = block_replay.RecentAverage(optimizer)
    if plan.cycle_average:
        optimizer = block_replay.CycleAverage(num_blocks * plan.rounds_per_block, optimizer)
    return optimizer


def with_rates(plan: Plan, process: CohortProcess, state: State) -> State:
    """Sets the built-in optimizers' rates in a first state, so that one process serves them all."""
    hparams = process.get_hparams(state)
    if "client_optimizer" not in plan.plugins:
        hparams["client_work"]["learning_rate"] = plan.client_learning_rate
    if "server_optimizer" not in plan.plugins:
        hparams["finalizer"]["learning_rate"] = plan.server_learning_rate
    if plan.server_optimizer in ("momentum", "nesterov"):
        hparams["finalizer"]["momentum"] = plan.server_momentum
    return process.set_hparams(state, hparams)


def _built_in(name: str, rate: float, momentum: float, **of_adaptive: float) -> Optimizer:
    if name in ("sgd", "momentum"):
        return tff.learning.optimizers.build_sgdm(rate, momentum if name == "momentum" else None)
    if name == "nesterov":
        return simple_fedavg.Nesterov(rate, momentum)
    return getattr(tff.learning.optimizers, f"build_{name}")(rate, **of_adaptive)
