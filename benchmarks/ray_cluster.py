"""Checks fedlean's commands on a Ray cluster of three hosts, while nodes are lost and join.

    python benchmarks/ray_cluster.py [CHECK ...]

It needs util-linux, iproute2, bindfs and the extras `ray` and `pretrained`, and about 10 minutes.

Each host is a set of namespaces, on a bridge that has no route out. The head runs the commands and
has no core for Ray; the two nodes have one each. Every host has its own /run/own, which holds its
working directory and its cache, and its own FUSE mount of /run/shared. That stands in for NFS: a
lock on a regular file reaches the other hosts, and a lock on a directory does not.

All files are in memory, and Linux ends all processes with this one, however it ends.
"""

import contextlib
import itertools
import os
import secrets
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import psutil

OWN, SHARED = Path("/run/own"), Path("/run/shared")
HEAD = "10.0.0.1"
ON_RAY = f"--runtime=ray --ray_address={HEAD}:6379"
ENDLESS = "--total_rounds=1000000"
PATIENCE_SECONDS = 300
NAMESPACES = "--net --mount --uts --pid --fork --kill-child --mount-proc"
MOUNTS = f"""
    mount -t tmpfs tmpfs {OWN}
    mount -t tmpfs tmpfs /dev/shm
    mount -t tmpfs tmpfs {SHARED}
    mkdir {OWN}/tmp
    bindfs --no-allow-other --multithreaded --enable-lock-forwarding /run/exported {SHARED}
    ip link set lo up
"""
ENVIRONMENT = {
    "HOME": f"{OWN}",
    "XDG_CACHE_HOME": f"{OWN}/cache",
    "TMPDIR": f"{OWN}/tmp",
    "RAY_TMPDIR": f"{OWN}/tmp",
    "RAY_AUTH_TOKEN": secrets.token_hex(32),  # This cluster's own, which every host gets.
    "RAY_USAGE_STATS_ENABLED": "0",
    "CUDA_VISIBLE_DEVICES": "",
    "PYTHONPATH": str(Path(__file__).resolve().parents[1]),
    "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
}
# Over 100 kB of weights, so that they travel through Ray's object store.
PLUG_IN = """
import keras

def model():
    return keras.Sequential([keras.layers.Dense(2048, "relu"), keras.layers.Dense(3)])
"""


class Failure(Exception):
    """A check has found something wrong."""


def require(condition: object, otherwise: str) -> None:
    if not condition:
        raise Failure(otherwise)


def shell(script: str, *prefix: str) -> None:
    done = subprocess.run([*prefix, "sh", "-ec", script], capture_output=True, text=True)
    require(done.returncode == 0, f"{script.strip()} failed: {done.stdout}{done.stderr}")


class Node:
    """A host that has joined the cluster with one core."""

    _numbers = itertools.count(2)

    def __init__(self) -> None:
        number = next(self._numbers)
        self.name, address = f"node{number}", f"10.0.0.{number}"
        setup = f"{MOUNTS}\n hostname {self.name}; echo ready; exec sleep infinity"
        command = ["unshare", *NAMESPACES.split(), "sh", "-ec", setup]
        self._unshare = subprocess.Popen(command, stdout=subprocess.PIPE, cwd="/")
        require(self._unshare.stdout.readline(), f"{self.name} has no namespaces")
        (first,) = psutil.Process(self._unshare.pid).children()
        self._pid = first.pid
        self.enter = ["nsenter", f"--target={first.pid}", "--net", "--mount", "--uts", "--pid"]
        shell(f"""
            ip link add {self.name} type veth peer name eth0 netns {first.pid}
            ip link set {self.name} master bridge0 up
        """)
        shell(
            f"""
            test ! -e {OWN}/work
            ip address add {address}/24 dev eth0
            ip link set eth0 up
            {ray_start(address, cores=1)} --address={HEAD}:6379
            """,
            *self.enter,
        )

    def processes(self) -> list[psutil.Process]:
        own, found = os.readlink(f"/proc/{self._pid}/ns/pid"), []
        for process in psutil.process_iter():
            with contextlib.suppress(OSError):  # It has just ended.
                found += [process] * (os.readlink(f"/proc/{process.pid}/ns/pid") == own)
        return found

    def runs_clients(self) -> bool:
        """Ray names a worker's process after the method that it is in."""
        for process in self.processes():
            with contextlib.suppress(psutil.Error):
                if "ray::Worker.run" in process.cmdline():
                    return True
        return False

    def leave(self) -> None:
        """Tells the head that it goes, which the head would otherwise take long to notice."""
        (raylet,) = (process for process in self.processes() if process.name() == "raylet")
        raylet.terminate()
        psutil.wait_procs([raylet], timeout=3)

    def freeze(self) -> None:
        """As in a power cut, its peers are told nothing, and its locks stay for now."""
        shell(f"ip link set {self.name} down")
        for process in self.processes():
            with contextlib.suppress(psutil.NoSuchProcess):
                process.suspend()

    def kill(self) -> None:
        """Ends its processes, which frees its locks."""
        self._unshare.kill()
        self._unshare.wait()


