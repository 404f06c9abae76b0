"""What a report ranks by, and how it shows that."""

import json
import pathlib
import re
import shutil

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.colors import to_rgb
from matplotlib.figure import Figure

from experiments import report
from experiments.config.command_options import COSTS, Question
from experiments.reporting import (
    latex,
    report_figures,
    report_tables,
    report_text,
    results,
    sections,
)
from experiments.runs import single
from fed_core.errors import UserError

SAMPLE = pathlib.Path(__file__).parents[1] / "run_v1"
JSON_FILES = ("run.json", "summary.json")
AWKWARD = "=50% & <b>_"
# Bytes up, bytes down and seconds in each round; and the round that reaches 0.9 in each seed.
VARIANTS = {
    "plain": (100, 100, 1, [4, 6]),
    "thin up": (1, 300, 4, [4, 6]),
    AWKWARD: (20, 20, 2, [5, 8]),
    "unknown": (10, None, 3, [4, 6]),
    "one seed misses": (1, 1, 0.1, [4, 99]),
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    root, runs = tmp_path_factory.mktemp("costs"), []
    index = pd.RangeIndex(11, name="round")
    for number, (name, (up, down, seconds, ends)) in enumerate(VARIANTS.items()):
        for seed, end in enumerate(ends):
            entry = {"variant": name, "point": {}, "seed": seed, "error": None}
            runs.append(entry | {"folder": f"{number}/seed_{seed}"})
            path = shutil.copytree(SAMPLE, root / runs[-1]["folder"])
            manifest, summary = (json.loads((path / f).read_text()) for f in JSON_FILES)
            manifest["flags"] |= {"total_rounds": 10, "rounds_per_eval": 1, "random_seed": seed}
            scores = 0.1 + 0.8 * (index >= end - 2)
            summary |= {"rounds": 10, "test_accuracy": scores[-1], "downlink_bytes": down}
            for file, content in zip(JSON_FILES, (manifest, summary)):
                (path / file).write_text(json.dumps(content))
            columns = {
                "test_accuracy": scores,
                "total_uplink_bytes": up * index,
                "total_downlink_bytes": down and down * index,
                "simulated_seconds": seconds * index,
                "setup_bytes": 7000 * (name == AWKWARD),
            }
            pd.DataFrame(columns, index).to_csv(path / "metrics.csv")
    (root / "comparison.json").write_text(json.dumps({"format": 1, "runs": runs}))
    return root


@pytest.fixture(scope="module")
def study(folder):
    return results.load([folder])


@pytest.mark.parametrize(
    ("cost", "ranks", "savings"),
    [
        ("total", [1, 2, 3, None, None], [1, 200 / 301, 2000 / 14520, None, None]),
        ("training", [2, 3, 1, None, None], [1, 200 / 301, 2000 / 520, None, None]),
        ("uplink", [4, 1, 3, 2, None], [1, 100, 1000 / 260, 10, None]),
        ("downlink", [2, 3, 1, None, None], [1, 1 / 3, 1000 / 260, None, None]),
        ("seconds", [1, 4, 2, 3, None], [1, 1 / 4, 10 / 26, 1 / 3, None]),
    ],
)
def test_the_cost_decides_the_rank_and_an_unknown_one_never_wins(study, cost, ranks, savings):
    rows = report_tables.to_target(study, Question(0.9, cost))
    assert [row["rank"] for row in rows] == ranks
    assert [row[f"{cost}_saving"] for row in rows] == pytest.approx(savings)
    drawing = next(report_figures.scores(study, 0.9, COSTS[cost]))
    drawn = [text.get_text() for text in drawing.figure.legends[0].texts]
    assert ("unknown" in drawn) == (ranks[3] is not None)


def test_within_sets_the_target_below_the_reference_s_final_score(study):
    for variant in study.variants:
        settled = np.mean([run.settled() for run in variant.runs])
        question = Question(within=2, against=variant.name)
        assert report_tables.target(study, question) == pytest.approx(settled - 0.02)
    with pytest.raises(UserError, match="Give one of them"):
        Question(target=0.5, within=1)


def test_rounds_and_final_scores_are_against_the_chosen_variant(study):
    plain, *_, missing = report_tables.against_reference(study, Question(0.9, against=AWKWARD))
    assert (plain["against"], plain["seeds_paired"]) == (AWKWARD, 2)
    assert plain["rounds_ratio_low"] < plain["rounds_ratio"] == pytest.approx(10 / 13)
    assert (missing["rounds_ratio"], missing["seeds_paired"]) == (None, 0)
    assert missing["test_accuracy_difference"] == pytest.approx(-0.4)


def test_a_reference_that_misses_the_target_is_named_with_the_remedy(study):
    note = lambda target: sections.to_target(study, Question(target)).note
    assert "--target" not in note(0.9)
    assert "missed the target in 2 of its seeds" in note(0.999)


def test_the_files_have_every_cost_and_keep_names_as_text(folder, tmp_path, capsys):
    (tmp_path / "report.json").write_text('{"format": 1}')
    (tmp_path / "figures").mkdir()
    for name in ("score_by_bytes.png", "mine.png"):
        (tmp_path / "figures" / name).touch()
    report.main([str(folder), f"--output_dir={tmp_path}", "--target=0.9", "--cost=seconds"])
    pictures = {path.stem for path in tmp_path.glob("figures/*.png")}
    assert pictures == {"frontier", "mine", "partition", "score_by_round", "score_by_seconds"}
    row = pd.read_csv(tmp_path / "tables/to_target.csv").iloc[2]
    assert row["variant"] == f"'{AWKWARD}"
    assert list(row[list(report_tables.SPENT)]) == [7260, 260, 130, 130, 13, 7000]
    names = lambda suffix: {path.stem for path in tmp_path.glob(f"tables/*.{suffix}")}
    assert names("tex") == names("csv") - {"curves"}
    tex, page = ((tmp_path / name).read_text() for name in ("tables/to_target.tex", "report.html"))
    assert r"=50\% \& \textless{}b\textgreater{}\_ & 2 & 13 & 0.385$\times$ {\scriptsize (" in tex
    assert "=50% &amp; &lt;b&gt;_" in page and "<b>" not in page
    printed = capsys.readouterr().out
    assert re.search("Variant +Rank +Simulated seconds +Seconds saving .* Set-up bytes", printed)
    assert "unknown does not count its downlink bytes" in printed


def test_a_run_of_the_last_release_has_a_total_and_no_clock(tmp_path):
    study = results.load([SAMPLE])
    assert report_tables.totals(study)[0]["total_bytes"] == 20832 + 20800
    assert "41.6 kB in all" in single.last_line(study.first.summary)
    printed = report_text.ending(study, Question(), tmp_path)
    assert "Set-up" not in printed and "Training bytes" not in printed
    for flag, message in [("--cost=seconds", "no clock in 'run_v1'"), ("--against=b", "'run_v1'")]:
        with pytest.raises(UserError, match=message):
            report.main([str(SAMPLE), flag, f"--output_dir={tmp_path}"])
    assert not list(tmp_path.iterdir())


def test_twenty_lines_that_coincide_all_show():
    axes = Figure((5, 3), dpi=150).subplots()
    x = np.arange(100)
    handles = [report_figures.line(axes, index, x, x) for index in range(20)]
    looks = {(str(line._unscaled_dash_pattern), marks.get_marker()) for line, marks in handles}
    assert len(looks) == 20
    canvas = FigureCanvasAgg(axes.get_figure())
    for _, marks in handles:
        own = marks.get_color()
        marks.set_color("lime")
        canvas.draw()
        gaps = np.abs(np.asarray(canvas.buffer_rgba())[..., :3] / 255 - to_rgb("lime"))
        assert (gaps.max(axis=2) < 0.1).sum() > 20
        marks.set_color(own)


@settings(max_examples=200, derandomize=True, deadline=None)
@given(st.text(st.sampled_from("\\{}$&#^_%~[*-<>|\n\r\0 a")))
def test_escaped_text_has_no_active_character(text):
    escaped = latex.escape(text)
    assert not escaped.startswith(("[", "*")) and "--" not in escaped
    plain = re.sub(r"\\text[a-z]+\{\}|\\[&%$#_{}]|\{[\[*]?\}", "", escaped)
    assert set(plain) <= set("- a")
