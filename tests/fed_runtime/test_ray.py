import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

# Ray can probe the network as it starts, so it gets one that has only loopback.
CONFINE = ["unshare", "-rn", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]


def test_two_nodes_a_lost_worker_and_a_private_instance():
    if subprocess.run([*CONFINE, "true"], capture_output=True).returncode:
        pytest.skip("needs `unshare -rn` and `ip`, to keep Ray off the network")
    done = subprocess.run(
        [*CONFINE, sys.executable, Path(__file__).with_name("ray_scenario.py")],
        capture_output=True,
        text=True,
        timeout=500,
        env={**os.environ, "RAY_USAGE_STATS_ENABLED": "0"},
    )
    assert done.returncode == 0, done.stderr[-3000:]
    found = json.loads(done.stdout.splitlines()[-1])
    assert found["describe"] == "ray runtime: 2 CPU worker(s) on 2 node(s)"
    assert max(found["plain_gap"], found["dataset_gap"], found["combined_gap"]) < 1e-5
    assert found["times_sent"] == 1
    assert found["failed_client"] == 9
    assert found["worker_died"] and found["gap_after_loss"] == 0
    assert found["private_sum"] == 6
    assert found["addresses"] == ["127.0.0.1"]
    assert found["left_behind"] == []
