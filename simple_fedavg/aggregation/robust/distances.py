"""Euclidean distances between n long vectors, computed from their n × n Gram matrix.

One pass over the vectors gives the inner products. Iterative rules then work on the n coefficients
of a linear combination, and do not read the vectors again.
"""

from fed_core.imports import tf

_BLOCK = 4096  # Columns that are widened to float64 at a time.
_LARGEST = 1e300  # Stands for a product that overflows, as only those of float64 rows can.


def inner_products(rows: tf.Tensor) -> tf.Tensor:
    """Returns rows·rowsᵀ in float64, in which no float32 square overflows or vanishes."""
    count, width = tf.shape(rows)[0], tf.shape(rows)[1]

    def add_block(start: tf.Tensor, total: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        block = tf.cast(rows[:, start : start + _BLOCK], tf.float64)
        return start + _BLOCK, total + tf.matmul(block, block, transpose_b=True)

    zeros = tf.zeros([count, count], tf.float64)
    total = tf.while_loop(lambda start, _: start < width, add_block, (0, zeros))[1]
    overflow = tf.eye(count, dtype=tf.float64) * _LARGEST
    return tf.where(tf.abs(total) < _LARGEST, total, overflow)


def squared_between(products: tf.Tensor) -> tf.Tensor:
    """Returns ‖xᵢ - xⱼ‖² for each pair of rows."""
    squares = tf.linalg.diag_part(products)
    return tf.maximum(squares[:, tf.newaxis] + squares - 2 * products, 0)


def to_combination(products: tf.Tensor, shares: tf.Tensor) -> tf.Tensor:
    """Returns ‖xᵢ - Σⱼ sharesⱼ·xⱼ‖ for each row."""
    along = tf.linalg.matvec(products, shares)
    squares = tf.linalg.diag_part(products) - 2 * along + tf.reduce_sum(shares * along)
    return tf.sqrt(tf.maximum(squares, 0))


def combination(rows: tf.Tensor, shares: tf.Tensor) -> tf.Tensor:
    """Returns Σⱼ sharesⱼ·xⱼ."""
    return tf.matmul(tf.cast(shares, rows.dtype)[tf.newaxis], rows)[0]


def majority_radius(distances: tf.Tensor) -> tf.Tensor:
    """Returns the upper median along the last axis: the least radius that holds a majority."""
    return tf.sort(distances)[..., tf.shape(distances)[-1] // 2]
