"""Serves the host's requests. Each public method of `Server` is one."""

import contextlib
import functools
import time
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fed_xla import lanes
from fed_xla.channel import Channel, Header
from fed_xla.records import WORD_BYTES

Reply = tuple[Header, Sequence[np.ndarray]]
_PAGE_WORDS = 1 << 18  # Data is written in pages of one size, which need one compiled program.
_MAX_CACHE_WORDS = 2**31 - 1 - _PAGE_WORDS  # Rows are addressed by int32.
_PROCESSOR_BYTES = 2 << 30  # What the processor is taken to have, as a device.


@functools.partial(jax.jit, donate_argnums=0)
def _write_page(cache: jax.Array, page: jax.Array, offset: jax.Array) -> jax.Array:
    return jax.lax.dynamic_update_slice(cache, page, [offset])


@jax.jit
def _row(records: jax.Array, index: jax.Array) -> jax.Array:
    return jax.lax.dynamic_index_in_dim(records, index, keepdims=False)


def _try_convolution(device: jax.Device) -> None:
    """Fails now, and not in mid-run, on a card that the installed cuDNN no longer supports."""
    ones = np.ones((1, 2, 3, 3), np.float32)
    try:
        jax.lax.conv(ones, ones, (1, 1), "SAME").block_until_ready()
    except jax.errors.JaxRuntimeError as error:
        raise RuntimeError(f"{device.device_kind} cannot run a convolution: {error}") from None


class Server:
    """Holds the clients' data, the programs, and the values that clients keep on the device."""

    def __init__(self) -> None:
        self._programs: dict[str, lanes.Program] = {}
        self._held: dict[int, jax.Array] = {}
        self.compilations = 0

    def start(self, *, tf32: bool, cache_bytes: int | None) -> Reply:
        """Opens the device, and describes it."""
        jax.config.update("jax_enable_x64", True)
        jax.config.update("jax_default_matmul_precision", "tensorfloat32" if tf32 else "highest")
        try:
            device = jax.devices()[0]
        except AssertionError:  # This is all that JAX says.
            raise RuntimeError("CUDA finds no device") from None
        _try_convolution(device)
        is_gpu = device.platform == "gpu"
        memory = device.memory_stats()["bytes_limit"] if is_gpu else _PROCESSOR_BYTES
        words = min((cache_bytes or memory // 8) // WORD_BYTES, _MAX_CACHE_WORDS)
        self._cache = jnp.zeros(words + _PAGE_WORDS, jnp.uint32).block_until_ready()
        # A copy to pinned memory is many times faster than one straight to the host's own.
        self._near_host = jax.sharding.SingleDeviceSharding(
            device, memory_kind="pinned_host" if is_gpu else None
        )
        facts = {"kind": device.device_kind, "memory_bytes": memory, "cache_words": words}
        return {**facts, "version": jax.__version__}, ()

    def load(self, constants: np.ndarray, *, name: str, program: Any) -> Reply:
        """Registers a program under `name`."""
        self._programs[name] = lanes.Program(program, constants.copy(), self._near_host)
        return {}, ()

    def write(self, words: np.ndarray, *, offset: int) -> Reply:
        """Puts clients' rows in the cache. What lies after them may be overwritten."""
        for first in range(0, len(words), _PAGE_WORDS):
            page = words[first : first + _PAGE_WORDS]
            page = np.pad(page, (0, _PAGE_WORDS - len(page)))
            self._cache = _write_page(self._cache, page, np.int32(offset + first))
        self._cache.block_until_ready()
        return {}, ()

    def run(
        self,
        shared: np.ndarray,
        inputs: np.ndarray,
        table: np.ndarray,
        *,
        name: str,
        lanes: int,
        slots: int,
        clients: int,
        hold: int | None,
    ) -> Reply:
        """Trains a chunk of clients, and returns the sums and each client's small values.

        Their large values stay on the device, under the number `hold`.
        """
        program = self._programs[name]
        self.compilations += program.prepare(lanes, slots)
        results, large = program.run(self._cache, shared, inputs, table.view(np.int32), clients)
        if hold is not None:
            self._held[hold] = large
        return {}, [np.asarray(results)]

    def fetch(self, *, hold: int, rows: list[int]) -> Reply:
        """Returns the large values of some clients of a chunk."""
        records = [_row(self._held[hold], np.int32(row)) for row in rows]
        return {}, [np.asarray(record) for record in jax.device_put(records, self._near_host)]

    def forget(self, *, holds: list[int], names: list[str]) -> Reply:
        """Frees the large values under these `holds`, and the programs of these `names`."""
        for hold in holds:
            self._held.pop(hold, None)
        for name in names:
            self._programs.pop(name, None)
        return {}, ()


def serve(channel: Channel) -> None:
    """Answers requests until the host closes the channel."""
    server = Server()
    with contextlib.suppress(EOFError, BrokenPipeError):
        while True:
            header, sections = channel.receive()
            start = time.perf_counter()
            try:
                reply, results = getattr(server, header.pop("request"))(*sections, **header)
            except Exception as error:  # The host reports it, and ends this process.
                channel.send({"error": f"{type(error).__name__}: {error}".splitlines()[0]})
                continue
            seconds = time.perf_counter() - start
            channel.send(
                {**reply, "seconds": seconds, "compilations": server.compilations}, results
            )
