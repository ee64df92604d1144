import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import coopmat as cm
from coopmat import testing
from coopmat.runtime.trials import Trial

TILES = {"tile": [cm.Shape(16, 16, 16), cm.Shape(8, 8, 16)]}


@pytest.fixture(autouse=True)
def _empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("COOPMAT_CACHE_DIR", str(tmp_path / "cache"))


@pytest.fixture
def times(monkeypatch):
    """What the trials are to take, in order. Tests depend on no clock."""
    seconds = []
    monkeypatch.setattr(Trial, "best_time", lambda _: seconds.pop(0))
    return seconds


@cm.kernel
def add_product(a: cm.Tensor, b: cm.Tensor, c: cm.Tensor, tile: cm.Const):
    for top, left in cm.tiles(c.shape, tile):
        acc = cm.Fragment.load(cm.Role.ACC, tile, c[top:, left:])
        for a_tile, b_tile in cm.pipeline(a[top:, :], b[:, left:], tile=tile):
            cm.block_mma(a_tile, b_tile, acc)
        cm.store(c[top:, left:], acc)


@cm.kernel
def count_up(out: cm.Tensor, step: cm.Const):
    """Right only if `step` divides the length."""
    for start in range(0, len(out) - step + 1, step):
        for i in cm.unroll(range(step)):
            if cm.thread_id() == 0:
                out[start + i] = start + i


def ones():
    return [np.ones((16, 16), dtype) for dtype in (np.float16, np.float16, np.float32)]


def test_trials_never_touch_the_arrays_of_the_caller(device):
    a, b, c = ones()

    cm.autotune(add_product, TILES).launch(a, b, c, device=device)

    assert (c == 17).all()


def test_trials_never_touch_a_captured_array_and_keep_aliases():
    calls, memory = np.zeros(1, np.int32), np.zeros(2, np.int32)

    @cm.autotune(configs={"unused": [1, 2]}, check=lambda results: results["second"][0] == 6)
    @cm.kernel
    def chain(first: cm.Tensor, second: cm.Tensor, unused: cm.Const):
        calls[0] += 1
        first[1] = 5
        cm.barrier()
        second[0] += 1

    chain.launch(memory, memory[1:])

    assert (calls[0], *memory) == (1, 0, 6)


@pytest.mark.parametrize(("seconds", "best"), [([2, 1], 1), ([1, 2], 0), ([1, 0.99], 0)])
def test_the_fastest_wins_unless_it_is_a_tie(times, seconds, best):
    times += seconds

    assert cm.autotune(add_product, TILES).choose(*ones()) == {"tile": TILES["tile"][best]}


