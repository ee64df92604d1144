"""A linear layer whose weight is block-scaled."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from coopmat.errors import ArgumentError
from coopmat.ops import quant_formats
from coopmat.ops.quantize import quantize
from coopmat.ops.quantized import Quantized
from coopmat.torch.quantized import quantized_matmul, weight_of


class QuantizedLinear(torch.nn.Module):  # type: ignore[misc]
    """`torch.nn.Linear` with a fixed weight in one of `cm.quantize`'s formats.

    A new one is all zeros, ready for `load_state_dict`. `from_linear` quantises a trained layer.
    The weight is kept as bytes, so `.to(dtype)` changes only the bias.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        *,
        format: str = "mxfp4",
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__()
        form = quant_formats.named(format)
        self.in_features, self.out_features, self.format = in_features, out_features, format
        shapes = form.part_shapes((out_features, in_features))
        for name, shape in zip(("weight_data", "weight_scales"), shapes):
            self.register_buffer(name, torch.zeros(shape, dtype=torch.uint8, device=device))
        # A number and no buffer: `.to(dtype)` would round that, and reading it would wait.
        self.global_scale = 1.0 if form.has_global_scale else None
        zeros = torch.zeros(out_features, dtype=dtype, device=device)
        self.register_parameter("bias", torch.nn.Parameter(zeros) if bias else None)

    @classmethod
    def from_linear(
        cls, linear: Any, format: str = "mxfp4", *, scale_rounding: str = "floor"
    ) -> QuantizedLinear:
        """`linear` with its weight quantised. The two share their bias."""
        w = quantize(linear.weight.detach(), format, scale_rounding=scale_rounding)
        made = cls(linear.in_features, linear.out_features, False, format=format, device="meta")
        made.weight_data, made.weight_scales = w.data, w.scales
        made.global_scale, made.bias = w.global_scale, linear.bias
        return made

    def quantized_weight(self) -> Quantized:
        """The weight as [outputs, inputs], in the layer's own memory."""
        parts = self.weight_data, self.weight_scales
        return weight_of(*parts, self.format, self.in_features, self.global_scale)

    def forward(self, x: Tensor) -> Tensor:
        """`x @ weight.T + bias`, for `x` of `[..., in_features]`."""
        if x.shape[-1:] != (self.in_features,):
            raise ArgumentError(f"x has shape {tuple(x.shape)}, not [..., {self.in_features}]")
        parts = self.weight_data, self.weight_scales, self.format
        return quantized_matmul(x, *parts, bias=self.bias, global_scale=self.global_scale)

    def extra_repr(self) -> str:
        """The sizes and the format, for printing a model."""
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, "
            f"bias={self.bias is not None}, format={self.format}"
        )

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        # Several formats have parts of the same shapes, and safetensors holds only tensors.
        name = list(self.format.encode())
        destination[f"{prefix}format"] = torch.tensor(name, dtype=torch.uint8, device="cpu")
        if self.global_scale is not None:
            overall = torch.tensor(self.global_scale, dtype=torch.float32, device="cpu")
            destination[f"{prefix}global_scale"] = overall

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: Any,
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        names = ("format",) if self.global_scale is None else ("format", "global_scale")
        own = {name: state_dict.pop(prefix + name, None) for name in names}
        missing_keys += [prefix + name for name, value in own.items() if value is None]
        if own["format"] is not None:
            stored = bytes(own["format"].tolist()).decode(errors="replace")
            if stored != self.format:
                error_msgs.append(
                    f"{prefix}weight_data is {stored}, but the layer is {self.format}"
                )
                return
        if (overall := own.get("global_scale")) is not None:
            self.global_scale = float(overall)
        lists = missing_keys, unexpected_keys, error_msgs
        super()._load_from_state_dict(state_dict, prefix, local_metadata, strict, *lists)
