import errno
import fcntl
import os
import stat

import pytest

from fed_core import files
from fed_core.errors import UserError


def test_a_folder_s_lock_is_of_the_kind_that_nfs_shares(tmp_path, monkeypatch):
    def flock(file, operation):
        is_regular = stat.S_ISREG(os.fstat(file.fileno()).st_mode)
        kinds.append((is_regular, file.writable()))

    kinds = []
    monkeypatch.setattr(fcntl, "flock", flock)
    with files.locked(tmp_path):
        files.wait_until_unlocked(tmp_path, 0)
    assert kinds == [(True, True)] * 2


def test_a_wait_for_a_lock_ends_and_neither_takes_nor_creates_it(tmp_path):
    files.wait_until_unlocked(tmp_path, 0)
    assert not list(tmp_path.iterdir())
    with files.locked(tmp_path):
        files.wait_until_unlocked(tmp_path, 0)
        with pytest.raises(UserError, match="Another run is using"), files.locked(tmp_path):
            pass
    files.wait_until_unlocked(tmp_path, 0)
    with files.locked(tmp_path):
        pass


def test_a_file_system_without_locks_is_named(tmp_path, monkeypatch):
    def flock(file, operation):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(fcntl, "flock", flock)
    with pytest.raises(UserError, match="Cannot lock .*No locks available"), files.locked(tmp_path):
        pass
