"""What a pretrained base takes: the tokens of its own tokenizer, or pictures of its own size."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
import xxhash

from fed_core.padding import PADDING

if TYPE_CHECKING:
    import tokenizers


@dataclasses.dataclass(frozen=True)
class Subwords:
    """Encodes texts as a pretrained model's tokens, padded with -1 to the longest.

    Attributes:
        definition: The content of its tokenizer.json.
        max_tokens: Where a text is cut, its special tokens included.
        continuations: For a model that predicts the next token, how many there are; else 0.
        columns: The table's columns whose cells, on a line each, are a row's text.
    """

    definition: str
    max_tokens: int
    continuations: int = 0
    columns: Sequence[str] = ()

    def __repr__(self) -> str:
        """The data's digest hashes this text, and run folders store that: never change it."""
        return f"Subwords({xxhash.xxh3_64_hexdigest(self.definition.encode())}, {self.max_tokens})"

    def __call__(self, texts: np.ndarray) -> np.ndarray:
        if texts.ndim > 1:  # Running text was cut into windows of tokens already.
            return texts
        import tokenizers

        cut = tokenizers.Truncation(self.max_tokens)
        found = _compiled(self.definition).encode_batch(
            texts.tolist(), padding=None, truncation=cut
        )
        rows = [each.ids for each in found]
        tokens = np.full((len(rows), max([1, *map(len, rows)])), PADDING, np.int32)
        for padded, row in zip(tokens, rows):
            padded[: len(row)] = row
        return tokens

    def uncut(self, text: str) -> np.ndarray:
        """Returns all the tokens of one text."""
        [found] = _compiled(self.definition).encode_batch([text], padding=None, truncation=None)
        return np.array(found.ids, np.int32)


@dataclasses.dataclass(frozen=True)
class Pictures:
    """Asks for pixels from 0 to 1, and for files to be decoded to their middle square of `side`."""

    side: int


@functools.lru_cache(1)
def _compiled(definition: str) -> "tokenizers.CompiledTokenizer":
    import tokenizers

    return tokenizers.Tokenizer.from_str(definition).compile()
