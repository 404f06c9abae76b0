import platform
import subprocess
import sys

from fed_core import support


def run(script):
    return subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)


def test_without_tff_the_error_is_the_command_that_installs_it():
    done = run("import sys; sys.modules['tensorflow_federated'] = None; import simple_fedavg")
    assert done.stderr.endswith("ImportError: pip install --no-deps tensorflow-federated==0.87.0\n")


def test_other_platforms_and_pythons_are_refused_with_the_reason(monkeypatch):
    assert not support.unsupported()
    monkeypatch.setattr(sys, "version_info", (3, 12, 0))
    assert "needs Python 3.11" in support.unsupported()
    monkeypatch.setattr(platform, "machine", lambda: "arm64")
    assert "x86-64" in support.unsupported()
