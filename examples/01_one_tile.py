"""One warp multiplies one tile.

A fragment is a small matrix that the lanes of a warp hold between them. You give its role and the
shape of the product, and coopmat picks the instruction and which lane holds which cell.
"""

import numpy as np
from ladder import chosen_device

import coopmat as cm
from coopmat import Fragment, Role

TILE = cm.Shape(m=16, n=16, k=16)  # A is m x k, B is k x n, and the accumulator m x n


@cm.kernel
def one_tile(a: cm.Tensor, b: cm.Tensor, out: cm.Tensor) -> None:
    lhs = Fragment.load(Role.A, TILE, a)
    rhs = Fragment.load(Role.B, TILE, b)
    acc = Fragment.full(Role.ACC, TILE, 0, cm.f32)
    cm.execute(lhs, rhs, acc)  # acc += lhs @ rhs
    cm.store(out, acc)


def main(device: cm.Device) -> None:
    # Small whole numbers, so that no device rounds.
    a, b = np.random.default_rng(0).integers(1, 9, (2, 16, 16)).astype(np.float16)
    out = np.zeros((16, 16), np.float32)

    one_tile.launch(a, b, out, device=device)  # NumPy arrays go to a GPU and back by themselves

    np.testing.assert_array_equal(out, a @ b)
    print(f"right on {device.name}")
    # Compiling needs no device. `.source` is the PTX, LLVM IR or shader, and `.notes` a summary.
    print(*one_tile.compile(a, b, out, target=device.target).notes, sep="\n")


if __name__ == "__main__":
    main(chosen_device(__doc__))
