"""The contract that every codec keeps, as a suite that users can run on their own."""

import copy
import os
import pickle
import subprocess
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from compression.codec import Codec, checked_codec
from fed_core.errors import UserError
from fed_core.imports import tf, tff

Arrays = list[np.ndarray]
_SHAPES = [(48, 24), (), (0, 3), (7,), (3, 1, 5)]  # A matrix, a scalar, an empty one, odd sizes.
_REFUSALS = (UserError, tf.errors.InvalidArgumentError)


def check_codec(
    codec: Codec,
    *,
    draws: int = 300,
    contexts: Sequence[tff.framework.SyncContext] = (),
    new_process: bool = False,
) -> None:
    """Raises an AssertionError that names the first rule which `codec` breaks.

    Args:
        codec: The codec to check.
        draws: Seeds for each test of bias, if the codec declares itself unbiased.
        contexts: TFF contexts on which a payload must decode as it does eagerly.
        new_process: Also decodes in a new Python process, which must be able to import the codec's
            class. That takes some seconds; a copy made before encoding decodes in any case.
    """
    twin = copy.deepcopy(checked_codec(codec))
    payload, decoded = _check_round_trip(codec, twin)
    _check_special_values(codec)
    _check_refusals(codec, payload)
    _check_in_graph(codec, payload, decoded)
    check_in_contexts(codec, contexts)
    if codec.unbiased:
        _check_bias(codec, draws)
    if new_process:
        [found] = decode_in_new_process([(twin, payload, _specs(decoded))])
        _require(_close(found, decoded), "decode alike in another process")


def decode_in_new_process(jobs: list[tuple[Codec, bytes, list[tf.TensorSpec]]]) -> list[Arrays]:
    """Returns what each codec makes of its payload and specs in one new Python process."""
    program = (
        "import pickle, sys; out, sys.stdout = sys.stdout.buffer, sys.stderr; "
        "jobs = pickle.load(sys.stdin.buffer); "
        "pickle.dump([[t.numpy() for t in c.decode(p, s)] for c, p, s in jobs], out)"
    )
    env = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-c", program]
    result = subprocess.run(command, input=pickle.dumps(jobs), capture_output=True, env=env)
    _require(not result.returncode, f"decode in another process: {result.stderr.decode()[-500:]}")
    return pickle.loads(result.stdout)


def _check_round_trip(codec: Codec, twin: Codec) -> tuple[bytes, Arrays]:
    x = _sample()
    payload = codec.encode(x, _seed(0))
    _require(payload.dtype == tf.uint8 and payload.shape.rank == 1, "return one uint8 vector")
    data = payload.numpy().tobytes()
    _require(data == codec.encode(x, _seed(0)).numpy().tobytes(), "draw from the seed alone")
    decoded = _decode(twin, data, x)
    _require(_specs(decoded) == _specs(x), "restore shapes and dtypes")
    _require(np.isfinite(_flat(decoded)).all(), "decode finite input to finite values")
    _require(_flat(decoded) @ _flat(x) > 0, "decode to something like the input")
    _require(_close(_decode(codec, data, x), decoded), "decode from the payload and specs alone")
    for small in ([np.float32(2)], [np.zeros([0], np.float32)], [np.float64([1, -2, 3])]):
        _require(_specs(_round_trip(codec, small)) == _specs(small), "restore shapes and dtypes")
    return data, decoded


def _check_in_graph(codec: Codec, payload: bytes, decoded: Arrays) -> None:
    """Training traces a codec, so that one which works only eagerly is of no use."""

    @tf.function(autograph=False)
    def both(x: Arrays, seed: tf.Tensor, given: tf.Tensor) -> list[list[tf.Tensor]]:
        return [codec.decode(data, _specs(x)) for data in (codec.encode(x, seed), given)]

    x = _sample()
    try:
        own, given = both(x, _seed(0), np.frombuffer(payload, np.uint8))
    except Exception as error:
        raise AssertionError(
            "A codec must work in a graph: use TensorFlow ops on tensors, and tf.cond for an if."
        ) from error
    _require(_flat(own) @ _flat(x) > 0 and _close(given, decoded), "work in a graph as eagerly")


