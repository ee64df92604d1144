"""Seeded products of many shapes, strides and types, inside buffers that must stay untouched."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import coopmat as cm
from coopmat import testing

from .kernels import EMULATOR

TILES = [(64, 32, 4), (64, 48, 4), (128, 32, 4), (128, 64, 8), (192, 16, 12)]
TYPES = [cm.f16, cm.bf16, cm.f32, cm.e4m3, cm.i8]
CANARY = 77


class Case:
    """Most choices keep to what TMA takes, so that the rare ones are met one at a time."""

    def __init__(self, seed):
        self.random, dtype = np.random.default_rng(seed), TYPES[seed % len(TYPES)]
        (rows, cols, warps), batch = self.one_of(TILES), self.one_of([(), (), (2,), (2, 2)])
        tile = cm.Shape(rows, cols, self.one_of([32, 64, 128]) // dtype.itemsize)
        m, n, k = self.size(rows, 2), self.size(cols, 2), self.size(tile.k, 4)
        turned = [self.one_of([False, True]) if dtype.bits == 16 else x for x in (False, True)]
        self.a = self.operand((*batch, m, k), dtype, turned[0])
        self.b = self.operand((*batch, k, n), dtype, turned[1])
        result = cm.i32 if dtype.is_integer else self.one_of([cm.f16, cm.f32])  # both are exact
        self.out, self.around = self.placed((*batch, m, n), result, self.rarely(), CANARY)
        how = {"splits": 2} if self.rarely() else {"splits": 1, "grid": self.one_of([1, 2, 3, 50])}
        self.options = {
            "out": self.out,
            "c": self.one_of([None, self.out]),
            "precision": "tf32" if dtype is cm.f32 else None,
            "schedule": cm.Schedule(tile, warps, self.one_of([1, 2, 3]), **how),
        }

    def one_of(self, options):
        return options[self.random.integers(len(options))]

    def rarely(self):
        return bool(self.random.random() < 0.05)

    def size(self, tile, most):
        size = int(self.random.integers(2, most * tile))
        return self.one_of([size, cm.cdiv(size, 16) * 16, cm.cdiv(size, tile) * tile])

    def placed(self, shape, dtype, turned, filler):
        """A view of small whole numbers, and the buffer whose other cells are `filler`."""
        axes = np.arange(len(shape))
        axes[-2:] = axes[-2:][:: -1 if turned else 1]
        self.random.shuffle(axes[:-1])
        *outer, length = (shape[axis] for axis in axes)
        padded = [*(n + 2 for n in outer), cm.cdiv(length, 16) * 16 + 32 + self.rarely()]
        buffer, first = np.full(padded, filler, dtype.numpy), 16 + self.rarely()
        view = buffer[*(slice(1, -1) for _ in outer), first : first + length]
        view = np.flip(view, self.one_of(axes)) if self.rarely() else view
        view[...] = self.random.integers(-2, 3, view.shape)
        return view.transpose(np.argsort(axes)), buffer

    def operand(self, shape, dtype, turned):
        view, _ = self.placed(shape, dtype, turned, CANARY if dtype.is_integer else np.nan)
        if self.rarely():  # lines that overlap
            step, (lines, length) = 16 // dtype.itemsize, shape[-2:][:: -1 if turned else 1]
            cells = self.random.integers(-2, 3, step * lines + length).astype(dtype.numpy)
            codes = cells.view(f"u{dtype.itemsize}")
            windows = np.lib.stride_tricks.sliding_window_view(codes, length)[::step][:lines]
            view = (windows.T if turned else windows).view(dtype.numpy)
        repeats = [self.one_of([False, False, True]) for _ in shape[:-2]] + [self.rarely(), False]
        view = np.broadcast_to(view, shape)[*(slice(1 if x else None) for x in repeats)]
        return np.broadcast_to(view, shape)

    def notes(self):
        return "\n".join(cm.matmul.compile(self.a, self.b, target="sm_90a", **self.options).notes)

    def check(self, device):
        expected = testing.reference(self.a, self.b, c=self.options["c"])

        cm.matmul(self.a, self.b, device=device, **self.options)

        assert_array_equal(self.out, expected)
        self.out[...] = CANARY
        assert_array_equal(self.around, CANARY)


SEEDS = range(30)


@pytest.mark.parametrize(
    "seed", [*SEEDS[:5], *(pytest.param(x, marks=pytest.mark.slow) for x in SEEDS[5:])]
)
def test_a_product_is_exact_and_writes_only_its_result(seed):
    Case(seed).check(EMULATOR)


@pytest.mark.slow
def test_the_seeds_reach_this_path_and_each_way_of_leaving_it():
    notes = [Case(seed).notes() for seed in SEEDS]

    assert sum("with wgmma" in x for x in notes) >= len(SEEDS) // 2
    for way in ("stored by TMA", "may end off a multiple", "multicast", "without wgmma"):
        assert any(way in x for x in notes), way
