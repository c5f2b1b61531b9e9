import pytest

from fuseline.compiler.cpu.cache import cached


def test_an_entry_is_built_once_for_each_key(tmp_path):
    assert cached(tmp_path, "a", lambda: b"first") == b"first"
    assert cached(tmp_path, "a", lambda: b"second") == b"first"
    assert cached(tmp_path, "b", lambda: b"third") == b"third"


@pytest.mark.parametrize("damage", [lambda data: data[:-1], lambda data: b"", lambda data: data[:-1] + b"!"])
def test_a_damaged_entry_is_replaced(tmp_path, damage):
    cached(tmp_path, "a", lambda: b"first")
    (entry,) = tmp_path.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert cached(tmp_path, "a", lambda: b"second") == b"second"
    assert cached(tmp_path, "a", lambda: b"third") == b"second"


def test_a_cache_that_cannot_be_written_is_passed_by(tmp_path):
    (tmp_path / "file").touch()
    assert cached(tmp_path / "file" / "cache", "a", lambda: b"code") == b"code"
