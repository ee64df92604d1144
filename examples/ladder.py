"""What the numbered examples share: their command line, their sizes and a stopwatch."""

import argparse
import timeit
from collections.abc import Callable

import coopmat as cm


def chosen_device(description: str | None) -> cm.Device:
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--device", help="such as cpu, cuda:0, sim:sm_80 or emu:gfx942")
    try:
        return cm.device(parser.parse_args().device)
    except cm.CoopmatError as error:
        raise SystemExit(str(error)) from None


def extents(device: cm.Device) -> tuple[int, int, int]:
    """m, n and k: worth timing on hardware, and elsewhere small, with tiles over every edge."""
    if device.evidence != "hardware":
        return 100, 72, 80
    return (512, 512, 512) if device.name.startswith("cpu") else (2048, 2048, 2048)


def report(device: cm.Device, launch: Callable[[], object], operations: int) -> None:
    """Call it once the result is checked. That first launch compiled, so these only run."""
    if device.evidence != "hardware":
        print(f"right on {device.name} ({device.evidence}, so not timed)")
        return

    def finish() -> None:
        launch()
        device.synchronize()  # a launch on a GPU returns before the kernel ends

    seconds = min(timeit.repeat(finish, number=1, repeat=10))
    print(
        f"right on {device.name}: {seconds * 1e3:.3g} ms, {operations / seconds / 1e9:,.0f} GFLOP/s"
    )
