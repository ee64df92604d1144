import numpy as np
import pytest

import coopmat as cm


def test_the_simulator_reports_more_tiles_than_an_index_can_count():
    @cm.kernel
    def mark(out: cm.Tensor, size: int):
        for _ in cm.tiles((size, size), (1, 1)):
            out[0] = 1

    with pytest.raises(cm.SimulationError, match="more tiles than an index"):
        mark.launch(np.zeros(1, np.int32), 1 << 16, device="sim:generic")
