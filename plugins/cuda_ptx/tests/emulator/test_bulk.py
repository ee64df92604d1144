import numpy as np
import pytest

import coopmat as cm
from coopmat_cuda_ptx.emulator import encode_tensor_map

UINT16, TFLOAT32 = 1, 11
LOAD = "shared::cta.global.tile.mbarrier::complete_tx::bytes"


def _map(array, box, data_type=UINT16, **options):
    sizes, strides = array.shape[::-1], array.strides[-2::-1]
    return encode_tensor_map(data_type, array.ctypes.data, sizes, strides, box[::-1], **options)


def _tensor(corner, map_=0):
    return f"[%map{map_}, {{{', '.join(map(str, corner[::-1]))}}}]"


@pytest.fixture
def loaded(run, on_a_boundary):
    """The bytes that one load leaves in shared memory, from `offset` on."""

    def loaded(whole, map_, corner, size, offset=0):
        out = on_a_boundary(np.zeros((size // 16, 16), np.uint8))
        body = f"""setp.eq.u32 %p0, %t, 0; @%p0 mbarrier.init.shared.b64 [smem+16384], 1;
            bar.sync 0; @%p0 cp.async.bulk.tensor.{len(corner)}d.{LOAD}
                [smem+{offset}], {_tensor(corner)}, [smem+16384];
            @%p0 mbarrier.arrive.expect_tx.shared.b64 %d1, [smem+16384], {size};
            again: mbarrier.try_wait.parity.shared.b64 %p1, [smem+16384], 0; @!%p1 bra again;
            mov.u32 %r4, smem; mad.lo.s32 %r4, %t, 16, %r4;
            ld.shared.v4.b32 {{%r0, %r1, %r2, %r3}}, [%r4+{offset}];
            st.global.v4.b32 [%at0], {{%r0, %r1, %r2, %r3}};"""
        run(body, out, whole, maps=[map_], threads=len(out), shared=16392)
        return out.ravel()

    return loaded


def _numbered(on_a_boundary, rank):
    """A tensor whose rows end inside a chunk, and the array that it is part of."""
    shape = (3, 4, 3, 5, 24)[-rank:]
    whole = on_a_boundary(np.arange(1, 1 + np.prod(shape), dtype=np.uint16).reshape(shape))
    return whole, whole[..., :19]


@pytest.mark.parametrize("rank", [1, 2, 3, 4, 5])
@pytest.mark.parametrize("corner", [(1, 2, 0, 3, 8), (-1, 0, 2, -2, -8), (0, 0, 0, 0, 24)])
def test_a_load_gives_the_box_with_zeros_outside_the_tensor(loaded, on_a_boundary, rank, corner):
    (whole, tensor), box = _numbered(on_a_boundary, rank), (2, 3, 2, 4, 16)[-rank:]
    corner = corner[-rank:]
    margins = [(2, 4)] * (rank - 1) + [(8, 24)]
    cut = [slice(at + low, at + low + n) for at, n, (low, _) in zip(corner, box, margins)]
    wanted = np.pad(tensor, margins)[tuple(cut)]

    found = loaded(whole, _map(tensor, box), corner, wanted.nbytes)

    np.testing.assert_array_equal(found.view(np.uint16), wanted.ravel())


@pytest.mark.parametrize("rank", [1, 2, 3, 4, 5])
def test_a_store_writes_only_what_is_inside_the_tensor(run, on_a_boundary, rank):
    (whole, tensor), box = _numbered(on_a_boundary, rank), (2, 3, 2, 4, 16)[-rank:]
    corner, wanted = (2, 2, 0, 3, 8)[-rank:], whole.copy()
    part = wanted[..., :19][tuple(slice(at, at + n) for at, n in zip(corner, box))]
    part[...] = np.arange(np.prod(box)).reshape(box)[tuple(map(slice, part.shape))]
    body = f"""mov.u32 %r0, smem; mad.lo.s32 %r0, %t, 2, %r0; st.shared.b16 [%r0], %t;
        fence.proxy.async; bar.sync 0; setp.eq.u32 %p0, %t, 0;
        @%p0 cp.async.bulk.tensor.{rank}d.global.shared::cta.bulk_group {_tensor(corner)}, [smem];
        cp.async.bulk.commit_group; cp.async.bulk.wait_group 0;"""

    run(body, whole, maps=[_map(tensor, box)], threads=int(np.prod(box)), shared=2048)

    np.testing.assert_array_equal(whole, wanted)


@pytest.mark.parametrize(("wait", "seen"), [("wait_group", 7), ("wait_group.read", 0)])
def test_a_store_is_visible_only_after_a_full_wait(run, on_a_boundary, wait, seen):
    tensor, out = on_a_boundary(np.zeros(8, np.uint16)), np.ones(1, np.uint16)
    body = f"""st.shared.v4.b32 [smem], {{7, 7, 7, 7}}; fence.proxy.async;
        cp.async.bulk.tensor.1d.global.shared::cta.bulk_group {_tensor([0])}, [smem];
        cp.async.bulk.commit_group; cp.async.bulk.{wait} 0;
        ld.global.b16 %h0, [%base0]; st.global.b16 [%base1], %h0;"""
    run(body, tensor, out, maps=[_map(tensor, [8])], threads=1, shared=16)
    assert (out[0], tensor[0]) == (seen, 7)


@pytest.mark.parametrize(("swizzle", "span"), [(1, 32), (2, 64), (3, 128)])
@pytest.mark.parametrize("offset", [0, 384])
def test_a_swizzle_goes_by_the_line_of_shared_memory(loaded, on_a_boundary, swizzle, span, offset):
    chunks = np.arange(64, dtype=np.uint16)
    tensor = on_a_boundary(np.repeat(chunks, 8).reshape(-1, span // 2))

    found = loaded(tensor, _map(tensor, tensor.shape, swizzle=swizzle), [0, 0], 1024, offset)

    lines = chunks // 8 + offset // 128
    np.testing.assert_array_equal(found.view(np.uint16)[::8], chunks ^ lines % (span // 16))


def test_element_strides_skip_rows(loaded, on_a_boundary):
    whole, _ = _numbered(on_a_boundary, 2)
    found = loaded(whole, _map(whole, (5, 8), element_strides=(1, 2)), [0, 8], 48)
    np.testing.assert_array_equal(found.view(np.uint16), whole[::2, 8:16].ravel())


def test_a_load_of_tf32_rounds_to_nearest_even(loaded, on_a_boundary):
    words = on_a_boundary(np.uint32([0x3F801000, 0x3F803000, 0x3F801001, 0x7FFFFFFF]))
    found = loaded(words, _map(words, [4], TFLOAT32), [0], 16)
    assert found.view(np.uint32).tolist() == [0x3F800000, 0x3F804000, 0x3F802000, 0x7FFFFFFF]


@pytest.mark.parametrize(
    ("corner", "offset", "rows", "complaint"),
    [
        ([0, 4], 0, 5, "multiple of 16 bytes along its rows"),
        ([0, 0], 64, 5, "aligned to 128 bytes"),
        ([0], 0, 5, "has 2 axes, not 1"),
        ([4, 0], 0, 6, "out of bounds"),
        ([0, 0], 16384, 5, "out of bounds"),
    ],
)
def test_a_copy_that_would_fault_is_reported(
    loaded, on_a_boundary, corner, offset, rows, complaint
):
    whole, _ = _numbered(on_a_boundary, 2)
    map_ = encode_tensor_map(UINT16, whole.ctypes.data, [24, rows], [48], [8, 2])
    with pytest.raises(cm.SimulationError, match=complaint):
        loaded(whole, map_, corner, 32, offset)


def test_other_bytes_are_not_taken_for_a_tensor_map(loaded):
    with pytest.raises(cm.SimulationError, match="not the generic address of a tensor map"):
        loaded(np.zeros(8), bytes(128), [0], 16)


@pytest.mark.parametrize(
    ("changed", "complaint"),
    [
        ({"data_type": 13}, "data type"),
        ({"address": 1032}, "aligned to 16"),
        ({"dims": [8] * 6, "strides": [16] * 5, "box": [8] * 6}, "rank"),
        ({"dims": [64, 0]}, "extent"),
        ({"dims": [64, 2**32 + 1]}, "extent"),
        ({"strides": [136]}, "multiple of 16"),
        ({"strides": [2**40]}, "below"),
        ({"strides": [-128]}, "stride"),
        ({"strides": []}, "each but the first"),
        ({"box": [64, 257]}, "from 1 to 256"),
        ({"box": [4, 8]}, "row of the box must be a multiple"),
        ({"swizzle": 2}, "swizzle's span"),
        ({"swizzle": 4}, "swizzle must be"),
        ({"element_strides": [1, 9]}, "from 1 to 8"),
        ({"interleave": 1}, "rank must be from 3"),
        ({"oob_fill": 1}, "only floats"),
    ],
)
def test_a_tensor_map_that_the_driver_would_refuse_is_refused(changed, complaint):
    good = {
        "data_type": 1,
        "address": 1024,
        "dims": [64, 2**32],
        "strides": [128],
        "box": [64, 256],
    }
    assert len(encode_tensor_map(**good, swizzle=3)) == 128
    with pytest.raises(cm.ArgumentError, match=complaint):
        encode_tensor_map(**good | changed)
