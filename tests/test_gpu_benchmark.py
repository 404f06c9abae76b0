import json
import os
import subprocess
import sys
from pathlib import Path

SCRIPTS = Path(__file__).parents[1] / "benchmarks" / "gpu"


def test_a_recording_replays_without_tensorflow(tmp_path):
    record = [sys.executable, SCRIPTS / "record.py", "table", tmp_path / "table", "--rounds=1"]
    subprocess.run(record, check=True)
    for package in ("keras", "tensorflow", "tensorflow_federated"):
        (tmp_path / f"{package}.py").write_text("raise SystemExit(f'{__name__} was imported')")
    replay = [sys.executable, SCRIPTS / "replay.py", tmp_path / "table", "--passes=1"]
    output = subprocess.check_output(replay, env=os.environ | {"PYTHONPATH": str(tmp_path)})
    result = json.loads(output)
    assert result["error"] < 1e-4 and result["repeats"] and result["compilations"] == 1
