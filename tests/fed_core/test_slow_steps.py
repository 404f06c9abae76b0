import threading

import pytest

from fed_core import slow_steps


def test_a_slow_step_is_named_again_and_again(monkeypatch, capsys):
    written, write = threading.Semaphore(0), slow_steps.tqdm.write
    monkeypatch.setattr(slow_steps, "FIRST_SECONDS", 0.001)
    monkeypatch.setattr(slow_steps, "REPEAT_SECONDS", 0.001)
    monkeypatch.setattr(slow_steps.tqdm, "write", lambda *args: (write(*args), written.release()))
    with slow_steps.announced("Building", True):
        assert written.acquire(timeout=60) and written.acquire(timeout=60)
    out, err = capsys.readouterr()
    assert not out and err.count("Building (") >= 2


@pytest.mark.parametrize(("shown", "seconds"), [(True, 600), (False, 0)])
def test_a_quick_or_hidden_step_is_quiet_and_leaves_no_thread(shown, seconds, monkeypatch, capsys):
    monkeypatch.setattr(slow_steps, "FIRST_SECONDS", seconds)
    with pytest.raises(KeyError), slow_steps.announced("Building", shown):
        raise KeyError
    assert capsys.readouterr() == ("", "")
    assert "fedlean-progress" not in [thread.name for thread in threading.enumerate()]
