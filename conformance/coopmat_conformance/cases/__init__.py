"""Every case, generated from a target's own table. A new family is a module with `cases`."""

from __future__ import annotations

import coopmat as cm
from coopmat_conformance.case import Case
from coopmat_conformance.cases import (
    arithmetic,
    atomics,
    attention,
    blocks,
    control,
    conversions,
    fragments,
    functions,
    manual,
    matmul,
    memory,
    quantized,
    repeated,
    rows,
    threads,
    tiles,
)

# The simplest first: a plugin that fails these will fail the rest for the same reason.
FAMILIES = (
    *(memory, arithmetic, conversions, control, threads, atomics, functions),
    *(rows, manual, fragments, matmul, tiles, blocks, attention, quantized, repeated),
)


def of(target: cm.Target) -> list[Case]:
    return [case for family in FAMILIES for case in family.cases(target)]
