"""A few rows times 4-bit weights, with the table in a register and without."""

import re

import numpy as np
import pytest

import coopmat as cm
from coopmat_cpu_llvm import machine, processors

LEVELS = [x for x in ("avx2", "sse2") if processors.named(x).features <= processors.host().features]


def operands(name, m, k):
    random = np.random.default_rng(0)
    block, scales = (16, [0x30, 0x3C, 0x40]) if name == "nvfp4" else (32, [126, 127, 129])
    data = random.integers(0, 256, (7, cm.cdiv(k, 2)), np.uint8)
    factors = np.uint8(random.choice(scales, (7, cm.cdiv(k, block))))
    w = cm.Quantized.from_parts(name, data, factors, shape=(7, k))
    return random.integers(-4, 5, (m, k)).astype(np.float32), w


@pytest.mark.parametrize("device", ["sim:host", *(f"cpu:{level}" for level in LEVELS)])
@pytest.mark.parametrize(("name", "m"), [("mxfp4", 1), ("nvfp4", 3)])
def test_every_code_meets_its_own_cell_and_scale(device, name, m):
    x, w = operands(name, m, 301)

    found = cm.matmul(x, w.T, device=device)

    np.testing.assert_array_equal(found, x @ w.dequantize(device="sim:generic").T)


@pytest.mark.parametrize("level", ["avx512", "avx2"])
def test_cells_are_looked_up_by_a_permute(level):
    x, w = operands("mxfp4", 1, 301)

    compiled = cm.matmul.compile(x, w.T, target=f"host-{level}")

    assert "4-bit cells: by a table in a register" in compiled.notes
    assert re.search("vperm(ps|d)", machine.assembly(compiled))
