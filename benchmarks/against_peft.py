"""Checks pretrained models against PyTorch, and times a round against a loop of PEFT's.

    python benchmarks/against_peft.py TORCH_PYTHON cebab/train.csv

TORCH_PYTHON has torch, transformers, peft and timm, and runs `peft_side.py`. The table needs the
columns writer, text and sentiment.
"""

import argparse
import json
import pickle
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np

import fed_runtime
import simple_fedavg
from experiments.config.settings import Config
from experiments.pretrained import adapters, hub, peft_files, tuning
from experiments.pretrained.base import Base
from experiments.runs.run import Run
from fed_core import files
from fed_core.imports import tff

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
MODELS = {
    MINILM: "core",
    "distilbert/distilbert-base-uncased": "lora",
    "distilbert/distilgpt2": "lora",
    "timm/resnet18.a1_in1k": "head",
    "facebook/dinov2-small": "head",
}
TEXTS = ["The soup was cold, and the waiter didn't care.", "Très bien!"]
COHORT, ROUNDS, BATCH = 4, 3, 16


def our_outputs(name, kind, folder):
    """Returns inputs, and the outputs of the model as it trains, with a random adapter and head."""
    source, rng = hub.find(f"hf://{name}"), np.random.default_rng(0)
    if source.family.takes_text:
        x, size = source.inputs(None)(np.array(TEXTS, object)), ()
        shape = (None,)
    else:
        x, size = rng.random((2, 224, 224, 3), np.float32), (224, 224)
        shape = x.shape[1:]
    adapter = adapters.choose(Base(source, files.cache_folder(None), size), kind, None)
    own = tuning.Tuning(adapter, shape, None if source.family.is_causal else 3)
    model = own.build()
    model.set_weights([rng.normal(0, 0.02, each.shape) for each in model.get_weights()])
    peft_files.write(folder, own, model, {})
    head = model.get_layer(tuning.HEAD).get_weights() if own.outputs else None
    return {"x": x, "outputs": model(x).numpy(), "head": head, "folder": str(folder)}


def our_rounds(table):
    """Returns some cohorts' rows, and a function that times a round of LoRA on each."""
    columns = {"client_column": "writer", "label_column": "sentiment"}
    given = Config(data=table, model=f"hf://{MINILM}", drop_columns="stars,original_id", **columns)
    run, rng = Run(given), np.random.default_rng(0)
    clients = list(run.data.clients.values())
    cohorts = [[clients[i] for i in rng.choice(len(clients), COHORT, False)] for _ in range(ROUNDS)]
    sgd = tff.learning.optimizers.build_sgdm(0.01)
    model = run.model.model_fn, run.model.loss, run.data.training_spec
    process = simple_fedavg.build_fed_avg(*model, client_optimizer=sgd)

    def seconds(cohort):
        start = time.perf_counter()
        process.next(state, [fed_runtime.batched(rows, BATCH) for rows in cohort])
        return time.perf_counter() - start

    state = process.initialize()
    seconds([tuple(part[:1] for part in clients[0])] * COHORT)
    return cohorts, lambda: sum(map(seconds, cohorts)) / ROUNDS


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("torch_python")
    parser.add_argument("table")
    parser.add_argument("--only", choices=["outputs", "rounds"])
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:

        def theirs(task, content):
            Path(scratch, "given").write_bytes(pickle.dumps(content))
            script = Path(__file__).with_name("peft_side.py")
            command = [args.torch_python, script, task, Path(scratch, "given")]
            return json.loads(subprocess.check_output(command).splitlines()[-1])

        if args.only != "rounds":
            ours = {
                name: our_outputs(name, kind, Path(scratch, str(number))) | {"texts": TEXTS}
                for number, (name, kind) in enumerate(MODELS.items())
            }
            for name, error in theirs("outputs", ours).items():
                print(f"{name}: the largest difference is {error:.1e} of the largest output")
        if args.only != "outputs":
            cohorts, timed = our_rounds(args.table)
            work = {"name": MINILM, "cohorts": cohorts, "batch": BATCH}
            pairs = [(timed(), theirs("rounds", work)) for _ in range(args.repeats)]
            for name, times in zip(["fedlean", "PyTorch and PEFT"], zip(*pairs)):
                print(f"{name}: {statistics.median(times):.2f} s a round")


if __name__ == "__main__":
    main()
