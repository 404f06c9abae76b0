"""What a run writes once: its description at the start, and its summary at the end."""

import platform
from collections.abc import Iterable, Mapping
from importlib import metadata
from typing import Any

import numpy as np

import simple_fedavg
from experiments import fingerprints, models
from experiments.config.settings import Plan
from experiments.folders import history, judging, private_files, run_folder
from experiments.runs import constant_loss
from fed_core import metrics, tables
from fed_core.imports import keras, tf, tff
from fed_data import FederatedData
from simple_fedavg.training.scores import client_scores

_SHOWN = 100  # The report draws the labels of at most this many clients, and this many classes.
_RECENT_ROUNDS = 5


def manifest(
    plan: Plan, derived: Iterable[str], data: FederatedData, model: models.Choice
) -> dict[str, Any]:
    """Returns the content of run.json; `derived` names the flags that followed the data."""
    flags = plan.values()
    digests = {flag: fingerprints.of_plugin(plugin) for flag, plugin in plan.plugins.items()}
    codec, _ = digests.pop("compression", ""), digests.pop("model", "")
    sources = {f"source of --{flag}": digest for flag, digest in digests.items()}
    chances = judging.chances(data, plan.positive_class) | constant_loss.chances(data, model)
    return {
        **private_files.notice(flags),
        "flags": flags,
        "defaulted": sorted(flags.keys() - plan.set_by_user),
        "derived": sorted(derived),
        "digests": {"data": data.digest, "model's file": model.digest, "codec's source": codec}
        | sources,
        **({"base": model.tuning.source.record} if model.tuning else {}),
        "own_loss": plan.own_loss,
        "data_setup_bytes": data.setup_bytes + model.fitted_bytes,
        **describe(data, plan.metric, chances),
    }


def describe(data: FederatedData, name: str, chances: dict[str, float]) -> dict[str, Any]:
    """Returns what run.json says of the data, for a run that is judged by the score `name`."""
    return {
        "held_out": data.held_out,
        "description": data.description,
        "score": name,
        "block_score": judging.block_metric(name, data),
        "chance": chances[name],
        "chances": chances,
        "classes": data.class_names,
        "blocks": [block.name for block in data.blocks],
        "partition": _partition(data),
    }


def write_client_scores(
    run: run_folder.RunFolder, data: FederatedData, result: Mapping[str, Any]
) -> dict[str, Any]:
    """Writes an evaluation's result as client_test.csv, and returns its mean and worst scores."""
    each, mark = dict(result["clients"]), private_files.column(run.manifest["flags"])
    table = {"id": data.client_test, "examples": each.pop("num_examples"), **each}
    rows = [dict(zip(table, values)) | mark for values in zip(*table.values())]
    tables.write_csv(run.path / run_folder.CLIENT_TEST, rows)
    return client_scores(result)


def ending(trainer: simple_fedavg.Trainer) -> dict[str, Any]:
    """Returns what summary.json says of how a run ended."""
    reasons = {"stopped_early": trainer.stopped_early, "budget_spent": trainer.budget_spent}
    return {"rounds": trainer.round} | {name: True for name, holds in reasons.items() if holds}


