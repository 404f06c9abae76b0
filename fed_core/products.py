"""A matrix product whose inputs no device may round, as a GPU rounds those of float32 to TF32."""

from fed_core.imports import tf

UNROUNDED = "fedlean.unrounded_product"  # Marks the function in a graph, for the runtime.


def sum_of_outer_products(left: tf.Tensor, right: tf.Tensor) -> tf.Tensor:
    """Returns leftᵀ·right. A runtime may use the inputs' own type, where that rounds neither."""

    @tf.function(experimental_implements=UNROUNDED, autograph=False)
    def in_float64(left: tf.Tensor, right: tf.Tensor) -> tf.Tensor:
        wide = tf.cast(left, tf.float64), tf.cast(right, tf.float64)
        return tf.cast(tf.matmul(*wide, transpose_a=True), left.dtype)

    return in_float64(left, right)
