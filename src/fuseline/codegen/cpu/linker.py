"""Links an ELF object for x86-64 into an image that runs at any address, so that a warm start need not load LLVM."""

import struct
from typing import NamedTuple

from fuseline.ir.layout import round_up

_ELF_X86_64 = b"\x7fELF\x02\x01", 62
_SYMBOLS, _RELOCATIONS, _PROGRAM_BITS = 2, 4, 1
_WRITABLE, _LOADED = 1, 2
# R_X86_64_PC32 and R_X86_64_PLT32
_RELATIVE = (2, 4)


class Image(NamedTuple):
    code: bytes
    entry: int


class _Section(NamedTuple):
    name: int
    kind: int
    flags: int
    address: int
    offset: int
    size: int
    link: int
    target: int
    alignment: int
    entry_size: int


def link(elf: bytes, entry: str) -> Image | None:
    """None for another format, or for code that needs anything from outside itself. LLVM then has to load it."""
    if (elf[:6], int.from_bytes(elf[18:20], "little")) != _ELF_X86_64:
        return None
    first, size, count = struct.unpack_from("<Q10xHH", elf, 40)
    sections = [_Section(*struct.unpack_from("<IIQQQQIIQQ", elf, first + index * size)) for index in range(count)]

    def content(section: _Section) -> bytes:
        return elf[section.offset : section.offset + section.size]

    image, starts = bytearray(), dict[int, int]()
    for index, section in enumerate(sections):
        if section.kind == _PROGRAM_BITS and section.flags & (_LOADED | _WRITABLE) == _LOADED:
            starts[index] = round_up(len(image), section.alignment or 1)
            image += bytes(starts[index] - len(image)) + content(section)
    (table,) = (section for section in sections if section.kind == _SYMBOLS)
    symbols, names = list(struct.iter_unpack("<I2xHQ8x", content(table))), content(sections[table.link])
    for section in (each for each in sections if each.kind == _RELOCATIONS and each.target in starts):
        for offset, kind, symbol, addend in struct.iter_unpack("<QIIq", content(section)):
            _, home, value = symbols[symbol]
            if kind not in _RELATIVE or home not in starts:
                return None
            place = starts[section.target] + offset
            struct.pack_into("<i", image, place, starts[home] + value + addend - place)
    (address,) = (
        starts[home] + value for name, home, value in symbols if names.startswith(f"{entry}\0".encode(), name)
    )
    return Image(bytes(image), address)
