"""A search, from its request to its report."""

import math
import sys
from collections.abc import Callable
from pathlib import Path

from experiments import fingerprints
from experiments.config import method_options, objects, settings
from experiments.config.settings import OPTIONS, Config
from experiments.folders import run_folder
from experiments.jobs import dispatch, sharing, team
from experiments.methods import assembly, downlinks
from experiments.reporting import frontier_page
from experiments.runs import runtimes
from experiments.runs.run import Run
from experiments.search import answer
from experiments.search.confirming import Confirmation
from experiments.search.exploring import Exploration, Standings
from experiments.search.request import Request
from experiments.search.running import Runner
from experiments.search.space import Space
from experiments.search.trials import Log
from fed_core import files, tables


def run(request: Request, say: Callable[[str], None]) -> Path:
    """Searches for as long as is left, confirms and reports the answer, and returns the folder."""
    base, folder, cache = request.base, _folder(request), fingerprints.Cache()
    runtimes.fit_thread_pool(base)
    assembly.check(Config.of(request.fixed, {"lean": True}))
    usual = Run(base.with_values({"output_dir": str(folder / "trial")}), cache, folder)
    digests = {f"the {name}": each for name, each in usual.folder.manifest["digests"].items()}
    log = Log(folder, _given(request) | digests)
    size = sum(math.prod(each.shape) for each in downlinks.shared(base, usual.data, usual.model))
    space, metric = Space(request.fixed, usual, size), usual.plan.metric
    machine, bytes_each = sharing.this_machine(), sharing.bytes_for(usual)
    share = sharing.share(machine, base, sys.maxsize, bytes_each, request.jobs)
    say(f"{usual.data.description}\nSearching for {request.minutes:g} minutes{share}, in {folder}")
    first = team.task("", base, share).config
    with files.locked(folder), team.workers(first, share, folder, cache, share.jobs) as workers:
        log.save()
        (folder / run_folder.SUMMARY).unlink(missing_ok=True)  # It marks the search as finished.
        with dispatch.endings([], workers) as dispatcher:
            runner = Runner(folder, request.cost, space, log, share, dispatcher)
            parts = request, space, Standings(request, space, metric, log), runner, log
            Exploration(*parts, say).run()
            say(f"Confirming on the seeds {', '.join(map(str, request.seeds))}.")
            choices = Confirmation(*parts).choose()
            runs = answer.train(choices, request, runner)
        found = answer.summary(folder, request, choices, runs, metric)
        points, lines = answer.points(log, request, metric), answer.lines(found, folder)
        answer.write_flagfiles(folder, choices, request, space)
        rows = points.astype(object).where(points.notna(), None).to_dict("records")
        tables.write_csv(folder / run_folder.POINTS, rows)
        page = frontier_page.write(folder, usual.data.description, lines, found, points)
        run_folder.write(folder / run_folder.SUMMARY, found)
    say("\n".join(["", *lines, f"Report: {page}"]))
    return folder


def _given(request: Request) -> dict[str, object]:
    """Returns each flag that decides a result. A file counts by its name, beside its digest."""
    flags = settings.recorded(request.fixed).values() | {"output_dir": None}
    found = run_folder.identity({"flags": flags}) | {"total_rounds": None, "lean": True}
    kept = {*request.fixed, *method_options.BUDGETS}
    found |= {name: request.fixed.get(name) for name in ("total_rounds", *method_options.BUDGETS)}
    given = {f"--{name}": value if name in kept else None for name, value in found.items()}
    return given | {"--cost": request.cost}


def _folder(request: Request) -> Path:
    if request.output_dir:
        return Path(request.output_dir)
    key = {
        name: fingerprints.fingerprint(value) if objects.is_object(value) else value
        for name, value in request.fixed.items()
        if name == "total_rounds" or not OPTIONS[name].free
    }
    return run_folder.default("frontier", [key, request.cost])
