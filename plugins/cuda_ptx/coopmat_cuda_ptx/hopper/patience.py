"""A kernel's PTX with waits that give up, so that a check of it cannot hang.

A thread that has waited too long writes a NaN just before the array `out`, and leaves. A trap would
end the context. So would reaching into a block that has gone, so none leaves alone.

A named barrier has no timeout. So each gets an mbarrier as its shadow, on which a thread promises
to arrive. It enters the named one only when all have promised, and keeps its promise if it leaves.
"""

from __future__ import annotations

import re

from coopmat_cuda_ptx.hopper.ring import WAIT

PATIENCE = 1 << 22  # tries by one thread, in all: about a tenth of a second

_NAMED = re.compile(r"bar\.(sync|arrive) (%?\w+), (\d+);")
_SET_BYTES = 16 * 8  # a shadow for each barrier of a block, and a set for each count of threads
_LEAVE = ["barrier.cluster.arrive;", "barrier.cluster.wait;", "ret;"]
_START = [
    ".reg .b32 %tries, %shadow;",
    ".reg .b64 %promise, %mark;",
    ".reg .pred %open;",
    "mov.u32 %tries, 0;",
]


def has_named_barriers(source: str) -> bool:
    return bool(_NAMED.search(source))


def impatient(source: str, shared_bytes: int) -> tuple[str, int]:
    """The PTX, and the shared memory that it then needs."""
    (out,) = re.findall(r"\.param \.u64 (param\d+_out)\b", source)
    counts = sorted({count for *_, count in _NAMED.findall(source)})
    shadows = -(-shared_bytes // 8) * 8

    def poll(found: re.Match[str], test: str, done: str, *parting: str) -> list[str]:
        label, consumes = (
            f"$patient_{found.start()}",
            "setmaxnreg.dec" in found.string[found.end() :],
        )
        return [
            f"setp.lt.u32 {done}, %tries, {PATIENCE};",
            f"@{done} bra {label};",
            *["wgmma.wait_group.sync.aligned 0;"] * consumes,
            *parting,
            f"ld.param.u64 %mark, [{out}];",
            "cvta.to.global.u64 %mark, %mark;",
            "atom.global.exch.b32 %tries, [%mark+-4], 0x7FFF7FFF;",
            *_LEAVE,
            f"{label}:",
            test,
            f"@!{done} add.u32 %tries, %tries, 1;",
        ]

    def counted(found: re.Match[str]) -> str:
        return _text(poll(found, found[0].replace("try_wait", "test_wait"), found[1]))

    def shadowed(found: re.Match[str]) -> str:
        form, number, count = found.groups()
        at = f"[%shadow+{shadows + counts.index(count) * _SET_BYTES}]"
        lines = [
            "mov.u32 %shadow, shared_memory;",
            f"mad.lo.s32 %shadow, {number}, 8, %shadow;",
            f"mbarrier.arrive.shared::cta.b64 %promise, {at};",
        ]
        if form == "sync":
            again = f"$promised_{found.start()}"
            test = f"mbarrier.test_wait.shared::cta.b64 %open, {at}, %promise;"
            lines += [f"{again}:", *poll(found, test, "%open", f"bar.arrive {number}, {count};")]
            lines.append(f"@!%open bra {again};")
        return _text([*lines, found[0]])

    made = [
        f"mbarrier.init.shared::cta.b64 [shared_memory+{shadows + i * _SET_BYTES + at}], {count};"
        for i, count in enumerate(counts)
        for at in range(0, _SET_BYTES, 8)
    ]
    text = source.replace("\tret;", "\t" + _text(_LEAVE))
    text = text.replace("\n{\n", "\n{\n\t" + _text(_START) + "\n", 1)
    text = text.replace("fence.mbarrier_init", _text([*made, "fence.mbarrier_init"]))
    text = re.sub(rf"{re.escape(WAIT)} (%\w+),.*;", counted, _NAMED.sub(shadowed, text))
    return text, shadows + len(counts) * _SET_BYTES


def _text(lines: list[str]) -> str:
    return "\n\t".join(lines)
