"""The suite can fail: a quick case catches each broken plugin, and says what is wrong."""

import contextlib
import os

import pytest

from coopmat_conformance.workers import Pool

F32, I8 = "row/mma8.f32", "row/mma8.i8"

CAUGHT = {
    "swapped-lanes": (f"{F32}/positions/probed-acc-cells", "Lanes with wrong cells: 1-2, 5-6"),
    "swapped-lanes-of-b": (f"{F32}/positions/probed-b-cells", "differ from the declared layout"),
    "swapped-lanes-of-a": (f"{F32}/values/exact", "bits 0 and 1 of the row are swapped"),
    "k-order": (f"{F32}/values/exact", "k order: bit 1 of k is flipped"),
    "half-of-k": (f"{F32}/values/exact", "only the first 4 steps of k"),
    "dropped-c": (f"{F32}/values/exact", "C is dropped"),
    "subtracts": (f"{F32}/values/exact", "the sign of the product"),
    "unsigned-a": (f"{I8}/values/exact", "A is read with the wrong signedness"),
    "tf32-for-f32": ("fragment/f32-stays-f32", "tf32 for f32"),
    "flushes-subnormals": (f"{F32}/values/subnormals", "is 0.0, not"),
    "nan-as-zero": (f"{F32}/values/nan", "not nan"),
    "refuses-a-row": (f"{I8}/values/exact", "UnsupportedError: this instruction is not written"),
    "bad-source": (f"{I8}/values/exact", "cc failed"),
    "ignored-stride": (f"{F32}/global/col-padded-aligned", "an edge or a stride is ignored"),
    "load-past-the-edge": (f"{F32}/edges/row", "an edge or a stride is ignored"),
    "store-past-the-edge": (f"{F32}/edges/row", "written outside the view"),
    "transposed-store": (f"{F32}/values/exact", "the result is transposed"),
    "ignored-fill": (f"{F32}/fragments/fill-and-apart", "A filled"),
    "missing-barrier": ("threads/block-barrier/i32", "are wrong"),
    "missing-warp-barrier": ("threads/warp-barrier/i32", "are wrong"),
    "shuffle-of-own-lane": ("threads/shuffle/f32", "Lanes with wrong cells"),
    "atomic-gives-zero": ("atomic/i32/add-global", "the old values"),
    "shift-wraps": ("arithmetic/i32/shl", ", not 0, for "),
    "min-drops-nan": ("arithmetic/f32/min", "not nan, for nan"),
    "unfused-fma": ("arithmetic/f32/fma", "are wrong"),
    "no-saturation": ("convert/f32/to-i32", "not 2147483647"),
    "continue-breaks": ("control/break-and-continue", "are wrong"),
    "disowns-f16": ("fragment/f16-f16-f32/5x7x3-tiles", "UnsupportedError"),
    "does-nothing": (f"{F32}/values/exact", "never written"),
    "one-block": ("arithmetic/i32/add", "never written"),
    "spoils-an-input": (f"{F32}/values/exact", "written to the read-only argument 0"),
    "binds-once": ("repeated/launch/device-row-tight-aligned", "never written"),
    "crash": ("atomic/i32/add-global", "it crashed: Segmentation fault"),
    "hang": ("atomic/i32/add-global", "it hung: no answer in 3 s"),
}


@pytest.mark.parametrize("fault", CAUGHT)
def test_a_quick_case_catches_the_fault(broken, fault):
    case, words = CAUGHT[fault]
    with contextlib.closing(Pool(fault, None, 3 if fault == "hang" else 60)) as pool:
        assert case in [name for name, quick, _ in pool.open()[1] if quick]
        result = pool.run(case)
    assert result.outcome == "failed"
    assert words in result.explanation()


def test_those_cases_pass_without_the_fault(broken):
    with contextlib.closing(Pool("sound", None, 60)) as pool:
        results = [pool.run(case) for case in {case for case, _ in CAUGHT.values()}]
    assert [result for result in results if result.outcome != "passed"] == []


def test_a_worker_that_has_ended_leaves_no_file_open(broken):
    """A device that fails thousands of cases would otherwise end the run for want of files."""
    counts = []
    with contextlib.closing(Pool("sound", None, 60)) as pool:
        for _ in range(2):
            assert pool.run("control/assert-fails").outcome == "passed"  # which spoils a worker
            counts.append(len(os.listdir("/dev/fd")))  # noqa: PTH208
    assert counts[0] == counts[1]
