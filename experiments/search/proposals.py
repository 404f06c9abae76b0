"""Proposes the next point, by Optuna's tree-structured Parzen estimator."""

from collections.abc import Iterator, Mapping, Sequence

import optuna

from experiments.search.space import Axis, Point

_ATTEMPTS = 30


def points(axes: Mapping[str, Axis], known: Sequence[tuple[Point, float]]) -> Iterator[Point]:
    """Yields points that promise a low cost, given the costs so far. Some may be known already.

    The study is made anew each time, since every cost changes when the reference does.
    """
    rungs: dict[str, optuna.distributions.BaseDistribution] = {
        name: optuna.distributions.IntDistribution(0, len(axis.values) - 1)
        for name, axis in axes.items()
    }
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    sampler = optuna.samplers.TPESampler(n_startup_trials=1, multivariate=True, seed=len(known))
    study = optuna.create_study(sampler=sampler)
    optuna.logging.set_verbosity(verbosity)
    for point, cost in known:
        study.add_trial(optuna.create_trial(params=point, distributions=rungs, value=cost))
    for _ in range(_ATTEMPTS):
        yield study.ask(rungs).params
