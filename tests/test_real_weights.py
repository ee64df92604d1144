import importlib.util
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import coopmat as cm

EXAMPLE = Path(__file__).parent.parent / "examples" / "real_weights.py"
pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def _libraries(need):
    for name in ("safetensors", "huggingface_hub"):
        need(importlib.util.find_spec(name), name)


def run(*arguments):
    return subprocess.run([sys.executable, EXAMPLE, *arguments], capture_output=True, text=True)


def small_model():
    random = np.random.default_rng(0)
    shapes = [(50, 24), (24,), (40, 24), (40, 24), (24, 40)]
    return [random.normal(0, 0.5, shape).astype(cm.bf16.numpy) for shape in shapes]


def test_the_published_weights_pass_the_example_s_checks():
    done = run("--device", "cpu")
    assert done.returncode == 0, done.stderr
    assert "576 x 1536 on cpu" in done.stdout


def test_weights_are_read_from_a_folder(tmp_path):
    from safetensors.numpy import save_file

    names = runpy.run_path(EXAMPLE)["TENSORS"]
    save_file(dict(zip(names, small_model())), tmp_path / "model.safetensors")
    done = run("--weights", tmp_path, "--device", "sim:generic", "--tokens", "5")
    assert done.returncode == 0, done.stderr
    assert "5 tokens through an MLP of 24 x 40" in done.stdout


@pytest.mark.parametrize("content", [None, b"not a checkpoint"])
def test_a_folder_without_weights_is_one_message(tmp_path, content):
    if content:
        (tmp_path / "model.safetensors").write_bytes(content)
    done = run("--weights", tmp_path)
    assert done.returncode == 1
    assert done.stderr.startswith("cannot read the weights")


@pytest.mark.parametrize("stage", range(3))
def test_the_check_notices_a_wrong_cell_at_each_stage(stage):
    example = runpy.run_path(EXAMPLE)
    x, _, *weights = small_model()
    inputs, target = [x, x, *weights], cm.device().target
    results = list(example["mlp"](*inputs))
    assert example["check"](inputs, results, target) < 2**-7
    results[stage][3, 5] *= 1.05
    with pytest.raises(AssertionError, match="wrong"):
        example["check"](inputs, results, target)
