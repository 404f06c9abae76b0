"""An older run folder's numbers keep the last bits that pandas 2.3.3 gave them."""

import pytest

import fed_data
from fed_data.readers import files

IN_PANDAS_2 = {
    "0.12345678901234567": 0.1234567890123456,
    "-0.00012345678901234567": -0.0001234567890123,
    "1.5e-30": 1.5000000000000001e-30,
    "123456789.12345679": 123456789.1234568,
    "0.25": 0.25,
}


@pytest.mark.parametrize("mark", ".,")
@pytest.mark.parametrize("gap", ["", "none"])  # A word has the column parsed as text at first.
def test_only_an_older_run_s_numbers_are_rounded_as_pandas_2_did(tmp_path, mark, gap):
    rows = "".join(f"{cell.replace('.', mark)};n\n" for cell in (*IN_PANDAS_2, gap))
    (tmp_path / "a.csv").write_text("x;y\n" + rows)
    for is_older, expected in ((True, IN_PANDAS_2.values()), (False, map(float, IN_PANDAS_2))):
        options = fed_data.Options(missing="x=none", decimal=mark, legacy_reading=is_older)
        assert files.read(tmp_path / "a.csv", None, options).x.x.dropna().tolist() == [*expected]
