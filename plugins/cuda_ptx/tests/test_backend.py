import numpy as np
import pytest

import coopmat as cm
from coopmat import Role, testing
from coopmat.ir import ops, walk
from coopmat.plugin import backend
from coopmat_cuda_ptx import ptxas
from coopmat_cuda_ptx.architectures import LISTED
from coopmat_cuda_ptx.backend import Backend

BIG = cm.TensorSpec((4096, 4096), cm.f16)


def test_the_large_f16_matmul_is_tuned():
    compiled = cm.matmul.compile(BIG, BIG, target="sm_80")
    report, loop = compiled.report, compiled.report.main_loop

    assert (report.warnings, report.spills) == ([], 0)
    assert sum(loop.values()) / loop["HMMA"] <= 1.9
    assert loop["LDSM"] and loop["LDGSTS"] and "LDG" not in loop
    assert compiled.shared_bytes > 48 << 10
    assert compiled.source.count("st.global") == compiled.source.count("st.global.v4")


@pytest.mark.parametrize(
    ("arch", "dtype", "size", "turned", "epilogue"),
    [
        ("sm_80", cm.bf16, 4096, True, cm.gelu),
        ("sm_80", cm.f16, 1000, False, None),
        ("sm_80", cm.f16, 1001, True, None),
        ("sm_80", cm.f32, 4096, False, None),
        ("sm_80", cm.f64, 2048, False, None),
        ("sm_80", cm.i8, 4096, True, None),
        ("sm_86", cm.f16, 4096, False, None),
        ("sm_89", cm.e4m3, 4096, True, None),
        ("sm_90a", cm.bf16, 8192, False, None),
    ],
    ids=lambda value: getattr(value, "__name__", str(value)),
)
def test_other_matmuls_assemble_without_a_warning_or_a_spill(arch, dtype, size, turned, epilogue):
    a, b = (cm.TensorSpec((size, size), dtype, (1, size) if t else None) for t in (False, turned))

    report = cm.matmul.compile(a, b, target=arch, epilogue=epilogue).report

    assert (report.warnings, report.spills) == ([], 0)


@pytest.mark.slow
@pytest.mark.parametrize("epilogue", [None, cm.gelu], ids=["plain", "gelu"])
def test_adding_c_to_the_largest_tile_does_not_spill(epilogue):
    report = cm.matmul.compile(BIG, BIG, c=BIG, epilogue=epilogue, target="sm_80").report

    assert (report.warnings, report.spills) == ([], 0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "most"), [("gelu", 24), ("sigmoid", 24), ("tanh", 18), ("erf", 19)]
)
def test_an_activation_has_few_instructions_for_each_cell(name, most):
    plain, report = (
        cm.matmul.compile(BIG, BIG, target="sm_90a", epilogue=x).report
        for x in (None, getattr(cm, name))
    )

    assert (report.warnings, report.spills) == ([], 0)
    assert sum(report.instructions.values()) - sum(plain.instructions.values()) <= most * 128


@pytest.mark.parametrize("arch", [*LISTED, "sm_80+wmma"])
@pytest.mark.parametrize("dtype", [cm.f16, cm.i8, cm.e4m3], ids=str)
def test_matmul_works_on_every_architecture(arch, dtype):
    a, b, _ = testing.exact_inputs(48, 40, 144, dtype)

    testing.assert_matmul_equal(cm.matmul(a, np.asfortranarray(b), device=f"emu:{arch}"), a, b)


def test_each_fragment_hook_is_called_through_pluggy():
    @cm.kernel
    def everything(x: cm.Tensor, out: cm.Tensor):
        shape, tile = cm.Shape(16, 16, 16), cm.shared((16, 16), cm.f16)
        cm.store(tile, cm.cast(cm.Fragment.load(Role.A, shape, x), cm.f16))
        cm.warp_barrier()
        a, b = (cm.Fragment.load(role, shape, tile) for role in (Role.A, Role.B))
        cm.store(out, cm.execute(a, b, cm.Fragment.full(Role.ACC, shape, 1, cm.f32)))

    handled = set()

    def after(outcome, name, implementations, arguments):
        if any(isinstance(x.plugin, Backend) for x in implementations) and outcome.get_result():
            handled.add(name.removeprefix("coopmat_"))

    x, out = np.eye(16).astype(cm.e4m3.numpy), np.zeros((16, 16), np.float16)
    undo = backend("sm_80").manager.add_hookcall_monitoring(lambda *_: None, after)
    try:
        everything.launch(x, out, device="sim:sm_80")
    finally:
        undo()

    assert handled >= {"declare_fragment", "fill", "load", "store", "execute", "cast"}
    np.testing.assert_array_equal(out, np.eye(16) + 1)


@pytest.mark.parametrize("device", ["sim:sm_80", "emu:sm_80"])
@pytest.mark.parametrize("dtype", [cm.e4m3, cm.e5m2], ids=str)
def test_every_fp8_value_widens_to_f16(device, dtype):
    @cm.kernel
    def widen(x: cm.Tensor, out: cm.Tensor):
        cm.store(out, cm.cast(cm.Fragment.load(Role.A, cm.Shape(16, 16, 16), x), cm.f16))

    x, out = (
        np.arange(256, dtype=np.uint8).view(dtype.numpy).reshape(16, 16),
        np.zeros((16, 16), np.float16),
    )
    widen.launch(x, out, device=device)

    np.testing.assert_array_equal(out, x.astype(np.float16))


@pytest.mark.parametrize(("arch", "promoted"), [("sm_89", True), ("sm_80", False)])
def test_a_unit_that_keeps_few_bits_starts_each_product_from_zero(arch, promoted):
    a = cm.TensorSpec((256, 256), cm.e4m3)
    body = cm.matmul.compile(a, a, target=arch).lowered.body

    sums = {op.acc.name for op in walk.walk(body) if isinstance(op, ops.Mma)}

    assert sums == {"part" if promoted else "acc"}


@pytest.mark.parametrize("stages", [1, 2, 5])
def test_a_pipeline_has_as_many_stages_as_asked(stages):
    @cm.kernel
    def product(a: cm.Tensor, b: cm.Tensor, out: cm.Tensor):
        shape = cm.Shape(32, 32, 32)
        acc = cm.Fragment.full(Role.ACC, shape, 0, cm.f32)
        for a_tile, b_tile in cm.pipeline(a, b, tile=shape):
            cm.block_mma(a_tile, b_tile, acc)
        cm.store(out, acc)

    a, b, out = testing.exact_inputs(32, 32, 232, cm.f16)
    product.launch(a, b, out, warps=2, stages=stages, device="emu:sm_80")

    testing.assert_matmul_equal(out, a, b)
    assert (
        product.compile(a, b, out, warps=2, stages=stages, target="sm_80").shared_bytes
        == stages * 4096
    )


def test_source_needs_no_tool_and_binary_says_what_to_install(monkeypatch):
    monkeypatch.setattr(ptxas, "_candidates", lambda tool: [])
    compiled = cm.matmul.compile(BIG, BIG, target="sm_88")

    assert ".version 7.1" in compiled.source
    with pytest.raises(cm.UnsupportedError, match="pip install nvidia-cuda-nvcc"):
        _ = compiled.binary
