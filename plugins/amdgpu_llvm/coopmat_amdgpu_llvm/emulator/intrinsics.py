"""What LLVM's intrinsics do, apart from the matrix ones."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable

import numpy as np

import coopmat as cm
from coopmat import ir
from coopmat_amdgpu_llvm.emulator import matrix
from coopmat_amdgpu_llvm.emulator.values import Action, Array, Call, Machine, Operand, signed


def _extreme(a: Array, b: Array, largest: bool) -> Array:
    """NaN wins, and -0 is less than +0."""
    first = (a > b if largest else a < b) | ((a == b) & (np.signbit(a) != largest))
    return np.where(first | np.isnan(a), a, b)


def _chosen_bytes(*words: Array) -> Array:
    """Each byte of the last word names a byte of the first two, the sign of one, 0 or 255."""
    high, low, names = (x.copy().view(np.uint8) for x in np.broadcast_arrays(*words))
    data = np.concatenate([low, high], 2)
    choices = [data, (data[..., 1::2] >> 7) * 255, low[..., :1] & 0, low[..., :1] | 255]
    return np.take_along_axis(np.concatenate(choices, 2), names.clip(0, 13), 2).view(np.uint32)


_PURE: dict[str, tuple[int, Callable[..., Array]]] = {
    **{name: ir.opcodes.ELEMENTWISE[name] for name in ("fma", "sqrt", "floor", "ceil", "trunc")},
    "amdgcn.exp2": (1, np.exp2),
    "roundeven": (1, np.rint),
    "canonicalize": (1, np.asarray),
    "amdgcn.perm": (3, _chosen_bytes),
    "fabs": (1, np.abs),
    "minimum": (2, functools.partial(_extreme, largest=False)),
    "maximum": (2, functools.partial(_extreme, largest=True)),
    "umin": (2, np.minimum),
    "umax": (2, np.maximum),
    "smin": (2, lambda a, b: np.minimum(signed(a), signed(b)).view(a.dtype)),
    "smax": (2, lambda a, b: np.maximum(signed(a), signed(b)).view(a.dtype)),
    "abs": (2, lambda a, _: np.abs(signed(a)).view(a.dtype)),
}


def _pure(call: Call, count: int, function: Callable[..., Array]) -> Action:
    reads = [argument.read for argument in call.given(count)]
    return lambda m: function(*(read(m) for read in reads))


def _saturated(call: Call, sign: str) -> Action:
    bits = call.returns.dtype
    dtype: cm.DType = getattr(cm, f"{sign}{8 * bits.itemsize}")
    return _pure(call, 1, lambda x: ir.opcodes.convert(x, dtype).view(bits))


def _number(function: Callable[[Machine], Array]) -> Callable[[Call], Action]:
    return lambda call: lambda m: function(m)[..., None].astype(np.uint32)


def _block_id(axis: int) -> Callable[[Call], Action]:
    return _number(lambda m: m.engine.block_id[axis])


def _first_lane(call: Call) -> Action:
    (value,) = call.given(1)

    def run(m: Machine) -> Array:
        first = m.engine.by_warp(m.mask[..., None]).argmax(2, keepdims=True)
        chosen = np.take_along_axis(m.engine.by_warp(value.read(m)), first, 2)
        result = chosen[:, :, 0].repeat(m.engine.lanes, 1)
        return result[:1] if (result == result[:1]).all() else result

    return run


def _permute(call: Call) -> Action:
    address, value = call.given(2)
    reach = 32 if call.it.chip.family == "RDNA3" else call.it.chip.lanes

    def run(m: Machine) -> Array:
        lanes = m.engine.thread_id // reach * reach + address.read(m)[..., 0] // 4 % reach
        return m.engine.shuffle(value.read(m), lanes, m.mask)

    return run


def _swap_halves(call: Call) -> Action:
    (value,) = call.given(1)
    if not call.it.chip.is_rdna:
        call.it.refuse(f"{call.name} on {call.it.chip.name}")
    return lambda m: m.engine.shuffle(value.read(m), m.engine.thread_id ^ 32, m.mask)


def _descriptor(call: Call) -> Action:
    """Held as a vector of the address and the size."""
    base, stride, size, _ = call.given(4)
    if stride.number(call.it):
        call.it.refuse("a buffer with a stride")
    return lambda m: np.concatenate(
        np.broadcast_arrays(base.read(m), size.read(m).astype(np.uint64)), 2
    )


def _in_buffer(call: Call, operands: list[Operand], size: int) -> Callable[[Machine], list[Array]]:
    """What gives the addresses of an access, and the threads for which it is in range."""
    buffer, offset, scalar_offset, _ = operands
    if scalar_offset.number(call.it):  # the chips differ in whether they check it
        call.it.refuse("a buffer access with a scalar offset")

    def locate(m: Machine) -> list[Array]:
        base, limit = np.moveaxis(signed(buffer.read(m)), 2, 0)
        at = offset.read(m)[..., 0].astype(np.int64)
        return [base + at, m.mask & (at + size <= limit)]

    return locate


def _buffer_load(call: Call) -> Action:
    kind = call.returns
    locate = _in_buffer(call, call.given(4), kind.size)

    def run(m: Machine) -> Array:
        addresses, inside = locate(m)
        return m.memory.load("global", addresses, kind.dtype, kind.width, inside, min(kind.size, 4))

    return run


def _buffer_store(call: Call) -> Action:
    value, *place = call.given(5)
    locate = _in_buffer(call, place, value.type.size)

    def run(m: Machine) -> None:
        addresses, inside = locate(m)
        m.memory.store("global", addresses, value.read(m), inside, min(value.type.size, 4))

    return run


def _nothing(call: Call) -> Action:
    return lambda m: None


def _barrier(call: Call) -> Action:
    return lambda m: m.engine.barrier(m.mask)


_DECODERS: dict[str, Callable[[Call], Action]] = {
    **{name: functools.partial(_pure, count=n, function=f) for name, (n, f) in _PURE.items()},
    "fptosi.sat": functools.partial(_saturated, sign="i"),
    "fptoui.sat": functools.partial(_saturated, sign="u"),
    "amdgcn.workitem.id.x": _number(lambda m: m.engine.thread_id),
    "amdgcn.wave.id": _number(lambda m: m.engine.thread_id // m.engine.lanes),
    **{f"amdgcn.workgroup.id.{name}": _block_id(axis) for axis, name in enumerate("xyz")},
    "amdgcn.readfirstlane": _first_lane,
    "amdgcn.ds.bpermute": _permute,
    "amdgcn.permlane64": _swap_halves,
    "amdgcn.make.buffer.rsrc": _descriptor,
    "amdgcn.raw.ptr.buffer.load": _buffer_load,
    "amdgcn.raw.ptr.buffer.store": _buffer_store,
    "amdgcn.s.barrier": _barrier,
    "amdgcn.s.barrier.signal": _nothing,
    "amdgcn.s.barrier.wait": _barrier,
    "amdgcn.wave.barrier": lambda call: lambda m: m.engine.warp_barrier(m.mask),
    "amdgcn.sched.barrier": _nothing,
}


def decode(call: Call) -> Action:
    name = call.name.removeprefix("@llvm.")
    if name.startswith(("amdgcn.wmma.", "amdgcn.mfma.")):
        return matrix.decode(call)
    name = re.sub(r"(\.(v\d+)?([ifp]|bf)\d+)+$", "", name)  # the types of an overloaded one
    return (_DECODERS.get(name) or call.it.refuse(f"the function {call.name}"))(call)
