"""The commands as functions. TensorFlow is imported when the first one trains."""

import dataclasses
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from experiments.comparisons import comparison, plan
from experiments.config.command_options import FrontierOptions
from experiments.config.settings import Config, Settings
from experiments.folders import run_folder
from experiments.search import start
from fed_core.errors import UserError
from fedlean import keywords
from fedlean.results import CustomObjects, Frontier, Run, Study


@dataclasses.dataclass(frozen=True, eq=False)
class _ComparisonKeywords(Settings):
    variants: Mapping[str, Mapping[str, object]] | None = None
    _: dataclasses.KW_ONLY
    grid: Mapping[str, Iterable[object]] | None = None
    seeds: Iterable[int] | None = None
    jobs: int | None = None
    target: float | None = None
    within: float | None = None
    cost: str = "total"
    against: str | None = None


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class _FrontierKeywords(Settings):
    within: float | None = None
    minutes: float = FrontierOptions.minutes
    seeds: Iterable[int] | None = None
    jobs: int | None = None


@keywords.takes(Config)
def train(**options: Any) -> Run:
    """Trains one federated model, as `fedlean-train` does. The same call again resumes it.

    Each keyword is the flag of that name. In place of a path or `module:function`, it also takes
    the thing itself: a DataFrame or arrays, a function, a Keras model, a codec or an optimizer.

    Args:
        option: A dict of keywords for the functions that other options were given.
    """
    with keywords.spoken(options.get("progress") is not False) as say:
        config = Config(**options)
        from experiments.models import keras_files
        from experiments.runs import single

        run = single.train(config, say)
        own = keras_files.own_objects(run.model.model_fn()) if run.model.is_users else {}
    return Run(run.folder.path.absolute(), own)


@keywords.takes(_ComparisonKeywords)
def compare(variants: Mapping[str, Mapping[str, object]] | None = None, **options: Any) -> Study:
    """Trains each variant with each seed, as `fedlean-compare` does. The same call resumes.

    The keywords of `train` are the base that each variant adds to.

    Args:
        variants: Each variant's keywords, by its name. Unset, the main methods.
        grid: The values to try of each keyword; a variant keeps the best on validation data. A
            variant may have its own. The key "option=NAME" varies a plug-in's parameter.
        option: A dict of keywords for the functions that other options were given.
    """
    with keywords.spoken(options.get("progress") is not False) as say:
        if not isinstance(variants, Mapping | None) or not all(
            isinstance(name, str) for name in variants or ()
        ):
            raise UserError("variants must be a dict of names, such as {'lean': {'lean': True}}.")
        return Study(comparison.train(plan.comparison(variants or {}, options), say).absolute())


@keywords.takes(_FrontierKeywords)
def frontier(**options: Any) -> Frontier:
    """Finds the fewest bytes for a score, as `fedlean-frontier` does. The same call resumes.

    With a budget, it finds the best score for that. A keyword of `train` is held fixed.

    Args:
        within: How many points the answer may end below the best conventional score; for an error,
            how many percent above. Unset, 1, unless there is a budget.
        seeds: The fresh seeds that confirm the answer. Unset, the three after `random_seed`.
        option: A dict of keywords for the functions that other options were given.
    """
    with keywords.spoken(options.get("progress") is not False) as say:
        return Frontier(start.search(options, say).absolute())


def load(
    folder: str | os.PathLike, custom_objects: CustomObjects | None = None
) -> Run | Study | Frontier:
    """Returns the finished run, comparison or search in a folder, from Python or from a command.

    Args:
        folder: Its `output_dir`.
        custom_objects: Your own classes and functions that the run's model has, by name.
    """
    path = Path(folder).expanduser().absolute()
    if run_folder.read(path / run_folder.COMPARISON):
        return Study(path)
    if run_folder.read(path / run_folder.FRONTIER):
        if not (path / run_folder.SUMMARY).exists():
            raise UserError(f"The search in {folder} has not finished. Its call resumes it.")
        return Frontier(path)
    if not (manifest := run_folder.read_manifest(path)):
        raise UserError(
            f"There is no run, comparison or search in {folder}. Give its `output_dir`."
        )
    if not run_folder.finished(path, manifest):
        raise UserError(f"The run in {folder} has not finished. The call that began it resumes it.")
    return Run(path, custom_objects or {})
