"""What each operating system says of the CPU."""

import platform
import struct
import sys
from dataclasses import replace

import psutil
import pytest

from fuseline.perf import machine, processor, profile, systems
from fuseline.perf.built_in import BUILT_IN


def test_this_system_names_its_cpu_and_counts_its_cores():
    name = systems.SYSTEM.description()["model name"]
    assert name and machine.identity().startswith(name)
    assert 1 <= machine._cores(0) <= psutil.cpu_count()


@pytest.mark.skipif(sys.platform == "linux", reason="Linux in a virtual machine may list no caches")
def test_this_system_gives_its_caches():
    sizes = systems.SYSTEM.cache_bytes()
    assert 16 << 10 <= sizes[1] < sizes[2] and machine.cache_bytes()[:2] == (sizes[1], sizes[2])


def test_linux_on_arm(tmp_path):
    files = {"proc/cpuinfo": "CPU implementer\t: 0x41\nCPU part\t: 0xd0c\n\nCPU part\t: 0xd05\n"}
    for index, cache in enumerate([("1", "Data", "64K"), ("1", "Instruction", "32K"), ("2", "Unified", "1024K")]):
        for name, text in zip(("level", "type", "size"), cache, strict=True):
            files[f"sys/devices/system/cpu/cpu0/cache/index{index}/{name}"] = text + "\n"
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert systems.Linux(tmp_path).description()["model name"] == "ARM implementer 0x41 part 0xd0c"
    assert systems.Linux(tmp_path).cache_bytes() == {1: 64 << 10, 2: 1 << 20}


def test_windows_with_two_kinds_of_core():
    def cache(level, kibibytes, use):
        return struct.pack("<QI4xBBHII4x", 1, 2, level, 8, 64, kibibytes << 10, use)

    system, core = systems.Windows(), struct.pack("<QI4xB15x", 1, 0, 1)
    fast, slow = cache(1, 64, 1) + cache(1, 48, 2) + cache(2, 1280, 0), cache(1, 32, 2) + cache(2, 2048, 0)
    system.topology = lambda: core + fast + core + slow + cache(3, 24576, 0)
    system.registry = {
        "ProcessorNameString": "AMD Ryzen 7   ",
        "VendorIdentifier": "AuthenticAMD",
        "Identifier": "AMD64 Family 25 Model 80 Stepping 0",
    }.get
    assert system.cache_bytes() == {1: 48 << 10, 2: 1280 << 10, 3: 24 << 20}
    expected = {"model name": "AMD Ryzen 7", "vendor_id": "AuthenticAMD", "cpu family": "25", "model": "80"}
    assert system.description() == expected


def test_macos_gives_a_fast_cores_share_and_a_missing_level_gets_a_default(monkeypatch):
    numbers = {"hw.nperflevels": 2, "hw.l1dcachesize": 64 << 10, "hw.perflevel0.l1dcachesize": 128 << 10}
    numbers |= {"hw.perflevel0.l2cachesize": 12 << 20, "hw.perflevel0.cpusperl2": 4}
    values = {name: struct.pack("<I", number) for name, number in numbers.items()}
    system = systems.MacOS()
    system.sysctl = lambda name: {**values, "machdep.cpu.brand_string": b"Apple M1\0"}.get(name, b"")
    monkeypatch.setattr(machine, "SYSTEM", system)
    assert system.description() == {"model name": "Apple M1"}
    assert machine.cache_bytes.__wrapped__() == (128 << 10, 3 << 20, 32 << 20)


def test_a_profile_from_before_the_cpu_had_a_name_still_opens(tmp_path, monkeypatch):
    monkeypatch.setattr(platform, "processor", lambda: "arm")
    monkeypatch.setattr(processor, "SYSTEM", systems.MacOS())
    saved = replace(BUILT_IN, unit_seconds=BUILT_IN.unit_seconds._replace(launches=1.0))
    profile.save_profile(saved, path := tmp_path / "profile.json", f"arm, {processor.vector_unit()}, 32/512/32768 KB")
    assert profile.load_profile(path, "Apple M1, neon, 128/3072/32768 KB") == saved