def test_the_grid_and_the_warps_may_follow_the_config(times):
    @cm.autotune(configs=[{"each": 1, "warps": 2}, {"each": 4}])
    @cm.kernel
    def fill(out: cm.Tensor, each: cm.Const):
        for i in range(cm.thread_id(), each, cm.num_warps() * cm.warp_size()):
            out[cm.block_id() * each + i] = 1

    out = np.zeros(8, np.int32)
    times += [2, 1]

    fill.launch(out, grid=lambda config: 8 // config["each"], device="sim:generic")

    assert out.all() and not times


def test_configs_that_disagree_are_an_error_and_nothing_is_written():
    out = np.zeros(10, np.int32)

    with pytest.raises(cm.KernelError, match=r"'step': 4.* and .*'step': 2.*values of out"):
        cm.autotune(count_up, {"step": [2, 4]}).launch(out)

    assert not out.any()


def test_a_config_that_fails_the_check_is_not_used_however_fast(times):
    tuned = cm.autotune(
        count_up, {"step": [4, 2]}, check=lambda results: (results["out"] == range(10)).all()
    )
    times += [1]

    with pytest.warns(UserWarning, match="'step': 4.*fails the check"):
        assert tuned.choose(np.zeros(10, np.int32)) == {"step": 2}
    with pytest.warns(UserWarning), pytest.raises(cm.KernelError, match="no config"):
        cm.autotune(count_up, {"step": [4]}, check=lambda _: False).launch(np.zeros(8))


def test_a_config_that_the_target_refuses_is_passed_over(capsys):
    huge = {"tile": cm.Shape(16, 16, 8192)}
    a, b, c = ones()

    tuned = cm.autotune(add_product, [huge, {"tile": TILES["tile"][0]}])
    tuned.launch(a, b, c, device="sim:sm_80")

    assert (c == 17).all()
    first, second, last = capsys.readouterr().err.splitlines()
    assert "1/2" in first and "refused" in first and "µs" in second and "chosen" in last
    with pytest.raises(cm.UnsupportedError, match="shared memory"):
        cm.autotune(add_product, [huge]).launch(a, b, c, device="sim:sm_80")


def test_a_choice_is_remembered_for_its_shapes_and_its_code(times):
    times += [2, 1]
    cm.autotune(count_up, {"step": [1, 2]}).choose(np.zeros(8))

    assert cm.autotune(count_up, {"step": [1, 2]}).choose(np.zeros(8)) == {"step": 2}
    times += [1, 2, 1, 2]
    assert cm.autotune(count_up, {"step": [1, 2]}).choose(np.zeros(6)) == {"step": 1}
    assert cm.autotune(count_up, {"step": [1, 4]}).choose(np.zeros(8)) == {"step": 1}


def test_a_key_lets_shapes_share_a_choice(times):
    tuned = cm.autotune(count_up, {"step": [1, 2]}, key=lambda out: len(out).bit_length())
    times += [2, 1]

    assert [tuned.choose(np.zeros(n))["step"] for n in (8, 10, 14)] == [2, 2, 2]


@pytest.mark.parametrize("configs", [None, [], [16], {"step": 2}, {"step": range(2000)}])
def test_bad_configs_are_refused_at_once(configs):
    with pytest.raises(cm.ArgumentError, match="configs"):
        cm.autotune(count_up, configs)


def test_an_argument_may_not_be_given_twice():
    with pytest.raises(cm.ArgumentError, match="step is given both"):
        cm.autotune(count_up, {"step": [1]}).launch(np.zeros(4), step=2)


@pytest.mark.parametrize("device", ["cpu", "sim:sm_80"])
def test_a_tuned_matmul_adds_in_place_once(device, capsys):
    a, b, c = ones()

    assert cm.autotune(cm.matmul)(a, b, c=c, out=c, device=device) is c

    assert (c == 17).all()
    assert capsys.readouterr().err.count("µs") > 4


def test_a_tuned_matmul_takes_the_fastest_schedule_that_it_is_given(times):
    schedules = [cm.Schedule(cm.Shape(16, 16, 32), 1, splits=splits) for splits in (1, 4)]
    x, w = np.random.default_rng(0).normal(size=(2, 8, 512)).astype(np.float32)
    weight, tuned = cm.quantize(w, "mxfp4"), cm.autotune(cm.matmul, schedules)
    times += [2, 1]

    testing.assert_matmul_close(tuned(x, weight.T), x, weight.dequantize().T)
    assert tuned.choose(x, weight.T) == schedules[1]


def test_every_neighbour_of_the_attention_schedule_agrees():
    q, k, v = np.random.default_rng(0).normal(size=(3, 1, 2, 150, 16)).astype(np.float32)

    out = cm.autotune(cm.attention)(q, k, v, causal=True, device="sim:generic")

    assert np.allclose(out, testing.attention_reference(q, k, v, causal=True).out, atol=1e-5)


SCRIPT = f"""
import runpy
tests = runpy.run_path({__file__!r})
print(tests["tuned_sum"]())
"""


def tuned_sum():
    a, b, c = ones()
    cm.autotune(add_product, TILES).launch(a, b, c)
    return c.sum()


def test_processes_and_threads_tune_at_once_and_mend_damaged_entries(tmp_path):
    def start():
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        return subprocess.Popen([sys.executable, "-c", SCRIPT], text=True, **pipes)

    together = [process.communicate()[0] for process in [start() for _ in range(4)]]
    assert together == ["4352.0\n"] * 4
    assert start().communicate() == ("4352.0\n", "")

    for entry in (tmp_path / "cache").iterdir():
        entry.write_bytes(entry.read_bytes()[:-1])
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda _: tuned_sum(), range(4))) == [4352] * 4
    assert start().communicate() == ("4352.0\n", "")


def test_a_remembered_choice_is_not_taken_for_other_run_time_configs(times):
    @cm.kernel
    def fill(out: cm.Tensor, count: int):
        for i in range(count):
            out[i] = 1

    times += [2, 1, 1]
    cm.autotune(fill, {"count": [8, 9]}).choose(np.zeros(8))

    with pytest.raises(cm.KernelError, match="different values"):
        cm.autotune(fill, {"count": [8, 3]}).choose(np.zeros(8))


def test_a_choice_is_checked_again_if_a_number_in_the_check_changes(times):
    def choose(check):
        return cm.autotune(count_up, {"step": [2, 4]}, check=check).choose(np.zeros(10))

    times += [2, 1, 2]
    assert choose(lambda results: results["out"].sum() >= 28) == {"step": 4}

    with pytest.warns(UserWarning, match="fails the check"):
        assert choose(lambda results: results["out"].sum() >= 45) == {"step": 2}


@pytest.mark.parametrize("change", [{"ends": (0, 6)}, {"warps": 2}], ids=str)
def test_other_constants_and_warps_are_tuned_afresh(times, change):
    @cm.autotune(configs={"unused": [1, 2]})
    @cm.kernel
    def mark(out: cm.Tensor, ends: cm.Const, unused: cm.Const):
        out[ends[1]] = 1

    arguments = {"out": np.zeros(8), "ends": (0, 7), "warps": 1}
    times += [2, 1, 1, 2]

    assert [mark.choose(**x)["unused"] for x in (arguments, arguments | change)] == [2, 1]
