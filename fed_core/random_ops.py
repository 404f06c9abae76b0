"""The one list of TensorFlow's random ops, and how each of them draws from a seed instead."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from fed_core.compat import private
from fed_core.errors import UserError
from fed_core.imports import tf

Attrs = Mapping[str, tf.compat.v1.AttrValue]


class RandomOp(NamedTuple):
    """What replaces one of TensorFlow's stateful random ops.

    Attributes:
        stateless: (seed, attrs, *inputs) -> outputs of the same distribution.
        same_stream: The op that gives the very same numbers from a Philox key and counter, if
            TensorFlow has one.
        advances_generator: Whether the op changes the state of a `tf.random.Generator`, which is
            its first input. No other op here has an effect that anything else could see.
    """

    stateless: Callable[..., Any]
    same_stream: Callable[..., tf.Tensor] | None = None
    advances_generator: bool = False


def _uniform(seed: tf.Tensor, attrs: Attrs, shape: Any) -> Any:
    return tf.random.stateless_uniform(shape, seed, dtype=_dtype(attrs), alg="philox")


def _integers(seed: tf.Tensor, attrs: Attrs, shape: Any, low: Any, high: Any) -> Any:
    return tf.random.stateless_uniform(shape, seed, low, high, low.dtype, alg="philox")


def _bits(seed: tf.Tensor, attrs: Attrs, shape: Any) -> Any:
    return tf.random.stateless_uniform(shape, seed, None, None, _dtype(attrs), alg="philox")


def _normal(seed: tf.Tensor, attrs: Attrs, shape: Any) -> Any:
    return tf.random.stateless_normal(shape, seed, dtype=_dtype(attrs), alg="philox")


def _truncated_normal(seed: tf.Tensor, attrs: Attrs, shape: Any) -> Any:
    return tf.random.stateless_truncated_normal(shape, seed, dtype=_dtype(attrs), alg="philox")


def _bounded_normal(seed: tf.Tensor, attrs: Attrs, shape: Any, *parameters: Any) -> Any:
    # The stateful op takes its parameters along the first axis, and the stateless along the last.
    shape = tf.reverse(shape, [0])
    return tf.transpose(
        tf.random.stateless_parameterized_truncated_normal(shape, seed, *parameters)
    )


def _gamma(seed: tf.Tensor, attrs: Attrs, shape: Any, alpha: Any) -> Any:
    return tf.raw_ops.StatelessRandomGammaV2(shape=_for_each(shape, alpha), seed=seed, alpha=alpha)


def _poisson(seed: tf.Tensor, attrs: Attrs, shape: Any, rate: Any) -> Any:
    return tf.random.stateless_poisson(_for_each(shape, rate), seed, rate, _dtype(attrs))


def _categorical(seed: tf.Tensor, attrs: Attrs, logits: Any, count: Any) -> Any:
    return tf.random.stateless_categorical(logits, count, seed, _dtype(attrs, "output_dtype"))


def _shuffle(seed: tf.Tensor, attrs: Attrs, value: Any) -> Any:
    return tf.random.experimental.stateless_shuffle(value, seed, alg="philox")


def _bounding_box(seed: tf.Tensor, attrs: Attrs, size: Any, boxes: Any, covered: Any) -> Any:
    return tf.raw_ops.StatelessSampleDistortedBoundingBox(
        image_size=size,
        bounding_boxes=boxes,
        min_object_covered=covered,
        seed=seed,
        aspect_ratio_range=list(attrs["aspect_ratio_range"].list.f),
        area_range=list(attrs["area_range"].list.f),
        max_attempts=attrs["max_attempts"].i,
        use_image_if_no_bounding_boxes=attrs["use_image_if_no_bounding_boxes"].b,
    )


def _generator_state(seed: tf.Tensor, attrs: Attrs, *_: Any) -> Any:
    return tf.random.stateless_uniform([3], seed, None, None, tf.int64, alg="philox")


def _binomial(seed: tf.Tensor, attrs: Attrs, _state: Any, _alg: Any, shape: Any, *rest: Any) -> Any:
    return tf.random.stateless_binomial(shape, seed, *rest, output_dtype=_dtype(attrs))


def _dtype(attrs: Attrs, name: str = "dtype") -> tf.DType:
    return tf.as_dtype(attrs[name].type)


def _for_each(shape: tf.Tensor, parameter: tf.Tensor) -> tf.Tensor:
    """Returns the shape of `shape` draws for each value of a distribution's parameter."""
    return tf.concat([shape, tf.shape(parameter, shape.dtype)], 0)


