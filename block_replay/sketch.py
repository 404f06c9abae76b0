"""A sketch S of few columns, such that S·Sᵀ is the top of a growing sum of outer products."""

from fed_core.imports import tf


def add(sketch: tf.Tensor, columns: tf.Tensor, factor: tf.Tensor) -> tf.Tensor:
    """Returns the sketch of M = [S, factor·columns], the two side by side.

    It is M·V, where V stands in for the top eigenvectors of MᵀM: one step of subspace iteration
    that starts from S. That takes three thin products and no eigendecomposition, never overstates
    M·Mᵀ, and is exact whenever the sketch is wide enough for M's rank.
    """
    rank, width = tf.shape(sketch)[1], tf.shape(columns)[1]
    deviation = tf.math.rsqrt(tf.cast(width, tf.float32))
    probe = tf.random.stateless_normal([width, rank], [0, 0], stddev=deviation, alg="philox")
    start = _rescaled(sketch + columns @ (factor * probe))
    overlaps = [project(start, onto=sketch), factor * project(start, onto=columns)]
    basis = tf.linalg.qr(_rescaled(tf.concat(overlaps, 0))).q
    return sketch @ basis[:rank] + columns @ (factor * basis[rank:])


def project(matrix: tf.Tensor, onto: tf.Tensor) -> tf.Tensor:
    """Returns ontoᵀ·matrix."""
    return tf.matmul(onto, matrix, transpose_a=True)


def _rescaled(matrix: tf.Tensor) -> tf.Tensor:
    """Brings the largest entry to 1, so that squares neither overflow nor vanish."""
    return tf.math.divide_no_nan(matrix, tf.reduce_max(tf.abs(matrix)))
