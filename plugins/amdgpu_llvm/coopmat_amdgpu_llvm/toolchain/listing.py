"""What an object file says of itself: its instructions, registers and spills."""

from __future__ import annotations

import bisect
import collections
import re
import struct

import coopmat as cm

_SECTION = struct.Struct("<I20xQQ24x")  # name, offset and size


def _section(code: bytes, name: bytes) -> bytes:
    start, count, names_at = struct.unpack_from("<40xQ12xHH", code)
    headers = list(_SECTION.iter_unpack(code[start : start + count * _SECTION.size]))
    names = code[headers[names_at][1] :]
    return next(
        code[at : at + size] for n, at, size in headers if names.startswith(name + b"\0", n)
    )


def instructions(code: bytes) -> list[str]:
    """As LLVM listed them while it encoded them."""
    return [text for text, _ in _listed(code)]


def _listed(code: bytes) -> list[tuple[str, list[str]]]:
    """Each instruction, and its words in hexadecimal."""
    lines = (line.partition(";") for line in _section(code, b".AMDGPU.disasm").decode().split("\n"))
    return [(text.strip(), words.split()) for text, _, words in lines if words]


def is_matrix(instruction: str) -> bool:
    return instruction.startswith(("v_wmma", "v_mfma"))


def main_loop(code: bytes) -> list[str]:
    """The shortest of the loops that have the most matrix instructions."""
    # The listing was made before jumps had their distances, and lacks the padding before loops.
    words = list(struct.iter_unpack("<hH", _section(code, b".text")))
    texts: list[str] = []
    starts: list[int] = []
    loops, at = [], 0
    for text, encoding in _listed(code):
        while words[at][1] != int(encoding[0], 16) >> 16:
            at += 1
        texts.append(text)
        starts.append(at)
        if text.startswith(("s_branch", "s_cbranch")) and words[at][0] < 0:
            loops.append(texts[bisect.bisect_left(starts, at + 1 + words[at][0]) :])
        at += len(encoding)

    def rank(loop: list[str]) -> tuple[int, int, int]:
        return sum(map(is_matrix, loop)), sum("_fma" in text for text in loop) > 16, -len(loop)

    return max(loops, key=rank, default=[])


def _counts(texts: list[str]) -> dict[str, int]:
    names = (re.sub(r"_e(32|64)$", "", text.split()[0]) for text in texts)
    return dict(collections.Counter(names).most_common())


def _metadata(code: bytes, key: bytes) -> int:
    """A number from the kernel's note, which is in MessagePack."""
    after = _section(code, b".note").rpartition(bytes([0xA0 + len(key)]) + key)[2]
    return after[0] if after[0] < 0x80 else int.from_bytes(after[1 : 1 + (1 << after[0] - 0xCC)])


def report(code: bytes) -> cm.Report:
    return cm.Report(
        registers=_metadata(code, b".vgpr_count"),
        spills=_metadata(code, b".private_segment_fixed_size"),
        instructions=_counts(instructions(code)),
        main_loop=_counts(main_loop(code)),
    )
