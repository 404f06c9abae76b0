"""Medians and trimmed means of a matrix's columns, by one function that a runtime can speed up."""

from fed_core.imports import tf

MEAN_OF_RANKS = "fedlean.mean_of_ranks"  # Marks the function in a graph, for the runtime.


def mean_of_ranks(rows: tf.Tensor, first: tf.Tensor, stop: tf.Tensor) -> tf.Tensor:
    """Returns `sort(column)[first:stop].mean()` for each column of a finite matrix."""

    @tf.function(experimental_implements=MEAN_OF_RANKS, autograph=False)
    def by_sorting(rows: tf.Tensor, first: tf.Tensor, stop: tf.Tensor) -> tf.Tensor:
        return tf.reduce_mean(tf.sort(rows, 0)[first:stop], 0)

    mean = by_sorting if not tf.executing_eagerly() else by_sorting.python_function
    return tf.ensure_shape(mean(rows, tf.identity(first), tf.identity(stop)), rows.shape[1:])


def trimmed_mean(rows: tf.Tensor, cut: tf.Tensor) -> tf.Tensor:
    """Returns the mean of each column without its `cut` least and `cut` greatest values."""
    return mean_of_ranks(rows, cut, tf.shape(rows)[0] - cut)


def median(rows: tf.Tensor) -> tf.Tensor:
    """Returns each column's middle value, or the mean of its middle two."""
    return trimmed_mean(rows, (tf.shape(rows)[0] - 1) // 2)
