"""`cm.attention` beside torch's `scaled_dot_product_attention`."""

from __future__ import annotations

import dataclasses
import functools
from dataclasses import dataclass
from typing import Any

import numpy as np

import coopmat as cm
from benchmarks import running, timing
from benchmarks.contenders import OURS, Ready
from coopmat import testing


@dataclass(frozen=True)
class Case:
    dtype: cm.DType
    queries: int
    keys: int
    size: int
    causal: bool = False
    heads: int = 8
    kv_heads: int = 8

    def __str__(self) -> str:
        kind = "attention" + " causal" * self.causal + " decode" * (self.queries == 1)
        return f"{kind} {self.dtype} {self.keys}x{self.size}"

    @property
    def shapes(self) -> list[tuple[int, ...]]:
        cache = 1, self.kv_heads, self.keys, self.size
        return [(1, self.heads, self.queries, self.size), cache, cache]

    @property
    def operations(self) -> int:
        return (2 if self.causal else 4) * self.heads * self.queries * self.keys * self.size

    def shrunk(self, by: int) -> Case:
        return dataclasses.replace(
            self, queries=cm.cdiv(self.queries, by), keys=cm.cdiv(self.keys, by)
        )


CASES = [
    *(Case(dtype, 1024, 1024, size) for dtype in (cm.f32, cm.bf16, cm.f16) for size in (64, 128)),
    *(Case(dtype, 1024, 1024, 64, causal=True) for dtype in (cm.f32, cm.bf16)),
    Case(cm.bf16, 1, 8192, 128, heads=32),
]
ON_GPU = [
    Case(cm.bf16, 4096, 4096, size, causal, heads=64, kv_heads=64)
    for causal in (False, True)
    for size in (64, 128)
]
COMPILED = [
    Case(cm.f16, 4096, 4096, size, causal) for causal in (False, True) for size in (64, 128)
]


def _ours(case: Case, device: cm.Device, given: list[Any]) -> Ready:
    """torch takes no `out`. On a GPU it keeps its memory, but on the CPU both must allocate."""
    out = None if device.name.startswith("cpu") else device.array(np.full_like(given[0], np.nan))
    call = functools.partial(cm.attention, *map(device.array, given), causal=case.causal, out=out)
    return Ready(call, device.synchronize, lambda: call().numpy())


def _torch(case: Case, device: cm.Device, given: list[Any]) -> Ready:
    import torch

    place = "cpu" if device.name.startswith("cpu") else "cuda"
    dtype = getattr(torch, case.dtype.numpy_name)
    if place == "cuda":  # in 16 bits the peer is FlashAttention-2, and nothing else
        torch.backends.cuda.enable_cudnn_sdp(False)
        torch.backends.cuda.enable_mem_efficient_sdp(case.dtype.bits > 16)
        torch.backends.cuda.enable_math_sdp(case.dtype.bits > 16)
    call = functools.partial(
        torch.nn.functional.scaled_dot_product_attention,
        *(torch.from_numpy(x.astype(np.float32)).to(place, dtype) for x in given),
        is_causal=case.causal,
        enable_gqa=case.heads != case.kv_heads,
    )
    wait = torch.cuda.synchronize if place == "cuda" else lambda: None
    return Ready(call, wait, lambda: call().float().cpu().numpy())


def measure(case: Case, device: cm.Device, with_torch: bool, rounds: int) -> dict[str, Any]:
    random = np.random.default_rng(0)
    given = [random.standard_normal(shape).astype(case.dtype.numpy) for shape in case.shapes]
    # The reference for all of 64 long heads would take minutes.
    heads = [0, -1] if case.heads == case.kv_heads > 8 else slice(None)
    expected = testing.attention_reference(*(x[:, heads] for x in given), causal=case.causal)
    right: dict[str, Ready] = {}
    rms_errors: dict[str, float | None] = {}
    failures: dict[str, str] = {}
    for name, contender in ({OURS: _ours} | ({"torch": _torch} if with_torch else {})).items():
        with running.noting(failures, name):
            ready = contender(case, device, given)
            timing.sample(ready)
            result = ready.result()[:, heads].astype(np.float64)
            testing.assert_within(result, expected.out, expected.out_bound)
            right[name] = ready
            rms_errors[name] = float(np.sqrt(np.mean((result - expected.out) ** 2)))
    return running.summary(case, timing.interleaved(right, rounds), rms_errors, failures)
