"""Text: a play by speaker, running text cut into windows, and labelled strings."""

import collections
import dataclasses
import re
import unicodedata
from pathlib import Path
from typing import Any

import numpy as np

from fed_core.errors import UserError
from fed_data import text_files
from fed_data.base_inputs import Pictures, Subwords
from fed_data.encoders import Tokenizer, composed
from fed_data.phrases import counted, key
from fed_data.raw_examples import Examples
from fed_data.tables.column_keys import LABEL_NAMES
from fed_data.words import WordTokenizer

WINDOW = 80
_SPEECH = re.compile(r"([^\n:]{1,60}):(?:\n|$)(.*)", re.DOTALL)
_FILE_NAME = re.compile(r"[^\n]+\.(jpe?g|png|bmp|gif|tiff?|webp|wav|flac|mp3|npy)", re.IGNORECASE)


def is_file_name(value: Any) -> bool:
    """Whether a value names a picture, a sound or an array, and so stands for an example."""
    return isinstance(value, str) and bool(_FILE_NAME.fullmatch(value))


def has_label_column(path: Path, encoding: str | None) -> bool:
    """Whether a text file is a table: one of its first lines has a cell that is a label's name."""
    lines = text_files.read(path, encoding)[0].split("\n", 20)[:20]
    if any(map(_SPEECH.fullmatch, lines)):
        return False
    rows = (re.split(r'"?[\t,;|]"?', line.strip('"')) for line in lines)
    return any(len(row) > 1 and {*map(key, row)} & {*LABEL_NAMES} for row in rows)


def speeches(path: Path, encoding: str | None) -> tuple[list[str], list[str], list[str]]:
    """Returns a play's speakers, their speeches, and notes. Blank lines divide the speeches."""
    text, notes = text_files.read(path, encoding)
    lines = unicodedata.normalize("NFKC", text).strip().split("\n")
    paragraphs = re.split(r"\n\n+", "\n".join(line.rstrip() for line in lines))
    found = [match for each in paragraphs if (match := _SPEECH.fullmatch(each))]
    if len(found) * 2 <= len(paragraphs):
        raise UserError(
            f"{path} is not a play, whose speeches each follow a blank line and a line 'SPEAKER:'. "
            "If it is a table, give `label_column`."
        )
    others = len(paragraphs) - len(found)
    notes += [f"Left out {counted(others, 'paragraph')} with no speaker."] if others else []
    return [match[1].strip() for match in found], [match[2] for match in found], notes


def running(
    source: str, snippets: Any, owners: Any, is_test: Any, base: Subwords | Pictures | None
) -> Examples:
    """Joins each client's snippets, and cuts them into windows that predict each next token.

    Tokens are characters, or those of a pretrained `base`. Windows do not overlap, so none leaks
    into the test set. What is left over is not used.
    """
    _refuse_file_names(source, snippets)
    none = [None] * len(snippets)
    keys = zip(none if owners is None else owners, none if is_test is None else is_test)
    texts = collections.defaultdict(list)
    for whose, snippet in zip(keys, snippets):
        texts[whose].append(f"{snippet}\n" if snippet else "")
    joined: dict[Any, Any] = {whose: "".join(pieces) for whose, pieces in texts.items()}
    tokenizer: Subwords | Tokenizer
    if not isinstance(base, Subwords):
        tokenizer, length, unit = _tokenizer(joined.values()), WINDOW, "characters"
        classes = ("", "[UNK]", *tokenizer.characters)
    elif base.continuations:
        tokenizer, length, unit = base, base.max_tokens, "tokens"
        classes = tuple(map(str, range(base.continuations)))
        joined = {whose: base.uncut(text) for whose, text in joined.items()}
    else:
        raise UserError(
            f"{source} has text with no label, and the pretrained model cannot predict the next "
            "token. Give `label_column`, or a model such as hf://distilbert/distilgpt2."
        )
    windows = [
        (text[start : start + length], text[start + 1 : start + length + 1], *whose)
        for whose, text in joined.items()
        for start in range(0, len(text) - length, length)
    ]
    if not any(not tested for *_, tested in windows):
        raise UserError(f"No client of {source} has the {length + 1} {unit} of one example.")
    x, y, ids, tested = zip(*windows)
    short = len({owner for owner, _ in joined} - set(ids))
    return Examples(
        source,
        "text",
        np.array(x),
        tokenizer(np.array(y)),
        None if owners is None else np.array(ids, object),
        None if is_test is None else np.array(tested),
        encoder=tokenizer,
        class_names=classes,
        notes=(f"Left out {counted(short, 'client')} with under {length + 1} {unit}.",)
        * (short > 0),
    )


def labelled(examples: Examples, base: Subwords | Pictures | None) -> Examples:
    """Tokenizes strings as a `base` does; or by character if all have one length, else by word."""
    _refuse_file_names(examples.source, examples.x)
    if isinstance(base, Subwords):
        x = np.array(composed(examples.x.tolist()), object)
        return dataclasses.replace(examples, kind="text", x=x, encoder=base)
    lengths = sorted({len(text) for text in examples.x.tolist()})
    if len(lengths) > 1 and np.mean([len(text.split()) > 1 for text in examples.x]) > 0.5:
        x = examples.x.astype(object)
        return dataclasses.replace(examples, kind="text", x=x, encoder=WordTokenizer(()))
    if len(lengths) > 1 or not lengths[0]:
        raise UserError(
            f"The strings of {examples.source} have {lengths[0]} to {lengths[-1]} characters; cut "
            "or pad them to one length."
        )
    x = examples.x.astype(f"U{lengths[0]}", copy=False)
    return dataclasses.replace(examples, kind="text", x=x, encoder=_tokenizer(x.tolist()))


def _refuse_file_names(source: str, strings: np.ndarray) -> None:
    if all(map(is_file_name, strings)):
        raise UserError(
            f"{source} holds the names of files, such as {str(strings[0])!r}, in place of "
            "examples. Give what the files contain, as arrays."
        )


def _tokenizer(texts: Any) -> Tokenizer:
    return Tokenizer("".join(sorted(set().union(*texts))))
