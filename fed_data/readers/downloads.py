"""Downloads a dataset's file atomically, so that an interruption leaves no partial file."""

import contextlib
import gzip
import hashlib
import http.client
import lzma
import os
import shutil
import tempfile
import urllib.request
import zlib
from pathlib import Path
from typing import Any

import tqdm

from fed_core.errors import UserError

_FAILURES = (OSError, EOFError, zlib.error, lzma.LZMAError, http.client.HTTPException)


def fetch(url: str, path: Path, sha256: str | None = None) -> Path:
    """Returns `path`, first downloading it if it is missing. An `.lzma` address is unpacked.

    `sha256` is of the content: of a `.gz` file, what it unpacks to.
    """
    if path.exists():
        return path
    packed = url.endswith(".lzma")
    unpacked: Any = lzma.open if packed else contextlib.nullcontext
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with (
            tempfile.TemporaryDirectory(dir=path.parent, prefix=".download-") as folder,
            urllib.request.urlopen(url, timeout=30) as response,
            Path(folder, path.name).open("wb") as file,
            tqdm.tqdm.wrapattr(
                response, "read", response.length, desc=path.name, disable=None, leave=False
            ) as source,
            unpacked(source) as content,
        ):
            shutil.copyfileobj(content, file)
            file.flush()
            if sha256:
                _checked_content(Path(file.name), sha256)
            os.fsync(file.fileno())
            os.replace(file.name, path)
    except _FAILURES as error:
        raise UserError(
            f"Could not download {url} ({error}). Fetch it elsewhere, "
            f"{'unpack it with xz -d, ' if packed else ''}and put it at {path}, or give a "
            "`data_dir` that holds it."
        ) from error
    return path


def read(path: Path, sha256: str) -> bytes:
    """Returns the content of a file that was fetched, or that the user put in its place."""
    try:
        return _checked_content(path, sha256)
    except _FAILURES as error:
        raise damaged(path, error) from error


def damaged(path: Path, error: Exception) -> UserError:
    """Returns the error for a dataset's file that is there but cannot be used."""
    cause = str(error).partition("\n")[0]
    return UserError(
        f"{path} is damaged, or is of another dataset ({cause}). Move it away to download it "
        "again, or give another `data_dir`."
    )


def _checked_content(path: Path, sha256: str) -> bytes:
    content = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
    if hashlib.sha256(content).hexdigest() != sha256:
        raise OSError("its content has the wrong checksum")
    return content
