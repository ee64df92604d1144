import itertools

import numpy as np

import coopmat as cm
from coopmat_cuda_ptx.emulator import layouts


def test_the_formulas_give_the_layouts_of_cutlass(cutlass_layouts):
    assert len(cutlass_layouts) == 51
    for record in cutlass_layouts:
        role, shape = record["role"].lower(), cm.Shape(record["m"], record["n"], record["k"])
        if "products_per_warp" in record:
            layout = layouts.volta(role, record.get("layout", record["types"][0]))
            products = np.arange(32) >> 2 & 3
        else:
            layout = layouts.mma(role, shape, record.get("slot_bits", 32))
            products = np.zeros(32)

        product, row, col = np.unravel_index(layout.cells, layout.shape)

        assert np.stack([row, col], -1).tolist() == record["cells"], record["source"]
        assert (product == products[:, None]).all()


def test_opaque_layouts_cover_the_matrix_and_agree_with_no_other():
    shape = cm.Shape(16, 16, 16)
    kinds = [("a", "bf16", "row"), ("a", "bf16", "col"), ("b", "bf16", "row"), ("a", "s8", "row")]
    kinds += [("c", "f16", None), ("c", "f32", None), ("c", "s32", None)]
    found = [layouts.opaque(role, shape, type_, major, 8).cells for role, type_, major in kinds]

    assert all(sorted(cells.flat) == list(range(256)) for cells in found)
    assert all((x == y).mean() < 0.1 for x, y in itertools.combinations(found, 2))
