"""The frame around every payload, and a reader of its fields. docs/formats.md has the layout."""

import hashlib
from collections.abc import Callable, Sequence

import numpy as np

from fed_core.errors import UserError
from fed_core.imports import tf

FRAME_BYTES = 8  # The version, 3 bytes of signature and 4 of checksum.


def require(condition: tf.Tensor, message: str, value: tf.Tensor) -> tf.Tensor:
    """Returns `value` once `condition` holds: else a UserError, or in a graph TensorFlow's."""
    if tf.executing_eagerly():
        if not condition:
            raise UserError(message)
        return value
    with tf.control_dependencies([tf.raw_ops.Assert(condition=condition, data=[message])]):
        return tf.identity(value)


def join(fields: Sequence[tf.Tensor]) -> tf.Tensor:
    """Returns the little-endian bytes of numeric tensors, one after another."""
    return tf.concat([tf.reshape(tf.bitcast(f, tf.uint8), [-1]) for f in fields], 0)


def empty() -> tf.Tensor:
    """Returns no bytes."""
    return tf.zeros([0], tf.uint8)


def repeat(condition: Callable, step: Callable, state: list[tf.Tensor]) -> list[tf.Tensor]:
    """A `tf.while_loop` over tensors whose lengths may change."""
    shapes = [tf.TensorShape([None] * t.shape.rank) for t in state]
    shaped = lambda *values: list(map(tf.ensure_shape, step(*values), shapes))
    start = list(map(_of_unknown_length, state))
    end = tf.while_loop(condition, shaped, start, shape_invariants=shapes)
    return list(map(_of_unknown_length, end))


def _of_unknown_length(tensor: tf.Tensor) -> tf.Tensor:
    """Hides a shape from TensorFlow's optimizer.

    It can take the length that a value has before a loop, or after it, for that in every turn.
    """
    if not tensor.shape.rank:
        return tensor
    kind = {"element_shape": -1, "element_dtype": tensor.dtype}
    held = tf.raw_ops.TensorListPushBack(
        input_handle=tf.raw_ops.EmptyTensorList(max_num_elements=1, **kind), tensor=tensor
    )
    found = tf.raw_ops.TensorListGetItem(input_handle=held, index=0, **kind)
    return tf.ensure_shape(found, [None] * tensor.shape.rank)


def seal(body: tf.Tensor, name: str, specs: Sequence[tf.TensorSpec], version: int = 1) -> tf.Tensor:
    """Returns the payload: `body` behind a frame that ties it to the codec `name` and `specs`."""
    return tf.concat([_heading(version, name, specs), _checksum(body), body], 0)


class Reader:
    """Hands out a body's fields in the order in which they were written.

    Attributes:
        version: That of the body's layout, as an int32 tensor.
    """

    def __init__(self, body: tf.Tensor, version: int | tf.Tensor = 1):
        self.version = tf.cast(version, tf.int32)
        self._body, self._length = body, tf.size(body, tf.int64)
        self._offset = tf.zeros([], tf.int64)

    def take(self, dtype: tf.DType, count: int | tf.Tensor | None = None) -> tf.Tensor:
        """Returns the next `count` values as a vector, or without a count one, as a scalar."""
        size = tf.cast(1 if count is None else count, tf.int64) * dtype.size
        end = self._offset + size
        start = self.expect((size >= 0) & (end <= self._length), self._offset)
        data, self._offset = tf.slice(self._body, [start], [size]), end
        shape = [] if count is None else [count]
        return tf.bitcast(tf.reshape(data, shape + [dtype.size] * (dtype.size > 1)), dtype)

    def expect(self, condition: tf.Tensor, value: tf.Tensor) -> tf.Tensor:
        """Returns `value`, or refuses the payload if something that was read is impossible."""
        return require(condition, "The payload is malformed: its fields do not fit it.", value)

    def branch(self, condition: tf.Tensor, then: Callable, otherwise: Callable) -> tf.Tensor:
        """A `tf.cond` whose branches may read."""
        start = self._offset
        run = lambda function: lambda: self._from(start, function)
        self._offset, result = tf.cond(condition, run(then), run(otherwise))
        return result

    def repeat(self, condition: Callable, step: Callable, state: list) -> list[tf.Tensor]:
        """A `tf.while_loop` whose step may read."""

        def advance(start: tf.Tensor, *values: tf.Tensor) -> list[tf.Tensor]:
            return tf.nest.flatten(self._from(start, lambda: step(*values)))

        proceed = lambda _, *values: condition(*values)
        self._offset, *state = repeat(proceed, advance, [self._offset, *state])
        return state

    def _from(self, start: tf.Tensor, function: Callable) -> tuple:
        self._offset = start
        result = function()
        return self._offset, result

    def finish(self, tensors: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        """Returns `tensors`, provided that every byte was read."""
        if not tensors:
            return []
        return [self.expect(tf.equal(self._offset, self._length), tensors[0]), *tensors[1:]]


def unseal(
    payload: tf.Tensor | bytes, name: str, specs: Sequence[tf.TensorSpec], newest: int = 1
) -> Reader:
    """Checks the frame, before anything is allocated, and returns a reader of the body."""
    if isinstance(payload, bytes | bytearray | memoryview):
        payload = np.frombuffer(payload, np.uint8)
    data = tf.convert_to_tensor(payload, dtype_hint=tf.uint8)
    if data.dtype != tf.uint8 or not data.shape.is_compatible_with([None]):
        raise UserError(f"A payload is bytes or a uint8 vector, not {data.dtype.name}{data.shape}.")
    damaged = "The payload is truncated or damaged: send or save it again."
    data = require(tf.size(data) >= FRAME_BYTES, damaged, data)
    version = tf.cast(data[0], tf.int32)
    known = " or ".join(map(str, range(1, newest + 1)))
    unknown = f"This is no payload of version {known}, which is all that {name} reads."
    version = require((version >= 1) & (version <= newest), unknown, version)
    body = data[FRAME_BYTES:]
    body = require(_same(data[4:FRAME_BYTES], _checksum(body)), damaged, body)
    mismatch = (
        f"The payload was not made by {name} from tensors {_describe(specs)}: decode it with the "
        f"codec, settings, shapes and dtypes that encoded it."
    )
    headings = np.stack([_heading(1 + i, name, specs) for i in range(newest)])
    signed = _same(data[:4], tf.gather(headings, version - 1))
    return Reader(require(signed, mismatch, body), version)


def is_signed(payload: bytes, name: str, specs: Sequence[tf.TensorSpec]) -> bool:
    """Returns whether a payload says that the codec `name` made it from `specs`."""
    return len(payload) > 0 and bytes(payload[:4]) == _heading(payload[0], name, specs).tobytes()


def _same(left: tf.Tensor, right: tf.Tensor) -> tf.Tensor:
    return tf.reduce_all(tf.equal(left, right))


def _describe(specs: Sequence[tf.TensorSpec]) -> str:
    return " ".join(f"{spec.dtype.name}{spec.shape.as_list()}" for spec in specs)


def _heading(version: int, name: str, specs: Sequence[tf.TensorSpec]) -> np.ndarray:
    """Returns the version and the signature, which shows a damaged version too."""
    text = f"{name} {_describe(specs)}" + (f" version {version}" if version != 1 else "")
    signature = hashlib.blake2b(text.encode(), digest_size=3).digest()
    return np.frombuffer(bytes([version]) + signature, np.uint8)


def _checksum(body: tf.Tensor) -> tf.Tensor:
    return tf.fingerprint(body[tf.newaxis])[0, :4]
