"""Random products whose arrays touch a page that cannot be read, so a stray access is a crash.

A seed draws what makes a kernel, and then many sizes for it.
"""

import ctypes
import itertools
import mmap
import random

import numpy as np
import pytest

import coopmat as cm
from coopmat.sdk import MatmulProblem, Schedule
from coopmat_cpu_llvm import processors, schedules

pytestmark = pytest.mark.skipif(not hasattr(mmap, "PROT_READ"), reason="needs mprotect")

LEVELS = [x for x in ("avx2", "sse2") if processors.named(x).features <= processors.host().features]
TYPES = [(x, x) for x in (cm.f32, cm.f32, cm.bf16, cm.bf16, cm.f16, cm.f64, cm.i8, cm.u8, cm.i16)]
TYPES += [(cm.i32, cm.i32), (cm.u8, cm.i8), (cm.i8, cm.u8), (cm.f32, cm.bf16), (cm.i8, cm.f32)]
TYPES += [(cm.e4m3, cm.e4m3), (cm.bf16, cm.e5m2), (cm.e2m3, cm.e3m2), (cm.e2m1, cm.f16)]
FORMATS = {  # the type of a cell, the cells in a block, and the codes of the scales 1 and 2
    "mxfp4": (cm.e2m1, 32, (127, 128)),
    "nvfp4": (cm.e2m1, 16, (0x38, 0x40)),
    "mxfp6_e2m3": (cm.e2m3, 32, (127, 128)),
    "mxfp6_e3m2": (cm.e3m2, 32, (127, 128)),
    "mxfp8": (cm.e4m3, 32, (127, 128)),
    "mxfp8_e5m2": (cm.e5m2, 32, (127, 128)),
}
TYPES += [(x, name) for x in (cm.f32, cm.bf16) for name in ("mxfp4", *FORMATS)]
TYPES += [("mxfp4", cm.bf16), ("nvfp4", cm.f32), ("mxfp8", "mxfp4"), ("nvfp4", "nvfp4")]
# Whether it is stored by columns, and the steps between the lines and the cells of its memory.
LAYOUTS = [(False, 1, 1), (True, 1, 1)] * 4 + [(False, -1, 1), (True, -1, 1), (False, 2, 2)]
LAYOUTS += [(False, 1, -1), (True, 1, -3)]
REPEATED = [(False, 0, 1), (True, 0, 1), (False, 1, 0)]
EDGES = (1, 2, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128)
MOST_PRODUCTS, MOST_CELLS = 4_000_000, 200_000


def fenced(draw, count, dtype):
    """Bytes of all ones, which are NaN in most types, at one end of the pages that can be read."""
    size, page = count * dtype.itemsize, mmap.PAGESIZE
    room = cm.cdiv(size, page) * page
    whole = np.frombuffer(mmap.mmap(-1, room + 2 * page), np.uint8)
    whole[:] = 255
    for fence in (whole, whole[-page:]):
        assert not ctypes.CDLL(None).mprotect(ctypes.c_void_p(fence.ctypes.data), page, 0)
    return whole[page + draw.choice([0, room - size, room - size]) :][:size].view(dtype)


def placed(draw, values, layout):
    """A view with those values, or with repeats of them for a step of zero, and its memory."""
    by_columns, between, within = layout
    values = values.mT if by_columns else values
    lines, length = values.shape[1:]
    pitch = max(length * abs(within), 2) + draw.choice([0, 0, 3])
    steps = np.array([lines * pitch * abs(between) + 5, pitch * between, within])
    reach = steps * np.maximum(np.array(values.shape) - 1, 0)
    memory = fenced(draw, int(abs(reach).sum()) + 1, values.dtype)
    first, strides = -reach[reach < 0].sum() * values.itemsize, tuple(steps * values.itemsize)
    view = np.ndarray(values.shape, values.dtype, memory.view(np.uint8), first, strides)
    view[...] = values
    return view.mT if by_columns else view, memory


def cells(draw, shape, dtype):
    """Whole numbers, so that sums are exact, and at times one that is not finite."""
    rng = np.random.default_rng(draw.getrandbits(32))
    if dtype.is_integer:
        return rng.integers(max(dtype.min, -128), min(dtype.max, 255) + 1, shape).astype(
            dtype.numpy
        )
    values = rng.integers(-3, 4, shape).astype(np.float32)
    if dtype.bits >= 8 and values.size and draw.random() < 0.25:
        values.flat[draw.choice([0, -1, draw.randrange(values.size)])] = draw.choice(
            [np.nan, np.inf]
        )
    return values.astype(dtype.numpy)


