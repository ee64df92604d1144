"""Every schedule through ptxas, which reports a serialised `wgmma` only as a warning."""

import numpy as np
import pytest

import coopmat as cm
from coopmat.ops.call import Setting
from coopmat.ops.matmul import MatmulCall
from coopmat.sdk import MatmulProblem
from coopmat_cuda_ptx import ptxas
from coopmat_cuda_ptx.hopper import check, patience, schedules

from .kernels import from_fragment

slow = pytest.mark.slow

# For each tile, a result that is given it.
SIZES = {
    (128, 256): (4096, 4096),
    (128, 192): (1536, 2112),
    (128, 128): (1408, 1536),
    (64, 128): (704, 1536),
    (64, 64): (704, 768),
    (64, 32): (128, 128),
}


def checked(compiled):
    report = compiled.report
    assert any(note.startswith("with wgmma and TMA") for note in report.notes), report.notes
    assert (report.warnings, report.spills) == ([], 0)
    return report


def test_the_large_matmul_is_tuned():
    a = cm.TensorSpec((8192, 8192), cm.bf16)
    compiled = cm.matmul.compile(a, a, target="sm_90a")
    report, loop = checked(compiled), compiled.report.main_loop

    assert report.notes[0].startswith("128x256x64 by wgmma.mma_async.sync.aligned.m64n256k16")
    assert report.registers == 168  # the whole pool, without which setmaxnreg waits for ever
    assert loop["HGMMA"] == 4 and sum(loop.values()) <= 56
    assert not {"BAR", "LDS", "LDG", "MOV", "R2UR", "MEMBAR"} & set(loop)
    assert {"UTMALDG", "UTMASTG", "USETMAXREG"} <= set(report.instructions)
    assert "STG" not in report.instructions
    assert "wgmma.wait_group.sync.aligned 1" in compiled.source


def test_attention_is_tuned():
    q = cm.TensorSpec((4, 16, 4096, 128), cm.bf16)

    loop = checked(cm.attention.compile(q, q, q, target="sm_90a")).main_loop

    assert loop["HGMMA"] == 16 and sum(loop.values()) <= 500  # for 64 scores in each thread


@pytest.mark.parametrize("kernel", ["products", "attention", "f32", "e4m3", "i8"])
def test_the_check_of_a_first_use_assembles_with_no_endless_wait(kernel):
    a, c = (cm.TensorSpec((144, 144), cm.f16, strides) for strides in ((144, 1), (1, 144)))
    q, lengths = cm.TensorSpec((1, 2, 248, 64), cm.f16), cm.TensorSpec((1,), cm.i32)
    if kernel == "products":
        compiled = check.first_use.compile(a, a, c, c, a, warps=8, stages=2, target="sm_90a")
    elif kernel != "attention":
        x, w = (cm.TensorSpec((272, 272), getattr(cm, kernel), s) for s in ((272, 1), (1, 272)))
        dtype = cm.tf32 if kernel == "f32" else x.dtype
        compiled = check.first_use_of_type.compile(
            x, w, a, dtype, warps=8, stages=2, target="sm_90a"
        )
    else:
        schedule = cm.Schedule(cm.Shape(128, 128, 64), warps=8, stages=2, splits=1)
        compiled = cm.attention.compile(
            q, q, q, kv_lengths=lengths, schedule=schedule, target="sm_90a"
        )

    source, _ = patience.impatient(compiled.source, compiled.shared_bytes)

    assert "try_wait" in compiled.source and "try_wait" not in source
    report = ptxas.assemble(source, "sm_90a").report
    assert (report.warnings, report.spills, report.registers) == ([], 0, 168)


