"""An accumulator's way out: through a swizzled buffer of each warp's own, and from there by TMA.

The warp goes on to its next tile while the last boxes leave, and waits for no other warp.
"""

from __future__ import annotations

import functools

from coopmat import ir
from coopmat.ir import ops, walk
from coopmat.sdk import CellFunction, Lowering, Registers, fragments
from coopmat_cuda_ptx.hopper import ptx, survey
from coopmat_cuda_ptx.hopper.maps import Declined, Mapped, Maps
from coopmat_cuda_ptx.hopper.panels import ALIGNMENT, LEAST_ROW_BYTES, Panels
from coopmat_cuda_ptx.hopper.products import WARP_ROWS, accumulator_tiling

_BUFFERS = 2  # one is filled while the other leaves
_MOST_OPS_FOR_A_LOAD = 40


def room_needed(warps: int) -> int:
    return warps * _BUFFERS * WARP_ROWS * 128


def unordered(kernel: ir.Kernel) -> set[int]:
    """The `id` of each store that may land late, as nothing in the kernel can tell."""
    everything = list(walk.walk(kernel.body))
    if survey.returns_early(kernel) or any(map(survey.orders_threads, everything)):
        return set()
    loops = [op for op in everything if isinstance(op, ops.For | ops.Loop | ops.Pipeline)]
    repeated = set(map(id, walk.walk(loops)))
    users = [x.id for op in everything for x in walk.uses(op) if isinstance(x, ir.Memory)]
    return {
        id(op)
        for op in everything
        if isinstance(op, ops.FragmentStore)
        and id(op) not in repeated
        and users.count(op.view.memory.id) == 1
    }


def _mostly_indexes(op: ops.FragmentStore) -> bool:
    """Whether a copy of its function for tiles inside the edges, which clamps no index, pays."""
    body = list(walk.walk(op.function.body)) if op.function else []
    return 0 < len(body) <= _MOST_OPS_FOR_A_LOAD * sum(isinstance(x, ops.Load) for x in body)


class Stores:
    def __init__(self, b: Lowering, maps: Maps, warp: ir.Expr, room: int) -> None:
        self.b, self.maps, self.warp, self.room = b, maps, warp, room
        self._allowed = unordered(maps.kernel)
        self._used = False

    def take(self, op: ops.FragmentStore) -> bool:
        b, home, memory = self.b, self.b.home(op.fragment), op.view.memory
        tiling = accumulator_tiling(op.fragment, b.warps)
        whole = (tiling.warp_shape[0] * b.warps, tiling.warp_shape[1]) == op.fragment.shape
        if not (isinstance(home, Registers) and home.tiling == tiling and whole):
            return False
        if memory.space != "global":
            return False
        try:
            mapped, box = self._plan(op)
            corner = mapped.corner(b)
        except Declined as reason:
            b.notes[f"{memory.name} is stored without TMA: {reason}"] = None
            return False
        b.notes[f"{memory.name} is stored by TMA"] = None
        self.room -= b.warps * _BUFFERS * box.bytes + ALIGNMENT
        self._used, view = True, b.window(op.view).cut(*op.fragment.shape)
        buffers = box.reserve(b, "result_tiles", b.warps * _BUFFERS)
        store = functools.partial(self._store, op, home, mapped, box, buffers, corner)
        edge = functools.partial(store, [n - 1 for n in view.shape])
        last = [b.expr(n - 1) for n in op.fragment.shape]
        inner = view.holds(*last) & _mostly_indexes(op)
        b.branch(inner, lambda: store(last), lambda: b.branch(view.holds(0, 0), edge))
        return True

    def finish(self) -> None:
        """A block's shared memory must outlast the copies from it."""
        if self._used:
            ptx.by_one_lane(self.b, lambda: ptx.do(self.b, "cp.async.bulk.wait_group 0"))

    def _plan(self, op: ops.FragmentStore) -> tuple[Mapped, Panels]:
        mapped, dtype = Mapped.of(self.b, op.view), op.view.memory.dtype
        line = Panels(WARP_ROWS, op.fragment.cols, dtype)
        box = Panels(WARP_ROWS, line.width, dtype)
        for holds, otherwise in (
            (id(op) in self._allowed, "something in the kernel may depend on when it lands"),
            (mapped.inner == 1, "it is column-major"),
            (all(mapped.origin.to_edge), "the slice ends before the array does"),
            (dtype.itemsize > 1 and box.row_bytes >= LEAST_ROW_BYTES, "its rows are too narrow"),
            (
                mapped.is_aligned(self.b, mapped.origin.shape[mapped.order[0]]),
                "its rows may end off a multiple of 16 bytes",
            ),
            (self.b.warps * _BUFFERS * box.bytes <= self.room, "shared memory is full"),
        ):
            if not holds:
                raise Declined(otherwise)
        return mapped, box

    def _store(
        self,
        op: ops.FragmentStore,
        home: Registers,
        mapped: Mapped,
        box: Panels,
        memory: ir.Memory,
        corner: list[ir.Expr],
        last: list[ir.Expr],
    ) -> None:
        b, atoms, tiling = self.b, fragments.read_atoms(self.b, home), home.tiling
        function = op.function and CellFunction(b, op.function)
        base, result = ptx.address(b, memory), b.window(op.view).memory
        tensor_map = self.maps.address(b, mapped, (box.width, box.lines))
        text = f"cp.async.bulk.tensor.{len(corner)}d.global.shared::cta.bulk_group"
        text += f" [{{1}}, {ptx.vector(2, len(corner))}], [{{0}}]; cp.async.bulk.commit_group"
        firsts = [(row, col) for row, col in tiling.corners() if col % box.width == 0]

        def send(row: int, col: int, buffer: ir.Expr) -> None:
            at = corner[0] + col, corner[1] + self.warp * tiling.warp_shape[0] + row, *corner[2:]
            given = base + buffer * box.bytes, tensor_map, *at
            ptx.by_one_lane(b, lambda: ptx.do(b, text, *given, changes=[result]))

        for number, (row, col) in enumerate(firsts):
            part = {(row, col + i): atoms[row, col + i] for i in range(0, box.width, 8)}
            if function and not function.is_identity:  # a box at a time, for the registers' sake
                part = fragments.apply(b, function, tiling, [part], last, storing=True)
            cells = [atom.to(box.dtype) for atom in part.values()]
            if number == 0 or number >= _BUFFERS:
                self._wait_until_read(_BUFFERS - 1 if number else 0)
            buffer = self.warp * _BUFFERS + number % _BUFFERS
            _fill(b, box, memory, buffer.to(b.index) * box.size, cells)
            ptx.publish(b)
            send(row, col, buffer)

    def _wait_until_read(self, pending: int) -> None:
        b = self.b
        ptx.by_one_lane(b, lambda: ptx.do(b, f"cp.async.bulk.wait_group.read {pending}"))
        b.barrier("warp")


def _fill(
    b: Lowering, box: Panels, memory: ir.Memory, start: ir.Expr, atoms: list[ir.Expr]
) -> None:
    """Stores a row of 16x8 atoms."""
    if box.dtype.itemsize == 2:
        for i in range(0, len(atoms), 2):
            box.store(b, memory, start, (0, 8 * i), b.pick(atoms[i : i + 2]))
        return
    first = start + b.lane_id // 4 * box.width + b.lane_id % 4 * 2
    for i, atom in enumerate(atoms):
        for half in (0, 1):
            b.store(memory, first + 8 * (half * box.width + i), atom[2 * half : 2 * half + 2])
