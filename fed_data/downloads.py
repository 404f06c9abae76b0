"""Fetches a dataset's file, so that it is either whole or absent."""

import contextlib
import hashlib
import http.client
import lzma
import os
import shutil
import tempfile
import urllib.request
from pathlib import Path
from typing import Any

import tqdm

from fed_core.errors import UserError


def fetch(url: str, path: Path, sha256: str | None = None) -> Path:
    """Returns `path`, first downloading it if it is missing. An `.lzma` address is unpacked."""
    if path.exists():
        return path
    packed = url.endswith(".lzma")
    unpacked: Any = lzma.open if packed else contextlib.nullcontext
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with (
            tempfile.TemporaryDirectory(dir=path.parent, prefix=".download-") as folder,
            urllib.request.urlopen(url, timeout=30) as response,
            Path(folder, path.name).open("w+b") as file,
            tqdm.tqdm.wrapattr(
                response, "read", response.length, desc=path.name, disable=None, leave=False
            ) as source,
            unpacked(source) as content,
        ):
            shutil.copyfileobj(content, file)
            file.seek(0)
            if sha256 and hashlib.file_digest(file, "sha256").hexdigest() != sha256:
                raise OSError("what arrived has the wrong checksum")
            os.fsync(file.fileno())
            os.replace(file.name, path)
    except (OSError, EOFError, lzma.LZMAError, http.client.HTTPException) as error:
        raise UserError(
            f"Could not download {url} ({error}). Fetch it elsewhere, "
            f"{'unpack it with xz -d, ' if packed else ''}and put it at {path}, or give a "
            "--data_dir that holds it."
        ) from error
    return path
