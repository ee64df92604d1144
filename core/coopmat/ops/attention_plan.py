"""How a call of `cm.attention` is cut into tiles, and its keys into shares."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from coopmat import plugin
from coopmat.capability import AttentionProblem, Schedule, Target
from coopmat.capability.schedule import MOST_SPLITS
from coopmat.dtypes import f32
from coopmat.layout import Role, Shape, cdiv
from coopmat.ops import attention_kernels as kernels
from coopmat.ops.call import Setting
from coopmat.ops.matmul_plan import is_aligned
from coopmat.ops.matmul_shapes import broadcast
from coopmat.runtime.arguments import most_blocks
from coopmat.runtime.array import Array
from coopmat.runtime.step import Step

_USUAL_WORKERS = 64  # for a device that does not say
_LEAST_SHARE = 256  # keys: fewer are not worth a block and a second launch


class Plan:
    def __init__(
        self, arrays: Mapping[str, Array], causal: str | None, scale: float, setting: Setting
    ) -> None:
        self.setting, self.scale = setting, scale
        self.arrays = _as_the_kernel_sees(arrays, causal)
        q, k, v = (self.arrays[name] for name in "qkv")
        problem = self.problem = AttentionProblem(
            q.shape[0] * q.shape[1],
            q.shape[2],
            k.shape[2],
            padded_size(k.shape[3]),
            padded_size(v.shape[3]),
            q.dtype,
            aligned=is_aligned(k) and is_aligned(v),
            masked="mask" in arrays or "bias" in arrays,
            causal=causal is not None,
            workers=setting.workers,
        )
        chosen = setting.schedule or schedule(setting.target, problem)
        tile = Shape(chosen.tile.m, chosen.tile.n, problem.size)
        self.shares = min(
            chosen.splits or shares(problem, tile), max(cdiv(problem.keys, tile.n), 1)
        )
        self.schedule = replace(chosen, tile=tile, splits=self.shares)
        # The largest score stays the largest only under a factor that is well above zero.
        scaled_first = "bias" in arrays or not 2.0**-64 < scale < 2.0**64
        # Fusing saves an instruction for each score, but the largest weight is then not quite 1,
        # and is rounded like the rest. So it is kept for where arithmetic sets the pace.
        worth_fusing = q.dtype is not f32 and problem.queries > 64 and problem.keys >= 128
        self.form = kernels.Form(
            tile,
            problem.value_size,
            causal,
            ragged=problem.causal or "kv_lengths" in arrays or problem.keys % tile.n != 0,
            whole=(k.shape[3], v.shape[3]) == (problem.size, problem.value_size),
            dense=all(x.strides[2:] == (x.shape[3], 1) for x in (k, v)),
            scaled_first=scaled_first,
            fused=worth_fusing and not scaled_first and scale * kernels.LOG2_E <= 1,
        )

    def steps(self) -> list[Step]:
        target, chosen, problem = self.setting.target, self.schedule, self.problem
        names = "q", "k", "v", "out", "lse", "mask", "bias", "kv_lengths"
        q, k, v, out, lse, *others = list[Any](map(self.arrays.get, names))
        if self.shares == 1:
            parts = [None if x is None else x.stacked() for x in (out, lse)]
        else:
            shapes = (self.shares, *out.shape), (self.shares, *out.shape[:3])
            parts = [self.setting.scratch(shape, f32) for shape in shapes]
        most = most_blocks(target)
        blocks = min(self.shares * problem.batch * cdiv(problem.queries, chosen.tile.m), most)
        arguments = q, k, v, *parts, *others, np.float32(self.scale), self.form
        steps = [kernels.attend.step(arguments, {}, target, blocks, chosen.warps, chosen.stages)]
        if self.shares > 1:
            rows = min(math.prod(out.shape[:3]), most)
            steps.append(kernels.merge.step((*parts, out, lse), {}, target, rows))
        return steps


def _as_the_kernel_sees(given: Mapping[str, Array], causal: str | None) -> dict[str, Array]:
    arrays = dict(given)
    (batch, heads, queries, _), (_, kv_heads, keys, _) = given["q"].shape, given["k"].shape
    for name in given.keys() & {"mask", "bias"}:
        view = given[name].shape, given[name].strides
        arrays[name] = given[name].viewed(*broadcast(view, (batch, heads, queries, keys)))
    if queries == 1 and not causal and heads > kv_heads:
        # With one query, the heads that share a key become rows, so that it is read once.
        for name in given.keys() & {"q", "mask", "bias", "out", "lse"}:
            array, group = arrays[name], heads // kv_heads
            of_batch, of_head, _, *rest = array.strides
            shape = batch, kv_heads, group, *array.shape[3:]
            arrays[name] = array.viewed(shape, (of_batch, of_head * group, of_head, *rest))
    return arrays


def padded_size(size: int) -> int:
    """The size that a head is computed at. Each is a kernel to compile, so there are few."""
    return 16 if size <= 16 else int(cdiv(size, 32) * 32)


@functools.lru_cache(maxsize=1024)
def schedule(target: Target, problem: AttentionProblem) -> Schedule:
    found: Schedule | None = plugin.backend(target).hooks.coopmat_attention_schedule(
        target=target, problem=problem
    )
    return found or _fitting(target, problem)


def shares(problem: AttentionProblem, tile: Shape) -> int:
    """Among how many blocks the keys are split, if the queries alone would leave most idle."""
    if problem.queries > min(tile.m, 16) or not problem.batch:
        return 1
    workers = problem.workers or _USUAL_WORKERS
    deep_enough = problem.keys // max(_LEAST_SHARE, tile.n)
    return max(min(workers // problem.batch, deep_enough, MOST_SPLITS), 1)


def _fitting(target: Target, problem: AttentionProblem) -> Schedule:
    """A modest schedule that fits any target."""
    dtype, size = problem.dtype, problem.size
    spec = target.choose_mma(dtype, dtype, f32, Shape(16, 16, 16))
    most_warps = min(target.max_threads, 256) // target.lanes
    choices = []
    if spec:  # each warp has its own rows
        least = max(spec.n, spec.k)
        for warps in (4, 2, 1):
            if warps == 1 or (warps <= most_warps and spec.m * warps < 2 * problem.queries):
                counts = [n for n in (64, 32, 16) if least < n <= 2 * target.lanes]
                choices += [(spec.m * warps, keys, warps) for keys in (*counts, least)]
    else:
        for rows, keys in ((32, 32), (16, 32), (16, 16), (8, 16), (8, 8), (4, 8), (4, 4), (2, 4)):
            if rows <= max(2 * problem.queries, 4):
                threads = rows * (1 << (problem.value_size - 1).bit_length()) // 16
                choices.append((rows, keys, min(max(threads // target.lanes, 1), most_warps)))

    def shared_bytes(rows: int, keys: int, warps: int) -> int:
        """At most: the two tiles, Q and the weights on their way to a product, and scratch."""
        pad = 16 // dtype.itemsize
        if not spec:
            cells = keys * (size + problem.value_size) + rows * (size + keys + 2 * pad)
            return cells * dtype.itemsize + 4 * rows * (2 * warps + 4) + 512
        cells = (keys + pad) * (size + problem.value_size + 2 * pad)
        if spec.layout(Role.A).opaque or size % spec.k:
            cells += rows * (size + keys + 2 * pad)
        atoms = 4 * max(spec.m, spec.n, spec.k) ** 2
        return cells * dtype.itemsize + 2 * warps * atoms + 512

    fitting = (choice for choice in choices if shared_bytes(*choice) <= target.shared_bytes)
    rows, keys, warps = next(fitting, choices[-1])
    return Schedule(Shape(rows, keys, size), warps, stages=1)
