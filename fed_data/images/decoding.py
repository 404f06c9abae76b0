"""Decodes files of pictures into arrays of one shape, upright as a viewer shows them."""

import collections
import contextlib
import functools
import os
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Literal, TypeVar

import numpy as np
import PIL.ExifTags
import PIL.Image
import PIL.ImageOps
import tqdm

from fed_core.errors import UserError, cause
from fed_data.images import sixteen_bits
from fed_data.phrases import counted, listing

_SUFFIXES = ".jpg .jpeg .jfif .png .bmp .gif .tif .tiff .webp .ppm .pgm .pbm"
SUFFIXES = tuple(_SUFFIXES.split())
MAX_PIXELS = 64_000_000  # That a file may unpack to: 256 MB.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM")  # Whatever the file is named.
_KEPT_SIDE, _USUAL_SIDE = 128, 64
_THREADS, _CHUNK_BYTES, _CHUNK_FILES = 8, 2**22, 64
_T = TypeVar("_T")
Shape = tuple[int, ...]  # Height, width and channels.
# What pixels are decoded to. "legacy" is 8 bits, of which earlier releases took the upper 8 of any
# 16, in the file's own sense of black. Their runs and models go on so. "cropped" is 8 bits, of a
# picture's middle, where the others stretch all of it to the shape.
Levels = Literal["8-bit", "16-bit", "legacy", "cropped"]


def common_shape(paths: Sequence[str], asked: Shape) -> tuple[Shape, list[str]]:
    """Returns the shape to decode these files to, and notes for the user. It reads only headers.

    `asked` has the height and width, those and the channels, or nothing.
    """
    chunks = _in_chunks(_header, paths, _CHUNK_FILES, "Checking pictures")
    found = collections.Counter(header for chunk in chunks for header in chunk)
    sizes = {size for size, _ in found}
    own = next(iter(sizes))
    size = asked[:2] or (own if len(sizes) == 1 and max(own) <= _KEPT_SIDE else (_USUAL_SIDE,) * 2)
    channels = asked[2:] or (1 if all(is_gray for _, is_gray in found) else 3,)
    resized = sum(count for (each, _), count in found.items() if each != size)
    advice = "" if asked else "; `image_size` sets another size"
    note = f"Resized {counted(resized, 'picture')} to {size[0]}x{size[1]}{advice}."
    return (*size, *channels), [note] if resized else []


def common_levels(paths: Sequence[str]) -> Levels:
    """Returns 16 bits if every picture has them. Then 10 or 12 of those are kept as they are."""
    for path in paths:
        with (
            warnings.catch_warnings(action="ignore"),
            _opened(path, (_USUAL_SIDE,)) as (picture, _),
        ):
            if not sixteen_bits.has_them(picture):
                return "8-bit"
    return "16-bit"


