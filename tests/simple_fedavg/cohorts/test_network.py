from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fed_core.errors import UserError
from simple_fedavg import Cohort, Network, Speeds

BYTE_A_SECOND = 8e-6


def shared_budget(cohort):
    """A round in which payloads grow as others leave. A client's data is its share and examples."""
    absent = cohort.absent or {}
    shares = {id_: share for id_, (share, _) in cohort.items() if id_ not in absent}
    each = {
        "examples": [0 if id_ in absent else examples for id_, (_, examples) in cohort.items()],
        "uplink_bytes": [
            absent[id_] if id_ in absent else 60 * shares[id_] // sum(shares.values())
            for id_ in cohort
        ],
        "downlink_bytes": [10] * len(cohort),
    }
    clients = {name: np.array(values, int) for name, values in each.items()}
    return SimpleNamespace(metrics={"clients": clients}, absent=absent)


def play(clients, number=1, **options):
    return Network(**options).run_round(number, Cohort(clients), shared_budget)


def test_a_round_lasts_as_long_as_its_slowest_client():
    own = {"a": Speeds(examples_per_second=1), "b": Speeds(2 * BYTE_A_SECOND)}
    usual = {"uplink_mbps": 5 * BYTE_A_SECOND, "downlink_mbps": 10 * BYTE_A_SECOND}
    output, seconds = play({"a": (1, 7), "b": (2, 9)}, client_speeds=own, **usual)
    assert output.metrics["clients"]["simulated_seconds"] == pytest.approx([1 + 7 + 4, 1 + 20])
    assert seconds == pytest.approx(21)
    assert play({}, **usual).seconds == 0 and play({"a": (1, 1)}).seconds is None


def test_a_payload_that_grows_once_a_straggler_has_left_can_be_late_too():
    clients = {"a": (3, 0), "b": (2, 2), "c": (1, 0), "d": (0, 99)}  # 30, 20 and 10 bytes at first.
    speeds = {"uplink_mbps": BYTE_A_SECOND, "examples_per_second": 1}
    output, seconds = play(clients, deadline=25.5, **speeds)
    assert (output.absent, seconds) == ({"a": 25, "d": 0, "b": 23, "c": 25}, 25.5)
    assert play(clients, deadline=30.5, **speeds).output.absent == {"d": 0}


@given(st.lists(st.tuples(st.integers(1, 9), st.integers(0, 30)), max_size=8), st.floats(1, 99))
def test_whoever_counts_was_on_time(clients, deadline):
    speeds = {"uplink_mbps": BYTE_A_SECOND, "examples_per_second": 2, "speed_skew": 1}
    output, seconds = play(dict(enumerate(clients)), deadline=deadline, **speeds)
    each = output.metrics["clients"]
    for id_, (sent, examples) in enumerate(zip(each["uplink_bytes"], each["examples"])):
        up, _, computing = Network(**speeds).speeds(id_)
        assert sent * BYTE_A_SECOND / up + examples / computing <= seconds * (1 + 1e-9)
    assert seconds <= deadline


def test_speeds_are_log_normal_and_follow_the_seed_and_the_id():
    network = Network(uplink_mbps=2, downlink_mbps=8, examples_per_second=50, speed_skew=0.7)
    logs = np.log([network.speeds(id_) for id_ in range(2500)]) - np.log([2, 8, 50])
    assert np.all(abs(logs.mean(0)) < 4 * 0.7 / 50) and np.all(abs(logs.std(0) - 0.7) < 0.04)
    assert np.allclose(logs[:, 0], logs[:, 1]) and abs(np.corrcoef(logs.T)[0, 2]) < 4 / 50
    assert network.speeds(np.int64(3)) == network.speeds(3) != network.speeds("3")
    assert Network(uplink_mbps=2, speed_skew=0.7, seed=1).speeds(3)[0] != network.speeds(3)[0]


def test_dropout_is_a_fresh_coin_for_each_client_and_round():
    clients = dict.fromkeys(range(400), (1, 1))
    first, again, second = (play(clients, n, client_dropout=0.3).output.absent for n in (1, 1, 2))
    assert first == again and not any(first.values())
    for count, chance in ((len(first), 0.3), (len(first.keys() & second), 0.09)):
        assert abs(count - 400 * chance) < 4 * np.sqrt(400 * chance * (1 - chance))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"deadline": 3}, "need a speed"),
        ({"uplink_mbps": 0}, "uplink_mbps must be"),
        ({"client_dropout": 2}, "from 0 to 1"),
        ({"client_speeds": {"a": Speeds(-1)}}, "uplink_mbps of client 'a'"),
        ({"client_speeds": {"a": 3}}, "give a Speeds"),
        ({"client_speeds": {"b": Speeds(1)}}, "lacks the client 'a'"),
        ({"client_speeds": {"a": Speeds(1)}, "speed_skew": 1}, "not both"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(UserError, match=message):
        play({"a": (1, 1)}, **options)