OPS = {
    "Multinomial": RandomOp(_categorical),
    "NonDeterministicInts": RandomOp(_bits),
    "ParameterizedTruncatedNormal": RandomOp(_bounded_normal),
    "RandomGamma": RandomOp(_gamma),
    "RandomPoissonV2": RandomOp(_poisson),
    "RandomShuffle": RandomOp(_shuffle),
    "RandomStandardNormal": RandomOp(_normal, tf.raw_ops.StatelessRandomNormalV2),
    "RandomUniform": RandomOp(_uniform, tf.raw_ops.StatelessRandomUniformV2),
    "RandomUniformInt": RandomOp(_integers, tf.raw_ops.StatelessRandomUniformIntV2),
    "RngReadAndSkip": RandomOp(_generator_state, advances_generator=True),
    "SampleDistortedBoundingBoxV2": RandomOp(_bounding_box),
    "StatefulRandomBinomial": RandomOp(_binomial, advances_generator=True),
    "TruncatedNormal": RandomOp(_truncated_normal, tf.raw_ops.StatelessTruncatedNormalV2),
}


@functools.cache
def is_random(op: str) -> bool:
    """Tells from an op's definition whether it draws from a stream of its own, listed or not."""
    definition = private.op_def_registry.get(op)
    if op in OPS or definition is None:
        return op in OPS
    if op == "ComputeAccidentalHits":  # It has seeds and never uses them.
        return False
    has_seeds = any(attr.name == "seed2" for attr in definition.attr)
    of_generator = op.startswith("Stateful") and definition.input_arg[0].type == tf.resource
    return (has_seeds or of_generator) and "Dataset" not in op


def look_up(op: str) -> RandomOp:
    """Returns the row of a random op, or refuses an op that has none."""
    if op not in OPS:
        raise UserError(
            f"The random op {op} cannot draw from a seed, so runs would not repeat and clients "
            f"could share draws. Compute the same from tf.random.uniform, normal or categorical."
        )
    return OPS[op]


def draw(op: str, seed: tf.Tensor, attrs: Attrs, inputs: Sequence[tf.Tensor]) -> list[tf.Tensor]:
    """Returns the outputs of a random op, as a function of the `int64[2]` seed and its inputs."""
    return tf.nest.flatten(look_up(op).stateless(seed, attrs, *inputs))


@contextlib.contextmanager
def seeded(seed: tf.Tensor) -> Iterator[Callable[[], tf.Tensor]]:
    """Within the block, a traced random op draws from `seed`, its index and the loops around it.

    Yields the function that gives the next such seed, for code that takes seeds of its own.
    """
    indices = itertools.count(1)

    def next_seed() -> tf.Tensor:
        own = seed
        for key in (next(indices), *_loop_counters()):
            own = tf.random.experimental.stateless_fold_in(own, tf.cast(key, tf.int64), "philox")
        return own

    def replace(op: str, inputs: Any, attrs: Any, outputs: Any, *_: Any, **__: Any) -> Any:
        if not outputs or tf.executing_eagerly() or not is_random(op):
            return outputs  # Not None, which the next callback would be given as the outputs.
        drawn = draw(op, next_seed(), outputs[0].op.node_def.attr, inputs)
        for new, old in zip(drawn, outputs, strict=True):
            new.set_shape(old.shape)
        return drawn

    private.op_callbacks.add_op_callback(replace)
    try:
        yield next_seed
    finally:
        private.op_callbacks.remove_op_callback(replace)


def _loop_counters() -> Iterator[tf.Tensor]:
    """Yields the counter of each loop around the op being made."""
    graph = tf.compat.v1.get_default_graph()
    while graph is not None:
        if isinstance(graph, private.WhileBodyFuncGraph):
            yield graph.inputs[0]
        graph = getattr(graph, "outer_graph", None)
