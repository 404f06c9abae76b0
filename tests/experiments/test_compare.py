import html
import json
import multiprocessing
import os
import pathlib
import re
import shutil
import subprocess

import numpy as np
import pandas as pd
import pytest
from command_line import planned

import simple_fedavg
from experiments import compare, report
from experiments.config.command_options import Question
from experiments.reporting import report_tables, results
from fed_core.errors import UserError

SAMPLE = pathlib.Path(__file__).parent / "run_v1"
STUDIES = pathlib.Path(__file__).parents[2] / "studies"
AWKWARD = "=<script>$x^{$"
ARGS = [
    "--model=linear",
    "--num_clients=8",
    "--train_clients_per_round=4",
    "--total_rounds=6",
    "--rounds_per_eval=2",
    "--seeds=3",
    "--variant=plain: --grid=client_learning_rate=0.01,0.5,1e30",
    f"--variant={AWKWARD}: --expected_clients_per_round=2 --num_blocks=2 --rounds_per_block=2",
    "--variant=too many: --train_clients_per_round=9",
    "--variant=sampled: --expected_clients_per_round=2 --noimportance_sampling",
]
MEASURE = """<iframe src="report.html" style="width: WIDTHpx; height: 900px; border: 0"></iframe>
<pre></pre><script>onload = () => {
  const page = frames[0].document, boxes = [...page.querySelectorAll("figure > svg")];
  document.querySelector("pre").textContent = JSON.stringify({
    overflow: page.documentElement.scrollWidth - page.documentElement.clientWidth,
    widths: boxes.map(box => box.getBoundingClientRect().width),
    columns: new Set(boxes.map(box => box.getBoundingClientRect().left)).size,
    scripts: page.scripts.length, text: page.body.innerText});
}</script>"""


@pytest.fixture(scope="module")
def compared(tmp_path_factory):
    folder, builds = tmp_path_factory.mktemp("compared"), []
    build = simple_fedavg.build_fed_avg
    with pytest.MonkeyPatch.context() as patch, pytest.raises(UserError, match="lacks 1 of its"):
        patch.setattr(
            simple_fedavg, "build_fed_avg", lambda *a, **k: builds.append(1) or build(*a, **k)
        )
        compare.main([*ARGS, f"--output_dir={folder}"])
    assert len(builds) == 3  # The grid's three rates share one.
    return folder


def copy_of_sample(folder, accuracies, seed=0, **flags):
    """A finished run that sends 100 bytes a round, with these scores from round 0 on."""
    shutil.copytree(SAMPLE, folder)
    edit = lambda name, change: (folder / name).write_text(
        json.dumps(change(json.loads((folder / name).read_text())))
    )
    flags |= {"random_seed": seed, "rounds_per_eval": 1}
    edit("run.json", lambda run: run | {"flags": run["flags"] | flags})
    last = {"rounds": len(accuracies) - 1, "test_accuracy": accuracies[-1]}
    edit("summary.json", lambda summary: summary | last)
    rounds = pd.RangeIndex(len(accuracies), name="round")
    totals = {"total_uplink_bytes": 100 * rounds, "total_downlink_bytes": 500 * rounds}
    pd.DataFrame({"test_accuracy": accuracies, **totals}, rounds).to_csv(folder / "metrics.csv")
    return folder


def test_a_comparison_chooses_on_validation_and_goes_on_past_failures(compared):
    table = lambda name: pd.read_csv(compared / "tables" / f"{name}.csv", keep_default_na=False)
    assert list(table("grid")["chosen"]) == ["", "yes", ""]
    assert list(table("final")["variant"]) == ["plain", f"'{AWKWARD}", "sampled"]
    diverged, refused = table("failures")["error"]
    assert "Training stopped" in diverged
    assert "only 8 clients" in refused
    for name in ("score_by_bytes", "score_by_round", "blocks_2", "sampling", "partition"):
        assert (compared / "figures" / f"{name}.pdf").read_bytes().startswith(b"%PDF")
        assert (compared / "figures" / f"{name}.png").read_bytes().startswith(b"\x89PNG")


