"""`coopmat targets`."""

from __future__ import annotations

from typing import Annotated, Any

import typer

import coopmat as cm
from coopmat.cli.installed import Installed
from coopmat.cli.output import JsonFlag, json_text, print_table


def targets(
    name: Annotated[str | None, typer.Argument(help="A target, such as sm_80.")] = None,
    as_json: JsonFlag = False,
) -> None:
    """List the targets and devices, or one target's instructions."""
    if name is None:
        _list_all(as_json)
    else:
        _list_table(cm.target(name), as_json)


def _list_all(as_json: bool) -> None:
    installed = Installed()
    listed: list[dict[str, Any]] = [
        {
            "name": target.name,
            "lanes": target.lanes,
            "instructions": len(target.mma),
            "shared_bytes": target.shared_bytes,
            "description": target.description,
        }
        for target in installed.targets
    ]
    devices = [
        {
            "name": device.name,
            "target": device.target.name,
            "evidence": device.evidence,
            "description": device.description,
        }
        for device in installed.devices
    ]
    if as_json:
        print(json_text({"targets": listed, "devices": devices, "broken": installed.broken}))
        return
    print_table(
        ["target", "lanes", "instructions", "shared bytes", "description"],
        [list(row.values()) for row in listed],
    )
    print_table(
        ["device", "target", "evidence", "description"], [list(row.values()) for row in devices]
    )
    print("\nsim:NAME simulates any target. `coopmat targets NAME` lists its instructions.")
    installed.print_broken()


def _list_table(target: cm.Target, as_json: bool) -> None:
    if as_json:
        print(json_text(target.model_dump(mode="json")))
        return
    print(f"{target.name}: {target.description}")
    print(f"{target.lanes} lanes a warp, {target.shared_bytes:,} bytes of shared memory a block")
    print_table(
        ["shape", "a", "b", "acc", "scales", "native", "instruction"],
        [
            (
                *(spec.shape, spec.a, spec.b, spec.acc),
                spec.scales and f"{spec.scales.count} {spec.scales.dtype}",
                "yes" if spec.native else "no",
                spec.instruction,
            )
            for spec in (*target.mma, *target.group_mma)
        ],
    )