def ray_start(address: str, cores: int) -> str:
    return (
        f"ray start --node-ip-address={address} --num-cpus={cores} --num-gpus=0 "
        f"--object-store-memory={200 << 20} --disable-usage-stats"
    )


class Command:
    """One of fedlean's commands, started on the head or on `node`."""

    _numbers = itertools.count()

    def __init__(self, line: str, node: Node | None = None) -> None:
        self._log = OWN / f"command{next(self._numbers)}.log"
        with self._log.open("w") as log:
            words = [*(node.enter if node else []), *line.split(), "--noprogress"]
            self.process = subprocess.Popen(words, stdout=log, stderr=log)

    @property
    def output(self) -> str:
        return self._log.read_text()

    def until(self, what: str, condition: Callable[[], Any]) -> float:
        """Waits for something to happen while the command runs, and returns the seconds."""
        began = time.monotonic()
        while not condition():
            in_vain = self.process.poll() is not None and not condition()
            require(not in_vain, f"it ended before {what}:\n{self.output}")
            late = time.monotonic() - began > PATIENCE_SECONDS
            require(not late, f"{PATIENCE_SECONDS} s passed before {what}:\n{self.output}")
            time.sleep(0.05)
        return time.monotonic() - began

    def until_it_says(self, text: str) -> float:
        return self.until(f"it said {text!r}", lambda: text in self.output)

    def ends(self, status: int = 0) -> None:
        self.until("its end", lambda: self.process.poll() is not None)
        found = self.process.returncode
        require(found == status, f"its status is {found}, not {status}:\n{self.output}")

    def stop(self) -> None:
        """Has it save and end."""
        self.process.terminate()
        self.until_it_says("Stopped. Round")
        self.process.wait(PATIENCE_SECONDS)

    def refusal(self, *phrases: str) -> str:
        """Returns its error, which must be one line with these phrases."""
        self.ends(1)
        line = self.output.splitlines()[-1]
        is_clear = all(phrase in line for phrase in ("Error: ", *phrases))
        require(is_clear and "Traceback" not in self.output, f"it said:\n{self.output}")
        return line


class Cluster:
    """The nodes, which stay from one check to the next, and the commands of the current check."""

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self._commands: list[Command] = []

    def join(self) -> Node:
        self.nodes.append(Node())
        return self.nodes[-1]

    def kill(self, node: Node) -> None:
        self.nodes.remove(node)
        node.kill()

    def resize(self, count: int) -> None:
        while len(self.nodes) > count:
            self.nodes[0].leave()
            self.kill(self.nodes[0])
        while len(self.nodes) < count:
            self.join()

    def start(self, line: str, node: Node | None = None) -> Command:
        self._commands.append(Command(line, node))
        return self._commands[-1]

    def end_commands(self) -> None:
        while self._commands:
            process = self._commands.pop().process
            process.kill()
            process.wait()


def write_inputs(folder: Path) -> None:
    rng = np.random.default_rng(0)
    x = rng.normal(size=(400, 16))
    table = pd.DataFrame(x).add_prefix("x").assign(label=np.take([*"abc"], x[:, :3].argmax(1)))
    table.assign(client=rng.integers(8, size=len(x))).to_csv(folder / "rows.csv", index=False)
    (folder / "own.py").write_text(PLUG_IN)


def task(folder: Path = Path()) -> str:
    """Returns the flags for the data and the plug-in in `folder`."""
    return (
        f"--data={folder}/rows.csv --client_column=client --model={folder}/own.py:model "
        "--train_clients_per_round=6 --client_learning_rate=0.02 --rounds_per_eval=50"
    )


def rows(run: Path) -> list[str]:
    """Returns the complete lines of metrics.csv, from round 0 on."""
    path = run / "metrics.csv"
    return path.read_text().split("\n")[1:-1] if path.exists() else []


def saved_round(run: Path) -> int:
    return max((int(path.stem[6:]) for path in run.glob("checkpoints/round_*.npz")), default=0)


def require_same(run: Path, local: Path) -> None:
    """Compares the bits of the last state, and each round's loss."""

    def results(folder: Path) -> tuple[dict[str, bytes], list[str]]:
        with np.load(folder / f"checkpoints/round_{saved_round(folder):08d}.npz") as saved:
            state = {name: saved[name].tobytes() for name in saved if name.startswith("state")}
        return state, list(pd.read_csv(folder / "metrics.csv", dtype=str)["train_loss"][1:])

    require(results(run) == results(local), f"{run} differs from the local run")


