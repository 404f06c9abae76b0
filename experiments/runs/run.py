"""One run, from its settings to a finished folder."""

import functools
import gc
import logging
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import tree

import block_replay
import simple_fedavg
from experiments import models
from experiments.config import data_flags, recorded_flags, train_flags
from experiments.folders import history, judging, private_files, run_folder
from experiments.models import keras_files
from experiments.reporting import report_page, results
from experiments.runs import (
    local_only,
    logs,
    methods,
    network,
    outputs,
    personal,
    privacy,
    rates,
    scoring,
    stopping,
    trained_rows,
)
from experiments.runs.schedule import Schedule
from fed_core.errors import UserError
from fed_core.slow_steps import announced
from fed_data.preprocessing import sum_order
from simple_fedavg.keras_model import keras_setup

_LARGE_STATE_BYTES = 50_000_000
_T = TypeVar("_T")
_log = logging.getLogger(__name__)


class Reuse:
    """A cache of one value of each kind, so that a series of runs loads and compiles it once."""

    def __init__(self) -> None:
        self._latest: dict[str, tuple[Any, Any]] = {}

    def get(self, kind: str, key: Any, make: Callable[[], _T]) -> _T:
        """Returns what `make` gave for this key, or calls it now."""
        if kind not in self._latest or self._latest[kind][0] != key:
            self._latest.pop(kind, None)  # Frees the old before the new is made.
            self._latest[kind] = key, make()
        return self._latest[kind][1]


