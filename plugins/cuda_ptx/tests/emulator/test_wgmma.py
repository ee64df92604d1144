import numpy as np
import pytest

import coopmat as cm

TYPES = {"s8": cm.i8, "u8": cm.u8, "s32": cm.i32}
# The ISA's canonical layouts for 16-bit elements, in bytes: the sizes and strides of the modes
# of M or N, and those of k. L and S are the descriptor's leading and stride offsets.
L, S = 2048, 1024
CANONICAL = {
    ("k", 0): ([(8, 16), (8, S)], [(8, 2), (2, L * 4)]),
    ("mn", 0): ([(8, 2), (8, S)], [(8, 16), (2, L * 4)]),
    **{("k", n): ([(8, n), (8, S)], [(16, 2)]) for n in (32, 64, 128)},
    **{("mn", n): ([(n // 2, 2), (128 // n, L)], [(8, n), (2, S)]) for n in (32, 64, 128)},
}


def _dtype(name):
    return TYPES.get(name) or getattr(cm, name)


def _offsets(modes):
    found = np.zeros(1, int)
    for size, stride in modes:
        found = (np.arange(size)[:, None] * stride + found).ravel()
    return found


def _image(matrix, major, span):
    """16 KiB of shared memory that hold `[M or N, k]`, and the descriptor less its address."""
    rows, ks = map(_offsets, CANONICAL[major, span])
    places = rows[: len(matrix), None] + ks
    places ^= (places // 128 % max(span // 16, 1)) * 16
    image = np.zeros(8192, np.uint16)
    image[places // 2] = np.ascontiguousarray(matrix).view(np.uint16)
    leading = L if span else 4 * L
    return image, leading >> 4 << 16 | S >> 4 << 32 | [0, 128, 64, 32].index(span) << 62


def _held(matrix, run):
    """`[thread, element]` of a matrix of 64 rows, of which a register or two holds `run` cells."""
    parts = matrix.reshape(4, 2, 8, -1, 4, run)  # warp, lower half, group, step, lane, cell
    return np.ascontiguousarray(parts.transpose(0, 2, 4, 3, 1, 5)).reshape(128, -1)


@pytest.fixture
def check(run, on_a_boundary):
    """Runs one instruction on `a @ b.T + c`, and compares the bits."""

    def check(types, a, b, c, wanted, tail, layout=("k", 128), registers=False, **options):
        (of_a, first), (of_b, second) = _image(a, *layout), _image(b, *layout)
        shared = on_a_boundary(np.concatenate([of_a, of_b]).reshape(16, 128, 8).swapaxes(0, 1))
        lhs, sums = on_a_boundary(_held(a, 4 // a.itemsize)), on_a_boundary(_held(c, 2))
        names = [f"%r{n}" for n in range(sums[0].nbytes // 4)]
        quad, shape = "{%r40, %r41, %r42, %r43}", f"m64n{len(b)}k{a.shape[1]}"
        body = [
            "mov.u32 %r50, smem; mad.lo.s32 %r50, %t, 16, %r50;",
            *(
                f"ld.global.v4.b32 {quad}, [%at0+{16 * n}];"
                f"st.shared.v4.b32 [%r50+{2048 * n}], {quad};"
                for n in range(16)
            ),
            f"fence.proxy.async; bar.sync 0; ld.global.v4.b32 {quad}, [%at1];",
            *(f"ld.global.b32 {name}, [%at2+{4 * n}];" for n, name in enumerate(names)),
            f"wgmma.fence.sync.aligned; wgmma.mma_async.sync.aligned.{shape}.{types}",
            f"{{{', '.join(names)}}}, {quad if registers else first + 64},",
            f"{second + 1088}, {tail};",
            "wgmma.commit_group.sync.aligned;",
            options.pop("meanwhile", ""),
            "wgmma.wait_group.sync.aligned 0;",
            *(f"st.global.b32 [%at2+{4 * n}], {name};" for n, name in enumerate(names)),
        ]
        run("\n".join(body), shared, lhs, sums, threads=128, shared=32768, **options)
        return sums if wanted is None else np.testing.assert_array_equal(sums, _held(wanted, 2))

    return check


def _operands(types, n):
    rng, (d, a, b) = np.random.default_rng(0), map(_dtype, types.split(".")[:3])
    k = 32 // a.itemsize
    drawn = [
        rng.integers(-4 * (x is not cm.u8), 5, shape)
        for x, shape in [(a, (64, k)), (b, (n, k)), (d, (64, n))]
    ]
    return [x.astype(type_.numpy) for x, type_ in zip(drawn, (a, b, d))], drawn


@pytest.mark.parametrize("layout", CANONICAL, ids=str)
def test_each_canonical_layout_is_read(check, layout):
    given, (a, b, c) = _operands("f32.bf16.bf16", 64)
    flag = int(layout[0] == "mn")
    check("f32.bf16.bf16", *given, a @ b.T + c, f"1, 1, 1, {flag}, {flag}", layout)


@pytest.mark.parametrize("registers", [False, True])
@pytest.mark.parametrize(
    "types",
    ["f16.f16.f16", "f32.f16.f16", "f32.tf32.tf32", "f32.e4m3.e5m2", "f16.e5m2.e4m3", "s32.u8.s8"],
)
def test_each_type_multiplies_with_a_in_registers_or_shared_memory(check, types, registers):
    given, (a, b, c) = _operands(types, 24)
    tail = "1" if "s32" in types else "1, 1, 1" + ", 0" * (2 - registers) * types.endswith(".f16")
    check(types, *given, a @ b.T + c, tail, registers=registers)


def test_the_scales_drop_the_accumulator_and_negate(check):
    (x, y, c), (a, b, _) = _operands("f32.f16.f16", 8)
    check("f32.f16.f16", x, y, np.full_like(c, np.nan), -a @ b.T, "0, -1, 1, 0, 0")


@pytest.mark.parametrize(("suffix", "total"), [("", -(2**31) + 31), (".satfinite", 2**31 - 1)])
def test_integers_wrap_or_saturate(check, suffix, total):
    a, c = np.ones((64, 32), np.int8), np.full((64, 8), 2**31 - 1, np.int32)
    check(f"s32.s8.s8{suffix}", a, a[:8], c, np.full_like(c, total), "1")


def test_writing_a_register_of_a_before_the_wait_is_reported(check):
    given, _ = _operands("s32.s8.s8", 8)
    with pytest.raises(cm.SimulationError, match="%r41 is written before the wgmma"):
        check("s32.s8.s8", *given, None, "1", registers=True, meanwhile="mov.b32 %r41, 0;")


@pytest.mark.parametrize(
    ("name", "out"),
    [
        ("e4m3", "f32"),
        ("e5m2", "f32"),
        ("f16", "f32"),
        ("f16", "f16"),
        ("bf16", "f32"),
        ("tf32", "f32"),
    ],
)
def test_bit_exact_gives_the_bits_that_an_h100_gave(check, shared, name, out):
    """The sets of fp8 were measured on `wgmma`, and the others on the same unit through `wmma`."""
    vectors = np.load(shared / "data" / "hardware_vectors" / f"H100_{name}_{out}.npz")
    dtype, wide, differs = _dtype(name), _dtype(out).numpy, False
    tail = "1, 1, 1" + ", 0, 0" * (dtype.itemsize == 2)
    diagonal = _held(np.eye(64, dtype=bool), 2)
    order = _held(np.diag(np.arange(64)), 2)[diagonal]
    for first in range(0, 500, 64):
        a, b, c, d = (vectors[key][np.arange(first, first + 64) % 500] for key in "abcd")
        a, b = (np.pad(x, [(0, 0), (0, 32 // x.itemsize - x.shape[1])]) for x in (a, b))
        given = f"{out}.{name}.{name}", a, b, np.diag(c.view(wide)), None, tail
        found = check(*given, bit_exact=True)[diagonal]
        np.testing.assert_array_equal(found.view(d.dtype), d[order])
        differs = differs or (check(*given)[diagonal] != found).any()
    assert differs or out == "f16"


def test_bit_exact_refuses_a_form_that_has_not_been_measured(check):
    given, _ = _operands("f16.e4m3.e4m3", 8)
    with pytest.raises(cm.UnsupportedError, match="has not been measured"):
        check("f16.e4m3.e4m3", *given, None, "1, 1, 1", bit_exact=True)