def summarize(
    run: run_folder.RunFolder, scores: dict[str, Any], ending: dict[str, Any]
) -> dict[str, Any]:
    """Writes summary.json from the exported model's scores and from metrics.csv, and returns it.

    `ending` has the `rounds` that were trained, and any `stopped_early` and `exported_round`.
    """
    folder, manifest, rounds = run.path, run.manifest, ending["rounds"]
    logged = history.to_the_end(folder, manifest, rounds)
    if (exported := ending.get("exported_round", rounds)) < rounds:
        # What is forgotten is measured from the latest visits, which had not yet been made.
        then = logged.reindex([exported]).filter(like="forgetting").iloc[0]
        scores |= {key: None if np.isnan(value) else value for key, value in then.items()}
    name = manifest["score"]
    if cycle := len(manifest["blocks"]) * (manifest["flags"]["rounds_per_block"] or 0):
        scores[f"last_cycle_test_{name}"] = logged[f"test_{name}"].tail(cycle).mean()
    curve = logged[f"test_{name}"]
    scores[f"best_test_{name}"] = curve.max() if metrics.sign(name) > 0 else curve.min()

    def total(column: str) -> int | None:
        """A baseline has no bytes, nor has a process that does not count them."""
        last = logged[f"total_{column}"].iloc[-1]
        return None if np.isnan(last) else int(last)

    last = logged.iloc[-1].dropna()
    network = {"setup_bytes": int(last["setup_bytes"]) if "setup_bytes" in last else None}
    if "clients_absent" in last:
        network["clients_absent"] = int(logged["clients_absent"].sum())
    summary = {
        **private_files.notice(manifest["flags"]),
        **ending,
        **({"rounds_not_logged": lost} if (lost := rounds + 1 - len(logged)) else {}),
        **scores,
        "train_loss": logged["train_loss"].dropna().tail(_RECENT_ROUNDS).median(),
        "metric": name,
        "at_chance": judging.at_chance(manifest, scores),
        "still_improving": judging.still_improving(logged, name),
        **judging.rare_class(manifest, scores),
        "total_bytes": total("bytes"),
        "uplink_bytes": total("uplink_bytes"),
        "downlink_bytes": total("downlink_bytes"),
        **network,
        **last.filter(["simulated_seconds"]),
        "clients_dropped": int(logged["clients_dropped"].sum()),
        "seconds_per_round": logged["seconds"].median(),
        "runtime": _runtime(),
        "versions": {
            "fedlean": metadata.version("fedlean"),
            "python": platform.python_version(),
            **{module.__name__: module.__version__ for module in (tf, tff, keras, np)},
        },
    }
    (folder / run_folder.PAGE).unlink(missing_ok=True)  # It would show fewer rounds.
    run_folder.write(folder / run_folder.SUMMARY, summary)
    (folder / run_folder.EARLIER_SUMMARY).unlink(missing_ok=True)
    return summary


def _runtime() -> str:
    """A user's Python program may run on a context that is not ours."""
    context = tff.framework.get_context_stack().current
    return context.describe() if hasattr(context, "describe") else type(context).__name__


def _partition(data: FederatedData) -> dict[str, Any]:
    """Counts the labels of clients of all sizes, largest first. Targets count by their decile."""
    ids = sorted(data.clients, key=lambda name: -len(data.clients[name][1]))
    shown = np.unique(np.linspace(0, len(ids) - 1, _SHOWN).round().astype(int))
    labels, names = _shown_labels(data, [data.clients[ids[i]][1] for i in shown])
    counts = np.array([np.bincount(own, minlength=len(names)) for own in labels])
    commonest = np.sort(np.argsort(-counts.sum(0), kind="stable")[:_SHOWN])
    return {
        "population": len(ids),
        "ids": [ids[i] for i in shown],
        "labels": [names[i] for i in commonest],
        "counts": counts[:, commonest].tolist(),
    }


def _shown_labels(data: FederatedData, clients: list[Any]) -> tuple[list[np.ndarray], list[str]]:
    """Returns each client's label indices, and their names. Targets are binned by decile."""
    if data.reconstructs:
        return [np.zeros(len(y), int) for y in clients], ["no label"]
    if data.is_multilabel:
        return [np.nonzero(y)[1] for y in clients], list(map(str, range(data.num_outputs)))
    if data.class_names:
        return [y.ravel() for y in clients], list(data.class_names)
    edges = np.unique(np.quantile(np.concatenate(clients)[:, 0], np.arange(10) / 10))
    mean, scale = (np.ravel(each)[0] for each in (data.target_mean, data.target_scale))
    deciles = [np.searchsorted(edges, y[:, 0], "right") - 1 for y in clients]
    return deciles, [f"≥ {edge * scale + mean:.3g}" for edge in edges]