def decoded(paths: Sequence[str], shape: Shape, levels: Levels = "8-bit") -> Iterator[np.ndarray]:
    """Yields the pictures in order, some at a time, as `[n, height, width, channels]`."""
    step = min(_CHUNK_FILES, 1 + _CHUNK_BYTES // int(np.prod(shape)))
    read = functools.partial(_pixels, shape=shape, levels=levels)
    for chunk in _in_chunks(read, paths, step, "Reading pictures"):
        if chunk:
            yield np.stack(chunk)


def _in_chunks(
    read: Callable[[str], _T], paths: Sequence[str], step: int, title: str
) -> Iterator[list[_T]]:
    """Reads on several threads, a few chunks ahead. In the end it names all the damaged files."""
    damaged: list[str] = []

    def chunk(start: int) -> list[_T]:
        results = []
        for path in paths[start : start + step]:
            try:
                results.append(read(path))
            except (UserError, MemoryError):
                raise
            except Exception as error:  # Each of Pillow's decoders has errors of its own.
                unknown = isinstance(error, PIL.UnidentifiedImageError)
                damaged.append(f"{path} ({'no known format' if unknown else cause(error)})")
        return results

    threads, starts = min(_THREADS, len(os.sched_getaffinity(0))), range(0, len(paths), step)
    bar = tqdm.tqdm(desc=title, total=len(paths), leave=False, disable=None, delay=1)
    with warnings.catch_warnings(), bar, ThreadPoolExecutor(threads) as pool:
        warnings.filterwarnings("ignore", module="PIL")  # Of odd metadata, and of sizes.
        pending = collections.deque(pool.submit(chunk, start) for start in starts[: threads + 1])
        for index in range(len(starts)):
            results = pending.popleft().result()
            pending += [pool.submit(chunk, start) for start in starts[index + threads + 1 :][:1]]
            bar.update(len(results))
            yield results
    if damaged:
        raise UserError(
            f"Cannot read the picture{'s' * (len(damaged) > 1)} {listing(sorted(damaged))}. "
            "Replace or remove what is damaged."
        )


@contextlib.contextmanager
def _opened(path: str, shape: Shape) -> Iterator[tuple[Any, tuple[int, int]]]:
    """Yields an opened picture that is not yet decoded, and its full width and height."""
    too_large = UserError(
        f"{path} unpacks to more than {MAX_PIXELS:,} pixels, the limit. Shrink or remove it."
    )
    with open(path, "rb") as file:  # Given a name, Pillow maps a turned TIFF with a wrong width.
        try:
            picture = PIL.Image.open(file, formats=_FORMATS)
        except PIL.Image.DecompressionBombError:
            raise too_large from None
        size = picture.size
        # A JPEG can be unpacked at as little as an eighth of its size, which is much faster.
        picture.draft(None, (2 * max(shape[:2]),) * 2)
        if picture.width * picture.height > MAX_PIXELS:
            raise too_large
        if picture.mode == "F":
            raise UserError(f"{path} holds floating-point values. Give such pictures as arrays.")
        yield picture, size


def _header(path: str) -> tuple[tuple[int, int], bool]:
    """Returns the upright height and width, and whether the file can hold only grays."""
    with _opened(path, (_USUAL_SIDE,)) as (picture, (width, height)):
        # Pillow turns a TIFF's size itself, and would unpack a whole PNG to look for a late tag.
        exif = picture.getexif() if "exif" in picture.info else {}
        is_turned = exif.get(PIL.ExifTags.Base.Orientation) in (5, 6, 7, 8)
        is_gray = PIL.Image.getmodebase(picture.mode) == "L"
        return ((width, height) if is_turned else (height, width)), is_gray


def _pixels(path: str, shape: Shape, levels: Levels) -> np.ndarray:
    height, width, channels = shape
    with _opened(path, shape) as (picture, _):
        is_deep = levels != "legacy" and sixteen_bits.has_them(picture)
        picture = picture if is_deep else PIL.ImageOps.exif_transpose(picture)
    if is_deep:
        values = sixteen_bits.read(path, functools.partial(_opened, path, shape))
        if levels == "16-bit":
            return sixteen_bits.fitted(values, shape)
        if 0 < values.max() < 2**12:
            raise UserError(
                f"{path} holds values from {values.min():.0f} to {values.max():.0f}, which the "
                "upper 8 of its 16 bits cannot show. Save all pictures with the same depth, and "
                "give any `domains` their range."
            )
        upper = (values // 256).astype(np.uint8)
        picture = PIL.Image.fromarray(upper if upper.shape[-1] == 3 else upper[..., 0])
    elif levels == "16-bit":
        raise UserError(
            f"{path} has 8 bits a channel, and levels of 16 bits are expected; save it so."
        )
    elif picture.mode.startswith("I"):
        picture = PIL.Image.fromarray((np.asarray(picture) >> 8).astype(np.uint8))
    elif "transparency" in picture.info or picture.mode in ("RGBA", "LA", "PA"):
        white = PIL.Image.new("RGBA", picture.size, "white")
        picture = PIL.Image.alpha_composite(white, picture.convert("RGBA"))
    if picture.mode != (mode := "L" if channels == 1 else "RGB"):
        picture = picture.convert(mode)
    if levels == "cropped":
        picture = PIL.ImageOps.fit(picture, (width, height))
    elif picture.size != (width, height):
        picture = picture.resize((width, height), PIL.Image.Resampling.BICUBIC)
    return np.asarray(picture).reshape(shape)