@pytest.mark.parametrize("dtype", [cm.bf16, cm.tf32, cm.i8], ids=str)
def test_an_accumulator_fed_from_registers_and_from_a_tile_is_not_serialised(dtype):
    stored, tile = cm.f32 if dtype is cm.tf32 else dtype, cm.Shape(128, 16, 64 // dtype.itemsize)
    a, b = cm.TensorSpec((128, 128), stored), cm.TensorSpec((128, 16), stored, (1, 128))
    out = cm.TensorSpec((128, 16), cm.i32 if dtype.is_integer else cm.f32)

    checked(from_fragment.compile(a, b, out, tile, dtype, False, warps=4, target="sm_90a"))


@pytest.mark.parametrize(("m", "n", "k"), [(64, 512, 11008), (256, 768, 11008)])
def test_k_is_split_into_equal_shares_where_a_shorter_one_would_run_after_them(m, n, k):
    problem = MatmulProblem(1, m, n, k, cm.f16, cm.f16, (cm.f16, cm.f16), cm.f32, True, 132, (1, 1))

    schedule = schedules.matmul_schedule(cm.target("sm_90a"), problem)

    assert schedule.splits > 1 and k % (schedule.splits * schedule.tile.k) == 0


def test_the_sizes_below_reach_every_tile():
    assert list(SIZES) == [tile[:2] for tile in schedules.TILES]


@slow
@pytest.mark.parametrize("tile", SIZES, ids=str)
@pytest.mark.parametrize("kind", ["f16", "bf16-gelu", "f16-ragged", "e4m3-c", "i8", "f32"])
def test_no_matmul_warns_or_spills(tile, kind):
    (m, n), (name, _, extra) = SIZES[tile], kind.partition("-")
    dtype, options = getattr(cm, name), {"precision": "tf32"} if name == "f32" else {}
    m, n = (m - 1, n - 8) if extra == "ragged" else (m, n)
    a, b = cm.TensorSpec((m, 512), dtype), cm.TensorSpec((512, n), dtype, (1, 512))
    options |= {"gelu": {"epilogue": cm.gelu}, "c": {"c": cm.TensorSpec((m, n), cm.f32)}}.get(
        extra, {}
    )

    report = checked(cm.matmul.compile(a, b, target="sm_90a", **options))

    assert report.notes[0].startswith("{}x{}x".format(*tile))


@slow
@pytest.mark.parametrize(
    ("dtype", "n", "k", "weights"),
    [
        (cm.e4m3, 4096, 4096, False),
        (cm.i8, 4099, 4100, False),
        (cm.f32, 4096, 4096, False),
        (cm.bf16, 4001, 4112, True),
        (cm.f16, 4096, 4096, True),
    ],
    ids=str,
)
def test_large_operands_that_wgmma_cannot_take_are_copied_without_a_spill(dtype, n, k, weights):
    def stand_in(*form):
        return cm.Array.of(cm.TensorSpec(*form))

    b, target = cm.TensorSpec((k, n), dtype), cm.target("sm_90a")
    if weights:
        parts = (np.zeros((n, cm.cdiv(k, per)), np.uint8) for per in (2, 32))
        b = cm.Quantized.from_parts("mxfp4", *parts).T
    call = MatmulCall(cm.TensorSpec((2048, k), dtype), b, precision="tf32")
    arrays = call.arrays | {"out": stand_in(*call.results(target)["out"])}

    kernels = [x.variant.compiled for x in call.steps(arrays, Setting(target, 132, stand_in, None))]

    checked(next(x for x in kernels if x.ir.name == "matmul"))
    assert not [x for x in kernels if x.report.warnings or x.report.spills]


@slow
@pytest.mark.parametrize("size", [16, 32, 64, 96, 128, 160, 192, 224, 256])
@pytest.mark.parametrize(
    ("queries", "kind"), [(4096, "plain"), (4096, "causal"), (4096, "masked"), (64, "causal")]
)
def test_no_attention_warns_or_spills(size, queries, kind):
    q, k = (cm.TensorSpec((4, 16, n, size), cm.bf16) for n in (queries, 4096))
    mask, bias = (cm.TensorSpec((queries, 4096), dtype) for dtype in (cm.boolean, cm.f32))
    options = {
        "plain": {},
        "causal": {"causal": "bottom_right", "kv_lengths": cm.TensorSpec((4,), cm.i32)},
        "masked": {"mask": mask, "bias": bias, "return_lse": True},
    }[kind]

    checked(cm.attention.compile(q, k, k, target="sm_90a", **options))
