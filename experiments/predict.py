"""Predicts new rows with a finished run's model, and writes them to a CSV file, in order.

Usage: fedlean-predict RUN --data=NEW --output=FILE [FLAGS]

RUN is a run folder, or a personal model in one. NEW is read as the run's own data was, and
needs no label and no client.
"""

import logging
from pathlib import Path
from typing import NoReturn

from absl import flags

from experiments import cli
from experiments.config import data_flags
from experiments.folders import run_folder
from fed_core.errors import UserError
from fed_core.slow_steps import announced

_FORMAT_FLAGS = (
    "column_names",
    "missing",
    "decimal",
    "encoding",
    "skip_rows",
    "sheet",
    "date_order",
)
_log = logging.getLogger("experiments.predict")


def main(args: list[str]) -> None:
    """Runs the command with these arguments."""
    values = flags.FlagValues()
    texts = {
        "data": "The rows to predict: a table, a folder of tables, arrays, or pictures.",
        "output": "The CSV file to write.",
        "custom_objects": "module:name, or file.py:name, of each class or function of your own "
        "that Keras needs to load the model.",
    }
    for name, text in texts.items():
        define = flags.DEFINE_list if name == "custom_objects" else flags.DEFINE_string
        define(name, None, text, flag_values=values, module_name=__name__)
    text = "Shows a line for each slow step."
    flags.DEFINE_bool("progress", True, text, flag_values=values, module_name=__name__)
    data_flags.define_some(values, _FORMAT_FLAGS)
    cli.exit_if_help(values, args, __doc__)
    folders = cli.parse(values, args, paths=True)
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
    from fed_data.phrases import counted, listing

    with announced("Loading the model", values.progress):
        model = predictions.load(saved, values.custom_objects or ())
    given = {name: values[name].value for name in _FORMAT_FLAGS}
    with data_flags.flag_names(), announced("Reading the data", values.progress):
        rows = predictions.read(model, data, manifest["flags"], given)
    with announced("Predicting", values.progress):
        predictions.write(output.resolve(), rows.cells, predictions.predict(model, rows))
    for name, unseen in rows.unseen.items():
        _log.warning(
            "Never seen in training, so read as missing, in %s: %s.", name, listing(unseen)
        )
    notes = data_flags.with_flag_names(" ".join(rows.notes))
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
