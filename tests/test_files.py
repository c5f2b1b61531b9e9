"""Partial files go when their writer has, and at no other time."""

import os
import platform
import subprocess
import sys
import time

import pytest

from fuseline.files import replace_durably

posix = pytest.mark.skipif(sys.platform == "win32", reason="needs locks and links")

KILLED = """
import os, pathlib, platform, sys
from fuseline.files import replace_durably
platform.node = lambda: sys.argv[2]
with replace_durably(pathlib.Path(sys.argv[1])) as file:
    file.write(sys.argv[3].encode())
    file.flush()
    os._exit(0)
"""


def abandoned(path, host=None, content="half"):
    before = set(path.parent.iterdir())
    subprocess.run([sys.executable, "-c", KILLED, path, host or platform.node(), content], check=True)
    (partial,) = set(path.parent.iterdir()) - before
    return partial


def save(path):
    with replace_durably(path) as file:
        file.write(b"whole")


def age(*paths):
    for path in paths:
        os.utime(path, (time.time() - 7200,) * 2, follow_symlinks=not path.is_symlink())


@posix
@pytest.mark.parametrize("name", ["epoch-1.safetensors", "[a] é\n" * 30])
def test_a_killed_save_is_cleared_by_a_save_under_any_name(tmp_path, name):
    abandoned(tmp_path / name)
    save(tmp_path / "epoch-2.safetensors")
    assert [path.name for path in tmp_path.iterdir()] == ["epoch-2.safetensors"]


@pytest.mark.parametrize("options", [{"host": "another host"}, {"content": ""}], ids=["other host", "empty"])
def test_where_the_lock_proves_nothing_a_file_must_also_be_old(tmp_path, options):
    partial = abandoned(tmp_path / "a", **options)
    save(tmp_path / "a")
    assert partial.exists()
    age(partial)
    save(tmp_path / "b")
    assert not partial.exists()


@pytest.mark.parametrize("content", [b"", b"slow"])
def test_a_live_save_is_left_alone_however_old(tmp_path, content):
    with replace_durably(tmp_path / "a") as file:
        file.write(content)
        file.flush()
        age(*tmp_path.iterdir())
        save(tmp_path / "b")
    assert (tmp_path / "a").read_bytes() == content


@posix
def test_only_our_own_files_are_cleared(tmp_path):
    ours, number = abandoned(tmp_path / "a").name, "0123456789abcdef"
    others = [".a.partial", f".other.{number}.partial", ours[1:], ours + ".copy", ".b.12345678.partial"]
    for name in (*others, earlier_release := f".b.{number}.partial"):
        (tmp_path / name).write_text("data")
    (tmp_path / f".link{ours}").symlink_to(tmp_path / others[0])
    (tmp_path / f".folder{ours}").mkdir()
    os.mkfifo(tmp_path / f".pipe{ours}")
    age(*(before := set(tmp_path.iterdir())))
    save(tmp_path / "b")
    assert {path.name for path in before - set(tmp_path.iterdir())} == {ours, earlier_release}


def test_a_killed_save_leaves_the_old_file_and_is_cleared_once_it_is_old(tmp_path):
    save(path := tmp_path / "größe 日本")
    age(abandoned(path))
    assert path.read_bytes() == b"whole"
    save(path)
    assert list(tmp_path.iterdir()) == [path]


def test_a_failed_save_leaves_the_old_file_and_nothing_else(tmp_path):
    save(path := tmp_path / "a")
    with pytest.raises(KeyboardInterrupt), replace_durably(path) as file:
        file.write(b"half")
        raise KeyboardInterrupt
    assert list(tmp_path.iterdir()) == [path] and path.read_bytes() == b"whole"
