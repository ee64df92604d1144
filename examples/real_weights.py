"""Takes real tokens through the first MLP of a language model, with three calls of `cm.matmul`.

    python examples/real_weights.py [--weights FOLDER] [--device D] [--tokens N]

It needs `pip install safetensors huggingface_hub`. Without a folder it downloads 270 MB.
Each product is checked against float64, under a bound that is derived for the device.
"""

import argparse
import sys
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import safetensors

import coopmat as cm
from coopmat import testing

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FILE = "model.safetensors"
TENSORS = (
    "model.embed_tokens.weight",
    "model.layers.0.post_attention_layernorm.weight",
    "model.layers.0.mlp.gate_proj.weight",
    "model.layers.0.mlp.up_proj.weight",
    "model.layers.0.mlp.down_proj.weight",
)


def mlp(x: Any, residual: Any, w_gate: Any, w_up: Any, w_down: Any) -> tuple[Any, Any, Any]:
    """`residual + (silu(x @ w_gate.T) * (x @ w_up.T)) @ w_down.T`, after its two inner results.

    A checkpoint stores a weight as [outputs, inputs]. Its `.T` is a view, which is read in place.
    """
    up = cm.matmul(x, w_up.T, out_dtype=cm.f32)

    # An epilogue runs on each f32 sum before it is rounded and stored. It sees `up` by name.
    def gated(gate: Any, row: Any, col: Any) -> Any:
        return gate * cm.sigmoid(gate) * up[row, col]

    hidden = cm.matmul(x, w_gate.T, epilogue=gated)
    return up, hidden, cm.matmul(hidden, w_down.T, c=residual)


def check(inputs: list[Any], results: list[Any], target: cm.Target) -> float:
    """Holds each product to its bound, and gives the whole MLP's relative error."""
    x, residual, w_gate, w_up, w_down = inputs
    up, hidden, out = results
    testing.assert_matmul_close(up, x, w_up.T, target=target)
    testing.assert_matmul_close(out, hidden, w_down.T, c=residual, target=target)

    gate = testing.reference(x, w_gate.T)
    silu = gate / (1 + np.exp(-gate))
    # The slope of silu is under 1.1. Its f32 arithmetic gets 16 roundings, and the store has one.
    gate_bound = testing.error_bound(x, w_gate.T, out_dtype=cm.f32, target=target)
    bound = (1.1 * gate_bound + 16 * 2.0**-24 * abs(silu)) * abs(up)
    bound += 2.0**-8 * (abs(silu * up) + bound) + cm.bf16.tiny
    testing.assert_within(hidden, silu * up, bound)

    exact = testing.reference(silu * testing.reference(x, w_up.T), w_down.T, c=residual)
    return float(np.linalg.norm(out.astype(np.float64) - exact) / np.linalg.norm(exact))


def load(folder: Path | None) -> list[Any]:
    try:
        if folder is None:
            from huggingface_hub import hf_hub_download

            folder = Path(hf_hub_download(MODEL, FILE)).parent
        with safetensors.safe_open(folder / FILE, "numpy") as file:
            return [file.get_tensor(name).astype(ml_dtypes.bfloat16) for name in TENSORS]
    except (OSError, safetensors.SafetensorError) as error:
        sys.exit(f"cannot read the weights: {error}\nGive --weights a folder with its {FILE}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--weights", type=Path, metavar="FOLDER", help=f"holds {FILE}")
    parser.add_argument("--device", help="such as cpu or cuda:0")
    parser.add_argument("--tokens", type=int, default=200, help="how many rows to multiply")
    options = parser.parse_args()
    if options.tokens < 1:
        parser.error("--tokens must be at least 1")
    device = cm.device(options.device)
    embeddings, norm, *weights = load(options.weights)

    residual = np.random.default_rng(0).choice(embeddings, options.tokens)
    wide = residual.astype(np.float32)
    x = (wide / np.sqrt((wide**2).mean(-1, keepdims=True) + 1e-5) * norm).astype(residual.dtype)
    inputs = [x, residual, *weights]
    results = [result.numpy() for result in mlp(*map(device.array, inputs))]

    error = check(inputs, results, device.target)
    print(f"{len(x)} tokens through an MLP of {x.shape[1]} x {len(weights[0])} on {device.name}")
    print(f"Each product is within its bound. In all, bf16 is {error:.2%} from float64.")


if __name__ == "__main__":
    try:
        main()
    except cm.CoopmatError as error:
        sys.exit(str(error))
