"""Killed saves, full disks and damaged files."""

import gc
import os
import random
import signal
import sys
import time

import pytest
import torch
import xxhash
from torch import nn

from fuseline import record
from fuseline.files import replace_durably
from fuseline.record import container, native

posix = pytest.mark.skipif(sys.platform == "win32", reason="it needs fork, signals and permissions")


def generation(number):
    return {"number": number, "values": [torch.full((8000,), float(number)) for _ in range(8)]}


def assert_whole(path):
    extra = record.load(path)
    assert all((values == extra["number"]).all() for values in extra["values"])
    return extra["number"]


def save_until_killed(path, extra, announce):
    def announcing(*arguments, fdopen=os.fdopen):
        os.write(announce, b"!")
        return fdopen(*arguments)

    try:
        gc.disable()
        os.fdopen = announcing
        while True:
            record.save(path, extra=extra)
    finally:
        os._exit(1)


@posix
@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.slow
def test_200_killed_saves_each_leave_a_whole_file(path):
    # A forked child must not wait for threads that it does not have.
    torch.set_num_threads(1)
    record.save(path, extra=generation(0))
    chance, numbers, interrupted, longest_wait = random.Random(0), [0], 0, 0.005
    for number in range(1, 201):
        extra, (ready, announce) = generation(number), os.pipe()
        if not (child := os.fork()):
            save_until_killed(path, extra, announce)
        os.close(announce)
        try:
            os.read(ready, 1)
            time.sleep(chance.uniform(0, longest_wait))
        finally:
            os.kill(child, signal.SIGKILL)
            os.close(ready)
        assert os.waitpid(child, 0)[1] == signal.SIGKILL
        interrupted += any(partial.stat().st_size for partial in path.parent.glob(".run*.partial"))
        numbers.append(assert_whole(path))
        assert numbers[-1] in (numbers[-2], number)
        # Keeps the kills around the length of one save, however fast this disk is.
        longest_wait *= 0.7 if numbers[-1] == number else 1.1
    assert interrupted and len(set(numbers)) > 1
    record.save(path, extra=generation(0))
    assert not any(partial.stat().st_size for partial in path.parent.glob(".*.partial"))


@posix
@pytest.mark.parametrize("room", [0, 100, 100_000, 256_000])
def test_a_disk_that_fills_up_keeps_the_old_file(path, room):
    import resource

    record.save(path, extra=generation(1))
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.raises(OSError, match="too large"):
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
        try:
            record.save(path, extra=generation(2))
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert assert_whole(path) == 1 and list(path.parent.iterdir()) == [path]


def test_a_disk_that_is_found_full_on_syncing_keeps_the_old_file(path, monkeypatch):
    def full(descriptor):
        raise OSError(28, "No space left on device")

    record.save(path, extra=generation(1))
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space"):
        record.save(path, extra=generation(2))
    assert assert_whole(path) == 1 and list(path.parent.iterdir()) == [path]


@posix
def test_the_file_is_synced_before_it_is_renamed_and_its_folder_after(path, monkeypatch):
    synced = []
    monkeypatch.setattr(os, "fsync", lambda descriptor: synced.append((os.fstat(descriptor), path.exists())))
    record.save(path, extra=generation(1))
    (file, existed), (folder, exists) = synced
    assert (file.st_ino, file.st_size, existed) == (path.stat().st_ino, path.stat().st_size, False)
    assert (folder.st_ino, exists) == (path.parent.stat().st_ino, True)


def test_a_save_leaves_another_writer_alone(path):
    with replace_durably(path) as file:
        file.write(b"slower")
        file.flush()
        record.save(path, extra=1)
    assert path.read_bytes() == b"slower"


@posix
def test_links_and_permissions_are_kept(path):
    record.save(path, extra=1)
    path.chmod(0o640)
    (link := path.with_name("latest")).symlink_to(path)
    record.save(link, extra=2)
    assert link.is_symlink() and record.load(path) == 2 and path.stat().st_mode & 0o777 == 0o640
    with pytest.raises(OSError, match="not a regular file"):
        record.save(path.parent, extra=1)


def test_every_flipped_byte_and_truncation_is_noticed(path, assert_identical):
    record.save(path, nn.BatchNorm1d(2, eps=0.5), extra=torch.arange(3))
    good, model = path.read_bytes(), nn.BatchNorm1d(2)
    nn.init.normal_(model.weight)
    before = {key: tensor.clone() for key, tensor in model.state_dict().items()}
    flips = [good[:at] + bytes([good[at] ^ 1 << at % 8]) + good[at + 1 :] for at in range(len(good))]
    for number, damaged in enumerate([*flips, *(good[:size] for size in range(len(good))), good + b"\0"]):
        (copy := path.with_name(str(number))).write_bytes(damaged)
        with pytest.raises(record.RecordError, match="damaged"):
            record.load(copy, model)
    assert_identical(model.state_dict(), before)
    assert model.eps == 1e-5


def test_damage_anywhere_in_a_large_tensor_is_noticed(path):
    record.save(path, extra={"big": torch.randn(1_200_003)})
    chance, size = random.Random(0), path.stat().st_size
    with path.open("r+b", buffering=0) as file:
        for at in [size - 1, *(chance.randrange(1000, size) for _ in range(50))]:
            file.seek(at)
            good = file.read(1)
            file.seek(at)
            file.write(bytes([good[0] ^ 1 << chance.randrange(8)]))
            with pytest.raises(record.RecordError, match=r"checksum of extra\.big is wrong"):
                record.load(path)
            file.seek(at)
            file.write(good)


def test_a_tensors_checksum_is_the_xxh3_of_its_bytes(path):
    record.save(path, extra=(tensor := torch.randn(200_001)))
    stated = container.Container(path).metadata["fuseline.checksums"]
    assert stated == xxhash.xxh3_64_hexdigest(tensor.numpy().tobytes())


def test_a_later_format_asks_for_an_upgrade(path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(native, "FORMAT_VERSION", "2")
        record.save(path, extra=1)
    with pytest.raises(record.RecordError, match=r"format version '2'.*upgrade"):
        record.load(path)


@pytest.mark.parametrize("has_positioned_reads", [True, False])
def test_threads_check_and_fill_every_byte(path, monkeypatch, assert_identical, has_positioned_reads):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    monkeypatch.setattr(container, "_THREAD_BYTES", 1000)
    if not has_positioned_reads:
        monkeypatch.delattr(os, "preadv", raising=False)
    source, model = (nn.Sequential(nn.Linear(401, 401), nn.Linear(31, 31), nn.Linear(1, 1)) for _ in range(2))
    record.save(path, source)
    record.load(path, model)
    assert_identical(model.state_dict(), source.state_dict())
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)
    with pytest.raises(record.RecordError, match=r"checksum of model\.0\.weight is wrong"):
        record.load(path, model)


@pytest.mark.parametrize("failing", [0, 1])
def test_burns_files_are_all_synced_before_any_is_replaced(tmp_path, monkeypatch, failing):
    def sync(descriptor):
        if next(calls) == failing:
            raise OSError(28, "No space left on device")

    calls = iter(range(10))
    monkeypatch.setattr(os, "fsync", sync)
    with pytest.raises(OSError, match="No space"):
        record.burn.save(tmp_path / "model.bpk", nn.Linear(1, 1), scheduler_path=tmp_path / "scheduler.bpk")
    assert not list(tmp_path.iterdir())
