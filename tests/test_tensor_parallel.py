import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLE = Path(__file__).parent.parent / "examples" / "tensor_parallel.py"
pytestmark = pytest.mark.slow


@pytest.fixture
def torchrun(need, tmp_path):
    """Two processes that meet through files, since a TCP store listens on every interface."""
    need(importlib.util.find_spec("torch"), "torch")
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    launcher += ["--rdzv-backend=c10d", "--rdzv-conf=store_type=file", "--local-addr=127.0.0.1"]
    launcher += [f"--rdzv-endpoint={tmp_path / 'launcher'}"]
    options = ["--init-method", (tmp_path / "workers").as_uri(), "--sizes", "9", "40", "101"]
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    settings = {"GLOO_SOCKET_IFNAME": loopback, "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}
    return lambda script: subprocess.run(
        [*launcher, script, *options],
        env=os.environ | settings,
        capture_output=True,
        text=True,
        timeout=300,
    )


def test_two_processes_with_unequal_shares_get_the_whole_result(torchrun):
    done = torchrun(EXAMPLE)

    assert done.returncode == 0, done.stderr
    assert "Process 0 of 2 has 51 of 101 columns: right." in done.stdout
    assert "Process 1 of 2 has 50 of 101 columns: right." in done.stdout


def test_the_check_notices_a_missing_reduction(torchrun, tmp_path):
    broken = tmp_path / "broken.py"
    broken.write_text(EXAMPLE.read_text().replace("distributed.all_reduce(out)", "pass"))

    done = torchrun(broken)

    assert done.returncode
    assert "wrong" in done.stderr
