"""Runs a script, or a page's `python` and `sh` blocks, as a user would: with nothing set up.

Usage: python run_user_code.py [FILE]

With no file, it imports TensorFlow and Matplotlib, but neither TFF nor fedlean, and then runs each
file that it is sent in a fork. That saves each of them most of its start.
"""

import gc
import importlib
import json
import os
import re
import runpy
import shlex
import signal
import subprocess
import sys
from pathlib import Path


def refuse_tff_s_worker(event, args):
    """It would listen on every interface, so it is stopped before it starts."""
    if event == "subprocess.Popen" and str(args[0]).endswith("worker_binary"):
        raise RuntimeError("TFF's own worker was about to open a port.")


def run_commands(script):
    for line in script.replace("\\\n", " ").splitlines():
        if line.startswith("fedlean-"):
            binary, *args = shlex.split(line, comments=True)
            module = importlib.import_module(binary.replace("fedlean-", "experiments."))
            if binary in ("fedlean-train", "fedlean-compare"):
                args.append("--total_rounds=5")
            if binary == "fedlean-compare" and "--seeds" not in line:
                args.append("--seeds=0")
            if binary == "fedlean-compare" and "--jobs" not in line:
                args += ["--jobs=1", f"--threads={len(os.sched_getaffinity(0))}"]  # No workers.
            module.main(args)
        else:
            subprocess.run(line, shell=True, check=True)


def run_page(page):
    namespace = {"__name__": "__main__"}
    block = re.compile(r"^```(python|sh|text(?= file=))(?: file=(\S+))?\n(.*?)^```", re.M | re.S)
    for kind, file, code in block.findall(page.read_text()):
        if file:  # The page tells the reader to save this block.
            Path(file).write_text(code)
        elif kind == "python":
            exec(compile(code, page.name, "exec"), namespace)
        else:
            run_commands(code)


def fork_for_each_request():
    """Answers each line of JSON with a fork's exit status. Only the forks return, with a file."""
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
    os.environ["OPENBLAS_NUM_THREADS"] = "1"
    for module in ("tensorflow", "matplotlib.figure", "fontTools.subset"):
        importlib.import_module(module)
    gc.freeze()
    assert len(os.listdir("/proc/self/task")) == 1, "A fork would lack the other threads."
    for line in sys.stdin:
        path, folder, stdout, stderr = json.loads(line)
        if child := os.fork():
            print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
            continue
        for number, name in enumerate([os.devnull, stdout, stderr]):
            with open(name, "w" if number else "r") as file:
                os.dup2(file.fileno(), number)
        os.chdir(folder)
        signal.alarm(600)
        return path
    os._exit(0)


if __name__ == "__main__":
    gc.set_threshold(50_000)  # As in the binaries.
    sys.addaudithook(refuse_tff_s_worker)
    sys.argv = sys.argv[1:] or [fork_for_each_request()]
    sys.path[0] = str(Path.cwd())
    if sys.argv[0].endswith(".md"):
        run_page(Path(sys.argv[0]))
    else:
        runpy.run_path(sys.argv[0], run_name="__main__")
