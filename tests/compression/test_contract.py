import dataclasses
import json
from pathlib import Path

import numpy as np
import pytest

import compression
from compression import contract
from compression.wire.payload import seal
from fed_core.errors import UserError
from fed_core.imports import tf

CODECS = [
    compression.build_aggregator(name).codec
    for name, method in compression.METHODS.items()
    if method.is_codec
]
CODECS += [
    compression.Uniform(5, bounds=(-1, 1)),
    compression.TernGrad(clip=None, entropy_coding=True),
    compression.Eden(0.3),
    compression.Eden(6.5),
]
SAMPLES = json.loads(Path(__file__).with_name("payloads_v1.json").read_text())
# A matrix of rank 2 and a vector, of which each sample payload is an encoding.
X = [np.float32(np.sin(np.arange(48 * 24))).reshape(48, 24), np.float32([1, -2, 3])]
SPECS = [tf.TensorSpec(x.shape) for x in X]


@pytest.mark.parametrize("codec", CODECS, ids=compression.Codec.signature)
def test_contract(codec, local_context):
    compression.check_codec(codec, draws=100, contexts=[local_context])


def test_only_float_topk_scaled_sign_and_clipping_are_biased():
    biased = {codec.signature() for codec in CODECS if not codec.unbiased}
    assert biased == {
        "Float(dtype=float16)",
        "TopK(density=0.01)",
        "ChunkedTopK()",
        "ScaledSign()",
        "TernGrad()",
        "Uniform(num_levels=5, bounds=(-1.0, 1.0))",
    }


@pytest.mark.parametrize("codec", CODECS, ids=compression.Codec.signature)
def test_payload_decodes_alike_on_native(codec, native_context):
    contract.check_in_contexts(codec, [native_context])


def test_version_1_payloads_decode_in_another_process():
    codecs = [codec for codec in CODECS if codec.signature() in SAMPLES]
    assert len(codecs) == len(SAMPLES)
    jobs = [(c, bytes.fromhex(SAMPLES[c.signature()]["payload"]), SPECS) for c in codecs]
    for codec, decoded in zip(codecs, contract.decode_in_new_process(jobs)):
        expected = SAMPLES[codec.signature()]["every_97th_value"]
        np.testing.assert_allclose(decoded[0].ravel()[::97], expected, atol=1e-4)


class ClaimsNoBias(compression.TernGrad):
    unbiased = True


class Shrinks(compression.Drive):
    def read(self, reader, shapes):
        return [0.9 * t for t in super().read(reader, shapes)]


class HidesNan(compression.Drive):
    def decode(self, payload, specs):
        return [tf.where(tf.math.is_nan(t), 0, t) for t in super().decode(payload, specs)]


class IgnoresSeed(compression.Drive):
    def write(self, tensors, seed):
        return super().write(tensors, tf.random.uniform([2], 0, 2**40, tf.int64))


class OnlyEager(compression.Drive):
    def write(self, tensors, seed):
        return [field.numpy() for field in super().write(tensors, seed)]


@pytest.mark.parametrize(
    ("codec", "rule"),
    [
        (OnlyEager(), "in a graph"),
        (ClaimsNoBias(), "unbiased"),
        (Shrinks(), "unbiased"),
        (HidesNan(), "nan"),
        (IgnoresSeed(), "seed"),
    ],
)
def test_contract_catches_faults(codec, rule):
    with pytest.raises(AssertionError, match=rule):
        compression.check_codec(codec, draws=100)


def test_mismatched_payloads_say_what_differs():
    payload = compression.Eden(1).encode(X, [0, 0]).numpy().tobytes()
    compression.Eden(1.0).decode(payload, SPECS)
    with pytest.raises(UserError, match=r"not made by Eden\(bits=2\)"):
        compression.Eden(2).decode(payload, SPECS)
    with pytest.raises(UserError, match="version 1"):
        compression.Eden(1).decode(b"\2" + payload[1:], SPECS)
    in_graph = tf.function(lambda p: compression.Eden(1).decode(p, SPECS), autograph=False)
    with pytest.raises(tf.errors.InvalidArgumentError, match="truncated"):
        in_graph(np.frombuffer(payload[:-3], np.uint8))


@pytest.mark.parametrize(
    "codec", [compression.LowRank(1), compression.Qsgd(), compression.TopK(0.1)]
)
def test_a_valid_frame_around_nonsense_is_refused(codec):
    for length in (1, 7, 300):
        body = np.uint8([0] + [255] * length)
        with pytest.raises(UserError, match="malformed"):
            codec.decode(seal(tf.constant(body), codec.signature(), SPECS), SPECS)


def test_a_reader_that_leaves_bytes_is_refused():
    @dataclasses.dataclass(frozen=True)
    class WritesMore(compression.ScaledSign):
        def write(self, tensors, seed):
            return [*super().write(tensors, seed), seed]

    with pytest.raises(UserError, match="malformed"):
        WritesMore().decode(WritesMore().encode(X, [0, 0]), SPECS)
