"""A device for tests that keeps its buffers on the host, and has Dawn run each launch."""

import base64
import ctypes
import json
import subprocess
from pathlib import Path

import coopmat as cm
from coopmat_wgsl_spirv.host import Buffer, Limits, ShaderDevice
from coopmat_wgsl_spirv.webgpu import SharingProgram


class Dawn(ShaderDevice):
    evidence = "software driver"
    limits = Limits(256 << 20, 128 << 20, 8)

    def __init__(self, target):
        super().__init__()
        self.name, self.target = f"dawn:{target}", cm.target(target)
        command = ["node", Path(__file__).with_name("dawn.mjs")]
        self.node = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)

    def load(self, compiled):
        return _Program(self, compiled)

    def create(self, size, address):
        return Buffer(ctypes.create_string_buffer(size), size, address)

    def write(self, buffer, offset, host_address, size):
        ctypes.memmove(ctypes.addressof(buffer.handle) + offset, host_address, size)

    def read(self, buffer, offset, host_address, size):
        ctypes.memmove(host_address, ctypes.addressof(buffer.handle) + offset, size)

    def wait(self):
        pass


class _Program(SharingProgram):
    def run(self, source, bindings, arguments, groups):
        views = [memoryview(x.buffer.handle).cast("B")[x.offset :][: x.size] for x in bindings]
        request = {
            "code": source,
            "description": json.loads(source.partition("\n")[0].removeprefix("//")),
            "uniforms": base64.b64encode(arguments).decode(),
            "buffers": [base64.b64encode(view).decode() for view in views],
        }
        node = self.device.node
        node.stdin.write(json.dumps(request).encode() + b"\n")
        node.stdin.flush()
        reply = json.loads(node.stdout.readline())
        if "error" in reply:
            raise cm.DeviceError(reply["error"])
        for view, text in zip(views, reply["buffers"]):
            view[:] = base64.b64decode(text)
