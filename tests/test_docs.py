"""Runs each example, and each page's `python` and `sh` blocks, in a process of its own."""

import os
import re
import runpy
import sys
from pathlib import Path

import nbclient
import nbformat
import pytest
from traitlets.config import Config

ROOT = Path(__file__).parent.parent
PAGES = [*ROOT.glob("*.md"), *sorted(ROOT.glob("docs/**/*.md")), ROOT / "benchmarks/RESULTS.md"]
RUNNABLE = [
    *(page for page in PAGES if re.search(r"^```(python|sh)$", page.read_text(), re.M)),
    *(path for path in sorted(ROOT.glob("examples/*.py")) if "print(" in path.read_text()),
]
name = lambda path: str(path.relative_to(ROOT))

# What each prints, with # for a number, and what must hold of those numbers. Pages train 5 rounds.
# A page that prints in several sections has an entry for each.
PRINTS = {
    "block_replay_day_night.py": (
        "FedAvg: day #%, night #%\nreplay: day #%, night #%",
        lambda forgotten, *kept: forgotten < 50 and min(kept) > 80,
    ),
    "custom_process.py": (
        "cosine with the answer #; # bytes a round",
        # About 10 of the 30 clients send 256 values at 4 bits each.
        lambda cosine, size: cosine > 0.99 and 3 * 128 < size < 20 * (128 + 64),
    ),
    "lora.py": (
        "#% for the base, and #% adapted.\nSet-up: # bytes. Each round: # bytes down",
        # Each of 10 clients gets the base's 26,122 weights once, and 2,344 others each round.
        lambda base, adapted, *sizes: (
            base < 60 and adapted > 85 and sizes == (10 * 4 * 26_122, 10 * 4 * 2_344)
        ),
    ),
    "move_tff_script.py": (
        "stock: loss #\nstock with DRIVE: bytes a round #\nfedlean: loss # bytes in all #",
        # The loss starts above 2. Each of 20 clients sends 201 values at about a bit each.
        lambda stock, size, ours, total: (
            max(stock, ours) < 0.2 and 201 / 8 < size / 20 < 201 / 8 + 64 and total == 20 * size
        ),
    ),
    "new_codec.py": ("# bytes for 1,000 values", lambda size: 1004 <= size < 1004 + 64),
    "private_training.py": (
        "Test accuracy #%, with ε = # for each client",
        lambda accuracy, epsilon: accuracy > 75 and epsilon == 4,  # Its noise has no seed.
    ),
    "algorithms.md#client-drift": ("w = #\nw = #\n", lambda *weights: weights == (0.69, 0.8)),
    # 21 clients at work and a buffer of 5: the other 20 take four steps during a visit.
    "async-and-diloco.md": ("staleness #\n", lambda staleness: 3.5 < staleness < 4.5),
    "data.md": (
        "patients.csv: # clients (natural) with # training rows",
        lambda *sizes: sizes == (3, 480),
    ),
    # 20 visits, each with 3,208 weights at no more than 2 bits and 68 bytes each way.
    "lean.md": ("# bytes in all", lambda total: 20 * 3208 / 3 / 8 < total < 20 * 2 * (802 + 68)),
    "python.md#your-own-data-and-model": (
        "#% right, after # bytes",
        # 4 clients exchange 42 weights in each of 30 rounds, and get the statistics once.
        lambda right, size: right > 90 and 0 < size - 4 * 30 * (2 * 42 + 1) * 4 < 4 * 300,
    ),
    "algorithms.md#personal-models": ("at 1: #\nat 1: #\n", lambda *values: values == (1, 5)),
    "python.md#building-a-round": (
        "# #\n# #\n",
        # About 5 clients in each of 30 rounds send less than their 178 values would take as bytes.
        lambda train, size, pooled, worst: (
            min(train, pooled) > 0.9 and 0.7 < worst <= pooled and 0 < size < 5 * 30 * 178
        ),
    ),
    "runtimes.md#gpus": ("# local runtime: XLA on XLA_CPU:0\n", lambda examples: examples == 68),
    "privacy.md": ("slope #\n", lambda slope: slope == 3),
    "runtimes.md": ("on CPU:0 #\n", lambda mean: mean == 3),
    "compression.md": ("[#, #, #, #]", lambda *chances: chances == (0.25, 0.25, 0.5, 1)),
    # Five rounds move it a part of the way from the mean, near 300,000, to the true 220,000.
    "tutorial.md": (
        "Keras: #; the file: #",
        lambda price, saved: 200_000 < price < 285_000 and abs(price - saved) <= 1,
    ),
}


@pytest.mark.parametrize("path", RUNNABLE, ids=name)
def test_it_runs_alone_and_prints_what_it_should(path, run_in_fork):
    printed = run_in_fork(path)
    if re.search(r"^ *print\(", path.read_text(), re.M):
        expected = [entry for key, entry in PRINTS.items() if key.split("#")[0] == path.name]
        assert expected, f"Say in PRINTS what it should print. It printed:\n{printed}"
        for form, holds in expected:
            found = re.search(r"(\d[\d.]*)".join(map(re.escape, form.split("#"))), printed)
            assert found and holds(*map(float, found.groups())), printed


def test_every_entry_of_prints_belongs_to_a_file_that_prints():
    printing = {path.name for path in RUNNABLE if "print(" in path.read_text()}
    assert {key.split("#")[0] for key in PRINTS} <= printing


@pytest.mark.parametrize("page", PAGES, ids=name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            prose = re.sub(r"^```.*?^```", "", path.read_text(), flags=re.M | re.S)
            headings = re.findall(r"^#+ (.*)", prose, re.M)
            slugs = [re.sub(r"[^\w\- ]", "", h.lower()).replace(" ", "-") for h in headings]
            assert anchor in slugs, f"{target}#{anchor}"


@pytest.mark.parametrize("page", PAGES, ids=name)
def test_the_scripts_and_studies_that_a_page_names_exist(page):
    named = r"(?<![\w/])(?:benchmarks|studies|examples)/[\w/]+\.(?:py|txt|flags)\b"
    for path in re.findall(named, page.read_text()):
        assert (ROOT / path).exists(), path


def test_the_page_of_flags_is_current():
    script = runpy.run_path(ROOT / "docs/write_flags_page.py")
    assert script["PAGE"].read_text("utf-8") == script["text"](), "Run docs/write_flags_page.py."


def test_the_notebook_runs_in_a_kernel_and_shows_its_progress_and_its_report(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}:{os.environ['PATH']}")
    notebook = nbformat.read(ROOT / "examples/study.ipynb", 4)
    no_port = {"transport": "ipc", "ip": str(tmp_path / "kernel")}
    kernel = Config({"KernelManager": no_port})
    nbclient.execute(notebook, cwd=tmp_path, config=kernel)
    outputs = [each for cell in notebook.cells for each in cell.get("outputs", ())]
    printed = "".join(each.get("text", "") for each in outputs)
    shown = [each["data"] for each in outputs if "data" in each]
    assert "Round 20/20" in printed and "[6/6]" in printed and "Traceback" not in printed
    assert sum("<iframe" in each.get("text/html", "") for each in shown) == 2
    assert any("image/png" in each for each in shown)
