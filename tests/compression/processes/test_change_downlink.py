"""Last copies with codecs of a fixed size, and with lossless ones."""

import numpy as np

import compression
from compression.wire import payload as payloads
from fed_core.imports import tf, tff

SPECS = [tf.TensorSpec([200])]
FIRST = np.float32(np.random.default_rng(0).normal(size=200))
SECOND = np.where(np.arange(200) < 5, FIRST * np.float32(-0.013), FIRST)


class NonZero(compression.Codec):
    """Sends the places and values of one vector's entries that are not zero."""

    def encode(self, tensors, seed=None):
        places = tf.cast(tf.where(tf.not_equal(tensors[0], 0))[:, 0], tf.int32)
        body = payloads.join([places, tf.gather(tensors[0], places)])
        return payloads.seal(body, self.signature(), SPECS)

    def decode(self, payload, specs):
        reader = payloads.unseal(payload, self.signature(), specs)
        count = (tf.size(payload) - payloads.FRAME_BYTES) // 8
        places, values = reader.take(tf.int32, count), reader.take(tf.float32, count)
        return reader.finish([tf.scatter_nd(places[:, None], values, [200])])


def second_message(codec):
    """Sends `SECOND` to a client whose copy is `FIRST`, and returns the message and its reading."""
    downlink = compression.ChangeDistributor(codec, last_copy=True, keep_messages=True, seed=0)
    vector = tff.types.tensorflow_to_type(SPECS)
    sending = downlink.create(vector)

    @tff.federated_computation(
        tff.FederatedType(vector, tff.SERVER), tff.FederatedType(vector, tff.CLIENTS)
    )
    def send(change, copy):
        return sending.next(sending.initialize(), change, copy).measurements

    [message] = send([SECOND], [[FIRST]])["messages"]
    return message, downlink.read(message, SPECS, [tf.constant(FIRST)])[0].numpy()


def test_float16_is_finer_against_a_copy():
    message, read = second_message(compression.Float("float16"))
    assert len(message) == 5 + payloads.FRAME_BYTES + 2 * 200
    np.testing.assert_array_equal(read[5:], SECOND[5:])


def test_a_lossless_codec_uses_the_copy_where_that_is_shorter():
    message, read = second_message(NonZero())
    assert len(message) == 5 + payloads.FRAME_BYTES + 8 * 5
    np.testing.assert_allclose(read, SECOND, atol=2e-7)
    message, read = second_message(compression.Float("float32"))
    assert len(message) == payloads.FRAME_BYTES + 4 * 200 and (read == SECOND).all()
