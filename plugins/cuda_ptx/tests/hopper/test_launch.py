import pytest
from cuda.bindings import driver as cu

import coopmat as cm
from coopmat_cuda_ptx import ptxas
from coopmat_cuda_ptx.hopper.launch import ROUNDED_TO_TF32, UNSIGNED, MapRecipe, Recipe

ARRAY = 0x1000
# The arguments are the array, its columns, rows and batches, and then their strides.
MAP = MapRecipe(0, 1, 2, [1, 2, 3], [4, 5], [64, 128])


def recipe(**changes):
    return Recipe(384, 168, [MAP], True, [2, 128])._replace(**changes)


def test_the_source_alone_says_how_to_launch_it(monkeypatch):
    monkeypatch.setattr(ptxas, "_candidates", lambda tool: [])
    a = cm.TensorSpec((4096, 4096), cm.bf16)

    found = Recipe.of(cm.matmul.compile(a, a, target="sm_90a").source)

    assert (found.threads, found.persistent) == (384, True)
    assert [x.box for x in found.maps] == [[64, 128], [64, 64], [64, 16]]
    assert Recipe.of(str(found)) == found
    assert Recipe.of(cm.matmul.compile(a, a, target="sm_90").source) is None


@pytest.mark.parametrize(
    ("rows", "grid", "changes", "expected"),
    [
        (256, (512, 1, 1), {}, ((132, 1, 1), 2)),
        (129, (3, 3, 1), {}, ((8, 1, 1), 2)),
        (257, (3, 3, 1), {}, ((9, 1, 1), 1)),
        (256, (1, 1, 1), {}, ((1, 1, 1), 1)),
        (256, (512, 2, 1), {"persistent": False, "pairs": None}, ((512, 2, 1), 1)),
    ],
)
def test_the_grid_shrinks_to_the_chip_and_pairs_only_even_rows(rows, grid, changes, expected):
    assert recipe(**changes).start([ARRAY, 64, rows, 2, 64, 65536], grid, 132)[:2] == expected


def test_types_and_swizzles_have_the_drivers_numbers():
    names = [cu.CUtensorMapDataType(n).name for n in (*UNSIGNED.values(), ROUNDED_TO_TF32)]
    maps = [MAP._replace(box=[n, 8]).filled([ARRAY, 64, 9, 2, 64, 640]) for n in (16, 32, 64)]
    names += [cu.CUtensorMapSwizzle(x.swizzle).name for x in maps]

    assert [name.rpartition("_")[2] for name in names] == [
        *("UINT8", "UINT16", "UINT32", "TFLOAT32", "32B", "64B", "128B")
    ]


def test_a_broadcast_batch_is_one_matrix_to_tma():
    assert MAP.filled([ARRAY, 60, 9, 5, 64, 0])[1:5] == (
        0x1000,
        (60, 9, 1),
        (128, 128),
        (64, 128, 1),
    )


@pytest.mark.parametrize(
    "sizes", [(0, 9, 2, 64, 640), (64, 9, 2, 0, 64), (64, 1 << 31, 1, 64, 0), (8, 2, 2, 8, 1 << 39)]
)
def test_what_a_tensor_map_cannot_describe_is_not_started(sizes):
    assert recipe().start([ARRAY, *sizes], (1, 1, 1), 132) is None
