"""Reads a column's cells as numbers, categories or ids, and reports those that are ambiguous."""

import collections
import dataclasses
import functools
import re
import unicodedata
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from fed_core.errors import UserError
from fed_data.ambiguity import AmbiguityError
from fed_data.options import Options
from fed_data.phrases import are_quotable, as_text, key
from fed_data.tables import amounts, older_rounding

MISSING = ("", "?", "NA", "N/A", "n/a", "NaN", "nan", "null", "NULL", "#N/A")
MAX_ONE_HOT = 256

_SPACES = " \t\n\r\v\f"  # What tf.strings.strip removes, in an exported model.
_CODE = re.compile(r"[-+]?(0\d|\d{16}).*")  # As a float64 it would lose zeros or digits.
_SERIAL = re.compile(r"[A-Z][^a-z].*\d")  # As the tickets PC 17599 and A/5 21171.
_OLDER_AMOUNT = re.compile(r"[^:]*|-?\d+ days \+?\d\d:.*")  # Of durations, only pandas' own.
_BITS = {"True": "1", "TRUE": "1", "true": "1", "False": "0", "FALSE": "0", "false": "0"}
_SWAP_MARKS = str.maketrans(",.", ".,")
_FEW, _SOME = 5, 30
_SPELLINGS = "One value, however it is spelled"

Facts = collections.defaultdict[str, list[str]]  # For the summary: what was done, and to what.


class Numbers(NamedTuple):
    """A float64 for each row, of which NaN is missing, and the unit that the cells had."""

    values: np.ndarray
    unit: str = ""


class _Distinct(NamedTuple):
    codes: np.ndarray  # For each row, an index into the others, or -1.
    values: Sequence[Any]
    decimals: Sequence[str | None]


