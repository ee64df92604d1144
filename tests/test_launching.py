import importlib.util
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="the stand-in driver needs Linux")
def test_the_benchmark_of_launches_times_every_call(need):
    need(importlib.util.find_spec("torch"), "torch")
    script = "from benchmarks import launching as x; x.CALLS, x.ROUNDS = 5, 1; x.main()"

    printed = subprocess.check_output(
        [sys.executable, "-c", script], cwd=Path(__file__).parent.parent, text=True
    )

    assert printed.count("µs  cm.matmul\n") == printed.count("µs  coopmat.torch.matmul") + 1 > 2
    assert "µs  cm.matmul with new strides" in printed
