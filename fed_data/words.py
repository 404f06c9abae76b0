"""Texts of any length as a fixed number of words."""

import dataclasses

import numpy as np

from fed_core.imports import keras, tf
from fed_data.encoders import Tokenizer

VOCABULARY, MAX_LENGTH = 10_000, 200
_WHOLE_SHARE = 0.95  # Of the training texts, this share is not cut short.


@dataclasses.dataclass(frozen=True, repr=False)
class WordTokenizer(Tokenizer):
    """A token for each word or mark, in lower case. `characters` holds the words.

    Padding comes first, so that a recurrent model ends on a word.
    """

    length: int = 1

    @classmethod
    def fitted(cls, texts: np.ndarray) -> "WordTokenizer":
        """Returns the tokenizer of these texts' commonest words."""
        words = tf.strings.split(_spaced(tf.constant(texts, tf.string)))
        distinct, _, counts = (each.numpy() for each in tf.unique_with_counts(words.values))
        commonest = distinct[np.lexsort((distinct, -counts))[:VOCABULARY]]
        length = int(np.quantile(words.row_lengths(), _WHOLE_SHARE, method="higher"))
        vocabulary = tuple(sorted(word.decode() for word in commonest))
        return cls(vocabulary, min(max(length, 1), MAX_LENGTH))

    def __call__(self, texts: np.ndarray) -> np.ndarray:
        lookup = keras.layers.StringLookup(vocabulary=list(self.characters), mask_token="")
        return lookup(padded_words(texts, self.length)).numpy().astype(np.int32)


def padded_words(texts: np.ndarray, length: int) -> tf.Tensor:
    """Returns each text's first `length` words and marks, after empty strings if it has fewer."""
    words = tf.strings.split(_spaced(tf.constant(texts, tf.string)))[:, :length]
    return words[:, ::-1].to_tensor("", shape=[None, length])[:, ::-1]


def _spaced(texts: tf.Tensor) -> tf.Tensor:
    """Puts spaces around marks, and around the characters of scripts that are written without."""
    lower = tf.strings.regex_replace(tf.strings.lower(texts, "utf-8"), r"[\pZ\pC]", " ")
    apart = r"([^\pL\pM\pN' ]|[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}])"
    return tf.strings.regex_replace(lower, apart, r" \1 ")