class Run:
    """Reads the data and checks the settings and the folder. Only `train` writes anything.

    Attributes:
        account: The privacy account; None if the run is not private.
        older_defaults: The unset flags that keep the folder's values, where a new run has others.
    """

    def __init__(
        self, given: train_flags.Settings, reuse: Reuse | None = None, within: Path | None = None
    ) -> None:
        """`within` is the folder of the run's comparison, which is then its user's --output_dir."""
        self._reuse, self._within = reuse or Reuse(), within
        with announced("Checking the flags and plug-ins", given.progress):
            methods.check(given)  # An unknown codec is refused before any data is read.
        with announced("Loading the data and the model", given.progress):
            if given.output_dir:
                self._prepare(given, run_folder.read_manifest(Path(given.output_dir)))
                return
            folders = run_folder.default_folders(given.values())
            if not any(self._resumes(given, folder) for folder in folders):
                self._prepare(given, None)

    def _resumes(self, given: train_flags.Settings, path: Path) -> bool:
        """Prepares to resume the run in `path`, if this command matches it. Returns whether so."""
        try:
            if not (saved := run_folder.read_manifest(path)):
                return False
            asked = {"flags": recorded_flags.resuming(given, saved).values()}
            then, now = run_folder.identity(saved), run_folder.identity(asked)
            if any(value not in (None, then.get(name)) for name, value in now.items()):
                return False  # This much is plain without reading the data.
            self._prepare(given.with_values({"output_dir": str(path)}), saved)
        except privacy.BudgetError:
            raise  # A new run in its place would spend a second budget unasked.
        except UserError:
            return False
        # A short run shortened its blocks or its schedule to fit. A longer run starts anew.
        squeezed = self.older_defaults.get("rounds_per_block", math.inf) < self._usual_visit
        squeezed |= "schedule_rounds" in self.older_defaults
        return not (squeezed and self.settings.total_rounds > saved["flags"]["total_rounds"])

    def _prepare(self, given: train_flags.Settings, saved: dict[str, Any] | None) -> None:
        asked = recorded_flags.resuming(given, saved) if saved else given
        read = lambda: trained_rows.read(asked)
        self._trained = self._reuse.get("trained", (asked.model, asked.source), read)
        source = asked.source, asked.random_seed, self._trained if asked.keep_split else ()
        shards = (saved or {}).get("data_shards") or sum_order.shards()
        with sum_order.in_shards(shards):
            data = self._reuse.get("data", (source, shards), lambda: data_flags.load(*source))
        self.data = data
        options = asked.plugins()["model"].options if "model" in asked.plugins() else ()
        choose = lambda: models.choose(asked.model, data, options, own_loss=asked.own_loss)
        self._model = model = self._reuse.get(
            "model", (source, asked.model, options, asked.own_loss), choose
        )
        self.settings, derived = methods.resolve(asked, data, model)
        self._process_key = methods.process_key(self.settings), self.settings.own_loss
        make_parts = functools.partial(methods.client_parts, self.settings, data, model)
        self._parts = self._reuse.get("parts", (source, self._process_key), make_parts)
        # A run that an earlier release began with idle blocks may go on.
        if not saved or self.settings.total_rounds < saved["flags"]["total_rounds"]:
            methods.check_blocks_train(self.settings, data)
        if saved:  # What a new run would take, to record and to compare with.
            derived = methods.derived(given, data, model)
        manifest = outputs.manifest(self.settings, derived, data, model) | {"data_shards": shards}
        # A run that began before this was counted goes on without it.
        manifest["data_setup_bytes"] = (
            saved.get("data_setup_bytes", 0) if saved else data.setup_bytes + model.fitted_bytes
        )
        self._network = network.build(self.settings, data)
        manifest["digests"] |= network.digests(self._network)
        self.folder = run_folder.RunFolder(manifest)
        self.account = privacy.account(self.settings, data, self._within or self.folder.path)
        today = given.values() | derived
        self._usual_visit = today["rounds_per_block"] or 0
        kept = {name for name, value in asked.values().items() if value is not None}
        self.older_defaults = {
            name: value
            for name, value in self.settings.values().items()
            if value != today[name] and name in kept and name != "total_rounds"
        }

    def model_bytes(self) -> int:
        """Returns the size of the model's weights in float32."""
        built = keras_setup.build(self._model.model_fn, self.data.input_spec[0], 0)
        return 4 * built.count_params()

    def finished(self) -> dict[str, Any] | None:
        """Returns the summary, if nothing is left to train or to export."""
        exports = personal.export_paths(self.settings, self.data, self.folder.path).values()
        return self.folder.summary() if all(map(Path.exists, exports)) else None

    def train(self, *, for_papers: bool = True) -> dict[str, Any]:
        """Does what is left to do, on the current runtime, and returns the summary.

        Args:
            for_papers: Whether the report's figures and tables are also saved as files.
        """
        if self.older_defaults:
            flags = " ".join(f"--{name}={value}" for name, value in self.older_defaults.items())
            _log.info("This run keeps the defaults that it began with: %s.", flags)
        path, summary = self.folder.path, self.finished() or self._train()
        if not (path / run_folder.PAGE).exists():
            with announced("Writing the report", self.settings.progress):
                report_page.write(results.load([path]), path, None, for_papers=for_papers)
        return summary

    def _train(self) -> dict[str, Any]:
        settings, path = self.settings, self.folder.path
        with announced("Building the process", settings.progress):
            if self._model.digest:  # A user's model.
                keras_files.check_saving(self._model.name, self._model.model_fn(), self.data)
            process, state, scorer = self._build()
        checkpoints = simple_fedavg.Checkpoints(
            path / "checkpoints", seconds=settings.checkpoint_seconds
        )
        trainer = self._trainer(process, state, scorer, checkpoints)
        if sum(np.asarray(leaf).nbytes for leaf in tree.flatten(state)) > _LARGE_STATE_BYTES:
            gc.collect()  # The models and graphs of the set-up, each with a copy of the weights.
        del state  # It may be large, and the trainer soon lets go of it.
        self._personal.client_states = trainer.client_states
        if checkpoints.rounds() and (path / run_folder.METRICS).exists():
            # A file that cannot be read is refused now, and not when the training is over.
            history.so_far(path, self.folder.manifest, checkpoints.rounds()[-1])
        with self.folder.claimed(train_flags.flagfile(settings)):
            try:
                trainer.run()
                number, state, self._personal.client_states = stopping.exported(settings, trainer)
                best = number if settings.export == "best" else None
                with announced("Scoring and exporting the model", settings.progress):
                    return outputs.finish(
                        self.folder,
                        settings,
                        self.data,
                        self._model,
                        scorer,
                        state,
                        self._trained,
                        self.account,
                        stopping.ending(trainer, best),
                    )
            except simple_fedavg.DivergedError as error:
                raise UserError(f"{error} {_kept(checkpoints)}") from None
            except OSError as error:
                raise UserError(f"Cannot write to {path}: {error}. {_kept(checkpoints)}") from None
            except (KeyboardInterrupt, SystemExit):
                _log.info("Stopped. %s The same command resumes.", _kept(checkpoints))
                raise

    def _build(self) -> tuple[Any, Any, scoring.Scorer]:
        settings, data, model = self.settings, self.data, self._model
        make_process = functools.partial(methods.build, settings, data, model, self._parts)
        process = self._reuse.get("process", self._process_key, make_process)
        if settings.cohort == "by_size":
            process.check_probabilities()
        # A plug-in may be given the data, so only a built-in model is the same for other seeds.
        # Even its weights' shapes may differ, as a seed's training rows decide a vocabulary.
        key: tuple = model.name, model.digest and data.digest, data.input_spec, data.num_classes
        key += (model.fitted_bytes and data.digest,)
        key += data.is_lazy, data.num_outputs, process.get_model_weights.type_signature.result
        scored = key, data.target_scale, model.digest and settings.option, settings.own_loss
        positive = judging.positive_class(settings.positive_class, data)
        build = functools.partial(scoring.build_evaluation, data, model, positive)
        evaluation = self._reuse.get("evaluation", (scored, positive), build)
        of_each = lambda: self._reuse.get("own", (scored, positive), lambda: build(personal=True))
        self._rates = rates.Rates(settings, process)
        tune = methods.fine_tuning(settings, data, model, self._parts.loss)
        self._personal = own = personal.Models(settings, data, process, tune)
        state = methods.first_state(process, settings)
        by_block = self.folder.manifest["block_score"]
        if settings.baseline == "local_only":
            return (
                local_only.Process(process, state, data),
                None,
                local_only.Scorer(of_each(), data, evaluation, by_block),
            )
        averaged = lambda state: block_replay.averaged_weights(process, state)
        averages = settings.cycle_average or settings.recent_average
        weights = averaged if averages else lambda state: state.global_model_weights
        if personal.is_used(settings):
            return process, state, own.scorer(of_each(), evaluation, by_block, weights)
        return process, state, scoring.Scorer(data, evaluation, by_block, weights)

    def _trainer(
        self,
        process: Any,
        first: Any,
        scorer: scoring.Scorer,
        checkpoints: simple_fedavg.Checkpoints,
    ) -> simple_fedavg.Trainer:
        settings, blocks = self.settings, self.data.blocks
        schedule, federated = Schedule(settings, self.data), not settings.baseline

        def switch_blocks(state: Any, number: int) -> Any:
            left, block = schedule.block(number - 1) if number > 1 else None, schedule.block(number)
            if blocks and block != left:
                scorer.switch(state, left, block)
            scorer.forget()
            if not blocks or settings.replay == "none":
                return state
            # In every round, so that the states of a visit share the blocks' stored memories.
            return block_replay.change_block(process, state, block, blocks[block].size)

        def reduce(metrics: Any) -> dict[str, Any]:
            block = {"block": scorer.notes["block"]} if blocks else {}
            return logs.reduce(metrics, federated=federated) | block | self._rates.cells

        score, flags = str(settings.metric), settings.values()
        scorer.notes.update(private_files.notice(flags))  # For the checkpoints.
        cohort: Any = schedule.cohort
        if self.data.is_lazy:
            cohort = simple_fedavg.prefetched(cohort, settings.total_rounds)
        return simple_fedavg.Trainer(
            process,
            cohort,
            settings.total_rounds,
            network=self._network,
            evaluate=scorer,
            rounds_per_eval=settings.rounds_per_eval or 1,
            early_stopping=stopping.early_stopping(settings, self.data),
            before_round=lambda state, n: self._rates.before_round(switch_blocks(state, n), n),
            reduce_metrics=reduce,
            sinks=logs.sinks(
                self.folder.path,
                score,
                flags,
                blocks=bool(blocks),
                federated=federated,
                attackers=schedule.adversary.attackers,
            ),
            checkpoints=checkpoints,
            notes=scorer.notes,
            initial_state=first,
            progress=settings.progress,
            metric=score,
            privacy=self.account,
            client_setup_bytes=self.folder.manifest["data_setup_bytes"],
        )


def _kept(checkpoints: simple_fedavg.Checkpoints) -> str:
    rounds, folder = checkpoints.rounds(), checkpoints.folder
    return f"Round {rounds[-1]} is saved in {folder}." if rounds else "Nothing was trained yet."
