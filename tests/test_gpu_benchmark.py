import json
import subprocess
import sys
from pathlib import Path

SCRIPTS = Path(__file__).parents[1] / "benchmarks" / "gpu"


def test_a_recording_replays_without_tensorflow(xla_python, tmp_path):
    record = [sys.executable, SCRIPTS / "record.py", "table", tmp_path, "--rounds=1"]
    subprocess.run(record, check=True)
    replay = [xla_python, SCRIPTS / "replay.py", tmp_path, "--passes=1"]
    result = json.loads(subprocess.check_output(replay))
    assert result["error"] < 1e-4 and result["repeats"] and result["compilations"] == 1
