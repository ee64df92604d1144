"""Each profile without a device: in the simulator, and as far as its source."""

import json

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import coopmat as cm
from coopmat import Role
from coopmat.compiler import opaque
from coopmat_wgsl_spirv.profiles import Profile, register
from coopmat_wgsl_spirv.shader.interface import Interface

from .tools import PROFILES, copy, integers, product, tile

WITH_MATRICES = [name for name in PROFILES if cm.target(name).mma]


@pytest.mark.parametrize("target", PROFILES)
def test_a_ragged_matmul_is_exact_in_the_simulator(target):
    a, b = integers(37, 21), integers(21, 19)

    assert_array_equal(cm.matmul(a, b, device=f"sim:{target}"), product(a, b))


@pytest.mark.parametrize("target", PROFILES)
@pytest.mark.parametrize("dtype", [cm.f16, cm.f32, cm.e4m3, cm.i8], ids=str)
def test_the_largest_schedule_fits_the_profile(target, dtype):
    a = cm.TensorSpec((4096, 4096), dtype)

    described = Interface.of_source(cm.matmul.compile(a, a, target=target).source)

    assert 0 < described.shared_bytes <= cm.target(target).shared_bytes
    assert [(x.name, x.written) for x in described.buffers] == [
        *(("a", False), ("b", False), ("out", True))
    ]


@pytest.mark.parametrize("target", WITH_MATRICES)
def test_an_aligned_matmul_uses_the_matrix_instruction(target):
    a, spec = cm.TensorSpec((256, 256), cm.f16), cm.target(target).mma[0]

    assert spec.instruction.partition(".")[0] in cm.matmul.compile(a, a, target=target).source


@pytest.mark.parametrize("target", WITH_MATRICES)
@pytest.mark.parametrize("dtype", [cm.f16, cm.u8], ids=str)
def test_fragments_are_filled_mapped_and_converted_in_the_simulator(target, dtype):
    a, b = integers(16, 16, dtype=dtype), integers(16, 16, dtype=dtype).T
    d = np.zeros((16, 16), np.float16 if dtype.is_float else np.int32)

    tile.launch(a, b, d, cm.Shape(16, 16, 16), device=f"sim:{target}")

    assert_array_equal(d, 2 * product(a, b) - 1)


def test_the_report_warns_of_a_fragment_too_large_for_registers():
    @cm.kernel
    def clear(d: cm.Tensor):
        cm.store(d, cm.Fragment.full(Role.ACC, cm.Shape(32, 16, 16), 0, cm.f32))

    def notes(target):
        return str(clear.compile(np.zeros((32, 16), np.float32), target=target).report)

    assert "512 cells in each thread" in notes("wgsl")
    assert "spill" not in notes("spirv-nvidia")


def test_spirv_maps_and_converts_a_matrix_where_it_lies():
    a = integers(16, 16)

    source = tile.compile(a, a, a, cm.Shape(16, 16, 16), target="spirv-amd").source

    assert "OpCooperativeMatrixLengthKHR" in source
    assert "OpFConvert %ACC16x16f16" in source


@pytest.mark.parametrize("target", WITH_MATRICES)
@pytest.mark.parametrize("fault", ["pointer", "stride"])
def test_the_simulator_refuses_a_misaligned_load_that_core_would_not_write(
    target, fault, monkeypatch
):
    @cm.kernel
    def load(a: cm.Tensor, b: cm.Tensor, d: cm.Tensor):
        tile(a, b, d, cm.Shape(16, 16, 16))

    dtype = cm.f32 if "apple" in target else cm.f16
    b, d = integers(16, 16, dtype=dtype), np.zeros((16, 16), np.float32)
    a = integers(16, 32 if fault == "pointer" else 17, dtype=dtype)
    a = a[:, 1:17] if fault == "pointer" else a[:, :16]
    load.launch(a, b, d, device=f"sim:{target}")
    assert_array_equal(d, 2 * product(a, b) - 1)

    monkeypatch.setattr(opaque, "_is_direct", lambda b, layout, view: b.expr(True))
    with pytest.raises(cm.SimulationError, match=r"align|multiple of 16"):
        cm.kernel(load.kernel_function).launch(a, b, d, device=f"sim:{target}")


@cm.kernel
def add_product(a: cm.Tensor, d: cm.Tensor, spec: cm.Const):
    acc = cm.Fragment.load(Role.ACC, spec, d)
    cm.store(
        d, cm.execute(cm.Fragment.load(Role.A, spec, a), cm.Fragment.load(Role.B, spec, a), acc)
    )


def test_a_saturating_row_stops_at_the_limit_and_is_used_only_by_name():
    target, a = cm.target("spirv-amd"), np.full((16, 16), 100, np.int8)
    usual = target.find_mma(a=cm.i8)
    saturating = target.find_mma(instruction=f"{usual.instruction}.saturating")
    results = {
        spec: np.full((16, 16), 2**31 - 2, np.int32) for spec in (usual, saturating, usual.shape)
    }

    for spec, d in results.items():
        add_product.launch(a, d, spec, device="sim:spirv-amd")

    wrapped = 160_000 - 2**31 - 2
    assert [d[3, 5] for d in results.values()] == [wrapped, 2**31 - 1, wrapped]
    source = add_product.compile(a, results[usual], saturating, target=target).source
    assert "MatrixResultSignedComponentsKHR|SaturatingAccumulationKHR" in source


