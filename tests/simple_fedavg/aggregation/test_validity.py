"""A bad client costs that client only, whatever the aggregator."""

import collections

import numpy as np
import pytest
import tensorflow_privacy

import compression
import fed_runtime
import simple_fedavg
from fed_core.errors import UserError
from fed_core.imports import keras, tf, tff
from simple_fedavg.aggregation import tff_adapter

aggregators = tff.aggregators
VECTOR, WEIGHT = tff.TensorType(np.float32, [2]), tff.TensorType(np.float32)
GOOD = [([1, -2], 1.0), ([3, 5], 3.0), ([-1, 0.5], 2.0)]
BAD = [([np.nan, 0], 1.0), ([1, np.inf], 1.0), ([3e38, 0], 5.0), ([9, 9], 0.0), ([9, 9], -1.0)]
BAD += [([9, 9], np.nan), ([9, 9], np.inf)]


def half():
    return compression.build_aggregator("float16")


def unweighted_as_weighted():
    return aggregators.as_weighted_aggregator(aggregators.UnweightedMeanFactory())


FACTORIES = {
    "mean": simple_fedavg.MeanFactory,
    "float16": half,
    "shared step": lambda: compression.build_aggregator("shared_step", seed=0),
    "importance": lambda: simple_fedavg.ImportanceSamplingFactory(2, half(), seed=0),
    "uniform": lambda: simple_fedavg.UniformSamplingFactory(2, unweighted_as_weighted(), seed=0),
    "TFF's mean": aggregators.MeanFactory,
    "TFF's sum": aggregators.SumFactory,
    "unweighted": aggregators.UnweightedMeanFactory,
    "clipped": lambda: aggregators.clipping_factory(2.0, aggregators.UnweightedMeanFactory()),
    "clipped, as weighted": lambda: aggregators.clipping_factory(2.0, unweighted_as_weighted()),
    "private": lambda: aggregators.DifferentiallyPrivateFactory.gaussian_fixed(0.0, 4.0, 2.0),
}


def aggregate(process, clients):
    values = [np.float32(value) for value, _ in clients]
    return process.next(process.initialize(), values, [weight for _, weight in clients])


@pytest.mark.parametrize("name", FACTORIES)
def test_the_result_is_that_of_the_good_clients_alone(name):
    factory = FACTORIES[name]()
    process = tff_adapter.screening(factory).create(VECTOR, WEIGHT)
    bad = BAD + [([1e6, 0], 1.0)] * (name in ("float16", "importance"))
    alone, output = aggregate(process, GOOD), aggregate(process, [*bad[:3], *GOOD, *bad[3:]])
    assert alone.result.any()
    np.testing.assert_allclose(output.result, alone.result, rtol=1e-6)
    if "clients_dropped" in output.measurements:
        assert output.measurements["clients_dropped"] == len(bad)
        assert list(np.flatnonzero(output.measurements["client_valid"])) == [3, 4, 5]


def clipping_by_arithmetic_steps():
    query = tensorflow_privacy.NoPrivacyQuantileEstimatorQuery(2.0, 0.5, 0.7)
    bound = aggregators.PrivateQuantileEstimationProcess(query)
    return aggregators.clipping_factory(bound, aggregators.UnweightedMeanFactory())


@pytest.mark.parametrize("factory", [tff.learning.robust_aggregator, clipping_by_arithmetic_steps])
def test_adaptive_bounds_follow_the_good_clients_alone(factory):
    stock = factory()
    weighted = isinstance(stock, aggregators.WeightedAggregationFactory)
    stock = stock.create(VECTOR, *[WEIGHT] * weighted)
    process = tff_adapter.screening(factory()).create(VECTOR, WEIGHT)
    columns = lambda clients: ([np.float32(v) for v, _ in clients], [w for _, w in clients])
    state, expected = process.initialize(), stock.initialize()
    for bad in (BAD, [], BAD[:1]):
        output = process.next(state, *columns(GOOD + bad))
        alone = stock.next(expected, *columns(GOOD)[: 1 + weighted])
        state, expected = output.state, alone.state
        np.testing.assert_allclose(output.result, alone.result, rtol=1e-5)
        np.testing.assert_allclose(tf.nest.flatten(state), tf.nest.flatten(expected), rtol=1e-5)
    after_nobody = process.next(state, *columns(BAD)).state
    assert tf.nest.flatten(after_nobody) == tf.nest.flatten(state)


def test_any_structure_is_screened():
    process = simple_fedavg.MeanFactory().create(
        tff.StructType([("b", VECTOR), ("a", WEIGHT)]), WEIGHT
    )
    client = lambda a: collections.OrderedDict(b=np.float32([1, 2]), a=a)
    result = process.next(process.initialize(), [client(4.0), client(np.nan)], [1.0, 1.0]).result
    assert [list(result["b"]), result["a"]] == [[1, 2], 4]


def one_round(aggregator, targets):
    """Each client's update is -0.2 times its target."""
    line = lambda: keras.Sequential([keras.layers.Dense(1, None, False, "zeros")])
    process = simple_fedavg.build_fed_avg(
        line,
        "mse",
        (tf.TensorSpec([None, 1]),) * 2,
        client_optimizer=tff.learning.optimizers.build_sgdm(0.1),
        aggregator=aggregator,
    )
    arrays = [(np.ones((2, 1), "f"), np.full((2, 1), y, "f")) for y in targets]
    state, metrics = process.next(process.initialize(), [fed_runtime.batched(a, 2) for a in arrays])
    return state.global_model_weights.trainable[0].item(), metrics


@pytest.mark.parametrize(
    ("factory", "bad"), [(aggregators.UnweightedMeanFactory, np.nan), (half, 1e6)]
)
def test_a_round_leaves_the_client_out_of_everything(factory, bad):
    weight, metrics = one_round(factory(), [1, bad, 4])
    assert weight == pytest.approx(0.5, rel=1e-3)
    assert (metrics["clients_dropped"], metrics["train"]["loss"]) == (1, 8.5)
    assert list(metrics["clients"]["valid"]) == [True, False, True]


def test_a_client_that_overflows_once_it_is_divided_by_its_probability_is_counted():
    sampler = simple_fedavg.UniformSamplingFactory(8, half(), seed=0)
    weight, metrics = one_round(sampler, 3e5 + np.arange(16))
    assert weight == 0 and 0 < metrics["clients_dropped"] < 16
    assert metrics["clients_dropped"] == np.sum(~metrics["clients"]["valid"])


class Own(aggregators.UnweightedAggregationFactory):
    def create(self, value_type):
        return aggregators.SumFactory().create(value_type)


@pytest.mark.parametrize("factory", [Own(), aggregators.as_weighted_aggregator(Own())])
def test_an_unweighted_aggregator_of_unknown_meaning_is_refused(factory):
    with pytest.raises(UserError, match="Own takes no weights"):
        one_round(factory, [1])


def test_a_subclass_s_own_create_is_called():
    class Clipped(simple_fedavg.MeanFactory):
        def create(self, value_type, weight_type):
            clipping = aggregators.clipping_factory(0.1, simple_fedavg.MeanFactory())
            return clipping.create(value_type, weight_type)

    assert one_round(Clipped(), [5])[0] == pytest.approx(0.1)


@pytest.mark.filterwarnings("ignore:fedlean simulates secure")
def test_tff_s_most_deeply_nested_aggregator_runs():
    weight, metrics = one_round(tff.learning.ddp_secure_aggregator(1e-3, 2), [0.1, 0.3])
    assert weight == pytest.approx(0.04, abs=2e-3) and metrics["clients_dropped"] == 0
