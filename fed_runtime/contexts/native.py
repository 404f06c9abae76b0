"""TFF's own executor, with a worker that other hosts cannot reach and that ends with Python."""

import os
import subprocess
import sys
import tempfile
import weakref
from pathlib import Path
from typing import Any

import grpc
import numpy as np
import portpicker
import tree

from fed_core.compat import private
from fed_core.errors import UserError
from fed_core.imports import tf, tff
from fed_runtime import values
from fed_runtime.batches import Batched
from fed_runtime.contexts import native_worker
from fed_runtime.contexts.base import Context
from fed_runtime.ir.elements import Element

_WORKER_BINARY = Path(tff.__file__).parent / "data" / "worker_binary"
_PRIVATE_PORT = 50051  # Any port is free in a new network namespace.
_CHANNEL_OPTIONS = [
    ("grpc.max_receive_message_length", -1),
    ("grpc.max_send_message_length", -1),
    ("grpc.default_authority", "localhost"),
]


class UnconfinedWorkerError(UserError):
    """The worker cannot be kept off the network on this machine."""


def _stop(relay: subprocess.Popen) -> None:
    relay.communicate()  # Closing its input ends it, and it ends the worker.


class NativeContext(Context):
    """Runs computations on TFF's C++ executor. See `set_native_context`."""

    def __init__(
        self,
        *,
        default_num_clients: int = 0,
        max_concurrent_computation_calls: int | None = None,
        open_port: bool = False,
    ) -> None:
        calls = max_concurrent_computation_calls or 2 * len(os.sched_getaffinity(0))
        path = os.path.join(tempfile.mkdtemp(prefix="fedlean-"), "worker")
        port = portpicker.pick_unused_port() if open_port else _PRIVATE_PORT
        script = [sys.executable, "-I", native_worker.__file__]
        worker = [str(_WORKER_BINARY), f"--max_concurrent_computation_calls={calls}"]
        relay = subprocess.Popen(
            [*script, path, str(port), "open" if open_port else "confined", *worker],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            start_new_session=True,  # Ctrl-C is for Python, which may want to finish the round.
        )
        self._stop = weakref.finalize(self, _stop, relay)
        status = relay.stdout.readline().strip() if relay.stdout else ""
        if status != "ready":
            self.close()
            if status.startswith(native_worker.UNCONFINED):
                raise UnconfinedWorkerError(
                    f"TFF's worker would listen on every interface and run whatever it is sent, "
                    f"and {status}. Use the local runtime, or accept that with "
                    f"set_native_context(open_port=True)."
                )
            raise UserError(f"TFF's worker did not start: {status}. Use the local runtime.")

        channel = grpc.insecure_channel(f"unix:{path}", _CHANNEL_OPTIONS)
        stub = tff.framework.RemoteExecutorGrpcStub(channel)

        def executor(cardinalities: dict) -> tff.framework.RemoteExecutor:
            # TFF retries a lost connection for ever, and comes here each time.
            if relay.poll() is not None:
                raise RuntimeError("TFF's worker has ended. Call set_native_context() again.")
            remote = tff.framework.RemoteExecutor(stub)
            remote.set_cardinalities({tff.CLIENTS: default_num_clients, **cardinalities})
            return remote

        self._context = tff.framework.SyncExecutionContext(
            tff.framework.ResourceManagingExecutorFactory(executor),
            private.desugar_and_transform_to_native,
            transform_args=self._transform_args,
            transform_result=tff.tensorflow.transform_result,
        )

    def invoke(self, comp: tff.Computation, arg: Any) -> Any:
        """Runs a computation."""
        leaves = values.leaf_types(comp.type_signature.parameter)
        sequences = [leaf for leaf in leaves if isinstance(leaf, tff.SequenceType)]
        self._elements = [Element.of_type(leaf.element).structure for leaf in sequences]
        return self._context.invoke(comp, arg)

    def _transform_args(self, args: Any) -> Any:
        args = tree.traverse(lambda value: _as_declared(value, self._elements), args)
        return tff.tensorflow.transform_args(args)

    def describe(self) -> str:
        """Says what the context runs on."""
        return "native runtime: TFF's executor on the CPU"

    def close(self) -> None:
        """Ends the worker."""
        self._stop()


def _as_declared(value: Any, elements: list[Any]) -> Any:
    """Converts a client's data to a form that TFF accepts. Returns None for any other value."""
    if isinstance(value, Batched):
        if len(set(np.diff(value.bounds)[:-1])) < 2:
            return list(value)
        # TFF takes a list only if all its batches but the last are alike, so this is a dataset.
        shapes = lambda nest: [
            (path, leaf.shape[1:]) for path, leaf in tree.flatten_with_path(nest)
        ]
        for element in elements:
            if shapes(element) == shapes(next(iter(value))):
                return _as_dataset(value, element)
        return list(value)
    if isinstance(value, tf.data.Dataset):  # TFF minds the order of a dict's keys; we do not.
        named = lambda specs: sorted(map(str, tree.flatten_with_path(specs)))
        for element in elements:
            if named(element) == named(value.element_spec):
                return tf.data.experimental.from_variant(values.to_tensor(value), element)
    return None


def _as_dataset(data: Batched, element: Any) -> tf.data.Dataset:
    rows = slice(None) if data.rows is None else data.rows
    pairs = zip(data.leaves, tf.nest.flatten(element))
    leaves = [values.to_array(leaf[rows], tf.TensorSpec(None, spec.dtype)) for leaf, spec in pairs]
    bounds = tf.data.Dataset.from_tensor_slices((list(data.bounds[:-1]), list(data.bounds[1:])))
    cut = lambda first, end: tuple(tf.constant(leaf)[first:end] for leaf in leaves)
    batches = bounds.map(tf.autograph.experimental.do_not_convert(cut))
    return tf.data.experimental.from_variant(values.to_tensor(batches), element)


def set_native_context(**options: Any) -> NativeContext:
    """Runs TFF computations on TFF's own executor from now on, or within a `with` block.

    Options:
        default_num_clients: The cohort's size, for a computation with no argument at the clients.
        max_concurrent_computation_calls: Clients at work at once; twice the cores by default.
        open_port: Start the worker on this machine's network, where any host that reaches it can
            run code as you. Only for machines that allow no network namespace.
    """
    return NativeContext(**options).set_default()