@dataclasses.dataclass(frozen=True)
class TableColumn:
    """A column's cells, as they were parsed. Each distinct one is examined once."""

    name: str
    cells: pd.Series
    locate: Callable[[int], str]  # Gives the file and row of a position.
    files: np.ndarray  # Numbers the file of each position.
    decimals: Sequence[str | None]  # Each file's decimal mark, where that is known.
    is_test: np.ndarray
    facts: Facts
    options: Options
    missing: tuple[str, ...] = ()  # Marks of a missing value, beyond `MISSING`.
    is_needed: bool = False  # Whether it cannot be dropped, as the label cannot.

    @property
    def sentinels(self) -> tuple[float, ...]:
        """The marks of a missing value that are numbers."""
        return tuple(float(number) for number in self._marked_numbers if np.isfinite(number))

    @property
    def most_one_hot(self) -> int:
        """The most distinct words that are read as categories with a feature each."""
        return min(MAX_ONE_HOT, max(_SOME, len(self.cells) // 2))

    @property
    def codes(self) -> np.ndarray:
        """For each row, its index into `words`, or -1."""
        return self._distinct.codes

    @functools.cached_property
    def words(self) -> list[str | None]:
        """The distinct cells as text; None for a mark of a missing value."""
        absent = {*MISSING, *self.missing}
        words = (as_text(value).strip(_SPACES) for value in self._distinct.values)
        return [None if word in absent else word for word in words]

    def rows(self, marked: Any) -> np.ndarray:
        """Turns a mask over `words` into a mask over the rows."""
        return np.append(np.asarray(marked, bool), False)[self.codes]

    def error(self, rows: np.ndarray, problem: str) -> UserError:
        """Returns an error about the first of the marked cells."""
        row = int(np.argmax(rows))
        cell = self.cells.iloc[row]
        shown = "an empty cell" if pd.isna(cell) is True else repr(as_text(cell)[:60])
        return UserError(f"{self.locate(row)}, column {self.name!r}: {shown} {problem}")

    def ambiguity_error(self, rows: np.ndarray, problem: str, **fix: Any) -> AmbiguityError:
        """Returns an error about the first marked cell, with the options that resolve it."""
        return AmbiguityError(str(self.error(rows, problem)), **fix)

    def odd_cells_error(self, rows: np.ndarray, problem: str) -> AmbiguityError:
        """Returns an error about cells unlike the rest, with the likeliest option to fix it."""
        words = [str(self.words[code]) for code in pd.unique(self.codes[rows])]
        are_gaps = rows.mean() < (0.05 if len(self.words) <= 12 else 0.9) or rows.sum() == 1
        if are_gaps and len(words) <= _FEW and "=" not in "".join(words):
            fix = {"missing": [f"{self.name}={word}" for word in words]}
        elif self.is_needed or len(self.words) <= MAX_ONE_HOT:
            fix = {"categorical_columns": [self.name]}
        else:
            fix = {"drop_columns": [self.name]}
        return self.ambiguity_error(rows, problem, **fix)

    def ids(self) -> np.ndarray:
        """Returns each row's id; an empty cell's is empty."""
        return np.array([*self.distinct_ids(), ""], object)[self.codes]

    def distinct_ids(self) -> list[str]:
        """Returns the distinct cells as ids, stripped. Marks such as NA are ordinary ids here."""
        return [unicodedata.normalize("NFC", as_text(v).strip()) for v in self._distinct.values]

    def plain_numbers(self, *, coded: bool = False) -> np.ndarray | None:
        """Returns the column as numbers, or None if a cell is not a plain number.

        With `coded`, the numbers name categories, and it also returns None if their spelling
        matters.
        """
        if self.cells.dtype.kind in ("bf" if coded else "biuf"):
            return self._finite(self.cells.to_numpy(np.float64, na_value=np.nan))
        if self._is_word.any() or (coded and self._are_codes()):
            return None
        return self._finite(np.append(self._plain, np.nan)[self.codes])

    def numbers(self, *, needed: bool = False) -> Numbers | None:
        """Returns the column as numbers, with units and separators parsed; None for text.

        With `needed`, a column of text is an error.
        """
        if (plain := self.plain_numbers()) is not None:
            return Numbers(plain)
        found = self._amounts(needed)
        numbers, units = self._plain.copy(), np.full(len(self.words), "", object)
        for index, amount in found.items():
            numbers[index] = np.nan if amount.value is None else amount.value
            units[index] = amount.unit
        is_text = self._is_word.copy()
        is_text[list(found)] = False
        if is_text.any():
            if needed:
                raise self.odd_cells_error(self.rows(is_text), "is not a number.")
            self._check_text(is_text, numbers)
            return None
        self._check_digits(found)
        unit = self._one_unit(units, numbers)
        self.facts["Read as numbers"].append(f"{self.name} ({self.words[next(iter(found))]})")
        values = np.append(numbers, np.nan)[self.codes]
        has_gaps = unit != "%" or self.options.reads_by_domains  # 30% is not the mark 0.3.
        return Numbers(self._finite(values) if has_gaps else values, unit)

    def categories(self, same: Callable[[str], str] = key) -> pd.Categorical:
        """Returns categories. Spellings with equal `same(word)` merge into the commonest one."""
        groups = collections.defaultdict(list)
        for index, word in enumerate(self.words):
            if word is not None:
                groups[same(word)].append(index)
        words = np.array(self.words, object)
        if spelled := [group for group in groups.values() if len(set(words[group])) > 1]:
            counts = np.bincount(self.codes[~self.is_test] + 1, minlength=len(words) + 1)[1:]
            is_quoted = len(groups) <= self.most_one_hot and are_quotable(filter(None, words))
            for group in spelled:
                usual, *others = words[sorted(group, key=lambda i: (-counts[i], words[i]))]
                merged = [
                    f"{word!r} as {usual!r} in {self.name}" for word in others if word != usual
                ]
                self.facts[_SPELLINGS] += merged if is_quoted else [f"some in {self.name}"]
                words[group] = usual
        names = sorted({words[group[0]] for group in groups.values()})
        places = {name: place for place, name in enumerate(names)}
        codes = np.array([*(places.get(word, -1) for word in words), -1])[self.codes]
        return pd.Categorical.from_codes(codes, pd.Index(names, dtype=object))

    def as_written(self) -> np.ndarray | pd.Categorical:
        """Returns categories that the user named as such: numbers, or text whose case counts."""
        numbers = self.plain_numbers(coded=True)
        return self.as_words() if numbers is None else numbers

    def as_words(self) -> pd.Categorical:
        """Returns the cells as text, in which case counts."""
        return self.categories(functools.partial(unicodedata.normalize, "NFC"))

    @functools.cached_property
    def _distinct(self) -> _Distinct:
        try:
            codes, values = pd.factorize(self.cells)
        except TypeError:
            rows = self.cells.notna().to_numpy()
            raise self.ambiguity_error(
                rows, "is not one value.", drop_columns=[self.name]
            ) from None
        known = sorted({mark for mark in self.decimals if mark})
        if len(known) < 2:
            return _Distinct(codes, values.tolist(), [min(known, default=None)] * len(values))
        # 1,234 in one file is not what it is in another.
        commas = np.array([mark == "," for mark in self.decimals])[self.files]
        codes, pairs = pd.factorize(np.where(codes < 0, np.nan, 2 * codes + commas))
        places, marks = np.divmod(pairs.astype(int), 2)
        return _Distinct(codes, values[places].tolist(), [".,"[mark] for mark in marks])

    @functools.cached_property
    def _plain(self) -> np.ndarray:
        """The number that each of `words` is, or NaN."""
        _, values, decimals = self._distinct
        bits = _BITS if len(values) < 9 else {}
        plain = [
            word.translate(_SWAP_MARKS) if word and mark == "," and isinstance(value, str) else word
            for word, value, mark in zip(self.words, values, decimals)
        ]
        plain = [word and bits.get(word, word) for word in plain]
        return self._parsed(plain)

    @functools.cached_property
    def _is_word(self) -> np.ndarray:
        return np.isnan(self._plain) & np.array([word is not None for word in self.words], bool)

    @property
    def _marked_numbers(self) -> np.ndarray:
        return self._parsed(self.missing)

    def _parsed(self, words: Sequence[str | None]) -> np.ndarray:
        numbers = pd.to_numeric(np.array(words, object), errors="coerce")
        if self.options.legacy_reading:
            numbers = older_rounding.applied(numbers, words)
        return numbers.astype(np.float64)

    def _finite(self, numbers: np.ndarray) -> np.ndarray:
        if self.missing:
            numbers = np.where(np.isin(numbers, self._marked_numbers), np.nan, numbers)
        if (infinite := np.isinf(numbers)).any():
            marks = [f"{self.name}={value}" for value in np.unique(numbers[infinite])]
            raise self.ambiguity_error(infinite, "is not finite.", missing=marks)
        return numbers

    def _amounts(self, needed: bool) -> dict[int, amounts.Amount]:
        """Returns the words that have the form of an amount, by their index."""
        places, decimals = np.flatnonzero(self._is_word).tolist(), self._distinct.decimals
        parsed = ((i, amounts.parse(str(self.words[i]), decimals[i] or ".")) for i in places)
        found = {index: amount for index, amount in parsed if amount}
        if self.options.legacy_reading:
            found = {i: found[i] for i in found if _OLDER_AMOUNT.fullmatch(str(self.words[i]))}
        lettered = {index for index, amount in found.items() if amount.is_lettered}
        if needed or len(lettered) > max(_FEW, len(places) / 2):  # A few are categories, as 4G.
            return found
        return {index: amount for index, amount in found.items() if index not in lettered}

    def _check_digits(self, found: dict[int, amounts.Amount]) -> None:
        """Raises unless the decimal mark makes one number of every amount."""
        decimals = self._distinct.decimals
        wrong = [index for index, amount in found.items() if amount.value is None]
        rows = lambda places: np.isin(self.codes, places)
        if wrong:
            mark = decimals[wrong[0]] or "."
            problem, other = f"is no number with the decimal mark {mark!r}.", ".,"[mark == "."]
            marked = sum("," in word or "." in word for word in self.words if word)
            are_typos = len(wrong) <= _FEW and marked > 2 * len(wrong)
            if not are_typos and all(other in amounts.marks(word) for word in self.words if word):
                raise self.ambiguity_error(rows(wrong), problem, decimal=other)
            raise self.odd_cells_error(rows(wrong), problem)
        if None in decimals:
            with_commas = [index for index in found if "," in str(self.words[index])]
            if with_commas and all("," in amounts.marks(word) for word in self.words if word):
                raise self.ambiguity_error(
                    rows(with_commas), "may be a fraction or thousands.", decimal="."
                )

    def _one_unit(self, units: np.ndarray, numbers: np.ndarray) -> str:
        """Returns the column's unit. Bare numbers share it, except nonzero ones beside 20%."""
        counts = collections.Counter(units[units != ""])
        unit = max(counts, key=counts.__getitem__, default="")
        bare = (units == "") & (np.nan_to_num(numbers) != 0)
        spelled = np.array([bool(other) and not amounts.same_unit(other, unit) for other in units])
        if unit == "%" and self.rows(bare).sum() > (marked := self.rows(units == unit)).sum():
            raise self.odd_cells_error(marked, "is a percentage among plain numbers.")
        if (unlike := spelled | (bare & (unit == "%"))).any():
            raise self.odd_cells_error(self.rows(unlike), f"is not in {unit}, as other cells are.")
        return unit

    def _check_text(self, is_text: np.ndarray, numbers: np.ndarray) -> None:
        """Raises if the column mixes numbers and words, unless it is clearly text or ids."""
        is_number = np.array([word is not None for word in self.words]) & ~is_text
        if not is_number.any():
            return
        numeric, worded = self.rows(is_number), self.rows(is_text)
        if is_text.sum() > _SOME and worded.sum() > numeric.sum():  # Free text, or ids.
            return
        if not self.is_needed and not (np.nan_to_num(numbers) % 1).any():
            rarer, commoner = sorted((numeric.sum(), worded.sum()))
            if len(self.words) <= _SOME and rarer >= max(_FEW, commoner / 20):  # As 0, 1, 2 and 3+.
                self.facts["Numbers and words, so categories"].append(self.name)
                return
            serials = sum(bool(_SERIAL.match(str(self.words[i]))) for i in np.flatnonzero(is_text))
            many = max(_FEW, is_text.sum() / 2, len(self.words) / 20)
            if serials > many and 2 * len(self.words) > len(self.cells):
                return
        if numeric.sum() * 10 >= worded.sum():
            raise self.odd_cells_error(worded, "is a word in a column of numbers.")
        problem = "is a number in a column of words."
        raise self.ambiguity_error(numeric, problem, categorical_columns=[self.name])

    def _are_codes(self) -> bool:
        """Whether the numbers' spelling matters, as in 01, or in 1.1 beside 1.10."""
        spelled = pd.DataFrame({"word": self.words, "number": self._plain}).dropna()
        twins = spelled[spelled.groupby("number").word.transform("nunique") > 1]
        if any(map(_CODE.fullmatch, spelled.word)) or (twins.number % 1).any():
            return True
        cells = pd.DataFrame({"file": self.files, "code": self.codes}).join(twins, "code", "inner")
        first = cells.groupby(["file", "number"]).word.transform("first")
        if len(other := first[cells.word != first]):
            raise self.error(
                np.arange(len(self.codes)) == other.index[0],
                f"is another spelling of {other.iloc[0]!r}. Write them alike, or if they differ "
                "put a letter before each code.",
            )
        return False
