"""A loop over k adds up as many tiles as the operands have.

A load starts at the corner of a view, so a slice moves it. Past a view's edge it reads zeros, and
a store writes nothing. So no extent has to be a multiple of the tile's, and there are no masks.
"""

import numpy as np
from ladder import chosen_device

import coopmat as cm
from coopmat import Fragment, Role, testing

TILE = cm.Shape(16, 16, 16)


@cm.kernel
def deep_tile(a: cm.Tensor, b: cm.Tensor, out: cm.Tensor) -> None:
    acc = Fragment.full(Role.ACC, TILE, 0, cm.f32)
    for k in range(0, a.shape[1], TILE.k):  # a run-time loop: another depth compiles nothing new
        lhs = Fragment.load(Role.A, TILE, a[:, k:])
        rhs = Fragment.load(Role.B, TILE, b[k:, :])
        cm.execute(lhs, rhs, acc)
    cm.store(out, acc)


def main(device: cm.Device) -> None:
    # With these inputs every sum is exact, so one misplaced cell shows.
    a, b, _ = testing.exact_inputs(m=13, n=10, k=100, dtype=cm.f16)
    out = np.zeros((13, 10), np.float32)

    for rhs in (b, np.asfortranarray(b)):  # row- or column-major comes from the array's strides
        out[:] = 0
        deep_tile.launch(a, rhs, out, device=device)
        testing.assert_matmul_equal(out, a, b)
    print(f"right on {device.name}")


if __name__ == "__main__":
    main(chosen_device(__doc__))
