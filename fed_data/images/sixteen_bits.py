"""Reads all the levels of a picture with 16 bits a channel. In color, Pillow keeps the upper 8."""

import re
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import TypeAlias

import numpy as np
import PIL.ExifTags
import PIL.Image
import PIL.ImageFile
import PIL.ImageOps

from fed_core.errors import UserError

WHITE = 2**16 - 1
_PACKED = re.compile(r"(RGB[AX]?|LA);16([BLN])")  # Pillow's names; B is big-endian.
_OTHER_ORDER = {"B": "L", "L": "B", "N": "B" if np.little_endian else "L"}
_LUMA = np.float32([0.299, 0.587, 0.114])
_TAGS = PIL.ExifTags.Base

Picture: TypeAlias = PIL.ImageFile.ImageFile


def has_them(picture: Picture) -> bool:
    """Whether an opened picture has more than 8 bits a channel."""
    return picture.mode.startswith("I") or bool(_PACKED.fullmatch(_packing(picture)))


def read(path: str, opened: Callable[[], AbstractContextManager[tuple]]) -> np.ndarray:
    """Returns upright float32 `[height, width, 1 or 3]` from 0 to 65,535. What is clear is white.

    `opened` opens the file anew, and gives the picture first.
    """
    with opened() as (picture, _):
        packed, tags = _PACKED.fullmatch(_packing(picture)), dict(getattr(picture, "tag_v2", {}))
        if not packed:
            return _gray(path, _upright(picture), tags)
        if packed[1] == "LA":  # Its four bytes pass as the four channels of RGBA.
            values = np.ascontiguousarray(_upright(picture, "RGBA")).view(">u2").astype(np.float32)
        else:
            with opened() as (again, _):  # The other byte order gives the lower bytes.
                lower = _upright(again, f"{packed[1]};16{_OTHER_ORDER[packed[2]]}")
            values = _upright(picture) * np.float32(256) + lower
    if not packed[1].endswith("A"):
        return values[..., :3]
    opacity = values[..., -1:] / WHITE
    return values[..., :-1] * opacity + WHITE * (1 - opacity)


def fitted(values: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Returns what `read` gave as uint16 of this height, width and channels."""
    height, width, channels = shape
    planes = [values @ _LUMA] if values.shape[-1] > channels else list(np.moveaxis(values, -1, 0))
    resized = [
        PIL.Image.fromarray(plane).resize((width, height), PIL.Image.Resampling.BICUBIC)
        for plane in planes
    ]
    levels = np.rint(np.stack(resized, -1)).clip(0, WHITE).astype(np.uint16)
    return np.broadcast_to(levels, shape)


def _gray(path: str, values: np.ndarray, tags: dict) -> np.ndarray:
    if values.min() < 0 or values.max() > WHITE:
        raise UserError(
            f"{path} holds values from {values.min()} to {values.max()}, outside the 0 to 65535 of "
            "16 bits. Give such pictures as arrays."
        )
    if tags.get(_TAGS.PhotometricInterpretation) == 0:  # WhiteIsZero, which Pillow leaves as it is.
        values = min(2 ** tags[_TAGS.BitsPerSample][0] - 1, WHITE) - values
    return values.astype(np.float32)[..., np.newaxis]


def _packing(picture: Picture) -> str:
    """Returns Pillow's name for how the file stores a pixel."""
    arguments = picture.tile[0][3] if picture.tile else ""
    return str(arguments[0] if isinstance(arguments, tuple) and arguments else arguments)


def _upright(picture: Picture, packing: str = "") -> np.ndarray:
    """Decodes a picture, as if its pixels were stored in this way if one is given."""
    for index, tile in enumerate(picture.tile if packing else ()):
        arguments = (packing, *tile[3][1:]) if isinstance(tile[3], tuple) else packing
        picture.tile[index] = tile._replace(args=arguments)
    return np.asarray(PIL.ImageOps.exif_transpose(picture))
