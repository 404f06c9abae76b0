"""Predicts new rows with a finished run's model, and writes them to a CSV file, in order.

Usage: fedlean-predict RUN --data=NEW --output=FILE [FLAGS]

RUN is a run folder, or a personal model in one. NEW is read as the run's own data was, and
needs no label and no client.
"""

from pathlib import Path
from typing import NoReturn

from experiments import cli
from experiments.config import data_messages, fields, plugins
from experiments.config.command_options import FILE_FORMAT, PredictionOptions
from experiments.config.settings import OPTIONS
from experiments.folders import run_folder
from fed_core.errors import UserError
from fed_core.slow_steps import announced

_OWN, _FORMAT = fields.declared(PredictionOptions), {name: OPTIONS[name] for name in FILE_FORMAT}
FLAGS = [*(_OWN | _FORMAT).values()]


def main(args: list[str]) -> None:
    """Runs the command with these arguments."""
    cli.exit_if_help(FLAGS, args, __doc__)
    keywords, folders = cli.parse(FLAGS, args, takes_paths=True)
    values, given = (
        PredictionOptions(**fields.taken(_OWN, keywords)),
        fields.taken(_FORMAT, keywords),
    )
    if len(folders) != 1 or not values.data or not values.output:
        raise UserError("Name one run and two files: fedlean-predict RUN --data=NEW --output=FILE")
    folder, data, output = (Path(p).expanduser() for p in (folders[0], values.data, values.output))
    saved = folder / run_folder.MODEL
    if folder.suffix == ".keras":
        homes = (home for home in folder.resolve().parents if (home / run_folder.RUN).is_file())
        saved, folder = folder, next(homes, folder)
    manifest = run_folder.read_manifest(folder)
    if not manifest or not saved.is_file():
        raise UserError(
            f"{folder} is not the folder of a finished run, which has {run_folder.RUN} and "
            f"{run_folder.MODEL}. A run with --baseline=local_only has only personal models."
        )
    _check_output(output.resolve(), data.resolve(), folder.resolve(), manifest["flags"])

    from experiments.runs import predictions  # It takes seconds, so the flags are checked first.
    from fed_data.phrases import counted

    with announced("Loading the model", values.progress):
        own = {n.rpartition(":")[2]: plugins.resolve(n) for n in values.custom_objects or ()}
        model = predictions.load(saved, own)
    with announced("Reading the data", values.progress):
        rows = predictions.read(model, data, manifest["flags"], given)
    with announced("Predicting", values.progress):
        predictions.write(output.resolve(), rows.cells, predictions.predict(model, rows))
    notes = data_messages.with_flag_names(" ".join(rows.notes))
    print(
        f"Predicted {counted(len(rows.cells), 'row')}: {output}", *[notes] * bool(notes), sep="\n"
    )


def _check_output(output: Path, data: Path, folder: Path, trained: dict) -> None:
    """Refuses an output that would overwrite the data or the run's files, or is no CSV path."""
    sources = [Path(trained[name]).resolve() for name in ("data", "test_data") if trained.get(name)]
    own = (run_folder.METRICS, run_folder.CLIENTS, run_folder.CLIENT_TEST)
    if output.suffix.lower() != ".csv" or not output.parent.is_dir() or output.is_dir():
        raise UserError(f"--output must name a .csv file in a folder that exists, not {output}.")
    if {output, output.parent} & {data, *sources} or output in (folder / name for name in own):
        raise UserError(f"--output={output} is among the data or the run's files; choose another.")


def run() -> NoReturn:
    """The console script."""
    cli.run(main)


if __name__ == "__main__":
    run()
