"""coopmat's calls as PyTorch operators, for autograd, `torch.compile` and `torch.export`."""

from coopmat.torch.attention import attention
from coopmat.torch.linear import QuantizedLinear
from coopmat.torch.matmul import matmul
from coopmat.torch.operators import operator
from coopmat.torch.quantized import quantized_matmul

__all__ = ["QuantizedLinear", "attention", "matmul", "operator", "quantized_matmul"]
