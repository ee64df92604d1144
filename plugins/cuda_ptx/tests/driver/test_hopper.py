"""The stand-in's H100: the first use's check, tensor maps, clusters and falling back."""

import re
import warnings
from unittest import mock

import numpy as np
import pytest
from cuda.bindings import driver as cu
from numpy.testing import assert_array_equal

import coopmat as cm
from coopmat import testing
from coopmat_cuda_ptx.device import open_device
from coopmat_cuda_ptx.drivers import mapped
from coopmat_cuda_ptx.hopper import patience
from coopmat_cuda_ptx.hopper.launch import TensorMap

from .tools import call, integers, primary_context, product

A, B = integers(128, 64), integers(64, 64)
FIRST_USE = [("cm_first_use", True, 2), ("cm_first_use", True, 1)]
through_bindings = pytest.mark.parametrize("device", ["cuda:1"], indirect=True)


def paths(stand_in):
    """For each launch: its kernel, whether it had wgmma, and its cluster."""
    return [
        (x.function.entry.name, "wgmma" in x.function.module.text, x.cluster[0])
        for x in stand_in.launches
    ]


@through_bindings
def test_the_first_use_is_checked_once_and_warm_launches_encode_nothing(device, stand_in):
    unused = open_device(device.name)
    a, b, out = unused.array(A), unused.array(B), unused.empty((128, 64), cm.f16)
    assert not stand_in.launches

    cm.matmul(a, b, out=out)
    for alpha in (2, 1):
        cm.matmul(a, b, out=out, alpha=alpha)
    stand_in.calls.clear()
    cm.matmul(a, b, out=out)

    assert [name for name in stand_in.calls if "Ctx" not in name] == ["cuLaunchKernelEx"]
    assert paths(stand_in) == [*FIRST_USE, *[("cm_matmul", True, 2)] * 4]
    assert_array_equal(out.numpy(), product(A, B))


@through_bindings
def test_each_launch_has_the_maps_of_its_own_arrays(device, stand_in):
    lefts = [integers(rows, 64, seed=seed) for rows in (128, 192) for seed in (1, 2, 3)]

    results = [cm.matmul(device.array(a), device.array(B)) for a in lefts]

    for a, result in zip(lefts, results):
        assert_array_equal(result.numpy(), product(a, B))
    assert [cluster for *_, cluster in paths(stand_in)[-6:]] == [2, 2, 2, 1, 1, 1]


FAULTS = {
    "a wrong product": ("1, 1, 0, 1;", "1, -1, 0, 1;", "cells of a small product were wrong"),
    "a wrong A from registers": (r"(\}, %\w+, %\w+), 1, 1, 0;", r"\1, -1, 1, 0;", "were wrong"),
    "a barrier that never opens": ("\tmbarrier.arrive.shared::cluster", "// ", "did not end"),
    "a driver that cannot read it": (".version 8.0", ".version 9.9", "UNSUPPORTED_PTX_VERSION"),
    "too few registers": (".maxnreg 168", ".maxnreg 160", "fewer registers"),
}


@through_bindings
@pytest.mark.parametrize("fault", FAULTS)
def test_a_failed_check_warns_once_and_leaves_a_device_that_works(device, stand_in, fault):
    (old, new, cause), unused = FAULTS[fault], open_device(device.name)
    stand_in.rewrite = lambda text: re.sub(old, new, text)

    with pytest.MonkeyPatch.context() as patch, warnings.catch_warnings(record=True) as caught:
        patch.setattr(patience, "PATIENCE", 200)
        warnings.simplefilter("always")
        results = [cm.matmul(A, b, device=unused) for b in (B, np.asfortranarray(B))]

    (warning,) = caught
    assert "uses mma.sync" in str(warning.message) and cause in str(warning.message)
    assert paths(stand_in)[-2:] == [("cm_matmul", False, 1)] * 2
    assert_array_equal(results, [product(A, B)] * 2)


Q = np.random.default_rng(0).standard_normal((1, 1, 128, 64)).astype(np.float16)


