"""Counts the bytes of what was fitted to all clients' rows, which each client must be sent once."""

import dataclasses
from collections.abc import Mapping, Sequence

from fed_data.base_inputs import Subwords
from fed_data.encoders import Encoder, Scaler, Tokenizer
from fed_data.token_ids import TokenIds

_NUMBER_BYTES = 8  # Statistics are float64.


def count(encoder: Encoder, target: Scaler | None, class_names: Sequence[str]) -> int:
    """Returns 8 bytes for each number, and for each word its UTF-8 and a byte that ends it."""
    if isinstance(encoder, Subwords) and len(class_names) == encoder.continuations:
        class_names = ()  # They are its tokens, which come with the pretrained model.
    return _size((encoder, None if target is encoder else target, class_names))


def _size(value: object) -> int:
    match value:
        case str():
            return len(value.encode(errors="replace")) + 1
        case int() | float():
            return _NUMBER_BYTES
        case Scaler():  # What is still at its default need not be sent.
            unfitted = Scaler(value.raw_shape, value.shape)
            return _size(
                [own for own, plain in zip(_fields(value), _fields(unfitted)) if own != plain]
            )
        case TokenIds() | Subwords():
            return 0
        case Tokenizer():
            return _size(_fields(value))
        case Mapping():
            return _size(list(value.values()))
        case Sequence():
            return sum(map(_size, value))
        case None:
            return 0
    # A table's columns are known by their names, and each client reads its own file's format.
    return _size([part for part in _fields(value) if isinstance(part, Scaler | Mapping)])


def _fields(value: object) -> list[object]:
    assert dataclasses.is_dataclass(value)
    return [getattr(value, field.name) for field in dataclasses.fields(value)]
