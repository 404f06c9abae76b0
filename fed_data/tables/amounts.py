"""Numbers as people write them: 1,234.50, 12%, $5, (7), 68 kg or 0 days 01:30:00."""

import re
import unicodedata
from typing import NamedTuple

_SYMBOL = r"[A-Z]{0,2}[$€£¥₹₩₽₺₪₫₱₦฿]"
_CODE = r"USD|EUR|GBP|CHF|JPY|CNY|INR|CAD|AUD|BRL|MXN|SEK|NOK|DKK|PLN"
_UNIT = r"(?!(?:st|nd|rd|th)$)°?[^\W\d_]{1,12}(?:/[^\W\d_]{1,8})?(?:(?<=m)\^?[23])?\.?"
_FORM = re.compile(
    rf"(?P<open>\()?(?P<sign>[-+])?(?:(?P<before>{_SYMBOL}|{_CODE}) ?(?P<later>[-+])?)?"
    rf"(?P<digits>[.,]?\d(?:[\d.,' ]*\d)?) ?(?P<after>%|{_SYMBOL}|{_UNIT})?(?(open)\))"
)
# As pandas, Python and a spreadsheet write one: 1 days 06:30:00; 1 day, 6:30:00; and 30:30:00.
_DURATION = re.compile(r"(?:(-?\d+) days?,? \+?)?(\d+):([0-5]\d):([0-5]\d(?:\.\d+)?)")
_DIGITS = {  # By the decimal mark. Groups are of three digits, or in India of two before the last.
    mark: re.compile(
        rf"(?:[1-9]\d{{0,2}}([{other}' ])(?:(?:\d{{3}}\1)*|(?:\d\d\1)+)\d{{3}}|\d*)(?:[{mark}]\d+)?"
    )
    for mark, other in ((".", ","), (",", "."))
}
_PLAIN = {".": str.maketrans("", "", ",' "), ",": str.maketrans(",", ".", ".' ")}
_TYPOGRAPHY = str.maketrans("−’", "-'")


class Amount(NamedTuple):
    """A number and its unit. A percentage's `value` is a fraction."""

    value: float | None  # None if the digits make no number under this decimal mark.
    unit: str

    @property
    def is_lettered(self) -> bool:
        """Whether the unit has letters, in which case this may be a category, such as 4G."""
        return any(map(str.isalpha, self.unit)) and not re.fullmatch(_SYMBOL, self.unit)


def parse(word: str, decimal: str) -> Amount | None:
    """Returns the amount, or None if the word does not have the form of one."""
    if fields := _DURATION.fullmatch(word):
        days, hours, minutes, seconds = map(float, fields.groups("0"))
        return Amount(((days * 24 + hours) * 60 + minutes) * 60 + seconds, "s")
    found = _form(word)
    if not found:
        return None
    unit, digits = (found["before"] or "") + (found["after"] or ""), found["digits"]
    if not _DIGITS[decimal].fullmatch(digits):
        return Amount(None, unit)
    value = float(digits.translate(_PLAIN[decimal]) + ("e-2" if unit == "%" else ""))
    negative = found["open"] or "-" in (found["sign"], found["later"])
    return Amount(-value if negative else value, unit)


def same_unit(one: str, other: str) -> bool:
    """Whether these differ only in case or by a plural, as in months or lbs, but not in ms."""
    short, long = sorted((one.lower(), other.lower()), key=len)
    return long == short or (len(short) > 1 and long == f"{short}s")


def marks(word: str) -> str:
    """Returns the decimal marks under which a word is a number: both for 1,234, as for 7."""
    found = _form(word)
    return "".join(mark for mark in ".," if found and _DIGITS[mark].fullmatch(found["digits"]))


def _form(word: str) -> re.Match | None:
    plain = word if word.isascii() else unicodedata.normalize("NFKC", word).translate(_TYPOGRAPHY)
    return _FORM.fullmatch(plain)
