"""`cm.Quantized`: a block-scaled array."""

from __future__ import annotations

import copy
import functools
import operator
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from coopmat.dtypes import f32
from coopmat.errors import ArgumentError
from coopmat.layout import cdiv
from coopmat.ops import quant_formats, quant_kernels, quant_parts, results
from coopmat.runtime import devices
from coopmat.runtime.array import Array, extents, packed
from coopmat.runtime.device import Device
from coopmat.runtime.shortcuts import keys


@dataclass(frozen=True, eq=False, repr=False)
class Quantized:
    """Narrow values, of which each block shares a scale. `cm.quantize` and `from_parts` make one.

    `data` and `scales` are u8 arrays with the blocks along their last axis, also after `.T`.
    """

    format: str
    data: Any
    scales: Any
    global_scale: float | None  # multiplies every value; None in the MX formats
    # The same memory with its types, and with its axes in the order of `shape`.
    cells: Array
    factors: Array
    axes: tuple[int, ...]  # for each of its axes, that of `data`

    __array_ufunc__ = None

    @staticmethod
    def from_parts(
        format: str,
        data: Any,
        scales: Any,
        *,
        shape: Sequence[int] | None = None,
        global_scale: Any = None,
        global_divisor: Any = None,
        scale_layout: str = "plain",
    ) -> Quantized:
        """A checkpoint's arrays, shared and not copied.

        `data` is [..., bytes] or [..., blocks, bytes of a block], with the first of two 4-bit
        values in the low half of a byte. `shape` counts values, if the last axis has padding.
        `scale_layout="swizzled"` takes cuBLAS's 128x4 tiles, and makes a plain copy of them.
        """
        form = quant_formats.named(format)
        if scale_layout not in ("plain", "swizzled"):
            raise ArgumentError(f"scale_layout is 'plain' or 'swizzled', not {scale_layout!r}")
        overall = quant_parts.multiplier(format, form, global_scale, global_divisor)
        codes = quant_parts.as_bytes("data", data, form.element)
        factors = quant_parts.as_bytes("scales", scales, form.scale)
        if codes.on_host != factors.on_host or not (
            codes.on_host or codes.device is factors.device
        ):
            raise ArgumentError(
                f"data and scales must be in one place, not {codes!r} and {factors!r}"
            )
        rank = factors.ndim if scale_layout == "plain" else codes.ndim
        if codes.ndim == (rank if shape is None else len(extents(shape))) + 1 > 1:
            codes = quant_parts.joined_blocks(codes, form)
        cells = packed(codes, form.element) if form.per_byte == 2 else codes
        held = cells.shape
        wanted = held if shape is None else extents(shape)
        if len(wanted) != len(held) or wanted[:-1] != held[:-1] or wanted[-1] > held[-1]:
            raise ArgumentError(f"data holds {held} values of {format}, which cannot be {wanted}")
        needed = form.part_shapes(wanted)[1]
        if scale_layout == "swizzled":
            scales = quant_parts.unswizzled(scales, factors, form.part_shapes(held)[1])
            factors = quant_parts.as_bytes("scales", scales, None)
        if factors.shape not in (needed, (*held[:-1], cdiv(held[-1], form.block))):
            raise ArgumentError(
                f"{wanted} values of {format} have scales of shape {needed}, not {factors.shape}",
                hint="For cuBLAS's tiles, pass scale_layout='swizzled'.",
            )
        cells = replace(cells, shape=wanted, dtype=form.element)
        factors = replace(factors, shape=needed, dtype=form.scale)
        return Quantized(format, data, scales, overall, cells, factors, tuple(range(len(wanted))))

    def __repr__(self) -> str:
        return f"<Quantized {self.shape} of {self.format}, in blocks along axis {self.axis}>"

    def __array__(self, *_: Any, **__: Any) -> Any:
        raise ArgumentError(
            f"{self!r} is no plain array",
            hint="It can be a or b of cm.matmul. For its values, call dequantize().",
        )

    def __copy__(self) -> Quantized:
        return replace(self)

    def __reduce__(self) -> tuple[Any, ...]:
        """For `pickle` and `deepcopy`: a copy's views must be of its own parts."""
        shape = tuple(self.shape[self.axes.index(axis)] for axis in range(self.ndim))
        # torch moves a tensor that is sent to another process, and our views would stay behind.
        parts = copy.deepcopy((self.data, self.scales))
        return _restored, (self.format, *parts, shape, self.global_scale, self.axes)

    @property
    def axis(self) -> int:
        """That along which the blocks run."""
        return self.axes.index(self.ndim - 1)

    @property
    def shape(self) -> tuple[int, ...]:
        """In values, not bytes."""
        return self.cells.shape

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return self.cells.ndim

    @property
    def block(self) -> int:
        """How many values share a scale."""
        return quant_formats.FORMATS[self.format].block

    @functools.cached_property
    def T(self) -> Quantized:
        """A view with the axes reversed."""
        return self._permuted(range(self.ndim)[::-1])

    @property
    def mT(self) -> Quantized:
        """A view with each matrix of a batch transposed."""
        if self.ndim < 2:
            raise ArgumentError(f"{self!r} has no matrix to transpose")
        return self._permuted([*range(self.ndim - 2), -1, -2])

    def _permuted(self, order: Sequence[int]) -> Quantized:
        cells, factors = (_permuted(x, order) for x in (self.cells, self.factors))
        axes = tuple(self.axes[axis] for axis in order)
        return replace(self, cells=cells, factors=factors, axes=axes)

    @functools.cached_property
    def _key(self) -> tuple[Any, ...]:
        kinds = self.cells.kind(), self.factors.kind(), type(self.data)
        return self.format, self.global_scale, self.axes, *kinds

    def dequantize(self, *, device: str | Device | None = None, stream: Any = None) -> Any:
        """The values as f32, in the same kind of array as `data`."""
        chosen = devices.choose(device, (self.cells, self.factors))
        out, finish = results.new_output(self.data, self.cells, self.shape, f32)
        order = sorted(range(self.ndim), key=self.axes.__getitem__)
        views = [
            quant_parts.with_rows(_permuted(x, order)) for x in (self.factors, self.cells, out)
        ]
        overall = None if self.global_scale is None else np.float32(self.global_scale)
        scales, *others = views
        quant_kernels.launch(
            quant_kernels.dequantize,
            scales,
            *others,
            overall,
            self.block,
            device=chosen,
            stream=stream,
        )
        return finish()


keys.RUN_TIME[Quantized] = operator.attrgetter("_key")


def _permuted(array: Array, order: Sequence[int]) -> Array:
    shape, strides = (tuple(items[i] for i in order) for items in (array.shape, array.strides))
    return array.viewed(shape, strides)


def _restored(
    format: str, data: Any, scales: Any, shape: Any, overall: Any, axes: Any
) -> Quantized:
    whole = Quantized.from_parts(format, data, scales, shape=shape, global_scale=overall)
    return whole._permuted(axes)
