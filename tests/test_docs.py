"""Runs every example, and every page's `python` blocks and `fedlean-` commands in `sh` blocks."""

import importlib
import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = [*ROOT.glob("*.md"), *sorted(ROOT.glob("docs/*.md"))]
name = lambda path: path.name


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch, local_context):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    yield
    local_context.set_default()


def run_commands(script):
    for line in script.replace("\\\n", " ").splitlines():
        if line.startswith("fedlean-"):
            binary, *args = shlex.split(line, comments=True)
            module = importlib.import_module(binary.replace("fedlean-", "experiments."))
            module.main(args if binary == "fedlean-report" else [*args, "--total_rounds=5"])
        else:
            subprocess.run(line, shell=True, check=True)


@pytest.mark.parametrize("page", PAGES, ids=name)
def test_snippets_run(page):
    namespace = {"__name__": "__main__"}
    for kind, code in re.findall(r"^```(python|sh)\n(.*?)^```", page.read_text(), re.M | re.S):
        if kind == "python":
            exec(compile(code, page.name, "exec"), namespace)
        else:
            run_commands(code)


@pytest.mark.parametrize("page", PAGES, ids=name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.M)
            slugs = [re.sub(r"[^\w\- ]", "", h.lower()).replace(" ", "-") for h in headings]
            assert anchor in slugs, f"{target}#{anchor}"


@pytest.mark.parametrize("example", sorted(ROOT.glob("examples/*.py")), ids=name)
def test_examples_run(example, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [example.name])
    runpy.run_path(str(example), run_name="__main__")
    assert capsys.readouterr().out
