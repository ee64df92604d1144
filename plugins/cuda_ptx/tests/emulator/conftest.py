"""Small kernels around the PTX that a test writes."""

import json

import numpy as np
import pytest

from coopmat.sdk import Launch
from coopmat_cuda_ptx.emulator import load_ptx

_KERNEL = """.version 9.1
.target {target}
.address_size 64
.extern .shared .align 128 .b8 smem[];
{header}
.visible .entry test({params}) {tuning}
{{
.reg .pred %p<8>;
.reg .b16 %h<16>;
.reg .b32 %r<64>, %t;
.reg .b64 %d<64>, %at<8>, %base<8>, %map<4>;
mov.u32 %t, %tid.x;
{prologue}
{body}
ret;
}}
"""


@pytest.fixture(scope="session")
def run():
    """Runs `body`, in which `%baseN` is array N's address and `%atN` that of its row `%t`.

    `%mapN` is the address of tensor map N.
    """

    def run(
        body,
        *arrays,
        threads=32,
        grid=1,
        shared=0,
        header="",
        target="sm_120a",
        tuning="",
        maps=(),
        cluster=None,
        bit_exact=False,
    ):
        prologue = [
            f"ld.param.u64 %base{n}, [p{n}]; mad.wide.u32 %at{n}, %t, {x.strides[0]}, %base{n};"
            for n, x in enumerate(arrays)
        ]
        prologue += [f"cvta.param.u64 %map{n}, m{n};" for n in range(len(maps))]
        params = [f".param .u64 p{n}" for n in range(len(arrays))]
        params += [f".param .align 64 .b8 m{n}[128]" for n in range(len(maps))]
        text = _KERNEL.format(
            target=target,
            header=header,
            params=", ".join(params),
            tuning=tuning,
            prologue="\n".join(prologue),
            body=body,
        )
        spans = [(x.ctypes.data, x.nbytes) for x in arrays]
        entry = load_ptx(text)["test"]
        values = entry.pack([np.uint64(address).tobytes() for address, _ in spans] + list(maps))
        grid, threads = (np.atleast_1d(x).tolist() for x in (grid, threads))
        entry.launch(values, grid, threads, shared, spans, Launch(bit_exact=bit_exact), cluster)

    return run


@pytest.fixture(scope="session")
def apply(run):
    """The results of `opcode d, a, b...`, with a thread for each entry of the inputs."""

    def apply(opcode, dtype, *inputs):
        arrays = [np.zeros(len(inputs[0]), dtype), *map(np.ascontiguousarray, inputs)]
        body, names = [], []
        for n, x in enumerate(arrays):
            register = f"%{'hhrd'[x.itemsize.bit_length() - 1]}{n}"
            body.append(f"ld.global.u{8 * x.itemsize} {register}, [%at{n}];")
            if x.dtype == bool:
                body.append(f"setp.ne.u16 %p{n}, {register}, 0;")
            names.append(f"%p{n}" if x.dtype == bool else register)
        body.append(f"{opcode} {', '.join(names)};")
        if dtype is bool:
            body.append("selp.u16 %h0, 1, 0, %p0;")
        out = "%h0" if dtype is bool else names[0]
        body.append(f"st.global.u{8 * arrays[0].itemsize} [%at0], {out};")
        run("\n".join(body), *arrays, threads=len(arrays[0]))
        return arrays[0]

    return apply


@pytest.fixture(scope="session")
def accepted(shared):
    """The instruction forms that `ptxas` takes, and those that it takes but makes no code for."""
    return json.loads((shared / "data" / "ptxas_accepts.json").read_text())


@pytest.fixture(scope="session")
def cutlass_layouts(shared):
    return json.loads((shared / "data" / "nvidia_layouts.json").read_text())["layouts"]


@pytest.fixture(scope="session")
def on_a_boundary():
    """A copy of an array at a multiple of 256 bytes, as a GPU's allocations are."""

    def copy(array):
        buffer = np.zeros(array.nbytes + 256, np.uint8)
        moved = np.ndarray(array.shape, array.dtype, buffer, -buffer.ctypes.data % 256)
        moved[...] = array
        return moved

    return copy