def require_same_runs(comparison: Path, local: Path) -> int:
    """Compares two comparisons, and returns the number of their runs."""
    runs = [path.relative_to(local) for path in local.glob("*/seed_*")]
    require(runs, f"{local} has no runs")
    for run in runs:
        require_same(comparison / run, local / run)
    return len(runs)


def one_run(cluster: Cluster) -> Iterator[str]:
    """A run begins on an empty cluster, gains two nodes, and loses the first in mid-round."""
    cluster.resize(0)
    run, flags = Path("elastic"), f"{task()} --threads=2 --compression=drive"
    command = cluster.start(f"fedlean-train {flags} {ON_RAY} {ENDLESS} --output_dir={run}")
    command.until_it_says("Waiting up to")
    first = cluster.join()
    seconds = command.until("the first round", lambda: len(rows(run)) > 1)
    yield f"on an empty cluster, round 1 ended {seconds:.0f} s after a node had joined"

    second = cluster.join()
    seconds = command.until("the late node ran clients", second.runs_clients)
    yield f"with --threads=2, a late node ran clients after {seconds:.0f} s"

    command.until("the first node ran clients", first.runs_clients)
    first.freeze()
    cluster.kill(first)
    before = rows(run)
    seconds = command.until("the run went on", lambda: len(rows(run)) > len(before) + 10)
    command.stop()
    require(rows(run)[: len(before)] == before, "finished rounds were trained again")
    yield f"a node was lost in round {len(before)}: a pause of {seconds:.0f} s, no round repeated"

    rounds = saved_round(run)
    cluster.start(f"fedlean-train {flags} --total_rounds={rounds} --output_dir=alone").ends()
    require_same(run, Path("alone"))
    yield f"after all that, {rounds} rounds equal the local ones bit for bit"


def growth(cluster: Cluster) -> Iterator[str]:
    """With no --threads, a run takes the cores that it did not have at its start."""
    cluster.resize(1)
    command = cluster.start(f"fedlean-train {task()} {ON_RAY} {ENDLESS} --output_dir=growing")
    command.until_it_says("1 CPU worker(s)")
    seconds = command.until("the late node ran clients", cluster.join().runs_clients)
    command.stop()
    require("grown to 2 workers" in command.output, f"it did not say so:\n{command.output}")
    yield f"with no --threads, a late node ran clients after {seconds:.0f} s"


def dead_node(cluster: Cluster) -> Iterator[str]:
    """A run begins while the head still counts on a node that has died."""
    cluster.resize(1)
    command = cluster.start(f"fedlean-train {task()} {ON_RAY} --total_rounds=3 --output_dir=late")
    cluster.kill(cluster.nodes[0])
    command.until_it_says("has been marked dead")
    cluster.join()
    command.ends()
    yield "a run whose only worker was placed on a dead node went on when another joined"


def comparison(cluster: Cluster) -> Iterator[str]:
    """The data, the plug-in and the folder of a comparison are on the head alone."""
    cluster.resize(2)
    line = f"fedlean-compare {task()} --total_rounds=10 --seeds=0,1 --variant=plain:"
    line += " --variant=drive:--compression=drive"
    cluster.start(f"{line} --threads=2 {ON_RAY} --output_dir=by_round").ends()
    cluster.start(f"{line} --threads=2 --jobs=1 --output_dir=by_round_alone").ends()
    count = require_same_runs(Path("by_round"), Path("by_round_alone"))
    yield f"with no shared file, {count} runs of a plug-in equal the local ones bit for bit"

    command = cluster.start(f"{line} {ON_RAY} --jobs=2 --output_dir=unshared")
    yield f"--jobs with no shared folder: {command.refusal('node', 'shared --output_dir')}"
    command = cluster.start(f"{line} {ON_RAY} --jobs=2 --output_dir={SHARED}/half_shared")
    yield f"--jobs with no shared data: {command.refusal('node', 'rows.csv is missing')}"


def pretrained(cluster: Cluster) -> Iterator[str]:
    """A pretrained model's files, and the cache of its weights, are on the head alone."""
    sys.path.append(f"{ENVIRONMENT['PYTHONPATH']}/tests/support")
    import tiny_bases

    cluster.resize(2)
    rng = np.random.default_rng(0)
    texts = [" ".join(rng.choice(tiny_bases.WORDS[3:], 6)) for _ in range(200)]
    table = pd.DataFrame({"text": texts, "label": ["good" in text for text in texts]})
    table.assign(client=rng.integers(4, size=len(texts))).to_csv("texts.csv", index=False)
    line = "fedlean-train --data=texts.csv --client_column=client --total_rounds=3 --threads=2"
    line += f" --model={tiny_bases.bert(OWN / 'bert')}"
    cluster.start(f"{line} {ON_RAY} --output_dir=tuned").ends()
    cluster.start(f"{line} --output_dir=tuned_alone").ends()
    require_same(Path("tuned"), Path("tuned_alone"))
    yield "with no shared cache, 3 rounds of LoRA equal the local ones bit for bit"


