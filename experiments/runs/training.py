"""Builds a prepared run's process, trains it, and exports its model."""

import functools
import gc
import json
import logging
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tree

import block_replay
import simple_fedavg
from experiments import models
from experiments.config import settings
from experiments.fingerprints import Cache
from experiments.folders import history, judging, private_files, run_folder
from experiments.methods import assembly, budgets, network, optimizers, personal, rates, schedule
from experiments.models import keras_files
from experiments.pretrained import peft_files
from experiments.runs import local_only, logs, outputs, scoring, sources
from fed_core import files
from fed_core.errors import UserError
from fed_core.imports import keras
from fed_core.slow_steps import announced
from fed_data import FederatedData
from fed_data.federated_data import TrainedRows
from simple_fedavg.keras_model.pure_model import ModelWeights
from simple_fedavg.process import CohortProcess
from simple_fedavg.rounds import State

_LARGE_STATE_BYTES = 50_000_000

_log = logging.getLogger(__name__)


class Parts(NamedTuple):
    """A run that is ready to train. `trained_before` has the rows that its model has seen."""

    plan: settings.Plan
    data: FederatedData
    model: models.Choice
    loss: keras.losses.Loss
    network: simple_fedavg.Network
    folder: run_folder.RunFolder
    account: simple_fedavg.PrivacyAccount | None
    trained_before: Sequence[TrainedRows]


def train(run: Parts, cache: Cache) -> dict[str, Any]:
    """Trains the rounds that are left, exports the model, and returns the summary."""
    plan, path = run.plan, run.folder.path
    with announced("Building the process", plan.progress), assembly.in_user_words(plan):
        if run.model.is_users:
            keras_files.check_saving(run.model.name, run.model.model_fn(), run.data)
        process = build_process(run, cache)
        own_models = personal.Models(plan, run.data, process, _fine_tuning(run))
        scorer = build_scorer(run, cache, process, own_models=own_models)
    checkpoints = simple_fedavg.Checkpoints(path / "checkpoints", seconds=plan.checkpoint_seconds)
    trainer = build_trainer(run, process, scorer, checkpoints=checkpoints)
    if sum(np.asarray(leaf).nbytes for leaf in tree.flatten(trainer.state)) > _LARGE_STATE_BYTES:
        gc.collect()  # The models and graphs of the set-up, each with a copy of the weights.
    own_models.client_states = trainer.client_states
    if checkpoints.rounds() and (path / run_folder.METRICS).exists():
        # A file that cannot be read is refused now, and not when the training is over.
        history.so_far(path, run.folder.manifest, checkpoints.rounds()[-1])
    with run.folder.claimed(settings.flagfile(plan)):
        try:
            state, ending = trainer.run(), outputs.ending(trainer)
            if plan.export == "best":
                ending["exported_round"], state, own_models.client_states = trainer.best
            with announced("Scoring and exporting the model", plan.progress):
                return _finish(run, scorer, state, ending)
        except simple_fedavg.DivergedError as error:
            raise UserError(f"{error} {_saved(checkpoints)}") from None
        except OSError as error:
            raise UserError(f"Cannot write to {path}: {error}. {_saved(checkpoints)}") from None
        except (KeyboardInterrupt, SystemExit):
            _log.info("Stopped. %s The same command resumes.", _saved(checkpoints))
            raise


def build_process(run: Parts, cache: Cache) -> CohortProcess:
    """Returns the process of the plan's methods."""
    plan, data = run.plan, run.data
    total = schedule.total_weight(plan, data) if plan.cohort == "by_size" else None
    methods = assembly.arguments(
        plan, assembly.Population(len(data.clients), total, len(data.blocks))
    )
    model = run.model.model_fn, run.loss, data.training_spec
    process = cache.call(simple_fedavg.build_fed_avg, *model, **methods)
    if plan.cohort == "by_size":
        process.check_probabilities()
    return process


def _fine_tuning(run: Parts) -> Callable | None:
    """Returns the function that fine-tunes clients' models as they train, if that is asked for."""
    if (plan := run.plan).personalize != "finetune":
        return None
    return simple_fedavg.build_fine_tuning(
        run.model.model_fn,
        run.loss,
        run.data.training_spec,
        client_optimizer=optimizers.of_clients(plan, plan.client_learning_rate),
        weight_decay=optimizers.gradient_decay(plan),
        seed=plan.random_seed,
    )


def build_scorer(
    run: Parts,
    cache: Cache,
    process: CohortProcess,
    kind: type[scoring.Scorer] = scoring.Scorer,
    own_models: personal.Models | None = None,
) -> scoring.Scorer:
    """Returns a scorer of this kind, or one that also scores the clients' `own_models`."""
    plan, data, model = run.plan, run.data, run.model
    metrics_fn = scoring.metrics_fn(data, model, judging.positive_class(plan.positive_class, data))

    def built(build: Callable) -> Callable:
        return cache.call(build, model.model_fn, model.loss, data.input_spec, metrics_fn=metrics_fn)

    def weights(state: State) -> ModelWeights:
        if plan.cycle_average or plan.recent_average:
            return block_replay.averaged_weights(process, state)
        return state.global_model_weights

    build = simple_fedavg.build_streamed_eval if data.is_lazy else simple_fedavg.build_fed_eval
    rows = model.tuning.scoring_rows if model.tuning else scoring.BATCH_SIZE
    common = data, built(build), run.folder.manifest["block_score"], rows
    if plan.baseline == "local_only":
        return local_only.Scorer(built(simple_fedavg.build_personal_eval), *common)
    if not (plan.is_personal and own_models):
        return kind(*common, weights)
    return scoring.PersonalScorer(
        built(simple_fedavg.build_personal_eval),
        lambda state, ids: own_models.of_clients(weights(state), ids),
        *common,
        lambda state: own_models.shared(weights(state)),
    )