def test_variants_share_their_start_and_their_cohorts(compared):
    runs = [variant.runs[0] for variant in results.load([compared]).variants]
    assert len({run.history["test_loss"][0] for run in runs}) == 1
    plain, _, sampled = (run.clients("round", "examples") for run in runs)
    pd.testing.assert_frame_equal(plain, sampled)


def test_jobs_change_no_bit_of_the_results(compared, tmp_path):
    def results_in(folder):
        found = {}
        for path in folder.rglob("*"):
            name = path.relative_to(folder)
            if path.suffix == ".csv":
                table = pd.read_csv(path, dtype=str).filter(regex="^(?!seconds)")
                found[name] = table.to_csv().replace(str(folder), "").replace(str(compared), "")
            elif path.name == "round_00000006.npz":
                with np.load(path) as arrays:
                    found[name] = [a.tobytes() for a in arrays.values() if a.dtype.kind == "f"]
        return found

    folder = shutil.copytree(compared, tmp_path / "again")
    for variant in ("plain", "sampled"):  # A grid with a point that diverges, and one that draws.
        shutil.rmtree(folder / variant)
    with pytest.raises(UserError, match="lacks 1 of its"):
        compare.main([*ARGS, "--jobs=2", f"--output_dir={folder}"])
    ours, expected = results_in(folder), results_in(compared)
    assert ours[pathlib.Path("sampled/seed_3/checkpoints/round_00000006.npz")]
    assert ours == expected
    assert not multiprocessing.active_children()


def test_a_second_call_trains_nothing_again(compared, tmp_path, monkeypatch):
    folder = shutil.copytree(compared, tmp_path / "again")
    monkeypatch.delattr(simple_fedavg, "Trainer")
    shorter = [arg.replace(",1e30", "") for arg in ARGS if "too many" not in arg]
    compare.main([*shorter, f"--output_dir={folder}"])
    assert "0.5, is at the grid&#39;s edge; try larger" in (folder / "report.html").read_text()
    assert "edge" not in re.sub(
        "<svg.*</svg>", "", (compared / "report.html").read_text(), flags=re.S
    )


def test_variants_that_a_later_call_omits_stay_until_they_are_deleted(compared, tmp_path):
    folder = shutil.copytree(compared, tmp_path / "again")
    only_last = [*ARGS[:6], ARGS[-1], "--validation_fraction=0.1", f"--output_dir={folder}"]
    shutil.rmtree(folder / "plain")
    compare.main(only_last)
    assert [variant.name for variant in results.load([folder]).variants] == [AWKWARD, "sampled"]


