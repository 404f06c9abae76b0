import types

import numpy as np
import pytest

from block_replay import CycleAverage, GaussianReplay, averaged_weights
from fed_core.errors import UserError
from fed_core.imports import tff


def averaged(run):
    current = tff.learning.models.ModelWeights([run.weights], ["statistics"])
    return averaged_weights(types.SimpleNamespace(get_model_weights=lambda _: current), run.state)


@pytest.mark.parametrize("cycle", [1, 4, 10, 25, 37])
def test_it_is_the_mean_of_a_whole_cycle_that_ended_under_a_tenth_of_a_cycle_ago(drive, cycle):
    run, history = drive(CycleAverage(cycle), [7.0]), []
    assert averaged(run) == ([7.0], ["statistics"])
    for done, update in enumerate(np.random.default_rng(0).normal(size=3 * cycle), 1):
        assert run.step(update) == pytest.approx(update, abs=1e-5)
        history.append(run.weights[0])
        ends = [done] if done % cycle == 0 else range(done, done - -(-cycle // 10), -1)
        windows = [history[max(0, end - cycle) : end] if end > 0 else history[-1] for end in ends]
        (mean,), statistics = averaged(run)
        assert min(abs(mean - np.mean(window)) for window in windows) < 1e-5
        assert (mean.dtype, statistics) == (np.float32, ["statistics"])


def test_it_needs_a_cycle_average(drive):
    with pytest.raises(UserError, match="one CycleAverage"):
        averaged(drive(GaussianReplay(2), [0.0]))
