import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import fed_runtime
from fed_core.errors import UserError

# Ray can probe the network as it starts, so it gets one that has only loopback.
CONFINE = ["unshare", "-rn", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]


def test_two_nodes_lost_workers_a_busy_cluster_and_a_private_instance(gpu_stand_in):
    if subprocess.run([*CONFINE, "true"], capture_output=True).returncode:
        pytest.skip("needs `unshare -rn` and `ip`, to keep Ray off the network")
    done = subprocess.run(
        [
            *CONFINE,
            sys.executable,
            Path(__file__).with_name("ray_scenario.py"),
            json.dumps(gpu_stand_in),
        ],
        capture_output=True,
        text=True,
        timeout=500,
        env={**os.environ, "RAY_USAGE_STATS_ENABLED": "0", "CUDA_VISIBLE_DEVICES": "99"},
    )
    assert done.returncode == 0, done.stderr[-3000:]
    found = json.loads(done.stdout.splitlines()[-1])
    assert found["describe"] == "ray runtime: 2 CPU worker(s) on 2 node(s)"
    assert max(found["plain_gap"], found["dataset_gap"], found["combined_gap"]) < 1e-5
    assert found["times_sent"] == 1
    assert found["failed_client"] == 9
    assert re.search("/absent.* Ray's node .* shared --cache_dir", found["absent_file"])
    assert found["grown"] == 3 and found["gap_when_grown"] < 1e-5
    assert found["worker_died"] and found["gap_after_loss"] == 0
    assert found["gap_out_of_memory"] == 0 and found["gap_when_busy"] == 0
    assert "Using the Ray cluster's cores" in found["gpu_warning"]
    assert found["gpu_describe"].startswith("ray runtime: 1 GPU worker(s) on 1 node(s), TF32")
    assert found["gpu_gap"] < 1e-5 and found["gpu_steps"] == 3 * 37
    waiting, started = found["busy_warnings"]
    assert "needs a free CPU" in waiting and started.startswith("1 of 2 Ray workers")
    assert found["private_sum"] == 6
    assert found["addresses"] == ["127.0.0.1"]
    assert found["left_behind"] == []


@pytest.mark.parametrize("address", ["ray://127.0.0.1:10001", "http://127.0.0.1:8265"])
def test_the_addresses_of_ray_client_and_the_dashboard_are_refused_by_name(address, monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", address)
    for given in (address, "auto"):
        with pytest.raises(UserError, match=f"{address}. is an address of Ray Client.*HOST:PORT"):
            fed_runtime.set_ray_context(given)
