"""A pipeline's stages, and the two barriers of each that hand it between producer and consumers.

`full` completes a phase when the producer has arrived and its bytes have landed. `empty` completes
one when each consumer warp of the cluster has let go, as the producer may write to every block's.
"""

from __future__ import annotations

from dataclasses import dataclass

import coopmat as cm
from coopmat import ir
from coopmat.ir import ops
from coopmat.sdk import Lowering
from coopmat_cuda_ptx.hopper import ptx
from coopmat_cuda_ptx.hopper.maps import Declined, Mapped
from coopmat_cuda_ptx.hopper.panels import LEAST_ROW_BYTES, Panels

WAIT = "mbarrier.try_wait.parity.shared::cta.b64"
_BARRIER_BYTES = 8


@dataclass(frozen=True)
class Cluster:
    """Whether a launch has two blocks in each is decided as it starts."""

    size: ir.Expr
    rank: ir.Expr


@dataclass(frozen=True)
class Operand:
    stage: ops.Stage
    advances: int  # the axis along which the pipeline moves
    mapped: Mapped
    panels: Panels

    @staticmethod
    def of(b: Lowering, stage: ops.Stage, advances: int) -> Operand:
        mapped, shape = Mapped.of(b, stage.source), (stage.rows, stage.cols)
        panels = Panels(shape[1 - mapped.inner], shape[mapped.inner], stage.memory.dtype)
        if panels.lines % 8 or panels.row_bytes < LEAST_ROW_BYTES:
            raise Declined(
                f"a tile of {stage.source.memory.name} needs a multiple of 8 rows, "
                f"each a multiple of {LEAST_ROW_BYTES} bytes"
            )
        return Operand(stage, advances, mapped, panels)


class Ring:
    """Each thread keeps its own place in it, from one tile of the result to the next."""

    def __init__(self, b: Lowering, operands: tuple[Operand, ...], stages: int, cluster: Cluster):
        self.b, self.operands, self.stages, self.cluster = b, operands, stages, cluster
        self.memories = [x.panels.reserve(b, f"{x.stage.memory.name}s", stages) for x in operands]
        self.addresses = [ptx.address(b, memory) for memory in self.memories]
        self._slot, self._phase = b.variable("stage", cm.i32), b.variable("phase", cm.i32)
        b.write(self._slot, 0)
        b.write(self._phase, 0)
        self._barriers = ptx.address(b, b.shared("barriers", cm.u64, 2 * stages))

    def full(self, slot: ir.Scalar) -> ir.Expr:
        return self._barriers + slot * _BARRIER_BYTES

    def empty(self, slot: ir.Scalar) -> ir.Expr:
        return self.full(slot + self.stages)

    def initialise(self) -> None:
        b = self.b
        for slot in range(self.stages):
            for at, count in (
                (self.full(slot), 1),
                (self.empty(slot), self.cluster.size * b.warps),
            ):
                ptx.do(b, "mbarrier.init.shared::cta.b64 [{0}], {1}", at, count)

    @property
    def slot(self) -> ir.Expr:
        return self.b.assume(self.b.read(self._slot), 0, self.stages - 1)

    @property
    def previous(self) -> ir.Expr:
        return self.b.select(self.slot == 0, self.stages - 1, self.slot - 1)

    def wait_until_full(self) -> None:
        self._wait(self.full(self.slot), self.b.read(self._phase))

    def wait_until_empty(self) -> None:
        # On a new barrier, the phase before the first counts as complete.
        self._wait(self.empty(self.slot), self.b.read(self._phase) ^ 1)

    def _wait(self, barrier: ir.Expr, parity: ir.Expr) -> None:
        b = self.b
        with b.region(repeats=True) as body:
            done = ptx.get(b, cm.boolean, WAIT + " {0}, [{1}], {2}", barrier, parity)
            b.branch(done, lambda: b.emit(ops.Jump, "break"))
        b.emit(ops.Loop, tuple(body))

    def release(self, slot: ir.Expr, wanted: ir.Scalar = True) -> None:
        """Lane r tells block r."""
        b, at, lane = self.b, self.empty(slot), self.b.lane_id.to(cm.i32)

        def arrive() -> None:
            if self.cluster.size.constant:
                ptx.do(b, "mbarrier.arrive.shared::cta.b64 _, [{0}]", at)
                return
            there = ptx.get(b, cm.i32, "mapa.shared::cluster.u32 {0}, {1}, {2}", at, lane)
            ptx.do(b, "mbarrier.arrive.shared::cluster.b64 _, [{0}]", there)

        b.branch((lane < self.cluster.size) & wanted, arrive)

    def drain(self) -> None:
        """Waits for every stage to come back, after which no other block will reach into this."""
        with self.b.loop(0, self.stages):
            self.wait_until_empty()
            self.advance()

    def advance(self) -> None:
        b, slot = self.b, self.slot
        wraps, phase = slot == self.stages - 1, b.read(self._phase)
        b.write(self._slot, b.select(wraps, 0, slot + 1))
        b.write(self._phase, b.select(wraps, phase ^ 1, phase))
