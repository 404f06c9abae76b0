"""One run: from its options to its plan and its folder, and from there to a finished folder."""

import logging
import math
from pathlib import Path
from typing import Any

from experiments import models
from experiments.config.settings import OPTIONS, Settings
from experiments.fingerprints import Cache
from experiments.folders import run_folder
from experiments.methods import assembly, class_weights, network, personal, privacy
from experiments.migrations import old_flags
from experiments.pretrained import hub, tuning
from experiments.reporting import report_page, results
from experiments.runs import curves, outputs, planning, sources, training
from fed_core.errors import UserError
from fed_core.slow_steps import announced
from fed_data.preprocessing import sum_order

_log = logging.getLogger(__name__)


class Run:
    """Reads the data, and checks the options and the folder. Only `train` writes anything.

    Args:
        given: What the user asks for.
        cache: Shared by a series of runs.
        within: The folder of the run's comparison, which is then its user's --output_dir.

    Attributes:
        account: The privacy account; None if the run is not private.
        older_defaults: The unset options that keep the folder's values, where a new run has others.
    """

    def __init__(
        self, given: Settings, cache: Cache | None = None, within: Path | None = None
    ) -> None:
        self._cache, self._within = cache or Cache(), within
        with announced("Checking the flags and plug-ins", given.progress):
            assembly.check(given)
        with announced("Loading the data and the model", given.progress):
            if given.output_dir:
                self._prepare(given, run_folder.read_manifest(Path(given.output_dir)))
            elif not any(self._resumes(given, path) for path in run_folder.begun(given.values())):
                self._prepare(given, None)

    def finished(self) -> dict[str, Any] | None:
        """Returns the summary, if nothing is left to train or to export."""
        exports = personal.export_paths(self.plan, self.data, self.folder.path).values()
        return self.folder.summary() if all(map(Path.exists, exports)) else None

    def train(self, *, for_papers: bool = True) -> dict[str, Any]:
        """Does what is left to do, on the current runtime, and returns the summary.

        Args:
            for_papers: Whether the report's figures and tables are also saved as files.
        """
        if self.older_defaults:
            flags = " ".join(f"--{name}={value}" for name, value in self.older_defaults.items())
            _log.info("This run keeps the defaults that it began with: %s.", flags)
        path, summary = self.folder.path, self.finished() or training.train(self.parts, self._cache)
        if not (path / run_folder.PAGE).exists():
            with announced("Writing the report", self.plan.progress):
                report_page.write(results.load([path]), path, for_papers=for_papers)
        return summary

    def curve(self, watch: curves.Watch) -> curves.Curve:
        """Trains from the start for the validation score against bytes, and writes nothing."""
        return curves.trace(self.parts, self._cache, watch)

    def _resumes(self, given: Settings, path: Path) -> bool:
        """Prepares to resume the run in `path`, if this command matches it. Returns whether so."""
        try:
            if not (saved := run_folder.read_manifest(path)):
                return False
            asked = {"flags": old_flags.resuming(given, saved).values()}
            then, now = run_folder.identity(saved), run_folder.identity(asked)
            if any(value not in (None, then.get(name)) for name, value in now.items()):
                return False  # The flags differ from this folder's, so the data need not be loaded.
            self._prepare(given.with_values({"output_dir": str(path)}), saved)
        except privacy.BudgetError:
            raise  # A new run in its place would spend a second budget unasked.
        except UserError:
            return False
        # A short run shortened its blocks or its schedule to fit. A longer run starts anew.
        squeezed = self.older_defaults.get("rounds_per_block", math.inf) < self._usual_visit
        squeezed |= "schedule_rounds" in self.older_defaults
        return not (squeezed and self.plan.total_rounds > saved["flags"]["total_rounds"])

    def _prepare(self, given: Settings, saved: dict[str, Any] | None) -> None:
        asked, call = old_flags.resuming(given, saved) if saved else given, self._cache.call
        source, file = sources.of(asked), asked.keras_file
        named: Any = asked.plugins.get("model") or (str(asked.model) if asked.model else None)
        if asked.is_pretrained:
            base = call(hub.find, named, (saved or {}).get("base", {}).get("revision"))
            source["base"], named = base.inputs(asked.max_tokens), tuning.Request.of(base, asked)
        trained = call(sources.trained_rows, file, source) if file else ()
        shards = (saved or {}).get("data_shards") or sum_order.shards()
        kept_apart = trained if asked.keep_split else ()
        self.data = data = call(sources.load, source, asked.random_seed, kept_apart, shards)
        privacy.check_data(asked, data)
        self.model = model = call(models.choose, named, data, own_loss=asked.own_loss)
        self.plan = plan = planning.resolve(asked, data, model)
        planning.check(plan, data, model)
        if not saved or plan.total_rounds < saved["flags"]["total_rounds"]:
            planning.check_new(plan, data)
        loss = call(class_weights.loss, plan.class_weights, plan.plugins.get("loss"), data, model)
        links = network.build(plan, data)
        today = planning.resolve(given, data, model) if saved else plan  # As a new run would be.
        flags, typed, fresh = plan.values(), given.values(), today.values()
        derived = [name for name in OPTIONS if fresh[name] != typed[name]]
        manifest = outputs.manifest(plan, derived, data, model)
        manifest["data_shards"] = shards
        manifest["digests"] |= network.digests(links)
        manifest["data_setup_bytes"] = (saved or manifest)["data_setup_bytes"]
        self.folder = run_folder.RunFolder(manifest)
        self.account = privacy.account(plan, data, self._within or self.folder.path)
        self.parts = training.Parts(
            plan, data, model, loss, links, self.folder, self.account, trained
        )
        self._usual_visit = today.rounds_per_block
        self.older_defaults = {
            name: value
            for name, value in flags.items()
            if value != fresh[name] and getattr(asked, name) is not None and name != "total_rounds"
        }
