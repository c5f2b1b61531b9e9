import errno
import io
import multiprocessing
import os
import random
import sys
import tempfile
from dataclasses import replace
from functools import partial
from unittest import mock

import pytest

from fuseline import cache
from fuseline.cache import cached
from fuseline.codegen.cpu import jit
from fuseline.ir.kernels import Merge
from fuseline.ir.terms import AxisMap, Constant, Statistic
from fuseline.perf.machine import TARGETS
from fuseline.runtime import kernels

posix = pytest.mark.skipif(os.name != "posix", reason="needs owners, modes and fork")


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


def test_a_full_disk_leaves_nothing_behind(tmp_path, monkeypatch):
    class Full(io.FileIO):
        def write(self, content):
            super().write(content[:5])
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fdopen", Full)
    assert cached(tmp_path, "a", lambda: b"code") == b"code"
    assert not list(tmp_path.iterdir())


def test_a_read_only_cache_is_still_read(tmp_path, monkeypatch):
    def refuse(*arguments, **keywords):
        raise OSError(errno.EROFS, "Read-only file system")

    cached(tmp_path, "a", lambda: b"first")
    for module, name in ((os, "utime"), (os, "unlink"), (tempfile, "mkstemp")):
        monkeypatch.setattr(module, name, refuse)
    assert cached(tmp_path, "a", lambda: b"second") == b"first"
    assert cached(tmp_path, "b", lambda: b"third") == b"third"


def test_the_least_recently_used_entries_go_first_and_the_folder_is_seldom_listed(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "MOST_BYTES", 64_000)
    monkeypatch.setattr(cache, "_trim", mock.Mock(wraps=cache._trim))
    for number in range(160):
        cached(tmp_path, str(number), lambda: bytes(900))
        # Clocks are too coarse to tell these steps apart.
        for path in tmp_path.iterdir():
            os.utime(path, (older := path.stat().st_mtime - 10, older))
        assert cached(tmp_path, "0", lambda: b"") != b""
        assert sum(path.stat().st_size for path in tmp_path.iterdir()) <= 64_000
    assert cache._trim.call_count == 40
    assert [cached(tmp_path, key, lambda: b"") != b"" for key in ("159", "110", "1")] == [True, True, False]


def test_only_abandoned_partial_files_are_removed(tmp_path):
    for name in ("old.partial", "new.partial", "old.txt"):
        (tmp_path / name).touch()
        if name.startswith("old"):
            os.utime(tmp_path / name, (0, 0))
    cached(tmp_path, "a", lambda: b"code")
    assert {path.name for path in tmp_path.iterdir() if path.suffix != ".kernel"} == {"new.partial", "old.txt"}


@posix
def test_a_new_cache_is_private_under_any_umask(tmp_path):
    earlier = os.umask(0)
    try:
        cached(tmp_path / "cache", "a", lambda: b"code")
    finally:
        os.umask(earlier)
    assert [path.stat().st_mode & 0o777 for path in sorted(tmp_path.rglob("*"))] == [0o700, 0o600]


@posix
@pytest.mark.parametrize("mode", [0o770, 0o1707])
def test_no_code_comes_from_a_folder_that_others_can_write(tmp_path, mode):
    cached(tmp_path, "a", lambda: b"stored")
    tmp_path.chmod(mode)
    with pytest.warns(UserWarning, match="other users can write to") as warned:
        assert [cached(tmp_path, key, lambda: b"built") for key in "ab"] == [b"built", b"built"]
    assert len(warned) == len(list(tmp_path.iterdir())) == 1


@posix
@pytest.mark.parametrize("fault", ["mode", "owner"])
def test_no_code_comes_from_an_entry_that_others_can_write(tmp_path, monkeypatch, fault):
    cached(tmp_path, "a", lambda: b"stored")
    (entry,) = tmp_path.iterdir()
    if fault == "mode":
        entry.chmod(0o666)
    else:
        status = entry.stat()
        monkeypatch.setattr(os, "fstat", lambda _: os.stat_result((*status[:4], status.st_uid + 1, *status[5:])))
    assert cached(tmp_path, "a", lambda: b"built") == b"built"


def churn(directory, seed):
    keys = random.Random(seed).choices(range(60), k=300)
    contents = [(str(key), bytes([key]) * 3000) for key in keys]
    sys.exit(any(cached(directory, key, partial(bytes, code)) != code for key, code in contents))


@posix
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_many_processes_write_read_and_evict_at_once(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "MOST_BYTES", 100_000)
    directory, context = tmp_path / "new", multiprocessing.get_context("fork")
    processes = [context.Process(target=churn, args=(directory, seed), daemon=True) for seed in range(6)]
    for process in processes:
        process.start()
    for process in processes:
        process.join(120)
    assert [process.exitcode for process in processes] == [0] * 6
    assert {path.suffix for path in directory.iterdir()} == {".kernel"}
    assert sum(path.stat().st_size for path in directory.iterdir()) <= 100_000 * (1 + 6 * cache.ROOM)


@pytest.mark.parametrize("changed", ["features", "llvm_version", "VERSION", "_SOURCES"])
def test_code_is_not_shared_with_other_cpu_features_versions_or_sources(tmp_path, monkeypatch, changed):
    kernel, cpu = (
        Merge(Statistic.MOMENTS, 1, 8, 1, 1, result_strides=((0, 1),) * Statistic.MOMENTS.results),
        jit.Host(*kernels.host()),
    )
    monkeypatch.setenv("FUSELINE_CACHE", str(tmp_path))
    kernels.CompiledKernel(kernel, TARGETS["avx2"]).generate()
    if changed.isupper():
        monkeypatch.setattr(cache, changed, "0")
    else:
        monkeypatch.setattr(kernels, "host", lambda: tuple(cpu._replace(**{changed: getattr(cpu, changed) * 0})))
    kernels.CompiledKernel(kernel, TARGETS["avx2"]).generate()
    assert len(list(tmp_path.rglob("*.kernel"))) == 2


def test_a_key_counts_whole_even_what_it_does_not_print(tmp_path, monkeypatch):
    monkeypatch.setenv("FUSELINE_CACHE", str(tmp_path))
    first, second = (AxisMap(2, (0, 1), (source,), (1.0,)) for source in range(2))
    keys = [first, second, Constant(0.0), Constant(-0.0), (first, first)]
    assert repr(first) == repr(second)
    assert [cache.remembered(key, lambda n=number: n) for number, key in enumerate(keys)] == [0, 1, 2, 3, 4]
    assert cache.remembered((first, replace(first)), lambda: None) == 4
