import numpy as np
import pandas as pd
import PIL.Image
import pytest

import fed_data
from experiments.config import data_messages
from fed_core.errors import UserError

PICTURES = np.random.default_rng(0).integers(1, 255, (60, 4, 4, 1), np.uint8)


def visits():
    """Five visits of each of 100 patients. The feature `number` gives the patient away."""
    patient = np.random.default_rng(0).permutation(np.repeat(np.arange(100), 5))
    columns = {"site": patient % 4, "patient_id": patient + 1000, "number": patient}
    return pd.DataFrame(columns | {"label": patient // 4 % 2})


def sides(data):
    """Returns the distinct examples of the training, validation and test rows."""
    parts = (list(data.clients.values()), [data.validation], [data.test])
    return [{row.tobytes() for rows in part if rows for row in rows[0]} for part in parts]


def are_apart(data):
    return len(set.union(*sides(data))) == sum(map(len, sides(data)))


@pytest.mark.parametrize(
    "options",
    [
        {"client_column": "site"},
        {"client_column": "site", "split": "ordered"},
        {"client_column": "site", "partition": "iid"},
        {"client_column": "patient_id"},
    ],
)
def test_a_group_stays_on_one_side(options):
    data = fed_data.load(visits(), group_column="patient_id", validation_fraction=0.1, **options)
    assert are_apart(data) and list(map(len, sides(data))) == [70, 10, 20]
    assert len(data.test[1]) == 100 and "patient_id" not in data.encoder.numeric


def test_a_repeated_id_stops_with_both_commands():
    stops = pytest.raises(data_messages.FlagsNeeded, match="ids repeat in 'patient_id'")
    with stops as caught, data_messages.flag_names():
        fed_data.load(visits(), client_column="site")
    offered = caught.value.flags, caught.value.other_flags
    assert offered == ("--group_column=patient_id", "--group_column=none")
    with pytest.raises(UserError, match="ids repeat"):
        fed_data.load(visits().assign(patient_id=lambda table: "P" + table.patient_id.astype(str)))
    assert not are_apart(fed_data.load(visits(), client_column="site", group_column="none"))


def test_an_id_that_cannot_cross_is_not_asked_about():
    table = visits()
    assert fed_data.load(table, client_column="site", split="clients").clients
    assert fed_data.load(table.drop_duplicates(), client_column="site").clients
    assert fed_data.load(table[:400], test=table[400:], validation_fraction=0.1).clients


def test_groups_that_the_source_has_parted_leave_the_test_set():
    table = visits()
    tested = pd.concat([table[table.number < 20], table[table.number == 50][:2]])
    data = fed_data.load(table[table.number >= 20], test=tested, group_column="patient_id")
    assert len(data.test[1]) == 100 and "leaves out 2 held-out rows" in data.description
    with pytest.raises(UserError, match="test set of The DataFrame would be empty"):
        fed_data.load(table, test=table[:9], group_column="patient_id")


def test_an_array_names_the_groups(tmp_path):
    patient = np.repeat(np.arange(50), 4)
    x = np.stack([patient, np.arange(200)], 1)
    np.savez(tmp_path / "a.npz", x=x, y=patient % 2, patient=patient)
    data = fed_data.load(tmp_path / "a.npz", group_column="patient", standardize=False)
    trained = {number for x, _ in data.clients.values() for number in x[:, 0]}
    assert len(trained) == 40 and trained.isdisjoint(data.test[0][:, 0])


@pytest.mark.parametrize("kind", ["arrays", "files", "strings", "table", "short table"])
def test_copies_stay_on_one_side(kind, tmp_path):
    count = 300 if kind == "table" else 60
    rows = np.random.default_rng(0).permutation(np.repeat(np.arange(count), 2))
    texts = np.array([f"a{n} b{n} c{n} d{n} e{n}" + " f" * (n % 3) for n in range(count)])
    if kind == "files":
        for number, row in enumerate(rows):
            (tmp_path / str(row % 2)).mkdir(exist_ok=True)
            PIL.Image.fromarray(PICTURES[row, ..., 0]).save(tmp_path / f"{row % 2}/{number}.png")
        source = tmp_path
    elif kind == "arrays":
        source = PICTURES[rows], rows % 2
    elif kind == "strings":
        source = texts[rows], rows % 2
    else:
        source = pd.DataFrame({"text": texts[rows], "label": rows % 2})
    data = fed_data.load(source, validation_fraction=0.1)
    train, validation, test = sides(data)
    assert train.isdisjoint(validation | test) and len(data.test[1]) == 0.4 * count
    train, _, test = sides(fed_data.load(source, group_column="none"))
    assert train & test


def test_data_without_copies_is_split_as_by_row():
    source = PICTURES, np.arange(60) % 2
    assert fed_data.load(source).digest == fed_data.load(source, group_column="none").digest


def test_with_domains_a_copy_moves_no_training_row():
    def load(x):
        return fed_data.load((x, np.arange(60) % 2), domains="*=0:255,label=0|1", partition="iid")

    plain = load(PICTURES)
    is_tested = [(picture / np.float32(255)).tobytes() in sides(plain)[2] for picture in PICTURES]
    changed = PICTURES.copy()
    changed[np.argmax(is_tested)] = PICTURES[np.argmin(is_tested)]
    copied = load(changed)
    np.testing.assert_equal(copied.clients, plain.clients)
    assert are_apart(copied) and len(copied.test[1]) == len(plain.test[1]) - 1


def test_with_domains_a_rows_group_moves_no_other_row():
    def parts(table):
        options = {"domains": "*=0:500,label=0|1", "validation_fraction": 0.1}
        table = table.assign(number=np.arange(500))
        return sides(
            fed_data.load(table, client_column="site", group_column="patient_id", **options)
        )

    table = visits()
    before = parts(table)
    assert 50 < len(before[2]) < 150 and len(before[2]) % 5 == len(before[1]) % 5 == 0
    for patient in (1, 1001, 1002):
        table.loc[0, "patient_id"] = patient
        assert all(len(one ^ other) <= 1 for one, other in zip(before, parts(table)))


def test_a_group_column_that_cannot_act_is_refused():
    for load, message in (
        (lambda: fed_data.load(visits(), group_column="label"), "cannot be the group"),
        (lambda: fed_data.load(visits(), group_column="ward"), "which is no column"),
        (lambda: fed_data.load(visits(), group_column="site", window=2), "takes no `group_column`"),
        (lambda: fed_data.load_dataset("digits", group_column="a"), "has no effect"),
    ):
        with pytest.raises(UserError, match=message):
            load()


def test_both_commands_load_where_the_id_is_the_only_feature():
    ratings = visits().drop(columns="number")
    with pytest.raises(UserError, match="It loads with `group_column='patient_id'`"):
        fed_data.load(ratings, client_column="site")
    with pytest.raises(UserError, match="rows of 0 features"):
        fed_data.load(ratings, client_column="site", drop_columns="patient_id")