def operand(draw, shape, kind, layout):
    """[batch, lines, k] in that type or format, and its values."""
    if kind not in FORMATS:
        view = placed(draw, cells(draw, shape, kind), layout)[0]
        return view, view.astype(float)
    (dtype, block, codes), (*outer, k) = FORMATS[kind], shape
    values = cells(draw, (*outer, k + k % 2 * (dtype.bits == 4)), dtype)
    data = values.view(np.uint8)
    data = data[..., ::2] | data[..., 1::2] << 4 if dtype.bits == 4 else data
    doubled = np.random.default_rng(k).integers(0, 2, (*outer, cm.cdiv(k, block)))
    data = placed(draw, data, (False, layout[1] or 1, 1))[0]
    scales = placed(draw, np.uint8(codes)[doubled], (layout[0], 1, layout[2] or 1))[0]
    factors = np.repeat(1 + doubled, block, -1)[..., :k]
    quantized = cm.Quantized.from_parts(kind, data, scales, shape=shape)
    return quantized, values[..., :k].astype(float) * factors


def tiles_of(acc, group):
    """Each tile that the schedule has for those sums."""
    sizes, found = (1, 3, 7, 12, 20, 30, 60, 140, 1000, 100_000), set()
    for m, n, k, *strides in itertools.product(sizes, sizes, sizes, (0, 1), (0, 1)):
        problem = MatmulProblem(1, m, n, k, acc, acc, (acc, acc), acc, True, 1, tuple(strides))
        found.add(schedules.matmul_schedule(problem, group, processors.host()).tile)
    return sorted(found, key=str)


def extents(draw, tile, batches, least):
    def extent(size):
        edge = draw.choice([*EDGES, size, size, 2 * size, draw.randrange(2 * size)])
        return max(edge + draw.choice([-1, 0, 1]), least)

    while True:
        batch, (m, n, k) = draw.choice(batches), map(extent, (tile.m, tile.n, tile.k))
        if batch * m * n * k <= MOST_PRODUCTS and batch * (m * n + (m + n) * k) <= MOST_CELLS:
            return batch, m, n, k


def check(seed, count, least=2):
    """Extents under 2 may be kernels of their own."""
    draw = random.Random(seed)
    device = type(cm.device("cpu"))(draw.choice(["cpu"] * 3 + [f"cpu:{x}" for x in LEVELS]))
    device.threads = 5
    kinds, extra = draw.choice(TYPES), draw.choice(["", "", "", "c", "c is out", "epilogue"])
    whole = all(x not in FORMATS and x.is_integer for x in kinds)
    acc = cm.i32 if whole else cm.f64 if cm.f64 in kinds else cm.f32
    result = draw.choice([acc, acc, cm.f64] if whole else [acc, acc, cm.f16, cm.bf16])
    layouts = [draw.choice(LAYOUTS + more) for more in (REPEATED, REPEATED, LAYOUTS[:1] * 12)]
    tile = draw.choice(tiles_of(acc, draw.choice([1, 4 if whole else 2])))

    batches = draw.choice([(1,), (2, 5)])
    for turn in range(count):
        batch, m, n, k = extents(draw, tile, batches, least)
        a, a_values = operand(draw, (batch, m, k), kinds[0], layouts[0])
        b, b_values = operand(draw, (batch, n, k), kinds[1], layouts[1])
        out, memory = placed(draw, cells(draw, (batch, m, n), result), layouts[2])
        with np.errstate(all="ignore"):
            options, expected = ending(draw, extra, out, a_values @ b_values.mT)
            expected = expected.astype(result.numpy).astype(float)
        grid = tuple(draw.choice([1, 1, 2, 3]) for _ in range(3))
        schedule = Schedule(tile, warps=1, grid=grid, splits=1)
        case = f"{seed, turn, device.name, kinds, result, extra, layouts, schedule, batch, m, n, k}"

        cm.matmul(a, b.mT, out=out, schedule=schedule, device=device, **options)

        np.testing.assert_array_equal(out.astype(float), expected, case)
        out[...] = np.full(out.itemsize, 255, np.uint8).view(out.dtype)
        assert (memory.view(np.uint8) == 255).all(), case


def ending(draw, extra, out, product):
    """The options of a call, and what they make of the product."""
    if not extra:
        return {}, product
    if extra == "epilogue":
        bias = placed(draw, cells(draw, (1, 1, out.shape[-1]), cm.i8), LAYOUTS[0])[0][0, 0]
        rows = np.arange(out.shape[1])[:, None]
        return {"epilogue": lambda x, row, col: x + bias[col] - row}, product + bias - rows
    c = out if extra == "c is out" else placed(draw, out, LAYOUTS[0])[0]
    return {"c": c, "alpha": 2, "beta": -1}, 2 * product - c.astype(float)


@pytest.mark.parametrize(
    "seed", [*range(3), *(pytest.param(x, marks=pytest.mark.slow) for x in range(3, 12))]
)
def test_random_products_are_exact_and_stay_inside_their_arrays(seed):
    check(seed, 12)
