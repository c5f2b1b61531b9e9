"""How each operating system is asked about the CPU.

No library serves: py-cpuinfo starts processes to find out, and hwloc's bindings have no wheel for macOS.
"""

import ctypes
import re
import struct
import sys
from contextlib import suppress
from itertools import takewhile
from pathlib import Path


class Linux:
    def __init__(self, root: Path = Path("/")) -> None:
        self._information, self._cpus = root / "proc/cpuinfo", root / "sys/devices/system/cpu"

    def description(self) -> dict[str, str]:
        """Of the first core. The other systems answer under the same keys."""
        if not self._information.exists():
            return {}
        with self._information.open() as lines:
            pairs = (line.partition(":") for line in takewhile(str.strip, lines))
            found = {name.strip(): value.removeprefix(" ").removesuffix("\n") for name, _, value in pairs}
        if "CPU part" in found:
            found.setdefault("model name", f"ARM implementer {found.get('CPU implementer')} part {found['CPU part']}")
        return found

    def cache_bytes(self) -> dict[int, int]:
        """The first core's data caches, by level."""
        sizes = {}
        for entry in (self._cpus / "cpu0/cache").glob("index*"):
            with suppress(OSError, ValueError):
                if (entry / "type").read_text().strip() != "Instruction":
                    kibibytes = int((entry / "size").read_text().strip().removesuffix("K"))
                    sizes[int((entry / "level").read_text())] = kibibytes << 10
        return sizes


class Windows:
    # A SYSTEM_LOGICAL_PROCESSOR_INFORMATION: the relationship and, if that is a cache, its level, size and type.
    _ENTRY = struct.Struct("<8xI4xB3xII4x")
    _CACHE, _FOR_DATA = 2, (0, 2)

    def description(self) -> dict[str, str]:
        found = {}
        with suppress(OSError):
            found["model name"] = self.registry("ProcessorNameString").strip()
            found["vendor_id"] = self.registry("VendorIdentifier")
            if numbers := re.search(r"Family (\d+) Model (\d+)\b", self.registry("Identifier")):
                found["cpu family"], found["model"] = numbers.groups()
        return found

    def cache_bytes(self) -> dict[int, int]:
        # Backwards, so that the first core's stay, which is a fast one where they differ.
        entries = reversed(list(self._ENTRY.iter_unpack(self.topology())))
        return {level: size for kind, level, size, use in entries if kind == self._CACHE and use in self._FOR_DATA}

    def registry(self, name: str) -> str:
        if sys.platform != "win32":
            raise OSError("only Windows has a registry")
        import winreg

        with winreg.OpenKey(winreg.HKEY_LOCAL_MACHINE, r"HARDWARE\DESCRIPTION\System\CentralProcessor\0") as key:
            return str(winreg.QueryValueEx(key, name)[0])

    def topology(self) -> bytes:
        ask, length = ctypes.CDLL("kernel32").GetLogicalProcessorInformation, ctypes.c_uint32()
        ask(None, ctypes.byref(length))
        entries = ctypes.create_string_buffer(length.value)
        return entries.raw[: length.value] if ask(entries, ctypes.byref(length)) else b""


class MacOS:
    def description(self) -> dict[str, str]:
        return {"model name": self.sysctl("machdep.cpu.brand_string").rstrip(b"\0").decode()}

    def cache_bytes(self) -> dict[int, int]:
        # Apple's own CPUs give the slow cores' sizes under the plain names, and share the second level in clusters.
        cores = "hw.perflevel0" if self._number("hw.nperflevels") > 1 else "hw"
        return {
            1: self._number(f"{cores}.l1dcachesize"),
            2: self._number(f"{cores}.l2cachesize") // (self._number(f"{cores}.cpusperl2") or 1),
            3: self._number(f"{cores}.l3cachesize"),
        }

    def sysctl(self, name: str) -> bytes:
        """Empty for a name that this Mac lacks."""
        value, length = ctypes.create_string_buffer(256), ctypes.c_size_t(256)
        failed = ctypes.CDLL(None).sysctlbyname(name.encode(), value, ctypes.byref(length), None, ctypes.c_size_t(0))
        return b"" if failed else value.raw[: length.value]

    def _number(self, name: str) -> int:
        return int.from_bytes(self.sysctl(name), "little")


SYSTEM = Windows() if sys.platform == "win32" else MacOS() if sys.platform == "darwin" else Linux()
