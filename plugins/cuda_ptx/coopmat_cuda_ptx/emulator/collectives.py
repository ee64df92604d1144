"""Barriers, shuffles and elections."""

from __future__ import annotations

import numpy as np

from coopmat.sdk import barrier_hold
from coopmat_cuda_ptx.emulator import barriers
from coopmat_cuda_ptx.emulator.decoder import LANES, Action, Decoder, Instruction, Machine


def _whole_warp(it: Instruction, members: str) -> None:
    if it.number(members) & 0xFFFFFFFF != 0xFFFFFFFF:
        it.refuse("masks that leave out some lanes of the warp")


def _barrier(it: Instruction) -> Action:
    if it.name == "bar" and it.take("warp"):
        it.need("sync")
        _whole_warp(it, *it.operands(1))
        return lambda m: m.engine.warp_barrier(m.mask)
    if it.name == "barrier":
        it.take("aligned")
        if it.take("cluster"):
            return barriers.of_cluster(it)
    it.take("cta")
    if it.frame.concurrent:
        return barriers.named(it)
    it.need("sync")
    it.number(*it.operands(1))
    it.gate = lambda m: barrier_hold(m.engine, m.mask)
    return lambda m: m.engine.barrier(m.mask)


def _shuffle(it: Instruction) -> Action:
    it.need("sync")
    mode, type_ = it.need("up", "down", "bfly", "idx"), it.need("b32")
    outs, *given, members = it.operands(5)
    _whole_warp(it, members)
    value, choice, limits = (it.source(text, type_) for text in given)
    out, _, flag = outs.partition("|")
    write, write_flag = it.destination(out, type_), it.destination(flag or "_", "pred")

    def shuffle(m: Machine) -> None:
        lane, step = m.engine.thread_id % LANES, choice(m) & 31
        clamp, segment = limits(m) & 31, limits(m) >> 8 & 31
        first = lane & segment
        bound = first | clamp & ~segment
        if mode in ("up", "down"):
            wanted = lane - step if mode == "up" else lane + step
        else:
            wanted = lane ^ step if mode == "bfly" else first | step & ~segment
        valid = wanted >= bound if mode == "up" else wanted <= bound
        moved = m.engine.shuffle(value(m)[..., None], np.where(valid, wanted, lane), m.mask)
        write(m, moved[..., 0])
        write_flag(m, valid)

    return shuffle


def _elect(it: Instruction) -> Action:
    it.need("sync")
    outs, members = it.operands(2)
    _whole_warp(it, members)
    out, _, flag = outs.partition("|")
    write, write_flag = it.destination(out, "b32"), it.destination(flag, "pred")

    def elect(m: Machine) -> None:
        m.engine.whole_warps(m.mask, "an election")
        write(m, np.zeros((1, 1), np.uint32))
        write_flag(m, m.engine.thread_id % LANES == 0)

    return elect


DECODERS: dict[str, Decoder] = {
    "bar": _barrier,
    "barrier": _barrier,
    "shfl": _shuffle,
    "elect": _elect,
}
