"""Reads a size as people write it, such as 5MB."""

import re

from fed_core.errors import UserError

_SIZE = re.compile(r"(\d+\.?\d*(?:e\+?\d+)?|\.\d+) *(?:([kKMGTmgt])(i?))?(B|b)?")
_MOST = 10**18


def parsed(name: str, given: object) -> int:
    """Returns the bytes of the option `name`. A kB is 1,000 of them, and a KiB 1,024."""
    match = _SIZE.fullmatch(str(given).strip())
    if match and match[4] == "b" and not (match[2] or "B").islower():
        raise UserError(f"--{name}={given} may mean bits. It takes bytes: write B, as in 5MB.")
    if match:
        number, prefix, binary, _ = match.groups()
        size = float(number) * (1024 if binary else 1000) ** " kmgt".index((prefix or " ").lower())
        if 1 <= size <= _MOST:
            return round(size)
    raise UserError(f"--{name} must be a size, such as 500kB, 5MB or 1.5GB, not {given!r}.")
