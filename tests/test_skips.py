import os
import subprocess
import sys
from pathlib import Path

TESTS = """
import pytest

@pytest.fixture
def lacking():
    pytest.skip("no such thing")

def test_by_fixture(lacking): pass

@pytest.mark.skipif(True, reason="no such thing")
def test_by_mark(): pass

def test_in_body(): pytest.skip("no such thing")

def test_that_runs(): pass
"""


def test_in_ci_every_kind_of_skip_is_a_failure(tmp_path):
    (tmp_path / "conftest.py").write_text(Path(__file__).with_name("conftest.py").read_text())
    (tmp_path / "test_a.py").write_text(TESTS)
    (tmp_path / "test_b.py").write_text("import pytest\npytest.importorskip('no_such_module')")
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "--continue-on-collection-errors"],
        cwd=tmp_path,
        env={**os.environ, "CI": "true"},
        capture_output=True,
        text=True,
    )
    assert "1 failed, 1 passed" in done.stdout and "3 errors" in done.stdout, done.stdout
    assert "In CI a skip is a failure. Skipped: no such thing" in done.stdout
