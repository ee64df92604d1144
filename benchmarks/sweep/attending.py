"""`cm.attention` in all its forms."""

from __future__ import annotations

import functools
import random
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

import coopmat as cm
from benchmarks.contenders import OURS
from benchmarks.sweep.drawing import (
    INTERFACES,
    OPERATORS,
    Call,
    extent,
    given,
    noise,
    normal,
    tensor,
)
from coopmat import testing

_MOST_PRODUCTS, _MOST_CELLS = 10**9, 2 * 10**7
_SHAPES = {  # the ranges of the batch, the queries and the keys
    "tiny": ((1, 2), (1, 16), (1, 16)),
    "many": ((8, 256), (1, 64), (2, 64)),
    "usual": ((1, 4), (16, 2048), (16, 2048)),
    "decode": ((1, 8), (1, 1), (16, 40_000)),
    "few": ((1, 4), (2, 16), (64, 8192)),
}


@dataclass(frozen=True)
class Attending:
    kind: str
    dtype: cm.DType
    batch: int
    heads: int
    kv_heads: int
    queries: int
    keys: int
    size: int
    extra: str = ""  # "causal", "mask" or "bias"
    interleaved: bool = False  # memory is [batch, length, heads, size], as a projection leaves it
    interface: str = "numpy"

    group = "attention"

    def __str__(self) -> str:
        sizes = f"{self.batch}x{self.heads}/{self.kv_heads}x{self.queries}x{self.keys}x{self.size}"
        words = "attention", self.kind, self.dtype, sizes, self.extra
        return " ".join(str(x) for x in (*words, "blhd" * self.interleaved, self.interface) if x)

    @property
    def scores(self) -> int:
        return self.batch * self.heads * self.queries * self.keys

    @property
    def operations(self) -> int:
        each = 2 if self.extra == "causal" else 4
        return each * self.scores * self.size

    def _operand(self, heads: int, length: int, seed: int) -> Any:
        if self.interleaved:
            return normal((self.batch, length, heads, self.size), self.dtype, seed).swapaxes(1, 2)
        return normal((self.batch, heads, length, self.size), self.dtype, seed)

    def prepare(self, device: cm.Device) -> tuple[dict[str, Call], Callable[[Any], None]]:
        import torch

        import coopmat.torch as cmt

        q = self._operand(self.heads, self.queries, 1)
        k, v = (self._operand(self.kv_heads, self.keys, seed) for seed in (2, 3))
        scores, causal = (self.queries, self.keys), self.extra == "causal"
        more: dict[str, Any] = {}
        if self.extra == "mask":
            more["mask"] = noise(scores, np.array([True, True, False]), 4)
        elif self.extra == "bias":
            more["bias"] = normal(scores, self.dtype, 4)
        function: Any = functools.partial(cm.attention, device=device)
        ours = functools.partial(
            cmt.attention if self.interface == OPERATORS else function,
            *(given(x, self.interface) for x in (q, k, v)),
            causal=causal,
            **{name: given(x, self.interface) for name, x in more.items()},
        )
        theirs = functools.partial(
            torch.nn.functional.scaled_dot_product_attention,
            *map(tensor, (q, k, v, *more.values())),
            is_causal=causal,
            enable_gqa=self.heads != self.kv_heads,
        )

        def check(result: Any) -> None:
            """The first head and the last: all of them in f64 would take most of the run."""
            for one in (slice(1), slice(-1, None)):
                head = (x[one, one] for x in (q, k, v))
                expected = testing.attention_reference(*head, causal=causal, **more)
                testing.assert_within(result[one, one], expected.out, expected.out_bound)

        return {OURS: ours, "torch": theirs}, check


def draw_attending(draw: random.Random) -> Attending:
    kind, extra = draw.choice(list(_SHAPES)), draw.choice(["", "", "causal", "mask", "bias"])
    extra = "" if extra == "causal" and kind in ("decode", "few") else extra
    while True:
        batch, queries, keys = (extent(draw, *x) for x in _SHAPES[kind])
        queries = keys if extra == "causal" else queries
        kv_heads, size = extent(draw, 1, 16), draw.choice([64, 64, 128, extent(draw, 8, 256)])
        heads, dtype = kv_heads * draw.choice([1, 1, 3, 4]), draw.choice([cm.f32, cm.bf16, cm.f16])
        how = extra, draw.random() < 0.3, draw.choice([*INTERFACES, OPERATORS])
        case = Attending(kind, dtype, batch, heads, kv_heads, queries, keys, size, *how)
        cells = 2 * batch * size * (heads * queries + kv_heads * keys)
        if case.scores * size <= _MOST_PRODUCTS and cells <= _MOST_CELLS:
            return case
