import pytest

from experiments.methods import client_speeds
from fed_core.errors import UserError


def read(tmp_path, text):
    (tmp_path / "speeds.csv").write_text(text)
    return client_speeds.read(tmp_path / "speeds.csv", ["007", "NA", "=c"], ["tested"])


@pytest.mark.parametrize(
    "text",
    [
        "id,uplink_mbps\n007,0.5\nNA,\n=c,3\n",
        "\ufeffUplink Mbps;Client;\r\n0,5;007;\r\n;NA;\r\n\r\n3;'=c;\r\n",
    ],
)
def test_ids_stay_as_they_are_written(tmp_path, text):
    speeds = {id_: own["uplink_mbps"] for id_, own in read(tmp_path, text).items()}
    assert speeds == {"007": 0.5, "NA": None, "=c": 3}


def test_an_accent_may_be_a_character_of_its_own(tmp_path):
    (tmp_path / "speeds.csv").write_text("id,uplink_mbps\nZu\u0308rich,2\n")
    assert list(client_speeds.read(tmp_path / "speeds.csv", ["Z\u00fcrich"])) == ["Z\u00fcrich"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("id,uplink_mbps\n7,1\nNA,1\n=c,1\ntested,1\n", "not have: '7', and has no row.*: '007'"),
        ("id,uplink\n007,1\n", "has the columns 'id', 'uplink'"),
        ("id,uplink_mbps\n007,1\n007,2\n", "row 3 repeats the id '007'"),
        ("id,uplink_mbps\n007,1\n,2\n", "row 3 has no id"),
        ("id,uplink_mbps\n007,0\n", "row 2 has '0' as uplink_mbps"),
        ("id;uplink_mbps\n007;1,5\nNA;2 Mbps\n", "row 3 has '2 Mbps'"),
    ],
)
def test_refusals(tmp_path, text, message):
    with pytest.raises(UserError, match=message):
        read(tmp_path, text)
