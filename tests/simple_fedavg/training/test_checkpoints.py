import collections
import json
import pathlib

import hypothesis
import numpy as np
import pytest
from hypothesis import strategies as st

from fed_core.errors import UserError
from fed_core.imports import tf, tff
from simple_fedavg.training.checkpoints import Checkpoint, Checkpoints

SAMPLE = pathlib.Path(__file__).parent / "checkpoints_v1"


def state(value):
    return collections.OrderedDict(w=[np.full((2, 3), value, np.float32)], step=np.int64(value))


def filled(folder, rounds):
    checkpoints = Checkpoints(folder)
    for number in rounds:
        checkpoints.save(Checkpoint(number, state(number), {"n": number}))
    return checkpoints


def test_keeps_the_last_few(tmp_path):
    assert Checkpoints(tmp_path / "absent").load(state(0)) is None
    checkpoints = filled(tmp_path, [1, 9, 10, 11])
    assert checkpoints.rounds() == [9, 10, 11]
    np.testing.assert_equal(checkpoints.load(state(0)), Checkpoint(11, state(11), {"n": 11}))


def test_every_kind_of_leaf_comes_back(tmp_path):
    half = np.array([1.5, -2], tf.bfloat16.as_numpy_dtype)
    inner = tff.structure.Struct([("a", np.float64(0.1)), ("b", ())])
    saved = [half, np.array([b"x", b"yz"], object), np.bool_(True), tf.constant([1]), inner]
    Checkpoints(tmp_path).save(Checkpoint(1, saved, {}))
    loaded = Checkpoints(tmp_path).load(saved).state
    assert loaded[0].dtype == half.dtype
    assert [np.asarray(leaf).tolist() for leaf in loaded[:4]] == [
        [1.5, -2],
        [b"x", b"yz"],
        True,
        [1],
    ]
    assert loaded[4] == {"a": 0.1, "b": ()}


@hypothesis.settings(max_examples=150)
@hypothesis.given(share=st.floats(0, 0.999), bit=st.integers(-1, 7))
def test_damage_never_gives_a_wrong_state(tmp_path_factory, share, bit):
    checkpoints = filled(tmp_path_factory.mktemp("damage"), [1, 2])
    newest = max(checkpoints.folder.iterdir())
    data = bytearray(newest.read_bytes())
    at = int(share * len(data))
    data[at:] = b"" if bit < 0 else bytes([data[at] ^ 1 << bit]) + data[at + 1 :]
    newest.write_bytes(data)
    number, loaded, notes, *_ = checkpoints.load(state(0))
    np.testing.assert_equal((loaded, notes), (state(number), {"n": number}))
    assert number == 1 or bit >= 0  # A flip may hit a byte that means nothing, such as a date.
    assert checkpoints.rounds()[-1] == number


def test_refusals_leave_the_files_alone(tmp_path):
    checkpoints, path = filled(tmp_path, [1]), tmp_path / "round_00000001.npz"
    with pytest.raises(UserError, match=r"state/w/0 is \(2, 3\) there and \(4,\) here"):
        checkpoints.load(state(0) | {"w": [np.zeros(4, np.float32)]})
    np.savez(path, fedlean=json.dumps({"format": 6}))
    with pytest.raises(UserError, match="newer release"):
        checkpoints.load(state(0))
    np.savez(path, fedlean=np.array({"format": 1}, object))  # A pickle is never opened.
    with pytest.raises(UserError, match="Every checkpoint"):
        checkpoints.load(state(0))
    assert list(tmp_path.iterdir()) == [path]


def test_version_1_still_opens():
    np.testing.assert_equal(Checkpoints(SAMPLE).load(state(0)), Checkpoint(7, state(7), {"n": 7}))
