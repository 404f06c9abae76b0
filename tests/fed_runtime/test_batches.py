import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fed_runtime
from fed_core.errors import UserError
from fed_core.imports import tf, tff

ROWS = tff.TensorType(np.int64, [None])
JOIN = tff.tensorflow.computation(lambda a, b: tf.concat([a, b, [-1]], 0), ROWS, ROWS)
READ = tff.federated_computation(
    lambda data, start: tff.federated_map(
        tff.federated_computation(lambda d, s: tff.sequence_reduce(d, s, JOIN)), (data, start)
    ),
    tff.FederatedType(tff.SequenceType(ROWS), tff.CLIENTS),
    tff.FederatedType(ROWS, tff.CLIENTS),
)


@given(st.integers(0, 30), st.integers(1, 9), st.integers(1, 3), st.none() | st.integers(0, 9))
def test_each_epoch_has_each_row_once_and_keeps_its_short_batch(size, batch_size, epochs, seed):
    batches = list(
        fed_runtime.batched(np.arange(size), batch_size, epochs=epochs, shuffle_seed=seed)
    )
    sizes = [min(batch_size, size - start) for start in range(0, size, batch_size)]
    assert [len(batch) for batch in batches] == sizes * epochs
    rows = np.concatenate([[], *batches]).reshape(epochs, size)
    assert (np.sort(rows) == np.arange(size)).all()


def test_epochs_are_shuffled_afresh():
    first, second = fed_runtime.batched(np.arange(50), 50, epochs=2, shuffle_seed=0)
    assert list(first) != list(second)


@given(st.lists(st.tuples(st.integers(0, 20), st.integers(1, 9), st.integers(1, 7)), max_size=9))
def test_the_runtime_sees_the_batches_that_python_does(clients):
    data = [fed_runtime.batched(np.arange(n), b, steps=s, shuffle_seed=0) for n, b, s in clients]
    assert [len(client) for client in data] == [s if n else 0 for n, _, s in clients]
    seen = READ(data, [np.zeros(0, np.int64)] * len(data))
    assert [list(rows) for rows in seen] == [[x for b in c for x in (*b, -1)] for c in data]


@pytest.mark.parametrize(
    ("arrays", "batch_size"), [((np.zeros(3), np.zeros(4)), 2), (np.zeros(3), 0), (1.0, 1)]
)
def test_refusals(arrays, batch_size):
    with pytest.raises(UserError):
        fed_runtime.batched(arrays, batch_size)
