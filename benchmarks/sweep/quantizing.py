"""`cm.quantize` and `dequantize` beside torchao."""

from __future__ import annotations

import functools
import random
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

import coopmat as cm
from benchmarks.contenders import OURS
from benchmarks.sweep.drawing import INTERFACES, Call, extent, given, normal, tensor
from coopmat import testing

FORMATS = ("mxfp4", "mxfp6_e2m3", "mxfp6_e3m2", "mxfp8", "mxfp8_e5m2", "nvfp4")


@dataclass(frozen=True)
class Quantizing:
    group: str  # "quantize" or "dequantize"
    format: str
    dtype: cm.DType
    rows: int
    cols: int
    interface: str

    def __str__(self) -> str:
        return f"{self.group} {self.format} {self.dtype} {self.rows}x{self.cols} {self.interface}"

    @property
    def operations(self) -> int:
        return self.rows * self.cols

    def prepare(self, device: cm.Device) -> tuple[dict[str, Call], Callable[[Any], None]]:
        import torch

        values = normal((self.rows, self.cols), self.dtype, 1)
        mine = given(values, self.interface)
        ours = functools.partial(cm.quantize, mine, self.format, device=device)
        theirs = _torchao(tensor(values), self.format)
        back = functools.partial(theirs().dequantize, torch.float32)

        def check(result: Any) -> None:
            found = result.dequantize() if self.group == "quantize" else result
            expected = back().numpy()
            # NVFP4's two scales may be multiplied in either order.
            testing.assert_within(found, expected, np.abs(expected) * 2.0**-22)

        if self.group == "quantize":
            return {OURS: ours, "torchao": theirs}, check
        return {OURS: functools.partial(ours().dequantize, device=device), "torchao": back}, check


def _torchao(values: Any, name: str) -> Call:
    import torch
    from torchao.prototype.mx_formats import mx_tensor, nvfp4_tensor

    def nvfp4() -> Any:
        overall = nvfp4_tensor.per_tensor_amax_to_scale(values.abs().max())
        return nvfp4_tensor.NVFP4Tensor.to_nvfp4(values, per_tensor_scale=overall)

    elements = torch.float4_e2m1fn_x2, "fp6_e2m3", "fp6_e3m2"
    element = dict(zip(FORMATS, (*elements, torch.float8_e4m3fn, torch.float8_e5m2))).get(name)
    return functools.partial(mx_tensor.MXTensor.to_mx, values, element, 32) if element else nvfp4


def draw_quantizing(draw: random.Random) -> Quantizing:
    cols = 32 * extent(draw, 1, 256)  # torchao takes only whole blocks
    return Quantizing(
        draw.choice(["quantize", "dequantize"]),
        draw.choice(FORMATS),
        draw.choice([cm.f32, cm.bf16]),
        extent(draw, 1, (1 << 21) // cols),
        cols,
        draw.choice(INTERFACES),
    )
