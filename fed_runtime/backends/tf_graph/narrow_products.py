"""A group's products of a wide batch and few columns, as a linear model has them, in blocks.

TensorFlow multiplies a stack of small matrices directly. Larger ones it first packs, value by
value, which for few columns takes longer than the product. oneDNN's kernel would wait for other
threads. So the batch is cut along its width into blocks that count as small.
"""

from fed_core.imports import tf

_SMALL = 1 << 14  # The multiplications of one product, up to which TensorFlow packs nothing.
_MOST_COLUMNS, _LEAST_BLOCK = 16, 32


def multiply(
    left: tf.Tensor, right: tf.Tensor, transpose_left: bool, transpose_right: bool
) -> tf.Tensor:
    """Is `tf.matmul`, for matrices or stacks of them."""
    width, columns = left.shape[-1], right.shape[-1]
    is_narrow = width and columns and columns <= _MOST_COLUMNS and width >= 4 * _LEAST_BLOCK
    if transpose_right or left.shape.rank != 3 or not is_narrow:
        return tf.matmul(left, right, transpose_left, transpose_right)
    clients, rows, _ = tf.unstack(tf.shape(left))
    cuts = _cuts(width, columns)
    count, size = tf.unstack(tf.gather(cuts, tf.minimum(rows, len(cuts) - 1)))
    blocks = tf.transpose(tf.reshape(left, [clients, rows, count, size]), [0, 2, 1, 3])
    if transpose_left:
        return tf.reshape(tf.matmul(blocks, tf.expand_dims(right, -3), True), [-1, width, columns])
    return tf.reduce_sum(blocks @ tf.reshape(right, [-1, count, size, columns]), 1)


def _cuts(width: int, columns: int) -> list[tuple[int, int]]:
    """Returns the blocks' number and size for each number of rows. The last is for any more."""
    sizes = [size for size in range(_LEAST_BLOCK, width + 1) if width % size == 0]
    cuts = []
    for rows in range(_SMALL // (_LEAST_BLOCK * columns) + 2):
        size = max((size for size in sizes if rows * size * columns <= _SMALL), default=width)
        cuts.append((width // size, size))
    return cuts