def test_a_changed_variant_is_refused_and_the_report_stays(compared, tmp_path):
    folder = shutil.copytree(compared, tmp_path / "again")
    files = lambda: {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
    before = files()
    with pytest.raises(UserError, match="'sampled': .*--batch_size was 10 .* delete .*sampled"):
        compare.main([*ARGS[:-1], f"{ARGS[-1]} --batch_size=3", f"--output_dir={folder}"])
    assert files() == before


@pytest.mark.skipif(not shutil.which("chromium"), reason="There is no chromium on PATH.")
@pytest.mark.parametrize(("width", "columns"), [(360, 1), (1300, 2)])
def test_the_page_renders_alone_in_a_browser(compared, tmp_path, width, columns):
    page = pathlib.Path(shutil.copy(compared / "report.html", tmp_path)).read_text()
    assert not re.search(r'(src|href)="(?!#|data:)', page)
    (tmp_path / "frame.html").write_text(MEASURE.replace("WIDTH", str(width)))
    options = """--headless --disable-gpu --disable-quic --no-first-run --disable-sync --dump-dom
        --disable-background-networking --disable-component-update --allow-file-access-from-files"""
    command = ["chromium", *options.split(), *(["--no-sandbox"] if os.geteuid() == 0 else [])]
    command += ["--host-resolver-rules=MAP * ~NOTFOUND", f"--user-data-dir={tmp_path}/profile"]
    command += [(tmp_path / "frame.html").as_uri()]
    dom = subprocess.run(command, capture_output=True, text=True, check=True, timeout=120).stdout
    seen = json.loads(html.unescape(re.search("<pre>(.*?)</pre>", dom, re.S)[1]))
    assert (seen["overflow"], seen["scripts"], seen["columns"]) == (0, 0, columns)
    assert len(seen["widths"]) == 6
    assert min(seen["widths"]) > 300
    assert AWKWARD in seen["text"]


def test_the_target_needs_three_evaluations_and_counts_the_seeds(tmp_path):
    copy_of_sample(tmp_path / "a0", [0.1, 0.9, 0.5, 0.8, 0.8, 0.8])
    copy_of_sample(tmp_path / "a1", [0.1, 0.8, 0.8, 0.8, 0.8, 0.8], seed=1)
    copy_of_sample(tmp_path / "a2", [0.1, 0.1, 0.1, 0.1, 0.9, 0.9], seed=2)
    copy_of_sample(tmp_path / "b", [0.1] * 6, batch_size=3)
    first, second = report_tables.to_target(
        results.load([tmp_path, tmp_path / "a0"]), Question(0.8)
    )
    counted = [
        first[key] for key in ("seeds_reached", "seeds", "rounds", "uplink_bytes", "downlink_bytes")
    ]
    assert counted == [2, 3, 4, 400, 2000]
    assert first["variant"] == "batch_size=10"
    assert (second["variant"], second["seeds_reached"], second["uplink_bytes"]) == ("b", 0, None)


def test_report_names_dropped_clients_and_overwrites_nothing_else(tmp_path, capsys):
    folder = shutil.copytree(SAMPLE, tmp_path / "run")
    summary = json.loads((folder / "summary.json").read_text()) | {"clients_dropped": 2}
    (folder / "summary.json").write_text(json.dumps(summary))
    (folder / "clients.csv").write_text("id,valid\n'=1+1,False\n007,True\n'=1+1,False\n")
    report.main([str(folder), f"--output_dir={tmp_path}/out", "--target=0.5"])
    assert "50.0%" in capsys.readouterr().out
    assert ">=1+1</td><td>2<" in (tmp_path / "out/report.html").read_text()
    assert "run,'=1+1,2" in (tmp_path / "out/tables/dropped.csv").read_text()
    for args, message in [
        ([str(folder), f"--output_dir={tmp_path}"], "holds something else"),
        ([str(folder), "--target=90"], "from 0 to 1"),
        ([str(tmp_path / "out")], "There is no run"),
        ([], "Name the runs"),
    ]:
        with pytest.raises(UserError, match=message):
            report.main(args)


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["--variant=--compression=drive"], "a name of its own"),
        (["--variant=a: --bits"], "Variant 'a'"),
        (["--variant=a: --compression=zip"], "Variant 'a': --compression must be"),
        (["--variant=a: --random_seed=1"], "the same for all variants"),
        (["--variant=a/b:", "--variant=a b:"], "would share the folder"),
        (["--grid=rate=1,2"], "--grid needs a flag"),
        (["--grid=batch_size=1,2", "--validation_fraction=0"], "validation data"),
        (["--variant=a:", "--against=b"], "--against=b names no variant; use one of 'a'"),
        (["--variant=a:", "--cost=seconds"], "--cost=seconds .* no clock in 'a'"),
        (["--variant=a: --cost=uplink"], "--cost is the same for all variants"),
        (["--jobs=0"], "--jobs must be from 1"),
        (["--variant=a: --threads=1"], "--threads is the same for all variants"),
        (["--seeds=x"], "whole numbers"),
        (["--variant=a:", "--data=absent.csv"], "absent.csv"),
        (["--variant=a:", "--target=90"], "from 0 to 1"),
    ],
)
def test_impossible_comparisons_write_nothing(args, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UserError, match=message):
        compare.main(args)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "flagfile", [os.devnull, *sorted(STUDIES.glob("*.txt"))], ids=os.path.basename
)
def test_the_default_comparison_and_the_studies_have_sound_flags(flagfile, monkeypatch):
    monkeypatch.chdir(STUDIES.parent)
    entries = planned([f"--flagfile={flagfile}", "--seeds=0"])
    assert len({str(entry.config.values()) for entry in entries}) == len(entries) > 1
