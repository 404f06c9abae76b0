"""Opens compressed files, and limits their unpacked size before any memory is spent on it."""

import bz2
import gzip
import lzma
import zipfile
import zlib
from pathlib import Path
from typing import Any

from fed_core.errors import UserError

MAX_TABLE_BYTES = 2 * 10**9
MAX_ARRAY_BYTES = 16 * 10**9
# Past `_ANY_RATIO` bytes, a table may be at most `MAX_RATIO` times its file.
MAX_RATIO, _ANY_RATIO = 200, 10**8
OPENERS: dict[str, Any] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}


def table_limit(path: Path) -> int:
    """Returns how many bytes a table in this file may unpack to."""
    return min(MAX_TABLE_BYTES, max(_ANY_RATIO, MAX_RATIO * path.stat().st_size))


def check(path: Path, size: int, limit: int) -> None:
    """Refuses a file whose unpacked `size` exceeds `limit`."""
    if size > limit:
        raise UserError(
            f"{path} unpacks to more than {limit / 1e6:,.0f} MB, the limit for a file of its kind "
            "and size. If it is real data, split it into a folder of files, or save it unpacked."
        )


def check_zip(path: Path, limit: int) -> None:
    """Refuses a zip archive by its members' stated sizes, past which `zipfile` does not read."""
    with zipfile.ZipFile(path) as archive:
        check(path, sum(member.file_size for member in archive.infolist()), limit)


def inner_name(path: Path) -> Path:
    """Returns `a.csv` for `a.csv.gz`, and any other path as it is."""
    return path.with_suffix("") if path.suffix.lower() in OPENERS else path


def read_bytes(path: Path) -> bytes:
    """Returns a file's content, unpacked if its name says that it is packed."""
    if (opener := OPENERS.get(path.suffix.lower())) is None:
        return path.read_bytes()
    limit = table_limit(path)
    with path.open("rb") as packed:
        try:
            with opener(packed) as file:
                check(path, file.seek(limit + 1), limit)  # Seeking keeps nothing that it unpacks.
                file.seek(0)
                return file.read()
        except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
            raise UserError(f"{path} cannot be unpacked ({error}); fetch it again.") from error
