import os
import platform
import subprocess
import sys

import pytest

from fed_core import support


def run(script, **variables):
    command, environment = [sys.executable, "-c", script], os.environ | variables
    return subprocess.run(command, capture_output=True, text=True, env=environment)


def test_without_tff_the_error_is_the_command_that_installs_it():
    done = run("import sys; sys.modules['tensorflow_federated'] = None; import simple_fedavg")
    assert done.stderr.splitlines()[-1].startswith(
        "ImportError: pip install --no-deps --ignore-requires-python tensorflow_federated==0.87.0 "
    )


def test_a_probe_for_python_s_own_compression_package_loads_nothing():
    done = run(
        """
import sys
try:
    from compression import zstd
except ImportError:
    print([name for name in sys.modules if name.startswith(("tensorflow", "compression."))])"""
    )
    assert done.stdout == "[]\n"


def test_importing_changes_only_tff_s_context_and_a_first_computation_runs():
    done = run(
        """
import gc, os, sys
import keras, numpy as np, tensorflow as tf, tensorflow_federated as tff

def snapshot():
    watched = ("tensorflow.", "keras.", "jax.")
    spaces = [m for name, m in list(sys.modules.items()) if name.startswith(watched)]
    spaces += [sys.modules["typing"], tf.Graph, tf.Variable, keras.Layer]
    return {(id(space), name): each for space in spaces for name, each in vars(space).items()
            if callable(each)}

before, settings = snapshot(), (dict(os.environ), gc.isenabled(), gc.get_threshold())
import block_replay, compression, fed_data, fed_runtime, simple_fedavg
compression.Drive
after = snapshot()
print([name for (space, name), each in before.items() if after[space, name] is not each])
print(settings == (dict(os.environ), gc.isenabled(), gc.get_threshold()))
print(tff.tensorflow.computation(lambda x: x + 1, np.int32)(1))"""
    )
    assert done.stdout.split() == ["[]", "True", "2"], done.stderr[-2000:]


@pytest.mark.parametrize("version", [(3, 11, 0), (3, 12, 0), (3, 13, 0)])
def test_these_pythons_are_supported(monkeypatch, version):
    monkeypatch.setattr(sys, "version_info", version)
    assert not support.unsupported()


def test_other_platforms_and_pythons_are_refused_with_the_reason(monkeypatch):
    assert not support.unsupported()
    monkeypatch.setattr(sys, "version_info", (3, 14, 0))
    assert "needs Python 3.11" in support.unsupported()
    monkeypatch.setattr(platform, "machine", lambda: "arm64")
    assert "x86-64" in support.unsupported()