def attend(device):
    schedule = cm.Schedule(cm.Shape(128, 128, 64), warps=8, stages=3)
    found = cm.attention(Q, Q, Q, schedule=schedule, device=device)
    expected = testing.attention_reference(Q, Q, Q)
    testing.assert_within(found, expected.out, expected.out_bound)


@through_bindings
def test_taking_turns_is_checked_once_before_the_first_attention(device, stand_in):
    unused = open_device(device.name)

    cm.matmul(A, B, device=unused)
    for _ in range(2):
        attend(unused)

    before = [*FIRST_USE, ("cm_matmul", True, 2), ("cm_attend", True, 2)]
    assert paths(stand_in) == [*before, *[("cm_attend", True, 1)] * 2]
    assert "bar.arrive" in stand_in.launches[3].function.module.text


@through_bindings
@pytest.mark.parametrize(
    ("old", "new", "count", "cause"),
    [
        (r"\tmbarrier.arrive\S* %promise.*\n\tbar.arrive.*", "", 1, "a wait in a small attention"),
        (r"(?s)(.*)\tmbarrier.arrive\S* %promise[^;]*;\n\tbar.arrive[^;]*;", r"\1", 1, "a wait in"),
        ("ex2.approx.ftz", "abs", 0, "cells of a small attention were wrong"),
    ],
    ids=["no first turn", "no turn after a tile", "wrong weights"],
)
def test_attention_that_would_hang_or_be_wrong_falls_back(device, stand_in, old, new, count, cause):
    unused = open_device(device.name)
    cm.matmul(A, B, device=unused)
    stand_in.rewrite = lambda text: re.sub(old, new, text, count=count)

    with (
        mock.patch.object(patience, "PATIENCE", 200),
        # Tiles that nobody waits for have long landed when a block gives up, but it has no clock.
        mock.patch("coopmat.sim.concurrent.ConcurrentEngine.finish"),
        pytest.warns(RuntimeWarning, match=cause),
    ):
        attend(unused)

    assert paths(stand_in)[-2:] == [("cm_attend", True, 2), ("cm_attend", False, 1)]


@through_bindings
@pytest.mark.parametrize("dtype", ["tf32", "e4m3", "i8"])
@pytest.mark.parametrize("works", [True, False])
def test_each_width_is_checked_before_its_first_product(device, stand_in, dtype, works):
    unused, stored = open_device(device.name), getattr(cm, dtype.replace("tf", "f"))
    a, b, _ = testing.exact_inputs(64, 64, 128, stored)
    cm.matmul(A, B, device=unused)
    if not works:  # each instruction drops the sum so far
        stand_in.rewrite = lambda text: re.sub(
            r"(wgmma.mma_async.*\}, %\w+, %\w+), %\w+", r"\1, 0", text
        )

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        found = cm.matmul(a, np.asfortranarray(b), precision="tf32", device=unused)

    testing.assert_matmul_equal(found, a, b)
    assert [x[:2] for x in paths(stand_in)[3:]] == [
        ("cm_first_use_of_type", True),
        ("cm_matmul", works),
    ]
    assert [f"small {dtype} product were wrong" in str(x.message) for x in caught] == [True] * (
        not works
    )


@through_bindings
def test_a_repeated_call_makes_its_own_copies_and_its_own_choice_of_product(device, stand_in):
    x, random = integers(64, 128), np.random.default_rng(0)
    limits = {"_LEAST_SIDE": 64, "_LEAST_WORK": 1}

    for spread in (2, 60, 2, 60, 2, 60):
        data, scales = (
            random.integers(0, n, (64, k), np.uint8) for n, k in ((256, 64), (spread, 4))
        )
        w = cm.Quantized.from_parts("mxfp4", device.array(data), device.array(scales + 100))
        with mock.patch.multiple("coopmat.ops.realign", **limits):
            found = cm.matmul(device.array(x), w.T, out_dtype=cm.f32)

        assert [wgmma for _, wgmma, _ in paths(stand_in)[-5:]] == [False, False, False, True, False]
        testing.assert_matmul_close(found.numpy(), x, w.dequantize().numpy().T)


