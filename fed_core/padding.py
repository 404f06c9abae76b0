"""Cuts a batch of padded sequences down to its longest one."""

from fed_core.imports import tf

PADDING = -1  # The token that fills a sequence after its end.
TRIMMED = "fedlean.trimmed"  # Marks the function in a graph, for the runtime.


def trimmed(tokens: tf.Tensor) -> tf.Tensor:
    """Drops the columns of `[rows, length]` that are all padding. A runtime may keep them."""

    @tf.function(experimental_implements=TRIMMED, autograph=False)
    def to_longest(tokens: tf.Tensor) -> tf.Tensor:
        lengths = tf.reduce_sum(tf.cast(tf.not_equal(tokens, PADDING), tf.int32), 1)
        return tokens[:, : tf.maximum(tf.reduce_max(lengths), 1)]

    # A model's own functions are inlined as it is traced, and the mark would be lost.
    return to_longest.get_concrete_function(tokens)(tokens)
