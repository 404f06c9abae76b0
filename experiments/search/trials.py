"""The runs that a search has tried, and the file that keeps them."""

import dataclasses
import functools
import json
from pathlib import Path
from typing import Any

from experiments.folders import run_folder
from experiments.search.request import Keywords
from experiments.search.space import Family, Point
from fed_core.errors import UserError


@dataclasses.dataclass(frozen=True)
class Trial:
    """One run of a point. It is scored on validation rows alone, and leaves no folder.

    Attributes:
        family, point: Where it lies in the `Space`.
        keywords: What that adds to the user's keywords.
        seed: Its `random_seed`.
        confirms: Whether it repeats a finalist on a fresh seed.
        rows: For each evaluation, the round, the total bytes so far and the score.
        seconds: How long it took.
        error: Why it failed, if it did.
    """

    family: Family
    point: Point
    keywords: Keywords
    seed: int
    confirms: bool = False
    rows: list[tuple[int, int, float]] = dataclasses.field(default_factory=list)
    seconds: float = 0.0
    error: str | None = None

    @functools.cached_property
    def key(self) -> str:
        """Equal for trials that would give the same rows."""
        return json.dumps([self.family, self.keywords, self.seed, self.confirms], sort_keys=True)


class Log:
    """A search's frontier.json. It refuses a folder that holds anything else.

    Args:
        folder: The search's.
        identity: All that the trials' results depend on, besides their own keywords.

    Attributes:
        trials: Those that have ended, in that order.
        seconds: How long the search has taken, without its confirmation.
        ended: The question and the minutes with which the search last came to its end.
    """

    def __init__(self, folder: Path, identity: dict[str, Any]) -> None:
        self._path, self._identity = folder / run_folder.FRONTIER, json.loads(json.dumps(identity))
        saved = run_folder.check(folder, run_folder.FRONTIER) or {"identity": self._identity}
        then = saved["identity"]
        for name in (name for name in then if then[name] != self._identity.get(name, then[name])):
            raise UserError(
                f"{folder} holds another search: {name} has changed. Undo that to resume, or "
                f"choose another --output_dir."
            )
        self.trials = [Trial(**each) for each in saved.get("trials", ())]
        self.seconds: float = saved.get("seconds", 0.0)
        self.ended: list[float | None] = saved.get("ended", [])

    def save(self) -> None:
        """Writes the file."""
        progress = {"seconds": self.seconds, "ended": self.ended}
        trials = list(map(dataclasses.asdict, self.trials))
        run_folder.write(self._path, {"identity": self._identity, **progress, "trials": trials})