@through_bindings
def test_a_wait_that_would_hang_after_the_last_result_fails_the_check(device, stand_in):
    last_wait = r"(?s)(.*)(mbarrier.test_wait.parity\S* (%\w+),[^;]*;)"
    stand_in.rewrite = lambda text: re.sub(last_wait, r"\1\2 mov.pred \3, 0;", text)

    with mock.patch.object(patience, "PATIENCE", 200), pytest.warns(match="did not end"):
        found = cm.matmul(A, B, device=open_device(device.name))

    assert_array_equal(found, product(A, B))


@through_bindings
def test_a_first_use_inside_a_capture_is_checked_beside_it(device, stand_in):
    unused, mode = open_device(device.name), cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_GLOBAL
    a, b, out = unused.array(A), unused.array(B), unused.array(np.zeros((128, 64), np.float16))
    with primary_context(1):
        stream = call(cu.cuStreamCreate, 0)
        call(cu.cuStreamBeginCapture, stream, mode)
        cm.matmul(a, b, out=out, stream=stream)
        graph = call(cu.cuStreamEndCapture, stream)

        assert len(stand_in.objects[int(graph)]) == 1 and not out.numpy().any()
        replay = call(cu.cuGraphInstantiate, graph, 0)
        call(cu.cuGraphLaunch, replay, stream)
        assert_array_equal(out.numpy(), product(A, B))
        assert call(cu.cuThreadExchangeStreamCaptureMode, mode) == mode
        call(cu.cuGraphExecDestroy, replay)
        call(cu.cuGraphDestroy, graph)
        call(cu.cuStreamDestroy, stream)

    assert not stand_in.refusals
    assert paths(stand_in) == [*FIRST_USE, ("cm_matmul", True, 2)]


@through_bindings
def test_arrays_that_tma_cannot_describe_fall_back_for_that_launch(device, stand_in):
    a, b = device.array(A), device.array(B)

    repeated = [cm.matmul(a, b.viewed((64, 64), (0, 1))) for _ in range(3)][-1]
    plain = cm.matmul(a, b)

    assert_array_equal(repeated.numpy(), product(A, np.broadcast_to(B[0], B.shape)))
    assert_array_equal(plain.numpy(), product(A, B))
    assert [wgmma for _, wgmma, _ in paths(stand_in)[-2:]] == [False, True]


@through_bindings
def test_an_array_whose_map_the_driver_refuses_falls_back_too(device, stand_in):
    a, b = device.array(A), device.array(B)
    cm.matmul(a, b)

    with mock.patch.object(stand_in, "least_stride", 128):
        results = [cm.matmul(a.viewed((128, 64), (8, 1)), b).numpy() for _ in range(3)]

    windows = np.lib.stride_tricks.sliding_window_view(A.ravel(), 64)[::8][:128]
    assert_array_equal(results, [product(windows, B)] * 3)
    assert [wgmma for _, wgmma, _ in paths(stand_in)[-4:]] == [True, False, False, False]


@through_bindings
def test_a_first_use_whose_maps_are_refused_has_not_passed(device, stand_in):
    with (
        mock.patch.object(stand_in, "least_stride", 1024),
        pytest.warns(RuntimeWarning, match="refused a tensor map"),
    ):
        found = cm.matmul(A, B, device=open_device(device.name))

    assert_array_equal(found, product(A, B))


@through_bindings
def test_the_bit_that_older_drivers_set_wrongly_is_cleared_for_small_arrays(device, stand_in):
    def bit(version, rows):
        stand_in.version, stand_in.map_bits = version, 1 << 85
        try:
            given = TensorMap(1, version << 8, (64, rows), (128,), (64, 8), 3)
            return int.from_bytes(mapped.encoded(device.driver, given, 2), "little") >> 85 & 1
        finally:
            del stand_in.version, stand_in.map_bits

    assert [bit(13010, 8), bit(13010, 2048), bit(13020, 8)] == [0, 1, 1]


@pytest.mark.parametrize("device", ["pycuda:1", "cuda:1+mma"], indirect=True)
def test_pycuda_and_a_restricted_device_use_mma_sync(device, stand_in):
    assert_array_equal(cm.matmul(A, B, device=device), product(A, B))
    assert paths(stand_in) == [("cm_matmul", False, 1)]
