"""Finds, checks and locks a run's folder. Its `run.json` says which run it holds."""

import contextlib
import glob
import hashlib
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from experiments.config import settings
from experiments.config.settings import OPTIONS
from experiments.folders import private_files
from experiments.migrations import old_flags
from fed_core import files
from fed_core.errors import UserError

FORMAT = 1
RUN, COMPARISON, REPORT = "run.json", "comparison.json", "report.json"  # What marks our folders.
SUMMARY, METRICS, CLIENTS, PAGE = "summary.json", "metrics.csv", "clients.csv", "report.html"
FRONTIER, POINTS = "frontier.json", "frontier.csv"  # A search's mark, and what it tried.
MODEL, ADAPTER, CLIENT_TEST = "model.keras", "adapter", "client_test.csv"
EARLIER_SUMMARY = "summary.earlier.json"  # What summary.json becomes while a run is extended.


def read(path: Path) -> dict[str, Any] | None:
    """Returns one of our JSON files, or None if it is absent or someone else's."""
    try:
        content = json.loads(path.read_bytes())
        version = int(content["format"])
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
        return None
    except (ValueError, LookupError, TypeError):
        return None
    if version > FORMAT:
        raise UserError(f"{path} comes from a newer release of fedlean; upgrade to read it.")
    return content


def read_manifest(folder: Path) -> dict[str, Any] | None:
    """Returns the folder's run.json, if it has one, with all of today's flags."""
    saved = read(folder / RUN)
    return saved and old_flags.upgraded(saved)


def finished(folder: Path, manifest: dict[str, Any]) -> dict[str, Any] | None:
    """Returns the summary of a run that has done all its rounds.

    Release 0.1.0 left the earlier summary in place while it extended a run.
    """
    summary = read(folder / SUMMARY)
    return summary if summary and has_ended(summary, manifest["flags"]["total_rounds"]) else None


def has_ended(summary: dict[str, Any], total_rounds: int) -> bool:
    """Returns whether a run has reached `total_rounds`, or has stopped early."""
    return summary["rounds"] >= total_rounds or summary.get("stopped_early", False)


def write(path: Path, content: dict[str, Any]) -> None:
    """Writes one of our JSON files, a line for each key. NaN, which JSON lacks, becomes null."""
    content = json.loads(json.dumps(content), parse_constant=lambda _: None)
    items = ({"format": FORMAT} | content).items()
    lines = (f"  {json.dumps(key)}: {json.dumps(value)}" for key, value in items)
    files.write_text(path, "{\n" + ",\n".join(lines) + "\n}\n")


def check(folder: Path, marker: str) -> dict[str, Any] | None:
    """Returns the content of the file `marker`, or None for an empty folder. Refuses any other."""
    if saved := read(folder / marker):
        return saved
    if folder.exists() and not folder.is_dir():
        raise UserError(f"--output_dir: {folder} is a file. Choose a new or empty folder.")
    for entry in sorted(folder.iterdir()) if folder.exists() else ():
        if entry.name != files.LOCK and not entry.name.startswith(files.PARTIAL):
            raise UserError(
                f"{folder} holds something else, such as {entry.name}, and is left as it is. "
                f"Choose a new or empty --output_dir."
            )
    for parent in folder.resolve().parents:
        if (parent / METRICS).exists() and read(parent / RUN):
            raise UserError(f"{folder} is inside the run folder {parent}. Choose one outside it.")
    return None


def default(kind: str, key: Any) -> Path:
    """Returns the folder under runs/ that is named by a hash of `key`, a JSON value."""
    digest = hashlib.sha256(json.dumps(key, sort_keys=True).encode()).hexdigest()[:8]
    return Path("runs", f"{safe_name(kind)}-{digest}")


def begun(flags: dict[str, Any]) -> list[Path]:
    """Returns the folders under runs/ that a command with no --output_dir may have begun."""
    name = f"{glob.escape(safe_name(_source_name(flags)))}-{'[0-9a-f]' * 8}"
    patterns = (name, f"{name}-{flags['total_rounds']}-rounds")
    return [path for pattern in patterns for path in sorted(Path("runs").glob(pattern))]


def _source_name(flags: dict[str, Any]) -> str:
    return flags["dataset"] or Path(flags["data"].rpartition(":")[2]).stem


def safe_name(text: str) -> str:
    """Returns a file name that resembles `text`."""
    return re.sub(r"[^\w.=+-]+", "_", text).strip("._-")[:50] or "run"


