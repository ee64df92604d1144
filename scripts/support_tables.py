"""Writes the page of what each target supports, from the plugins' own tables."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from page_parts import table

import coopmat as cm
import coopmat_amdgpu_llvm
import coopmat_cuda_ptx
import coopmat_wgsl_spirv
from coopmat.dtypes import BY_NAME
from coopmat.plugin import generic
from coopmat_cpu_llvm import processors

INTRODUCTION = """\
# What each target supports

`make docs` writes this page from the plugins' tables. `coopmat targets NAME` lists one target's
instructions by their opcodes.

Any types and shapes run on every target, within its limits. These tables say when an instruction
does the work: types without one are widened, or multiplied with plain multiply-adds, and any shape
is covered with the shapes here. Any type under A goes with any under B in the same row.

| column | meaning |
|---|---|
| shapes | m x n x k |
| scaled by | the scales that each row of A and column of B has, and their type |
| native | "no" if the vendor's compiler, or coopmat, writes it out in other instructions |
| layout "known" | it works at the [manual level](manual-level.md) too |
| layout "hidden" | the vendor hides it, so only [fragments](fragments.md) reach it |
| layout "group" | several warps run it together, and only [`cm.block_mma`](blocks.md) reaches it |

| evidence | what has run |
|---|---|
| compiled | nothing: the vendor's assembler or validator accepts the code |
| simulated | our IR, lane by lane, on `sim:` |
| emulated | the emitted PTX or LLVM IR, on `emu:` |
| software driver | the shader, through the real API on a driver for the CPU |
| hardware | the machine code, on that hardware |"""


class Family(NamedTuple):
    title: str
    page: str
    targets: Sequence[str]
    evidence: str  # the highest level that the tests reach
    exceptions: dict[str, str]


# `host` differs from one machine to the next, so the page has the baselines and what each adds.
BASELINES = ["host-sse2", "host-avx2", "host-avx512", "host-neon"]
EXTENSIONS = [
    ("avx2", "avxvnni"),
    ("avx512", "avx512vnni"),
    ("avx512", "avx512bf16"),
    ("neon", "dotprod"),
]
_ON_LAVAPIPE = ["spirv", "spirv-lavapipe", "wgsl", "wgsl-dawn-lavapipe"]

FAMILIES = [
    Family("NVIDIA", "nvidia.md", coopmat_cuda_ptx.coopmat_targets(), "compiled, emulated", {}),
    Family("AMD", "amd.md", coopmat_amdgpu_llvm.coopmat_targets(), "compiled, emulated", {}),
    Family(
        "Vulkan and WebGPU",
        "vulkan-and-webgpu.md",
        coopmat_wgsl_spirv.coopmat_targets(),
        "simulated",
        dict.fromkeys(_ON_LAVAPIPE, "software driver")
        | dict.fromkeys(["spirv-nvidia", "spirv-amd", "spirv-intel"], "compiled, simulated"),
    ),
    Family("CPU", "cpu.md", BASELINES, "hardware", {"host-neon": "compiled"}),
    Family("Core's simulator", "debugging.md", generic.coopmat_targets(), "simulated", {}),
]

_HEADS = ["A", "B", "accumulator", "shapes", "native", "layout"]


def _types(dtypes: Iterable[cm.DType]) -> str:
    return ", ".join(name for name, dtype in BY_NAME.items() if dtype in dtypes)


def _shapes(shapes: Iterable[cm.Shape]) -> str:
    return ", ".join(map(str, sorted(shapes, key=dataclasses.astuple)))


def _some_of(names: Sequence[str], family: Sequence[str]) -> str:
    if len(names) == len(family):
        return "all"
    to_the_last = len(names) > 3 and list(names) == list(family[-len(names) :])
    if to_the_last and names[0].startswith("sm_"):
        return f"`{names[0]}` and later"
    return ", ".join(f"`{name}`" for name in names)


def instruction_rows(tables: dict[str, list[tuple[cm.MmaSpec, bool]]]) -> list[list[str]]:
    """One row for the instructions that differ only in shape or operands, and who has them.

    `tables` has each target's instructions, and for each whether a group of warps runs it.
    """
    having: dict[tuple[cm.DType, cm.DType, cm.Shape, tuple[str, ...]], dict[str, None]] = {}
    for name, specs in tables.items():
        for spec, by_group in specs:
            scaled = f", scaled by {spec.scales.count} {spec.scales.dtype}" if spec.scales else ""
            layout = "hidden" if spec.layout(cm.Role.ACC).opaque else "known"
            manner: tuple[str, ...] = (
                f"{spec.acc}{scaled}{', saturating' * spec.saturating}",
                "yes" if spec.native else "no",
                "group" if by_group else layout,
            )
            having.setdefault((spec.a, spec.b, spec.shape, manner), {})[name] = None

    shapes = collections.defaultdict(set)
    for (a, b, shape, manner), names in having.items():
        shapes[a, b, (*manner, _some_of(list(names), list(tables)))].add(shape)
    seconds = collections.defaultdict(set)
    for (a, b, rest), listed in shapes.items():
        seconds[a, (rest[0], _shapes(listed), *rest[1:])].add(b)
    firsts = collections.defaultdict(set)
    for (a, columns), partners in seconds.items():
        firsts[_types(partners), *columns].add(a)

    def floats_first(row: list[str]) -> tuple[bool, int, str]:
        first = BY_NAME[row[0].partition(",")[0]]
        return not first.is_float, -first.bits, first.name

    return sorted(([_types(a), *rest] for rest, a in firsts.items()), key=floats_first)


def _limits(family: Family, targets: Sequence[cm.Target]) -> str:
    rows = [
        [
            f"`{target.name}`",
            target.lanes,
            f"{target.shared_bytes:,}",
            f"{target.max_threads:,}",
            " x ".join(f"{blocks:,}" for blocks in target.max_grid),
            _types(target.missing_types),
            family.exceptions.get(target.name, family.evidence),
        ]
        for target in targets
    ]
    return table(["target", "lanes", "shared bytes", "threads", "grid", "lacks", "evidence"], rows)


def _extensions() -> str:
    rows = []
    for level, feature in EXTENSIONS:
        plain = processors.named(level)
        assert plain
        extended = dataclasses.replace(plain, features=plain.features | {feature})
        for spec in processors.rows(extended):
            if spec not in processors.rows(plain):
                kinds = spec.a, spec.b, spec.acc, spec.shape, "yes" if spec.native else "no"
                rows.append([f"`{feature}`", *kinds, f"`{spec.instruction}`"])
    return table(["with", *_HEADS[:-1], "instruction"], rows)


def page() -> Iterator[str]:
    """Its paragraphs."""
    yield INTRODUCTION
    for family in FAMILIES:
        targets = [cm.target(name) for name in family.targets]
        yield f"## {family.title}"
        yield f"See also [its page]({family.page}). Shared memory and threads are those of a block."
        yield _limits(family, targets)
        tables = {
            target.name: [(x, False) for x in target.mma] + [(x, True) for x in target.group_mma]
            for target in targets
        }
        yield table([*_HEADS, "targets"], instruction_rows(tables))
        if family.targets is BASELINES:
            yield "`host` is the baseline that its processor has, and these where it has them:"
            yield _extensions()
