"""The proof on PTX from another compiler, which is known to be right on hardware."""

import importlib.util
import sys
import types
from pathlib import Path

import numpy as np
import pytest

import coopmat as cm
from coopmat_cuda_ptx.emulator import encode_tensor_map, load_ptx

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def triton(shared, need, tmp_path_factory, on_a_boundary):
    """The reference script, our own kernels, and `run`, which compiles and launches one."""
    need(importlib.util.find_spec("triton"), "triton")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TRITON_CACHE_DIR", str(tmp_path_factory.mktemp("triton")))
        patch.setenv("TRITON_DEFAULT_FP_FUSION", "1")
        patch.setattr(sys, "dont_write_bytecode", True)
        patch.syspath_prepend(shared / "reference")
        patch.syspath_prepend(Path(__file__).parent)
        baseline = importlib.import_module("triton_baseline")

        def run(source, grid, arrays, scalars, *, has, arch=90, **options):
            """Gives what the last array then holds. `has` must all be in the PTX."""
            target = baseline.GPUTarget("cuda", arch, 32)
            kernel = baseline.triton.compile(source, target=target, options=options)
            assert [x for x in has.split() if x not in kernel.asm["ptx"]] == []
            (entry,), facts = load_ptx(kernel.asm["ptx"]).values(), kernel.metadata
            arrays, values = list(map(on_a_boundary, arrays)), []
            for array, tile in zip(arrays, facts.tensordesc_meta or [None] * len(arrays)):
                values += _described(array, tile) if tile else [np.uint64(array.ctypes.data)]
            values = [bytes(memoryview(x)) for x in values + scalars]
            unused = [b""] * (len(entry.parameters) - len(values))  # pointers to scratch
            entry.launch(
                entry.pack(values + unused),
                [grid[0] * facts.num_ctas, *grid[1:]],
                [32 * facts.num_warps],
                facts.shared,
                [(x.ctypes.data, x.nbytes) for x in arrays],
            )
            return arrays[-1]

        def run_case(case, *arguments, has="mma.sync", **options):
            function, arch, warps, stages, constants = baseline.CASES[case]
            options |= {"arch": arch, "num_warps": warps, "num_stages": stages}
            return run(baseline.source(function, constants), *arguments, has=has, **options)

        kernels = importlib.import_module("triton_kernels")
        yield types.SimpleNamespace(
            run=run, run_case=run_case, kernels=kernels, source=baseline.ASTSource
        )


def _described(array, tile):
    """The parameters that Triton's launcher makes of a tensor descriptor."""
    rows = array.reshape(-1, array.shape[-1])
    map_ = encode_tensor_map(
        tile["elem_type"],
        rows.ctypes.data,
        rows.shape[::-1],
        rows.strides[:1],
        tile["block_size"][::-1],
        swizzle=tile["swizzle"],
    )
    return [map_, *np.int32(rows.shape), *np.int64([rows.shape[1], 1])]


def _matrices(m, n, k, dtype=np.float16, out=np.float16):
    rng = np.random.default_rng(0)
    a, b = (rng.integers(-3, 4, shape) for shape in [(m, k), (k, n)])
    return [a.astype(dtype), b.astype(dtype), np.full((m, n), 99, out)], a @ b


@pytest.mark.parametrize(
    ("case", "tiles", "has", "blocks"),
    [
        ("gemm_sm80_s3", 6, "mma.sync", 1),
        ("gemm_sm80_s4", 6, "mma.sync", 1),
        ("gemm_sm90", 4, "wgmma cp.async.cg", 1),
        ("gemm_sm90_tma", 4, "wgmma cp.async.bulk.tensor", 1),
        ("gemm_sm90_tma", 4, "wgmma barrier.cluster", 2),
    ],
)
def test_tritons_gemm_gives_numpys_result(triton, case, tiles, has, blocks):
    m, n, k = 208, 272, 336
    arrays, wanted = _matrices(m, n, k)
    scalars = list(np.int32([m, n, k] + ([] if "tma" in case else [k, n, n])))

    found = triton.run_case(case, [tiles], arrays, scalars, has=has, num_ctas=blocks)

    np.testing.assert_array_equal(found, wanted)


@pytest.mark.parametrize(
    ("name", "blocks", "has"),
    [("specialised", 1, "setmaxnreg"), ("multicast", 2, "multicast::cluster")],
)
def test_tritons_producer_warps_and_multicast_give_numpys_result(triton, name, blocks, has):
    arrays, wanted = _matrices(200, 104, 328)
    source = triton.kernels.gluon_source(getattr(triton.kernels, name), blocks)

    found = triton.run(source, [4 // blocks, 2], arrays, [np.int32(6)], has=has, num_ctas=blocks)

    np.testing.assert_array_equal(found, wanted)


@pytest.mark.parametrize(
    ("name", "dtype", "out", "n", "k", "flip"),
    [
        ("fp16", cm.f16, "fp32", 16, 16, 0),
        ("fp16", cm.f16, "fp16", 32, 32, 1),
        ("bf16", cm.bf16, "fp32", 128, 16, 3),
        ("fp32", cm.f32, "fp32", 32, 16, 2),
        ("fp8e4nv", cm.e4m3, "fp32", 32, 32, 2),
        ("fp8e5", cm.e5m2, "fp32", 64, 128, 2),
        ("i8", cm.i8, "i32", 64, 64, 2),
    ],
    ids=str,
)
def test_tritons_products_of_each_type_and_swizzle_are_exact(triton, name, dtype, out, n, k, flip):
    (a, b, c), wanted = _matrices(64, n, k, dtype.numpy, f"{out[0]}{int(out[-2:]) // 8}")
    constants = {"m": 64, "n": n, "k": k, "flip": flip}
    signature = {"a": f"*{name}", "b": f"*{name}", "c": f"*{out}"}
    source = triton.source(
        triton.kernels.product,
        signature | dict.fromkeys(constants, "constexpr"),
        constants,
        {(index,): [["tt.divisibility", 16]] for index in range(3)},
    )

    found = triton.run(
        source, [1], [a.T if flip & 1 else a, b.T if flip & 2 else b, c], [], has="wgmma"
    )

    np.testing.assert_array_equal(found, wanted)


@pytest.mark.parametrize(
    "case", ["attn64_sm80", "attn128_sm80", "attn64_sm90", "attn128_sm90", "tma"]
)
def test_tritons_attention_gives_numpys_result(triton, case):
    size = 128 if "128" in case else 64
    q, k, v = np.random.default_rng(0).standard_normal((3, 2, 256, size)).astype(np.float16)
    scale = np.float32(size**-0.5)
    arguments = [2, 2], [q, k, v, np.full_like(q, np.nan)], [scale, np.int32(256)]

    if case == "tma":
        rows = {"q": 128, "k": 64, "v": 64, "out": 128}
        signature = {name: f"tensordesc<fp16[{n},64]>" for name, n in rows.items()}
        source = triton.source(
            triton.kernels.attention, signature | {"scale": "fp32", "length": "i32"}
        )
        out = triton.run(source, *arguments, has="wgmma cp.async.bulk.tensor", num_warps=8)
    else:
        out = triton.run_case(case, *arguments, has="wgmma" if "90" in case else "mma.sync")

    weights = np.exp(q.astype(float) @ k.astype(float).swapaxes(1, 2) * scale)
    weights /= weights.sum(2, keepdims=True)
    # The kernel rounds the weights and then the result to f16, each by at most 2**-11.
    assert (np.abs(out - weights @ v) <= 2**-10 * (weights @ np.abs(v))).all()
