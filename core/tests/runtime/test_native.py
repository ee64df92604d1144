import os

import pytest

import coopmat as cm
from coopmat.runtime.native import Owner, device_index, with_room


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_does_not_free_what_its_parent_owns():
    freed = []
    owner = Owner(freed.append, "buffer")

    child = os.fork()
    del owner
    if not child:
        os._exit(len(freed))

    assert os.waitpid(child, 0)[1] == 0
    assert freed == ["buffer"]


def test_an_allocation_is_tried_again_once_dead_cycles_have_gone():
    held = ["all the memory"]
    cycle = [Owner(held.clear)]
    cycle.append(cycle)

    def allocate():
        nonlocal cycle
        cycle = None
        if held:
            raise cm.DeviceError("out of memory")
        return 256

    assert with_room(allocate) == 256


def test_a_devices_number_may_be_left_out_but_must_exist():
    assert [device_index(name, 2, "") for name in ("gpu", "gpu:0", "gpu:1")] == [0, 0, 1]
    with pytest.raises(cm.DeviceError, match="no gpu:2: the driver shows 2 GPUs\nPlug it in"):
        device_index("gpu:2", 2, "Plug it in")
    with pytest.raises(cm.DeviceError, match="by number: gpu:0"):
        device_index("gpu:-1", 2, "")
