"""No main loop of `cm.matmul` or `cm.attention` has a bank conflict, under any schedule."""

import dataclasses
import itertools

import numpy as np
import pytest

import coopmat as cm
from coopmat.plugin import backend
from coopmat.sdk import MatmulProblem, Swizzle

slow = pytest.mark.slow
SIZES = [
    *((n, n, 4096) for n in (4096, 1536, 1152, 768, 512, 256, 128, 16)),
    *((few, many, 4096) for few in (1, 16, 32) for many in (1024, 8192, 65536)),
    (8192, 8, 4096),
]


def conflicts_in_loop(run, step):
    """Those that one more step adds to what `run(depth)` has."""

    def count(depth):
        with cm.profile() as counted:
            run(depth)
        assert counted.total.shared_read
        return counted.total.bank_conflicts

    return (longer := count(2 * step)) and longer - count(step)


def schedules(arch, a, b, operands, orders, aligned=True):
    """Each that the target gives for these types, over products of many sizes."""
    acc = cm.i32 if a.is_integer else cm.f64 if a is cm.f64 else cm.f32
    strides = 1 if orders[0] == "C" else 4096, 1 if orders[1] == "F" else 4096
    problems = (
        MatmulProblem(1, *size, a, b, operands, acc, aligned, None, strides) for size in SIZES
    )
    choose = backend(arch).hooks.coopmat_matmul_schedule
    found = dict.fromkeys(choose(target=cm.target(arch), problem=x) for x in problems)
    return [dataclasses.replace(x, splits=1) for x in found]


def in_matmul(arch, schedule, make, **options):
    """`make(m, n, k)` gives the operands. Only `emu:` runs Hopper's own path."""
    tile, device = schedule.tile, f"{'emu' if arch == 'sm_90a' else 'sim'}:{arch}"
    return conflicts_in_loop(
        lambda k: cm.matmul(*make(tile.m, tile.n, k), schedule=schedule, device=device, **options),
        tile.k,
    )


def dense(dtype, orders, extra=0):
    return lambda m, n, k: (
        np.zeros(shape, dtype.numpy, order)
        for shape, order in zip([(m + extra, k + extra), (k + extra, n + extra)], orders)
    )


def cases():
    """All the schedules of the main types on sm_80, and a third of the others."""
    yield "sm_80", cm.f16, "CC", slice(0, 2)
    for dtype, orders in itertools.product([cm.f16, cm.i8, cm.e4m3], ["CC", "FF"]):
        yield pytest.param("sm_80", dtype, orders, slice(None), marks=slow)
    others = [("sm_80", x) for x in (cm.bf16, cm.tf32, cm.f32, cm.f64)]
    others += [("sm_70", cm.f16), ("sm_70", cm.e4m3), ("sm_75", cm.f16), ("sm_75", cm.i8)]
    others += [("sm_86", cm.f16), ("sm_89", cm.e4m3), ("sm_90a", cm.bf16), ("sm_120a", cm.e5m2)]
    for (arch, dtype), orders in itertools.product(others, ["CC", "FF"]):
        yield pytest.param(arch, dtype, orders, slice(None, None, 3), marks=slow)


@pytest.mark.parametrize(("arch", "dtype", "orders", "chosen"), list(cases()), ids=str)
def test_a_matmul_has_none(arch, dtype, orders, chosen):
    stored, precision = (cm.f32, "tf32") if dtype is cm.tf32 else (dtype, None)
    for schedule in schedules(arch, stored, stored, (dtype, dtype), orders)[chosen]:
        assert not in_matmul(arch, schedule, dense(stored, orders), precision=precision), schedule


@slow
@pytest.mark.parametrize("dtype", [cm.f16, cm.i8, cm.e4m3, cm.f32], ids=str)
def test_an_unaligned_matmul_has_none(dtype):
    for schedule in schedules("sm_80", dtype, dtype, (dtype, dtype), "CC", aligned=False)[::2]:
        assert not in_matmul("sm_80", schedule, dense(dtype, "CC", -1)), schedule


@slow
@pytest.mark.parametrize(
    ("arch", "name", "element", "dtype"),
    [
        ("sm_80", "mxfp4", cm.e2m1, cm.bf16),
        ("sm_80", "mxfp4", cm.e2m1, cm.f16),
        ("sm_86", "nvfp4", cm.e2m1, cm.f16),
        ("sm_90a", "mxfp8", cm.e4m3, cm.bf16),
    ],
    ids=str,
)
def test_a_quantised_matmul_has_none(arch, name, element, dtype):
    def make(m, n, k):
        data = np.zeros((n, k * element.bits // 8), np.uint8)
        scales = np.ones((n, k // (16 if name == "nvfp4" else 32)), np.uint8)
        return np.zeros((m, k), dtype.numpy), cm.Quantized.from_parts(name, data, scales).T

    operands = dtype, dtype if name == "nvfp4" else cm.bf16
    for schedule in schedules(arch, dtype, element, operands, "CF"):
        assert not in_matmul(arch, schedule, make), schedule


@slow
@pytest.mark.parametrize(
    ("arch", "dtype", "size", "queries", "masked"),
    [
        *(("sm_80", cm.f16, size, 128, False) for size in (32, 64, 96, 128, 256)),
        *(("sm_80", cm.bf16, 128, queries, queries > 32) for queries in (1, 32, 128)),
        ("sm_80", cm.f32, 64, 1, False),
        ("sm_80", cm.f32, 96, 32, False),
        *((arch, cm.f16, 64, 128, False) for arch in ("sm_70", "sm_75", "sm_90a")),
    ],
    ids=str,
)
def test_attention_has_none(arch, dtype, size, queries, masked):
    def run(keys):
        q, k = (np.zeros((1, 1, n, size), dtype.numpy) for n in (queries, keys))
        mask = np.ones((queries, keys), bool) if masked else None
        cm.attention(q, k, k, mask=mask, device=f"emu:{arch}")

    assert not conflicts_in_loop(run, 128)


def test_the_count_sees_a_loop_without_its_swizzle(monkeypatch):
    monkeypatch.setattr(Swizzle, "spreading", lambda *_: None)
    schedule = cm.Schedule(cm.Shape(16, 16, 64), 1, 7, splits=1)  # which nothing else has compiled
    assert in_matmul("sm_80", schedule, dense(cm.f16, "CC")) > 0