def _check_special_values(codec: Codec) -> None:
    x = _sample()
    zeros = [np.zeros_like(t) for t in x]
    _require(tf.size(codec.encode(zeros, _seed(0))) > 0, "write a header even for zeros")
    _require(not _flat(_round_trip(codec, zeros)).any(), "decode zeros to zeros")
    usual = np.linalg.norm(_flat(_round_trip(codec, x)))
    for factor in (1e-30, 1e30):
        if found := _unless_refused(_round_trip, codec, [t * np.float32(factor) for t in x]):
            ratio = np.linalg.norm(_flat(found)) / factor / usual
            kept = 0.1 < ratio < 10 if codec.scale_free else np.isfinite(ratio)
            _require(kept, f"hold values of {factor:g}, or refuse them")
    for bad in (np.nan, np.inf, -np.inf):
        x[0][0, 0] = bad
        if found := _unless_refused(_round_trip, codec, x):
            _require(not np.isfinite(found[0][0, 0]), f"not turn {bad} into a number")


def _check_refusals(codec: Codec, payload: bytes) -> None:
    x = _sample()
    cases = {
        "an empty payload": (b"", x),
        "a truncated payload": (payload[:-1], x),
        "a payload with a byte too many": (payload + b"\0", x),
        "a damaged payload": (payload[:-1] + bytes([payload[-1] ^ 1]), x),
        "the payload of other shapes": (payload, [x[0].T, *x[1:]]),
    }
    for name, (data, like) in cases.items():
        _require(_unless_refused(_decode, codec, data, like) is None, f"refuse {name}")


def check_in_contexts(codec: Codec, contexts: Sequence[tff.framework.SyncContext]) -> None:
    """Checks that a payload decodes in a TFF computation, on each context, as it does eagerly."""
    payload = codec.encode(_sample(), _seed(0)).numpy()
    decoded = _decode(codec, payload.tobytes(), _sample())

    @tff.tensorflow.computation(tff.TensorType(np.uint8, [None]))
    def decode(data: tf.Tensor) -> list[tf.Tensor]:
        return codec.decode(data, _specs(decoded))

    for context in contexts:
        with tff.framework.get_context_stack().install(context):
            found = decode(payload)
        _require(_close(found, decoded), f"decode on {type(context).__name__} as it does eagerly")


def _check_bias(codec: Codec, draws: int) -> None:
    @tf.function(autograph=False)
    def round_trip(x: Arrays, seed: tf.Tensor) -> tf.Tensor:
        decoded = codec.decode(codec.encode(x, seed), _specs(x))
        return tf.concat([tf.reshape(t, [-1]) for t in decoded], 0)

    sparse = np.zeros(_SHAPES[0], np.float32)
    sparse[0, :3] = 1, 2, -3
    inputs = {
        "Gaussian": _sample()[0],
        "sparse": sparse,
        "constant": np.full_like(sparse, 4),
        "3-element": np.float32([1, 2.2, 3]),
    }
    for name, x in inputs.items():
        tensors = [tf.constant(x)]
        errors = np.float64([round_trip(tensors, _seed(i)) for i in range(draws)]) - x.ravel()
        # With no bias, n·‖mean‖² has mean tr Σ and variance 2·tr Σ², for covariance Σ.
        mean = errors.mean(0)
        gram = (errors - mean) @ (errors - mean).T / (draws - 1)
        variance = np.trace(gram)
        np.fill_diagonal(gram, 0)
        allowed = (variance + 10 * np.sqrt(2 * np.sum(gram**2))) / draws + 1e-6 * np.sum(x**2)
        _require(mean @ mean <= allowed, f"be unbiased on {name} input, as it declares")


def _require(condition: Any, rule: str) -> None:
    if not condition:
        raise AssertionError(f"A codec must {rule}.")


def _sample() -> Arrays:
    rng = np.random.default_rng(0)
    return [np.asarray(rng.standard_normal(shape), np.float32) for shape in _SHAPES]


def _seed(number: int) -> tf.Tensor:
    return tf.constant([7, number], tf.int64)


def _specs(tensors: Sequence) -> list[tf.TensorSpec]:
    return [tf.TensorSpec(t.shape, t.dtype) for t in tensors]


def _decode(codec: Codec, data: bytes, like: Sequence) -> Arrays:
    payload = tf.constant(np.frombuffer(data, np.uint8))
    return [t.numpy() for t in codec.decode(payload, _specs(like))]


def _round_trip(codec: Codec, x: Sequence) -> Arrays:
    return _decode(codec, codec.encode(x, _seed(0)).numpy().tobytes(), x)


def _unless_refused(function: Callable[..., Arrays], *arguments: Any) -> Arrays | None:
    try:
        return function(*arguments)
    except _REFUSALS:
        return None


def _flat(tensors: Sequence) -> np.ndarray:
    return np.concatenate([np.ravel(t) for t in tensors], dtype=np.float64)


def _close(found: Sequence, expected: Sequence) -> bool:
    return bool(
        np.abs(_flat(found) - _flat(expected)).max() <= 1e-5 * np.abs(_flat(expected)).max()
    )
