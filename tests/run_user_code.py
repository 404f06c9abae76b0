"""Runs a script, or a page's `python` and `sh` blocks, as a user would: with nothing set up.

Usage: python run_user_code.py FILE
"""

import importlib
import re
import runpy
import shlex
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
            trains = binary in ("fedlean-train", "fedlean-compare")
            module.main([*args, "--total_rounds=5"] if trains else args)
        else:
            subprocess.run(line, shell=True, check=True)


def run_page(page):
    namespace = {"__name__": "__main__"}
    block = re.compile(r"^```(python|sh)(?: file=(\S+))?\n(.*?)^```", re.M | re.S)
    for kind, file, code in block.findall(page.read_text()):
        if file:  # The page tells the reader to save this block.
            Path(file).write_text(code)
        elif kind == "python":
            exec(compile(code, page.name, "exec"), namespace)
        else:
            run_commands(code)


if __name__ == "__main__":
    sys.addaudithook(refuse_tff_s_worker)
    del sys.argv[0]
    sys.path[0] = str(Path.cwd())
    if sys.argv[0].endswith(".md"):
        run_page(Path(sys.argv[0]))
    else:
        runpy.run_path(sys.argv[0], run_name="__main__")
