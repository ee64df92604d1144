"""Two matmuls whose weights are split among processes, on one machine or on several.

    torchrun --standalone --nproc-per-node 2 examples/tensor_parallel.py [--device cuda]

Each process has some columns of the first weight and the same rows of the second. So the hidden
values never travel, and one all-reduce of the partial sums gives every process the result.
"""

import argparse
import os
from typing import Any

import torch
from torch import distributed

import coopmat.torch as cmt
from coopmat import testing


def forward(x: Any, up: Any, down: Any) -> tuple[Any, Any]:
    """This process's hidden values, and the whole of `relu(x @ up) @ down`."""
    hidden = cmt.matmul(x, up).relu_()
    # Partial sums travel as f32, so that the result is rounded once however many there are.
    # On a GPU the collective follows the matmul, as both are on torch's current stream.
    out = cmt.matmul(hidden, down, out_dtype=torch.float32)
    distributed.all_reduce(out)
    return hidden, out.to(x.dtype)


def check(x: Any, up: Any, down: Any, hidden: Any, out: Any) -> None:
    """Holds both products to their bounds, with the hidden values of every process."""
    shares: list[Any] = [None] * distributed.get_world_size()
    distributed.all_gather_object(shares, hidden.cpu())
    whole = torch.cat(shares, 1)
    testing.assert_within(whole, testing.reference(x, up).clip(0), testing.error_bound(x, up))
    testing.assert_matmul_close(out.cpu(), whole, down)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--sizes", type=int, nargs=3, default=(64, 512, 2048), metavar="N")
    parser.add_argument("--init-method", default="env://", help="where the processes meet")
    options = parser.parse_args()
    if "RANK" not in os.environ:
        parser.error("start it with torchrun, as in: torchrun --standalone --nproc-per-node 2 ...")
    rank, count = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    if options.device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    else:  # the processes of a machine share its cores
        cores = (os.cpu_count() or 1) // int(os.environ["LOCAL_WORLD_SIZE"])
        os.environ.setdefault("COOPMAT_THREADS", str(max(cores, 1)))
    backend = "nccl" if options.device == "cuda" else "gloo"
    distributed.init_process_group(backend, options.init_method, rank=rank, world_size=count)

    # For the check, every process draws the whole weights. A model would load only its share.
    torch.manual_seed(0)
    tokens, width, inner = options.sizes
    shapes = (tokens, width), (width, inner), (inner, width)
    x, up, down = (torch.randn(shape, dtype=torch.bfloat16) for shape in shapes)
    mine = x, up.tensor_split(count, 1)[rank], down.tensor_split(count, 0)[rank]
    try:
        hidden, out = forward(*(part.to(options.device) for part in mine))
        check(x, up, down, hidden, out)
    finally:
        distributed.destroy_process_group()
    print(f"Process {rank} of {count} has {hidden.shape[1]} of {inner} columns: right.\n", end="")


if __name__ == "__main__":
    main()
