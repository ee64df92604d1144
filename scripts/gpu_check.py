"""Runs every GPU test, then the benchmarks on each kind of GPU, within ten minutes.

The arguments are the folders of the distributions that are installed.
"""

import subprocess
import sys
import time

import coopmat as cm

SECONDS = 540  # which leaves a minute for installing


def main() -> None:
    deadline = time.monotonic() + SECONDS
    hardware = [device for device in cm.devices() if device.evidence == "hardware"]
    gpus = {
        (device.target.name, device.description): device.name
        for device in reversed(hardware)
        if device.name != "cpu"
    }
    if not gpus:
        sys.exit(
            "gpu-check needs a GPU, and no installed plugin has found one.\n"
            "Check the driver. `coopmat targets` lists the devices and any broken plugin."
        )
    folders = ["core/tests", "tests", *(folder for folder in sys.argv[1:] if folder != ".")]
    commands = [["pytest", "-m", "gpu", *folders]]
    commands += [["benchmarks", "--device", name] for name in gpus.values()]
    failed = []
    for position, command in enumerate(commands):
        line = " ".join(["python -m", *command])
        print(f"\n$ {line}", flush=True)
        # What hangs must leave some time for those after it.
        limit = deadline - time.monotonic() - 120 * (position < len(commands) - 1)
        try:
            subprocess.run([sys.executable, "-m", *command], check=True, timeout=max(limit, 1))
        except subprocess.CalledProcessError:
            failed.append(f"failed: {line}")
        except subprocess.TimeoutExpired:
            failed.append(f"ran out of time: {line}")
    sys.exit("\n".join(failed) or None)


if __name__ == "__main__":
    main()
