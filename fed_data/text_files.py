"""Reads a text file, in whichever of the usual encodings it has."""

from pathlib import Path

import chardet

from fed_core.errors import UserError
from fed_data import unpacking

# What spreadsheets and editors save. The rarer code pages would only be wrong guesses.
_USUAL = (
    *("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "mac-roman", "koi8-r"),
    *(f"cp{page}" for page in (874, 932, 949, *range(1250, 1258))),
    *("euc-jp", "gb18030", "big5"),
)


def read(path: Path, encoding: str | None, likely: str | None = None) -> tuple[str, list[str]]:
    """Returns the text, with no byte-order mark and Unix line ends, and a note on its encoding.

    Without an `encoding`, a file that is not UTF-8 has the `likely` one, or the one that chardet
    finds.
    """
    content, notes = unpacking.read_bytes(path), []
    if encoding is None and not _is_utf8(content):
        found = chardet.detect(content, max_bytes=len(content), include_encodings=_USUAL)
        encoding = likely or found["encoding"]
        notes = [f"Encoding: {encoding}; if letters look wrong, give `encoding`."]
    try:
        text = content.decode(encoding or "utf-8")
    except LookupError as error:
        raise UserError(f"`encoding={encoding!r}` is unknown; try cp1252 or utf-16.") from error
    except UnicodeDecodeError as error:
        raise _not_text(path, content.count(b"\n", 0, error.start), encoding) from error
    if "\0" in text:
        raise _not_text(path, text.count("\n", 0, text.index("\0")), encoding)
    if "\r" in text:
        text = text.replace("\r\n", "\n").replace("\r", "\n")
    return text.removeprefix("\ufeff"), notes


def _is_utf8(content: bytes) -> bool:
    """Tests all the bytes for UTF-8; chardet only samples. NUL bytes at the start mean UTF-16."""
    try:
        return b"\0" not in content[:4] and (content.isascii() or bool(content.decode()))
    except UnicodeDecodeError:
        return False


def _not_text(path: Path, lines_before: int, encoding: str | None) -> UserError:
    return UserError(
        f"{path}, line {lines_before + 1}: this is not {encoding or 'UTF-8'} text. Save the file "
        "as UTF-8, or name its encoding, as in `encoding='cp1252'`."
    )
