"""A codec of one's own: each tensor in 8 bits, rounded stochastically about zero.

From this folder, `fedlean-train --compression=new_codec:Int8` trains with it.
"""

import dataclasses

import compression
from fed_core.imports import tf


@dataclasses.dataclass(frozen=True)
class Int8(compression.Codec):
    unbiased = True

    def write(self, tensors, seed):
        fields = []
        for tensor, own_seed in zip(tensors, tf.unstack(tf.random.split(seed, len(tensors)))):
            step = tf.reduce_max(tf.abs(tensor)) / 126
            noise = tf.random.stateless_uniform(tensor.shape, own_seed)
            fields += [
                step,
                tf.cast(tf.floor(tf.math.divide_no_nan(tensor, step) + noise), tf.int8),
            ]
        return fields

    def read(self, reader, shapes):
        return [
            reader.take(tf.float32)
            * tf.cast(reader.take(tf.int8, shape.num_elements()), tf.float32)
            for shape in shapes
        ]


if __name__ == "__main__":
    compression.check_codec(Int8())
    print(len(Int8().encode([tf.ones([10, 100])], seed=[0, 0])), "bytes for 1,000 values")
