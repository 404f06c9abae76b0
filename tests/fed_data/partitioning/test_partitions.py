import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fed_core.errors import UserError
from fed_data.partitioning import partitions

LABELS = np.arange(6000) % 10


def rng(seed=0):
    return np.random.default_rng(seed)


@given(
    st.lists(st.integers(0, 5), min_size=1, max_size=60),
    st.floats(0, 1),
    st.floats(0, 10),
    st.sampled_from([1e-4, 0.5, 100]),
)
def test_every_row_is_dealt_and_no_client_is_empty(labels, share, skew, alpha):
    count = max(1, int(share * len(labels)))
    for owners in (
        partitions.iid(np.array(labels), count, rng(), skew),
        partitions.dirichlet(np.array(labels), count, rng(), skew, alpha),
    ):
        assert len(owners) == len(labels)
        assert set(owners) == set(range(count))


@given(st.integers(10, 80), st.integers(1, 10), st.floats(0, 4))
def test_each_client_has_exactly_its_number_of_labels(count, each, skew):
    owners = partitions.by_labels(LABELS, count, rng(), skew, each)
    assert [len(set(LABELS[owners == c])) for c in range(count)] == [each] * count


@pytest.mark.parametrize(
    "labels, count, each", [(LABELS, 4, 2), (LABELS, 5, 11), (LABELS[:20], 15, 2)]
)
def test_labels_that_cannot_be_dealt_are_refused(labels, count, each):
    with pytest.raises(UserError, match="labels_per_client"):
        partitions.by_labels(labels, count, rng(), 0, each)


def test_iid_sizes_are_even():
    assert set(np.bincount(partitions.iid(LABELS, 70, rng()))) == {85, 86}


@pytest.mark.parametrize("deal", [partitions.iid, partitions.dirichlet, partitions.by_labels])
def test_size_skew_is_the_sigma_of_log_sizes(deal):
    labels, extra = np.arange(200_000) % 2, [1e4] * (deal is partitions.dirichlet)
    sizes = np.bincount(deal(labels, 400, rng(), 0.8, *extra))
    assert np.log(sizes).std() == pytest.approx(0.8, abs=4 * 0.8 / np.sqrt(2 * 400))


@pytest.mark.parametrize("alpha", [0.1, 0.5, 5])
def test_dirichlet_shares_have_the_distribution_s_second_moment(alpha):
    labels = np.arange(200_000) % 200
    shares = np.zeros((200, 5))
    np.add.at(shares, (labels, partitions.dirichlet(labels, 5, rng(), 0, alpha)), 1 / 1000)
    squares = (shares**2).sum(1)
    error = squares.std() / np.sqrt(200)
    assert squares.mean() == pytest.approx((alpha + 1) / (5 * alpha + 1), abs=4 * error)