def lock(cluster: Cluster) -> Iterator[str]:
    """Two hosts start the same run in the shared folder."""
    cluster.resize(max(1, len(cluster.nodes)))
    run = SHARED / "contested"
    line = f"fedlean-train {task(SHARED)} {ENDLESS} --threads=1 --output_dir={run}"
    holder = cluster.start(line)
    holder.until("the first round", lambda: len(rows(run)) > 1)
    holder.process.send_signal(signal.SIGSTOP)
    refusal = cluster.start(line, cluster.nodes[0]).refusal("Another run is using")
    yield f"the same run on a second host: {refusal}"


def whole_runs(cluster: Cluster) -> Iterator[str]:
    """With --jobs, the only node is lost in mid-run and keeps its lock; then another joins."""
    cluster.resize(1)
    folder, (first,) = SHARED / "by_run", cluster.nodes
    line = f"fedlean-compare {task(SHARED)} --total_rounds=400 --seeds=0,1 --variant=plain:"
    line += " --threads=1 --checkpoint_seconds=0.2"
    command = cluster.start(f"{line} {ON_RAY} --jobs=2 --output_dir={folder}")

    def begun() -> list[Path]:
        return [run for run in folder.glob("*/seed_*") if saved_round(run) >= 20]

    command.until("a checkpoint", begun)
    first.freeze()
    (run,) = begun()
    saved, before = saved_round(run), rows(run)
    require(saved < 400, "the run ended before its node was lost")
    lost = time.monotonic()
    cluster.join()
    command.until_it_says("The run will resume")
    seconds = time.monotonic() - lost
    yield f"a node went silent in round {len(before)}, and was given up after {seconds:.0f} s"

    command.until_it_says("[1/2]")
    time.sleep(15)  # The second try meets the lock, as it would until an NFS lease ends.
    cluster.kill(first)
    command.ends()
    require(rows(run)[:saved] == before[:saved], "saved rounds were trained again")
    yield f"a late node trained the other run, waited for the lock, and resumed from round {saved}"

    cluster.start(f"{line} --jobs=1 --output_dir=by_run_alone").ends()
    count = require_same_runs(folder, Path("by_run_alone"))
    yield f"with no shared working directory, {count} runs equal the local ones bit for bit"


CHECKS = {
    check.__name__: check
    for check in (one_run, growth, dead_node, comparison, pretrained, lock, whole_runs)
}


def start_head() -> None:
    """Makes the head of the namespaces that this process is in."""
    os.environ.pop("RAY_ADDRESS", None)
    os.environ.update(ENVIRONMENT)
    shell(f"""
        mount -t tmpfs tmpfs /run
        mkdir {OWN} {SHARED} /run/exported
        {MOUNTS}
        mkdir {OWN}/work
        ip link add bridge0 type bridge
        ip address add {HEAD}/24 dev bridge0
        ip link set bridge0 address 02:00:00:00:00:01 up
        {ray_start(HEAD, cores=0)} --head --include-dashboard=false
    """)
    os.chdir(OWN / "work")
    write_inputs(Path())
    write_inputs(SHARED)


def run_checks(names: list[str]) -> bool:
    """Prints what each check measures, and returns whether all have passed."""
    start_head()
    cluster, passed = Cluster(), True
    for name in names:
        try:
            for finding in CHECKS[name](cluster):
                print(f"ok      {name}: {finding}", flush=True)
        except Failure as failure:
            print(f"FAILED  {name}: {failure}", flush=True)
            passed = False
            while cluster.nodes:  # One may be frozen.
                cluster.kill(cluster.nodes[0])
        cluster.end_commands()
    return passed


def main(names: list[str]) -> int:
    if not CHECKS.keys() >= set(names):
        sys.exit(f"The checks are {', '.join(CHECKS)}.")
    # Only new namespaces have no interface but loopback, and this script as their first process.
    if os.getpid() == 1 and psutil.net_if_stats().keys() == {"lo"}:
        return not run_checks(names or list(CHECKS))
    confine = f"setpriv --pdeathsig=KILL unshare --map-root-user {NAMESPACES}"
    return subprocess.call([*confine.split(), sys.executable, __file__, *names])


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
