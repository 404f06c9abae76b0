"""Runs TFF's `worker_binary` out of the network's reach, for as long as standard input is open.

The worker listens on every interface, runs any graph it is sent and has no flag for its address.
So this script enters a network namespace that has only loopback, starts the worker there, and
relays to it from a Unix socket. It prints one line: `ready`, or why it could not start. It runs in
a process of its own and imports the standard library only.

Arguments: the socket's path, the port, `confined` or `open`, then the worker's command.
"""

import contextlib
import ctypes
import fcntl
import os
import select
import shutil
import signal
import socket
import struct
import subprocess
import sys
import threading
import time

_LIBC = ctypes.CDLL(None, use_errno=True)
_CLONE_NEWUSER, _CLONE_NEWNET = 0x10000000, 0x40000000
_SIOCSIFFLAGS, _IFF_UP = 0x8914, 1
_PR_SET_PDEATHSIG = 1
_START_SECONDS = 60
UNCONFINED = "no private network namespace can be made here"


def _leave_the_network() -> None:
    # Root needs no user namespace, and may be denied one; other users need it for the right.
    if _LIBC.unshare(_CLONE_NEWNET) and _LIBC.unshare(_CLONE_NEWUSER | _CLONE_NEWNET):
        raise OSError(os.strerror(ctypes.get_errno()))
    with socket.socket() as handle:
        fcntl.ioctl(handle, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))


def _await_port(worker: subprocess.Popen, port: int) -> None:
    deadline = time.monotonic() + _START_SECONDS
    while worker.poll() is None and time.monotonic() < deadline:
        with contextlib.suppress(ConnectionError), socket.create_connection(("127.0.0.1", port)):
            return
        time.sleep(0.02)
    if worker.returncode is None:
        raise OSError(f"it did not listen within {_START_SECONDS} s")
    raise OSError(f"it exited with status {worker.returncode}")


def _copy(source: socket.socket, target: socket.socket) -> None:
    with contextlib.suppress(OSError):
        while data := source.recv(1 << 20):
            target.sendall(data)
    with contextlib.suppress(OSError):
        target.shutdown(socket.SHUT_RDWR)


def _relay(listener: socket.socket, port: int) -> None:
    with contextlib.suppress(OSError):
        while True:
            near, _ = listener.accept()
            far = socket.create_connection(("127.0.0.1", port))
            far.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            for ends in ((near, far), (far, near)):
                threading.Thread(target=_copy, args=ends, daemon=True).start()


def main(path: str, port: int, confined: bool, command: list[str]) -> None:
    """Serves until the parent or the worker ends."""
    parent = os.getppid()
    with contextlib.ExitStack() as stack:
        stack.callback(shutil.rmtree, os.path.dirname(path), ignore_errors=True)
        listener = stack.enter_context(socket.create_server(path, family=socket.AF_UNIX))
        try:
            if confined:
                _leave_the_network()
        except OSError as error:
            raise OSError(f"{UNCONFINED} ({error})") from None
        worker = subprocess.Popen(
            [*command, f"--port={port}"],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            preexec_fn=lambda: _LIBC.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL),
        )
        stack.callback(worker.wait)
        stack.callback(worker.kill)
        _await_port(worker, port)
        threading.Thread(target=_relay, args=(listener, port), daemon=True).start()
        print("ready", flush=True)
        # A fork of the parent keeps the pipe open, so the parent's id is watched too.
        while worker.poll() is None and os.getppid() == parent:
            if select.select([sys.stdin], [], [], 0.2)[0]:
                break


if __name__ == "__main__":
    try:
        main(sys.argv[1], int(sys.argv[2]), sys.argv[3] == "confined", sys.argv[4:])
    except OSError as failure:
        print(failure, flush=True)