def build_trainer(
    run: Parts, process: CohortProcess, scorer: scoring.Scorer, **options: Any
) -> simple_fedavg.Trainer:
    """Returns the run's trainer. `options` add to its keywords, or replace how it is logged."""
    plan, data, blocks = run.plan, run.data, run.data.blocks
    rounds, scheduled = schedule.Schedule(plan, data), rates.Rates(plan, process)
    trained: CohortProcess | local_only.Process = process
    first = optimizers.with_rates(plan, process, process.initialize())
    if plan.baseline == "local_only":
        trained = local_only.Process(process, first, data)
        first = trained.initialize()

    def switch_blocks(state: State, number: int) -> State:
        left, block = rounds.block(number - 1) if number > 1 else None, rounds.block(number)
        if blocks and block != left:
            scorer.switch(state, left, block)
        scorer.forget()
        if plan.replay == "none":
            return state
        # In every round, so that the states of a visit share the blocks' stored memories.
        return block_replay.change_block(process, state, block, blocks[block].size)

    def reduce(metrics: dict[str, Any]) -> dict[str, Any]:
        block = {"block": scorer.notes["block"]} if blocks else {}
        return logs.reduce(metrics, federated=not plan.baseline) | block | scheduled.cells

    is_own = plan.is_personal and data.client_validation.keys() & data.clients.keys()
    stops_by = f"{'personal_' if is_own else ''}validation_{plan.metric}"
    scorer.notes.update(private_files.notice(plan.values()))  # For the checkpoints.
    logged: dict[str, Any] = {"evaluate": scorer, "rounds_per_eval": plan.rounds_per_eval}
    logged["sinks"] = logs.sinks(run.folder, rounds.adversary.attackers)
    return simple_fedavg.Trainer(
        trained,
        simple_fedavg.prefetched(rounds.cohort, plan.total_rounds)
        if data.is_lazy
        else rounds.cohort,
        plan.total_rounds,
        network=run.network,
        buffer=network.buffer(plan),
        early_stopping=simple_fedavg.EarlyStopping(stops_by, plan.patience)
        if plan.validates
        else None,
        before_round=lambda state, n: scheduled.before_round(switch_blocks(state, n), n),
        reduce_metrics=reduce,
        notes=scorer.notes,
        initial_state=first,
        progress=plan.progress,
        metric=plan.metric,
        privacy=run.account,
        budget=budgets.limits(plan),
        client_setup_bytes=run.folder.manifest["data_setup_bytes"],
        **logged | options,
    )


def _finish(
    run: Parts, scorer: scoring.Scorer, state: State, ending: dict[str, Any]
) -> dict[str, Any]:
    """Writes the models and their scores, and last summary.json, which marks the run finished."""
    plan, folder = run.plan, run.folder.path
    guarantee = run.account.row(plan.total_rounds) if run.account else {}
    export = functools.partial(_export, run, guarantee)
    if plan.baseline != "local_only":
        export(scorer.weights(state), folder / run_folder.MODEL)
    if isinstance(scorer, scoring.PersonalScorer):
        paths = personal.exported_earlier(run.data, folder)
        paths |= personal.export_paths(plan, run.data, folder)
        for weights, path in zip(scorer.own_weights(state, list(paths)), paths.values()):
            export(weights, path)
    scores = {**guarantee, **scorer(state)}
    if run.data.client_test and (result := scorer.by_client(state)):
        scores |= outputs.write_client_scores(run.folder, run.data, result)
    if scorer.confusion is not None:
        scores["confusion"] = np.asarray(scorer.confusion).tolist()
    return outputs.summarize(run.folder, scores, ending)


def _export(run: Parts, guarantee: dict[str, Any], weights: ModelWeights, path: Path) -> None:
    trained = simple_fedavg.to_keras_model(run.model.model_fn, weights)
    path.parent.mkdir(exist_ok=True)
    if tuning := run.model.tuning:
        if path.name == run_folder.MODEL:
            about = {name: str(value) for name, value in guarantee.items()}
            about["classes"] = json.dumps(run.data.class_names if tuning.outputs else [])
            peft_files.write(path.with_name(run_folder.ADAPTER), tuning, trained, about)
        trained = tuning.merged(trained)
    with files.replacing(path) as partial:
        keras_files.save_checked(trained, run.data, partial)
        if guarantee:  # The record of the rows has a checksum of their labels.
            private_files.write_guarantee(partial, guarantee)
        else:
            sources.record_trained_rows(partial, [*run.trained_before, run.data.trained])


def _saved(checkpoints: simple_fedavg.Checkpoints) -> str:
    rounds, folder = checkpoints.rounds(), checkpoints.folder
    return f"Round {rounds[-1]} is saved in {folder}." if rounds else "Nothing was trained yet."
