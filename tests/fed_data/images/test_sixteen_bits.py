"""Pictures with more than 8 bits a channel keep their own levels."""

import struct
import zlib

import numpy as np
import PIL.Image
import pytest

import fed_data
from fed_core.errors import UserError
from fed_data.images import decoding

LEVELS = np.random.default_rng(0).integers(1, 1024, (3, 5, 4), np.uint16)


def png(path, pixels):
    def chunk(kind, body):
        return (
            struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))
        )

    height, width, channels = pixels.shape
    header = struct.pack(">IIBBBBB", width, height, 16, (0, 4, 2, 6)[channels - 1], 0, 0, 0)
    rows = zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in pixels))
    path.parent.mkdir(exist_ok=True)
    chunks = chunk(b"IHDR", header) + chunk(b"IDAT", rows) + chunk(b"IEND", b"")
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + chunks)
    return path


def tiff(path, pixels, photometric, compressed=False):
    height, width, channels = pixels.shape
    body = pixels.astype("<u2").tobytes()
    body = zlib.compress(body) if compressed else body
    tags = {256: width, 257: height, 258: 16, 259: 8 if compressed else 1, 262: photometric}
    tags |= {273: 8 + 2 + 9 * 12 + 4, 277: channels, 278: height, 279: len(body)}
    entries = b"".join(struct.pack("<HHIHH", tag, 3, 1, value, 0) for tag, value in tags.items())
    path.write_bytes(struct.pack("<2sHIH", b"II", 42, 8, len(tags)) + entries + bytes(4) + body)
    return path


def decode(path, channels, levels="16-bit"):
    return next(decoding.decoded([str(path)], (3, 5, channels), levels))[0]


@pytest.mark.parametrize("channels", [1, 2, 3, 4])
def test_a_png_has_its_own_levels(tmp_path, channels):
    pixels, colors = LEVELS[..., :channels].copy(), 3 if channels > 2 else 1
    expected = pixels[..., :colors].copy()
    if channels > colors:
        pixels[..., -1], pixels[0, 0, -1], expected[0, 0] = 65535, 0, 65535
    np.testing.assert_array_equal(decode(png(tmp_path / "a.png", pixels), colors), expected)


@pytest.mark.parametrize("compressed", [False, True])
def test_a_tiff_has_its_own_levels_and_zero_may_be_white(tmp_path, compressed):
    color = tiff(tmp_path / "a.tif", LEVELS[..., :3], 2, compressed)
    np.testing.assert_array_equal(decode(color, 3), LEVELS[..., :3])
    white = tiff(tmp_path / "b.tif", LEVELS[..., :1], 0, compressed)
    np.testing.assert_array_equal(decode(white, 1), 65535 - LEVELS[..., :1])
    np.testing.assert_array_equal(decode(white, 1, "8-bit"), 255 - (LEVELS[..., :1] >> 8))


def folder(root):
    for number in range(10):
        png(
            root / f"{'ab'[number % 2]}/{number}.png",
            LEVELS[..., :3] + 100 * (number == 9) + number,
        )
    return root


def test_a_folder_is_scaled_by_its_brightest_or_by_its_declared_range(tmp_path):
    declared = {"domains": "*=0:4095,label=a|b", "image_size": "3x5x3"}
    for options in ({}, {"image_memory": 0}, declared):
        data = fed_data.load(folder(tmp_path), **options)
        [scale] = data.encoder.scale
        first = np.rint(data.test[0][0] * scale)
        np.testing.assert_array_equal(first - first.min(), LEVELS[..., :3] - LEVELS[..., :3].min())
        assert scale == 4095 if options is declared else 1000 < scale < 1133
    resized = fed_data.load(tmp_path, image_size="6x10x1", standardize=False).test[0]
    assert resized.mean() == pytest.approx((LEVELS[..., :3] @ [0.299, 0.587, 0.114]).mean(), 0.15)
    older = fed_data.load(tmp_path, legacy_reading=True, standardize=False)
    assert older.test[0].max() <= 4


def test_depths_that_do_not_go_together_are_refused(tmp_path):
    with pytest.raises(UserError, match="upper 8 of its 16 bits cannot show"):
        fed_data.load(folder(tmp_path), domains="*=0:255,label=a|b", image_size="3x5x3")
    PIL.Image.new("RGB", (5, 3)).save(tmp_path / "a/flat.png")
    with pytest.raises(UserError, match="upper 8 of its 16 bits cannot show"):
        fed_data.load(tmp_path)
    with pytest.raises(UserError, match="flat.png has 8 bits"):
        fed_data.load(tmp_path, domains="*=0:4095,label=a|b", image_size="3x5x3")
