"""Launches, and the proof on PTX from another compiler."""

import importlib.util
import sys

import numpy as np
import pytest

import coopmat as cm
from coopmat_cuda_ptx.emulator import load_ptx, run_ptx


def test_threads_of_a_block_with_three_axes_count_along_x_first(run):
    out = np.zeros((2, 45), np.int32)
    body = """mov.u32 %r1, %tid.y; mov.u32 %r2, %tid.z; mov.u32 %r3, %ntid.x; mov.u32 %r4, %ctaid.x;
        mad.lo.s32 %r0, %r4, 3, %r2; mad.lo.s32 %r0, %r0, 3, %r1; mad.lo.s32 %r0, %r0, %r3, %t;
        mad.wide.u32 %d0, %r0, 4, %base0; mov.u32 %r5, %laneid; st.global.b32 [%d0], %r5;
        bar.sync 0;"""
    run(body, out, threads=(5, 3, 3), grid=2)
    assert out.tolist() == [[t % 32 for t in range(45)]] * 2


def test_every_block_of_a_large_grid_runs_once_with_shared_memory_of_its_own(run):
    out, nothing = np.zeros(100, np.int32), np.zeros(0, np.int32)
    body = """mov.u32 %r0, %ctaid.x; setp.eq.u32 %p0, %t, %r0; @%p0 st.shared.b32 [smem], %r0;
        bar.sync 0; ld.shared.b32 %r1, [smem];
        mad.wide.u32 %d0, %r0, 4, %base0; red.global.add.u32 [%d0], %r1;"""
    run(body, out, nothing, threads=512, grid=100, shared=4)
    assert out.tolist() == [512 * block for block in range(100)]


@pytest.mark.parametrize(
    ("changed", "complaint"),
    [
        ({"entry": "other"}, "no kernel other"),
        ({"parameters": bytes(12)}, "16 bytes of parameters"),
        ({"block": [32]}, r"has \(64, 1, 1\) threads"),
        ({"grid": [0]}, "positive"),
    ],
)
def test_a_launch_that_a_driver_would_refuse_is_refused(changed, complaint):
    text = ".entry k(.param .u32 a, .param .u64 b) .reqntid 64 { ret; }"
    good = {"entry": "k", "parameters": bytes(16), "grid": [1], "block": [64]}
    run_ptx(text, **good)
    with pytest.raises(cm.ArgumentError, match=complaint):
        run_ptx(text, **good | changed)


@pytest.fixture(scope="module")
def triton_kernel(shared, need, tmp_path_factory):
    """Compiles a case of the reference script, and gives a function that launches its PTX."""
    need(importlib.util.find_spec("triton"), "triton")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TRITON_CACHE_DIR", str(tmp_path_factory.mktemp("triton")))
        patch.setenv("TRITON_DEFAULT_FP_FUSION", "1")
        patch.setattr(sys, "dont_write_bytecode", True)
        patch.syspath_prepend(shared / "reference")
        baseline = importlib.import_module("triton_baseline")

        def build(case):
            function, arch, warps, stages, constants = baseline.CASES[case]
            kernel = baseline.triton.compile(
                baseline.source(function, constants),
                target=baseline.GPUTarget("cuda", arch, 32),
                options={"num_warps": warps, "num_stages": stages},
            )
            (entry,) = load_ptx(kernel.asm["ptx"]).values()

            def launch(grid, arrays, scalars):
                spans = [(x.ctypes.data, x.nbytes) for x in arrays]
                values = [np.uint64(address) for address, _ in spans] + scalars
                unused = [b""] * (len(entry.parameters) - len(values))  # pointers to scratch
                packed = entry.pack([value.tobytes() for value in values] + unused)
                entry.launch(packed, grid, [32 * warps], kernel.metadata.shared, spans)

            return launch

        yield build


@pytest.mark.parametrize("case", ["gemm_sm80_s3", "gemm_sm80_s4"])
def test_tritons_gemm_gives_numpys_result(triton_kernel, case):
    rng, (m, n, k) = np.random.default_rng(0), (208, 272, 176)
    a, b = (rng.integers(-3, 4, shape).astype(np.float16) for shape in [(m, k), (k, n)])
    c = np.full((m, n), np.nan, np.float16)

    triton_kernel(case)([6], [a, b, c], list(np.int32([m, n, k, k, n, n])))

    np.testing.assert_array_equal(c, a.astype(float) @ b.astype(float))


@pytest.mark.parametrize("size", [64, 128])
def test_tritons_attention_gives_numpys_result(triton_kernel, size):
    q, k, v = np.random.default_rng(0).standard_normal((3, 2, 256, size)).astype(np.float16)
    out, scale = np.full_like(q, np.nan), np.float32(size**-0.5)

    triton_kernel(f"attn{size}_sm80")([2, 2], [q, k, v, out], [scale, np.int32(256)])

    weights = np.exp(q.astype(float) @ k.astype(float).swapaxes(1, 2) * scale)
    weights /= weights.sum(2, keepdims=True)
    # The kernel rounds the weights and then the result to f16, each by at most 2**-11.
    assert (np.abs(out - weights @ v) <= 2**-10 * (weights @ np.abs(v))).all()
