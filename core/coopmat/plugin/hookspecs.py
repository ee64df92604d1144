"""The hooks. Their docstrings are the manual for a plugin's author.

A plugin is a module that an entry point of the group `coopmat` names. It implements
`PluginHooks`. For each target it gives a back end: an object that implements `BackendHooks`.

A lowering hook gets `lowering`, the builder that it writes ops with. It returns True if it has
done the work. It returns None, having emitted nothing, to get core's default, which is derived
from the layouts in the table. No hook of a back end may open a device: users compile without one.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import pluggy

if TYPE_CHECKING:
    from coopmat import ir
    from coopmat.capability import AttentionProblem, MatmulProblem, MmaSpec, Schedule, Target
    from coopmat.compiler.cells import CellFunction
    from coopmat.compiler.homes import Home
    from coopmat.compiler.lowering import Lowering
    from coopmat.dtypes import DType
    from coopmat.layout import Tiling
    from coopmat.runtime.array import Array
    from coopmat.runtime.compiled import Binary, Compiled
    from coopmat.runtime.device import Device

# A plugin's module sets `COOPMAT_API` to the one it is written for. It rises with each change to
# the hooks, `coopmat.sdk` or `coopmat.ir` that could break a plugin.
API_VERSION = 1

hookspec = pluggy.HookspecMarker("coopmat")
hookimpl = pluggy.HookimplMarker("coopmat")  # Marks a function or method as a hook.


class PluginHooks:
    """What a plugin offers. Importing its module must not load a driver or a compiler."""

    @hookspec
    def coopmat_targets(self) -> Sequence[str] | None:
        """The names of the targets to list. `coopmat_backend` may accept more."""

    @hookspec(firstresult=True)
    def coopmat_backend(self, name: str) -> object | None:
        """The back end for that target, or None if it is not this plugin's. Called once."""

    @hookspec
    def coopmat_devices(self) -> Sequence[str] | None:
        """The names of the devices that are present: none, if the driver is missing."""

    @hookspec(firstresult=True)
    def coopmat_device(self, name: str) -> Device | None:
        """That device, or None if the name is not this plugin's. Called once.

        Raise `DeviceError` if the name is this plugin's but the device cannot be opened.
        """

    @hookspec(firstresult=True)
    def coopmat_dlpack_device(self, device_type: int, index: int) -> str | None:
        """The name of the device that holds another library's array, if it is this plugin's."""

    @hookspec
    def coopmat_array_protocols(self) -> Mapping[str, Callable[[Any], Array]] | None:
        """Ways to read other libraries' arrays that lack DLPack. Called once.

        An object that has the attribute which a key names is an array. The key's function
        describes its memory, without a copy, as an `Array` whose `foreign` is true.
        """

    @hookspec(firstresult=True)
    def coopmat_empty_like(self, item: Any, shape: tuple[int, ...], dtype: DType) -> Any:
        """A new array for a result, of the library and on the device that `item` is of and on.

        None, if `item` is not this plugin's. If it is nobody's, the result is an `Array`.
        """

    @hookspec(firstresult=True)
    def coopmat_host_function(self, source: str, name: str) -> int | None:
        """Compiles LLVM IR for this process, and gives the address of the function `name` in it.

        The code calls Python's C API, and must stay loaded. With it, core repeats calls more
        quickly on every device whose programs have `coopmat_bind`.
        """


