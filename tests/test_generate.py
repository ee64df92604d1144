import importlib.util
import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLE = Path(__file__).parent.parent / "examples" / "generate.py"
pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def _libraries(need):
    need(importlib.util.find_spec("transformers"), "transformers")


def test_the_published_model_agrees_with_transformers():
    command = [sys.executable, EXAMPLE, "--tokens", "12", "--rounds", "1"]

    alone = os.environ | {"OMP_NUM_THREADS": "1"}  # torch's threads spin, and tests share cores

    done = subprocess.run(command, env=alone, capture_output=True, text=True)

    assert done.returncode == 0, done.stderr
    assert "all 12 tokens are transformers'" in done.stdout
    rows = re.findall(r"^(?:torch|coopmat) \w+ +[\d.]+ +([\d.]+)$", done.stdout, re.MULTILINE)
    theirs, ours, quantised = map(float, rows)
    assert ours == pytest.approx(theirs, rel=0.02)
    assert ours < quantised < 2 * ours


@pytest.fixture
def small():
    """The example's functions, a small random model and a prompt."""
    import torch
    import transformers

    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=50,
        hidden_size=32,
        intermediate_size=48,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        initializer_range=0.2,
    )
    with torch.no_grad():
        yield (
            runpy.run_path(str(EXAMPLE)),
            transformers.LlamaForCausalLM(config),
            torch.arange(5)[None],
        )


def test_no_product_is_left_to_torch(small):
    import torch

    example, model, prompt = small
    twin = example["on_coopmat"](model, "mxfp4")

    with torch.profiler.profile() as profile:
        twin(prompt, attention_mask=(prompt != 0).long())

    names = [event.name for event in profile.events()]
    ours = [names.count(f"coopmat::{x}") for x in ("quantized_matmul", "attention", "matmul")]
    assert ours == [14, 2, 1]
    assert not [name for name in names if re.search("linear|scaled_dot_product|softmax", name)]


def test_the_check_notices_a_wrong_layer(small):
    example, model, prompt = small
    twin = example["on_coopmat"](model)
    assert len(example["check"](model, twin, prompt, 4)[0]) == 4

    twin.model.layers[1].self_attn.scaling *= 1.01

    with pytest.raises(SystemExit, match="transformers"):
        example["check"](model, twin, prompt, 4)