@pytest.mark.parametrize("dtype", [cm.f64, cm.i64], ids=str)
def test_a_missing_type_is_refused_at_the_users_line(dtype):
    x = cm.TensorSpec((8,), dtype)

    with pytest.raises(cm.UnsupportedError, match=rf"needs {dtype}, which wgsl lacks\n  tools.py"):
        copy.compile(x, x, target="wgsl")


def test_attention_takes_a_list_of_lengths_without_64_bit_integers():
    q, v = np.zeros((1, 1, 4, 8), np.float32), np.arange(32, dtype=np.float32).reshape(1, 1, 4, 8)

    for length in (1, 3, 1, 3):  # as often as would earn a shortcut
        out = cm.attention(q, q, v, kv_lengths=[length], device="sim:wgsl")

        np.testing.assert_allclose(out[0, 0, 0], v[0, 0, :length].mean(0), rtol=1e-6)


def test_64_bit_atomics_are_refused_where_the_device_has_none():
    @cm.kernel
    def count(x: cm.Tensor):
        cm.atomic_add(x, 0, 1)

    target = register(Profile("spirv", "", features=frozenset({"int64"})), "plain-int64")

    with pytest.raises(cm.UnsupportedError, match="no 64-bit atomics"):
        count.compile(np.zeros(2, np.int64), target=target)


@cm.kernel
def awkward(x: cm.Tensor, y: cm.Tensor, out: cm.Tensor):
    for i in range(cm.thread_id(), len(x), cm.num_warps()):
        out[0, i], out[1, i], out[2, i] = cm.sin(x[i]), cm.cos(x[i]), cm.pow(abs(x[i]), y[i])


def test_sin_cos_and_pow_keep_their_accuracy_without_f64():
    random = np.random.default_rng(0)
    anywhere = random.uniform(-1, 1, 400) * 2.0 ** random.integers(-20, 40, 400)
    near_zeros = random.integers(1, 1 << 20, 400) * np.pi / 2
    x = np.concatenate([anywhere, near_zeros, random.uniform(0.6, 1.5, 400)]).astype(np.float32)
    y = (random.uniform(-87, 88, x.size) / np.log(abs(x))).astype(np.float32)
    out, exact = np.zeros((3, x.size), np.float32), x.astype(np.float64)

    awkward.launch(x, y, out, warps=256, device="sim:wgsl")

    expected = [np.sin(exact), np.cos(exact), abs(exact) ** y]
    np.testing.assert_allclose(out, expected, rtol=2.5 * 2.0**-23)


@cm.kernel
def meet(x: cm.Tensor, who: cm.Const):
    for i in range(len(x)):
        if who(i) == 0:
            continue
        cm.warp_barrier()
        x[cm.thread_id()] = i


def test_wgsl_refuses_a_warps_barrier_only_if_other_warps_may_skip_it():
    x, target = np.zeros(64, np.int32), "wgsl-dawn-apple"

    for who, warps in ((lambda i: i + cm.block_id(0), 2), (lambda i: i + cm.warp_id(), 1)):
        assert "workgroupBarrier()" in meet.compile(x, who, target=target, warps=warps).source
    with pytest.raises(cm.UnsupportedError, match=r"warp_barrier\(\)\nLaunch with warps=1"):
        meet.compile(x, lambda i: i + cm.warp_id(), target=target, warps=2)


@cm.kernel
def leave(x: cm.Tensor, who: cm.Const):
    for _ in range(len(x)):
        cm.barrier()
        if who(x) == 0:
            return
        x[cm.thread_id() + 1] = 1


def test_wgsl_refuses_a_barrier_only_if_some_threads_may_have_returned():
    """wgpu would take it, and on lavapipe drop the work of the threads that stay."""
    x, target = np.zeros(64, np.int32), "wgsl-dawn-apple"

    for who, warps in ((lambda x: x[0] + cm.block_id(0), 2), (lambda x: cm.thread_id(), 1)):
        assert "workgroupBarrier()" in leave.compile(x, who, target=target, warps=warps).source
    with pytest.raises(cm.UnsupportedError, match=r"have returned.*\n.*cm.barrier\(\)"):
        leave.compile(x, lambda x: x[cm.thread_id()], target=target, warps=2)


@pytest.mark.parametrize("target", ["spirv", "wgsl"])
def test_the_users_text_stays_inside_the_first_line(target):
    text = '\n\u2028"*/ OpNop }'

    @cm.kernel
    def größe(_ö: cm.Tensor):
        print(text, _ö[0])

    compiled = größe.compile(np.zeros(4, np.float32), target=target)
    first, *rest = compiled.source.splitlines()

    assert compiled.source.isascii()
    assert "OpNop" not in "".join(rest)
    assert json.loads(first[2:])["log"]["messages"][0]["texts"] == [f"{text} ", ""]
