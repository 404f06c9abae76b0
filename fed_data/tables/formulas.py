"""Finds a workbook's formulas that were never calculated, which calamine reads as empty or as 0."""

import posixpath
import re
import zipfile
from collections.abc import Sequence
from pathlib import Path
from xml.etree import ElementTree

_FORMULA = re.compile(rb"<(?:\w+:)?c\s([^>]*)>\s*<(?:\w+:)?f\b(.*?)</(?:\w+:)?c>", re.DOTALL)
_PLACE = re.compile(rb"""\br=["']([A-Za-z]+)(\d+)""")
_VALUE = re.compile(rb"<(?:\w+:)?v\b[^>/]*>([^<]*)")
_EMPTY_TEXT = re.compile(rb"""[^>]*\bt=["']\w*[sS]tr.*<(?:\w+:)?(?:v|is)\b""", re.DOTALL)
_TO_CALCULATE = re.compile(rb"""fullCalcOnLoad=["'](1|true)""")

Place = tuple[int, int]  # A cell's row and column, from 0.


def in_xlsx(path: Path, sheet: str) -> list[Place]:
    """Returns the sheet's cells that have such a formula.

    A library that writes formulas saves no value, not even the empty text that may be a result. Or
    it saves 0 for all, and asks to have them calculated when the file is opened.
    """
    with zipfile.ZipFile(path) as archive:
        book = next(name for name in archive.namelist() if name.lower().endswith("workbook.xml"))
        is_to_calculate = _TO_CALCULATE.search(archive.read(book))
        cells = _FORMULA.findall(archive.read(_sheet_file(archive, book, sheet)))
    values = [b"".join(_VALUE.findall(content)) for _, content in cells]
    are_zeros = is_to_calculate and set(values) <= {b"", b"0"}
    places = (
        _PLACE.search(attributes)
        for (attributes, content), value in zip(cells, values)
        if are_zeros or not (value or _EMPTY_TEXT.match(attributes + b">" + content))
    )
    return [(int(place[2]) - 1, column_number(place[1]) - 1) for place in places if place]


def in_xls(rows: Sequence[Sequence[object]]) -> list[Place]:
    """Returns the cells of empty text in columns that have nothing else below their name.

    calamine shows no formula of an .xls file, but tells the empty text that a library saves for one
    from a cell with nothing in it, which is None. Under a formula that was calculated, some rows
    have a result.
    """
    places = []
    for column, cells in enumerate(zip(*rows)):
        blanks = [row for row, cell in enumerate(cells) if cell == ""]
        values = [row for row, cell in enumerate(cells) if cell not in (None, "")]
        if len(values) == 1 and blanks and values[0] < blanks[0]:
            places += [(row, column) for row in blanks]
    return places


def column_number(letters: bytes) -> int:
    """Returns 1 for A, and 27 for AA."""
    return sum((letter - 64) * 26**place for place, letter in enumerate(letters.upper()[::-1]))


def _sheet_file(archive: zipfile.ZipFile, book: str, sheet: str) -> str:
    folder, name = posixpath.split(book)
    listed = ElementTree.fromstring(archive.read(book)).iterfind("{*}sheets/{*}sheet")
    attributes = {each.get("name"): each.attrib for each in listed}[sheet]
    link = next(value for attribute, value in attributes.items() if attribute.endswith("}id"))
    links = ElementTree.fromstring(archive.read(posixpath.join(folder, "_rels", f"{name}.rels")))
    target = {each.get("Id"): each.attrib["Target"] for each in links}[link]
    return posixpath.normpath(posixpath.join("/", folder, target)).lstrip("/")
