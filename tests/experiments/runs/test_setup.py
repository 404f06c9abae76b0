"""What a client is sent once, and that a run's total counts it."""

import json

import numpy as np
import pandas as pd
from command_line import config

import fed_data
from experiments.fingerprints import Cache
from experiments.runs import run, single, training

ROWS = np.arange(1200)
PRODUCTS = np.random.default_rng(0).integers(100, 550, len(ROWS))
TABLE = pd.DataFrame(
    {"site": ROWS % 3, "x": np.sin(ROWS), "product": [f"p{n}" for n in PRODUCTS]}
).assign(label=lambda table: np.where(table.x > 0, "yes", "no"))


def job(line, reuse=None):
    return run.Run(config(*line.split()), reuse)


def test_statistics_vocabularies_and_classes_are_set_up():
    data = fed_data.load(TABLE, client_column="site")
    words = len(data.encoder.embedded["product"])
    assert data.setup_bytes == 2 * 8 + 5 * words + len("no yes ")
    declared = {"drop_columns": "product", "domains": "x=-1:1,label=no|yes"}
    assert fed_data.load(TABLE, client_column="site", **declared).setup_bytes == 0


def test_each_seed_of_a_table_with_many_categories_trains_and_counts_its_set_up(tmp_path):
    TABLE.to_csv(tmp_path / "rows.csv", index=False)
    line = f"--data={tmp_path}/rows.csv --client_column=site --model=linear --total_rounds=2"
    reuse, sizes = Cache(), set()
    for seed in range(2):
        made = job(f"{line} --random_seed={seed} --output_dir={tmp_path}/{seed}", reuse)
        summary = training.train(made.parts, reuse)
        sizes.add(made.data.setup_bytes)
        assert summary["setup_bytes"] == 3 * made.data.setup_bytes
        total = sum(summary[f"{part}_bytes"] for part in ("uplink", "downlink", "setup"))
        logged = pd.read_csv(made.folder.path / "metrics.csv")
        assert summary["total_bytes"] == total == logged["total_bytes"].iloc[-1]
    assert len(sizes) == 2

    sent = {"uplink_bytes": 1000, "downlink_bytes": 2000, "setup_bytes": 4000}
    said = "7.00 kB in all (1.00 kB up, 2.00 kB down, 4.00 kB of set-up)"
    assert said in single.last_line(summary | sent)

    manifest = json.loads((tmp_path / "1/run.json").read_text())
    del manifest["data_setup_bytes"]  # As in a folder of an earlier release.
    (tmp_path / "1/run.json").write_text(json.dumps(manifest))
    older = job(f"{line} --random_seed=1 --output_dir={tmp_path}/1", reuse)
    assert older.folder.manifest["data_setup_bytes"] == 0
