"""Makes a shared library of Python callbacks, with no compiler or linker.

The file holds no code. Each symbol is absolute: its value is the address that a callback has in
this process. Once it is loaded, whoever asks for a library by its name is given this one.
"""

import ctypes
import struct
import sys
import tempfile
from pathlib import Path

_PT_LOAD, _PT_DYNAMIC, _PT_GNU_STACK, _READ_WRITE = 1, 2, 0x6474E551, 6
_DT_HASH, _DT_STRTAB, _DT_SYMTAB, _DT_STRSZ, _DT_SYMENT, _DT_SONAME = 4, 5, 6, 10, 11, 14
_GLOBAL_FUNCTION, _SHN_ABS, _ET_DYN = 0x12, 0xFFF1, 3

_HEADER = struct.Struct("<16sHHIQQQIHHHHHH")
_SEGMENT = struct.Struct("<IIQQQQQQ")
_SYMBOL = struct.Struct("<IBBHQQ")
_TAG = struct.Struct("<qQ")


def _image(name, addresses):
    """A 64-bit ELF file: header, segments, dynamic section, symbols, hash table and strings."""
    strings, symbols = b"\0" + name.encode() + b"\0", bytes(_SYMBOL.size)
    for symbol, address in addresses.items():
        symbols += _SYMBOL.pack(len(strings), _GLOBAL_FUNCTION, 0, _SHN_ABS, address, 0)
        strings += symbol.encode() + b"\0"
    # One bucket, whose chain runs from the last symbol to the first.
    count = len(addresses)
    words = [1, count + 1, count, 0, *range(count)]
    table = struct.pack(f"<{len(words)}I", *words)

    dynamic_at, dynamic_size = _HEADER.size + 3 * _SEGMENT.size, 7 * _TAG.size
    symbols_at = dynamic_at + dynamic_size
    table_at = symbols_at + len(symbols)
    strings_at = table_at + len(table)
    size = strings_at + len(strings)
    tags = {
        _DT_SONAME: 1,
        _DT_SYMTAB: symbols_at,
        _DT_SYMENT: _SYMBOL.size,
        _DT_HASH: table_at,
        _DT_STRTAB: strings_at,
        _DT_STRSZ: len(strings),
        0: 0,
    }
    with Path(sys.executable).open("rb") as python:
        identity, _, machine = struct.unpack("<16sHH", python.read(20))
    parts = [
        _HEADER.pack(
            identity, _ET_DYN, machine, 1, 0, _HEADER.size, 0, 0,
            _HEADER.size, _SEGMENT.size, 3, 0, 0, 0,
        ),
        _SEGMENT.pack(_PT_LOAD, _READ_WRITE, 0, 0, 0, size, size, 1 << 16),
        _SEGMENT.pack(_PT_DYNAMIC, _READ_WRITE, *[dynamic_at] * 3, *[dynamic_size] * 2, 8),
        _SEGMENT.pack(_PT_GNU_STACK, _READ_WRITE, 0, 0, 0, 0, 0, 16),
        *(_TAG.pack(*tag) for tag in tags.items()),
    ]  # fmt: skip
    return b"".join([*parts, symbols, table, strings])


def load(name, addresses):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / name
        path.write_bytes(_image(name, addresses))
        ctypes.CDLL(str(path))
