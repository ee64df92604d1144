"""Turns the emitter's text into words, as `spirv-as` would, so that running needs no tool."""

from __future__ import annotations

import collections
import struct

import coopmat as cm
from coopmat.sdk import Binary
from coopmat_wgsl_spirv.spirv.grammar import ENUMERANTS, FLOAT_MODES, OPCODES

_MAGIC = 0x07230203
_VERSION = 0x00010600
_LITERALS = {"%u32": "I", "%i32": "i", "%u64": "Q", "%i64": "q", "%f32": "f", "%f64": "d"}


def assemble(source: str) -> Binary:
    """The emitter writes one instruction a line, and no string with a space or a quote in it."""
    ids: dict[str, int] = {}
    words: list[int] = []
    counts: collections.Counter[str] = collections.Counter()
    for line in source.split("\n"):
        tokens = line.split()
        if not tokens or tokens[0] == ";":
            continue
        if tokens[1:2] == ["="]:
            result, _, name, *operands = tokens
            has_type = not name.startswith(("OpType", "OpLabel", "OpExtInstImport"))
            operands.insert(has_type, result)
        else:
            name, *operands = tokens
        encoded: list[int] = []
        for token in operands:
            if token[0] == "%":
                encoded.append(ids.setdefault(token, len(ids) + 1))
            else:
                encoded += _literal(token, name, operands[0])
        words += [len(encoded) + 1 << 16 | OPCODES[name[2:]], *encoded]
        counts[name] += 1
    code = struct.pack(f"<{5 + len(words)}I", _MAGIC, _VERSION, 0, len(ids) + 1, 0, *words)
    return Binary(code, cm.Report(instructions=dict(counts)))


def _literal(token: str, instruction: str, first: str) -> tuple[int, ...]:
    if token[0] == '"':
        text = token[1:-1].encode()
        data = text + bytes(4 - len(text) % 4)
    elif instruction == "OpConstant":
        data = struct.pack(f"<{_LITERALS[first]}", (float if first[1] == "f" else int)(token))
    elif token.isdigit():
        return (int(token),)
    elif token in FLOAT_MODES:
        return (FLOAT_MODES[token][instruction == "OpExecutionMode"],)
    else:
        return (sum(ENUMERANTS[name] for name in token.split("|")),)
    return struct.unpack(f"<{len(data) // 4}I", data)
