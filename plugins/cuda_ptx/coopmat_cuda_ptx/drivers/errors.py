"""The driver's errors, each with what to do about it."""

from __future__ import annotations

import coopmat as cm

ELSEWHERE = "Without a GPU, use device='cpu', or 'emu:sm_80' to run the PTX on an emulator."

_UPDATE = "Update the NVIDIA driver."
_RESTART = "CUDA stays unusable until the process is restarted."
_FAULT = (
    "A kernel has failed, perhaps one that was launched earlier. Run it with device='sim:sm_80', "
    f"which names the line. {_RESTART}"
)
_CONTEXT = "The context has been destroyed or reset, and its arrays and kernels with it."

# By the error's name, after CUDA_ERROR_.
_HINTS = {
    "NO_DEVICE": f"Check nvidia-smi and CUDA_VISIBLE_DEVICES. {ELSEWHERE}",
    "STUB_LIBRARY": "Take the CUDA toolkit's stubs folder out of LD_LIBRARY_PATH.",
    "SYSTEM_DRIVER_MISMATCH": "The driver's library and kernel module differ: reboot or reinstall.",
    "NOT_INITIALIZED": "CUDA does not survive fork(): start processes with the 'spawn' method.",
    "DEVICE_UNAVAILABLE": "Another process has this GPU to itself: see nvidia-smi.",
    "OUT_OF_MEMORY": "Drop the arrays that you no longer need, or work in smaller pieces.",
    "UNSUPPORTED_PTX_VERSION": f"The kernel needs a later PTX than this driver reads. {_UPDATE}",
    "JIT_COMPILER_NOT_FOUND": "Install the driver's libnvidia-ptxjitcompiler library.",
    "INVALID_PTX": f"{_UPDATE} If that does not help, report it with the kernel's .source.",
    "INVALID_HANDLE": "A stream must be alive, and belong to the context that the device runs in.",
    "INVALID_CONTEXT": _CONTEXT,
    "CONTEXT_IS_DESTROYED": _CONTEXT,
    "LAUNCH_OUT_OF_RESOURCES": "The block needs more registers than there are: use fewer warps.",
    "LAUNCH_TIMEOUT": f"A GPU that drives a display stops kernels that run long. {_RESTART}",
    "STREAM_CAPTURE_UNSUPPORTED": (
        "While a graph is captured, pass arrays that are on the device. "
        "Unless they are torch's or CuPy's, pass stream= and out= too."
    ),
    "ASSERT": f"A kernel's assert has failed. {_RESTART}",
    "LAUNCH_FAILED": _FAULT,
    "ILLEGAL_ADDRESS": _FAULT,
    "ILLEGAL_INSTRUCTION": _FAULT,
    "MISALIGNED_ADDRESS": _FAULT,
}


def failure(action: str, name: str, text: str, log: str = "") -> cm.DeviceError:
    """`action` is what we were doing; the others are the driver's words."""
    cause = f"the NVIDIA driver could not {action}: {name} ({text})\n{log}".strip()
    usual = "Check the GPU with nvidia-smi, and look the name up in the CUDA driver API's manual."
    return cm.DeviceError(cause, hint=_HINTS.get(name.removeprefix("CUDA_ERROR_"), usual))
