import numpy as np
import pytest

import compression
from fed_core.errors import UserError
from fed_core.imports import tf, tff

TYPE = tff.TensorType(np.float32, [4])
VALUES = [np.float32([3, 4, 0, 0]), np.float32([0, 0, 0.5, 0]), np.zeros(4, np.float32)]


def run(factory):
    weighted = isinstance(factory, tff.aggregators.WeightedAggregationFactory)
    process = factory.create(TYPE, *[tff.TensorType(np.float32)] * weighted)
    return process.next(process.initialize(), VALUES, *[[1.0, 2.0, 1.0]] * weighted)


def test_clipping_around_a_codec_keeps_the_codec_s_bytes():
    codec = compression.build_aggregator("float16", measure_error=True)
    clipped = tff.aggregators.clipping_factory(1.0, codec)
    output = run(compression.declare_bytes(clipped, uplink=4, downlink=4))
    np.testing.assert_allclose(output.result, [0.15, 0.2, 0.25, 0], rtol=1e-3)
    measured = output.measurements
    # The frame, four float16 values, the weight and what was declared.
    assert list(measured["client_uplink_bytes"]) == [8 + 8 + 4 + 4, 8 + 8 + 4 + 4, 4 + 4]
    assert (measured["uplink_bytes"], measured["downlink_bytes"]) == (56, 12)
    assert measured["aggregate_error"] < 1e-6 and measured["inner"]["clipped_count"] == 1


def test_an_update_costs_its_size_or_what_is_declared():
    plain = run(compression.declare_bytes(tff.aggregators.MeanFactory())).measurements
    assert list(plain["client_uplink_bytes"]) == [20, 20, 4] and plain["clients_uploaded"] == 2
    sparse = compression.declare_bytes(
        tff.aggregators.UnweightedMeanFactory(), update=lambda x: 5 * tf.math.count_nonzero(x)
    )
    assert list(run(sparse).measurements["client_uplink_bytes"]) == [10, 5, 0]


def test_two_counts_of_the_same_update_are_refused():
    with pytest.raises(UserError, match="more than one count"):
        run(compression.declare_bytes(compression.build_aggregator("float16"), update=tf.size))