class RunFolder:
    """The folder of the run that `manifest` describes, by its `flags` and `digests`."""

    def __init__(self, manifest: dict[str, Any]) -> None:
        self.manifest, flags = manifest, manifest["flags"]
        self._rounds = flags["total_rounds"]
        if flags["output_dir"]:
            self.path = Path(flags["output_dir"])
        else:
            self.path = default(_source_name(flags), [identity(manifest), manifest["digests"]])
            if self._rounds_done() > self._rounds:
                self.path = Path(f"{self.path}-{self._rounds}-rounds")
        self._check()

    def summary(self) -> dict[str, Any] | None:
        """Returns the summary, if the run has nothing left to do."""
        saved = read(self.path / RUN)
        summary = saved and finished(self.path, saved)
        has_no_model = self.manifest["flags"]["baseline"] == "local_only"
        exported = has_no_model or (self.path / MODEL).exists()
        return summary if summary and has_ended(summary, self._rounds) and exported else None

    @contextlib.contextmanager
    def claimed(self, flagfile: str | None) -> Iterator[None]:
        """Locks the folder for a `with` block, and writes run.json and any flags.txt."""
        with files.locked(self.path):
            self._check()
            if (self.path / SUMMARY).exists():
                (self.path / SUMMARY).replace(self.path / EARLIER_SUMMARY)
            # A flag that was ever left to its default may be left out again, whatever that becomes.
            earlier = (read_manifest(self.path) or {}).get("defaulted", [])
            defaulted = sorted({*earlier, *self.manifest["defaulted"]})
            write(self.path / RUN, self.manifest | {"defaulted": defaulted})
            if flagfile is not None:
                notices = private_files.notice(self.manifest["flags"]).values()
                comments = "".join(f"# {text}\n" for text in notices)
                files.write_text(self.path / "flags.txt", comments + flagfile)
            yield

    def _rounds_done(self) -> int:
        saved = (path.stem.rpartition("_")[2] for path in self.path.glob("checkpoints/round_*.npz"))
        summary = read(self.path / SUMMARY) or read(self.path / EARLIER_SUMMARY) or {}
        return max([summary.get("rounds", 0), *map(int, filter(str.isdecimal, saved))])

    def _check(self) -> None:
        saved = check(self.path, RUN)
        if saved is None:
            return
        then, now = identity(old_flags.upgraded(saved)), identity(self.manifest)
        if ("name" in then) != ("name" in now):
            writer = "recorded_trainer" if "name" in then else "fedlean-train"
            raise UserError(f"{self.path} holds a run of {writer}; choose another folder.")
        if self._rounds > saved["flags"]["total_rounds"]:  # More rounds may have a new budget.
            then["epsilon"] = now["epsilon"]
        shown = lambda value: "unset" if value is None else value
        changes = [
            f"--{name} was {shown(then.get(name))} and is now {shown(value)}"
            for name, value in now.items()
            if then.get(name) != value
        ]
        if not changes:  # Other flags, such as another seed, may be what changed the data.
            digests = self.manifest["digests"].items()
            changed = [
                name for name, digest in digests if saved["digests"].get(name, digest) != digest
            ]
            changes = [f"the {name} has changed" for name in changed]
        if len(changes) == 1 and then["metric"] != now["metric"]:
            changes.append("fedlean-report --metric judges a finished run by another score")
        if changes:
            raise UserError(
                f"{self.path} holds another run: {'; '.join(changes)}. Undo that to resume, or "
                f"choose another --output_dir."
            )
        if (done := self._rounds_done()) > self._rounds:
            raise UserError(
                f"{self.path} is at round {done}, past --total_rounds={self._rounds}. Ask for more "
                f"rounds, or choose another --output_dir."
            )


def identity(manifest: dict[str, Any]) -> dict[str, Any]:
    """Returns the flags that must stay as they are for a run to resume."""
    flags = manifest["flags"]
    if "name" not in flags:  # An option that had no effect need not be given again.
        flags = settings.recorded(flags).values()
    found = {n: value for n, value in flags.items() if n == "name" or not OPTIONS[n].free}
    for name, value in found.items():
        if value and name != "name" and (OPTIONS[name].is_plugin or OPTIONS[name].is_path):
            found[name] = os.path.basename(value).replace(".py:", ":")
    return found
