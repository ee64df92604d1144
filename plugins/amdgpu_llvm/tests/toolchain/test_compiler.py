import multiprocessing
import os
from concurrent.futures import ThreadPoolExecutor

import pytest

import coopmat as cm
from coopmat_amdgpu_llvm.chips import Chip
from coopmat_amdgpu_llvm.toolchain import compiler, listing

from ..tools import object_file, one_instruction, operands_of


def _compiled(target):
    spec = cm.target(target).find_mma(a=cm.f16)
    return one_instruction.compile(*operands_of(spec), spec, target=target)


@pytest.mark.parametrize(
    "damage",
    [
        lambda source: source.replace("gfx1100", "gfx1030"),
        lambda source: source.replace("wavefrontsize32", "wavefrontsize64"),
        lambda source: source[:-400],
    ],
    ids=["a chip that lacks the intrinsic", "the wrong warp size", "text that is cut off"],
)
def test_what_ends_llvms_process_is_an_error_and_the_next_kernel_compiles(damage):
    compiled = _compiled("gfx1100")

    with pytest.raises(cm.UnsupportedError, match="LLVM could not compile") as caught:
        compiler.object_file(damage(compiled.source), Chip.named("gfx1100"))

    assert len(str(caught.value).splitlines()) == 2
    assert listing.report(object_file(compiled)).instructions["v_wmma_f32_16x16x16_f16"] == 1


def test_a_worker_that_died_while_idle_is_replaced():
    compiled = _compiled("gfx942")
    expected = object_file(compiled)
    for worker in compiler._idle[os.getpid()]:
        worker.process.kill()
        worker.process.wait()

    assert object_file(compiled) == expected


def test_threads_each_get_their_own_answer():
    kernels = [_compiled(target) for target in ("gfx942", "gfx1201")] * 3
    expected = list(map(object_file, kernels))

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(object_file, kernels)) == expected


@pytest.mark.filterwarnings("ignore:.*fork.*")
def test_a_forked_child_leaves_its_parents_worker_alone():
    compiled = _compiled("gfx942")
    expected, workers = object_file(compiled), list(compiler._idle[os.getpid()])

    def child():
        assert object_file(compiled) == expected
        assert not set(compiler._idle[os.getpid()]) & set(workers)

    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    process.join(60)

    assert process.exitcode == 0
    assert object_file(compiled) == expected