class BackendHooks:
    """How kernels are compiled for one target. Only the table is required."""

    @hookspec(firstresult=True)
    def coopmat_table(self) -> Target | None:
        """The target's instructions and limits."""

    @hookspec(firstresult=True)
    def coopmat_matmul_schedule(self, target: Target, problem: MatmulProblem) -> Schedule | None:
        """The tile, warps and stages for `cm.matmul`. Each new answer costs a compilation."""

    @hookspec(firstresult=True)
    def coopmat_attention_schedule(
        self, target: Target, problem: AttentionProblem
    ) -> Schedule | None:
        """The same for `cm.attention`. The tile is queries by keys by the padded size of a key.

        Default: the largest that fits the target's shared memory.
        """

    @hookspec(firstresult=True)
    def coopmat_kernel(self, lowering: Lowering, kernel: ir.Kernel) -> bool | str | None:
        """Lowers the whole kernel, for a back end that adds warps or setup of its own around it.

        Default: `lowering.lower(kernel.body)`. This hook alone may give up half way, by returning
        the reason as text: core drops what it wrote, notes the reason, and takes the default.
        """

    @hookspec(firstresult=True)
    def coopmat_declare_fragment(
        self, lowering: Lowering, fragment: ir.Fragment, tiling: Tiling, block_wide: bool
    ) -> Home | None:
        """Where `fragment` lives. Called once for each, before any op on it.

        `tiling` is the one that suits the instructions chosen for it. The default is
        `Registers`: a variable for each atom. Core's other defaults work on those alone, so a
        back end with homes of another kind implements every hook that they can reach.
        """

    @hookspec(firstresult=True)
    def coopmat_fill(self, lowering: Lowering, fragment: Home, value: ir.Expr) -> bool | None:
        """Sets every cell to `value`, which has the fragment's type."""

    @hookspec(firstresult=True)
    def coopmat_load(
        self, lowering: Lowering, fragment: Home, view: ir.Window, fill: ir.Expr
    ) -> bool | None:
        """Fills `fragment` from the corner of `view`, converting to the fragment's type.

        Cells past the view's edge become `fill`. The view is no larger than the fragment.
        Default: one guarded load for each run of neighbouring cells in a lane.
        """

    @hookspec(firstresult=True)
    def coopmat_store(
        self, lowering: Lowering, fragment: Home, view: ir.Window, function: CellFunction | None
    ) -> bool | None:
        """Stores the cells that lie inside `view`, converting to the view's type.

        If there is a `function`, its result is stored. Call it only with positions inside the
        view, which is no larger than the fragment.
        """

    @hookspec(firstresult=True)
    def coopmat_cast(self, lowering: Lowering, fragment: Home, source: Home) -> bool | None:
        """Copies `source` to `fragment`, which may have another type, role and layout.

        For the manual level, one of the two is `Registers` whatever homes the back end uses.
        """

    @hookspec(firstresult=True)
    def coopmat_map(
        self, lowering: Lowering, fragment: Home, sources: Sequence[Home], function: CellFunction
    ) -> bool | None:
        """Sets each cell from the same cell of `sources`, one of which may be `fragment`.

        A source of one row or one column is repeated to fit.
        """

    @hookspec(firstresult=True)
    def coopmat_reduce(
        self,
        lowering: Lowering,
        fragment: Home,
        source: Home,
        axis: int,
        function: CellFunction,
        identity: ir.Expr,
    ) -> bool | None:
        """Folds `source` along `axis` by `function.joined`, in any order and in `fragment`'s type.

        Default: within each lane, then by shuffles, then among warps through shared memory.
        """

    @hookspec(firstresult=True)
    def coopmat_execute(
        self,
        lowering: Lowering,
        spec: MmaSpec,
        a: Home,
        b: Home,
        acc: Home,
        scales: Sequence[ir.Expr],
    ) -> bool | None:
        """Adds `a @ b` to `acc`, covering them with `spec`. `scales` are as for `ops.Mma`.

        Default: an `Mma` op for each triple of atoms, for the emitter to write out. If
        `spec.is_emulated`, nothing in the table fits the types, and the default is multiply-adds.
        """

    @hookspec(firstresult=True)
    def coopmat_tiles(self, lowering: Lowering, op: ir.ops.Tiles) -> bool | None:
        """Binds `op.corner` and lowers `op.body` so that each tile runs once, on any grid.

        A shape may have more tiles than an index can count. The default runs them all, and
        `blocks.tile_counts` makes such a launch fail.
        """

    @hookspec(firstresult=True)
    def coopmat_pipeline(self, lowering: Lowering, op: ir.ops.Pipeline) -> bool | None:
        """For each step, brings two tiles near, calls `bind_stage` and lowers `op.body`.

        Tiles are zero past the edges of their sources. Default: one buffer for each in shared
        memory, filled by plain loads and stores between barriers.
        """

    @hookspec(firstresult=True)
    def coopmat_block_mma(
        self, lowering: Lowering, op: ir.ops.BlockMma, spec: MmaSpec
    ) -> bool | None:
        """Adds `op.a @ op.b` to the block's accumulator, with every thread taking part.

        Default: each warp loads its share through `coopmat_load`, one instruction deep at a
        time, and calls `coopmat_execute`. `op.a` is a view, or a fragment of the block's.
        """

    @hookspec(firstresult=True)
    def coopmat_simulate_intrinsic(self, name: str, args: Sequence[Any]) -> Sequence[Any] | None:
        """The results of an `Intrinsic` op for the simulator, as arrays like `args`."""

    @hookspec(firstresult=True)
    def coopmat_emit(self, kernel: ir.Kernel) -> str | None:
        """The source text for a lowered kernel. It must need no vendor's tool."""

    @hookspec(firstresult=True)
    def coopmat_assembler(self) -> str | None:
        """Identifies the tool behind `coopmat_assemble`, so that a new one is not given the
        old one's cached results. Raise `UnsupportedError`, saying what to install, without it.
        """

    @hookspec(firstresult=True)
    def coopmat_assemble(self, source: str) -> Binary | None:
        """Machine code for what `coopmat_emit` wrote, and the tool's figures for it."""

    @hookspec(firstresult=True)
    def coopmat_describe(self, compiled: Compiled) -> dict[str, Any] | None:
        """What another program must know to launch the kernel, such as its bindings.

        `coopmat emit --output FILE` writes it as JSON to `FILE.json`, beside the source or binary.
        """
