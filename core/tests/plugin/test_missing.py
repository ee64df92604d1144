import importlib.metadata
import json
import types

import pytest

import coopmat as cm
from coopmat.plugin import plugins
from coopmat.plugin.missing import what_to_install


@pytest.fixture
def core_alone(monkeypatch):
    def install(origin=None):
        core = types.SimpleNamespace(read_text=lambda _: origin and json.dumps(origin))
        found = {"coopmat": [core]}
        monkeypatch.setattr(importlib.metadata, "distributions", lambda name: found.get(name, []))

    plugins()
    return install


def test_every_target_of_our_plugins_leads_to_the_plugin_that_has_it(core_alone):
    owners = {
        target.name: type(plugins().backend(target.name).implementation).__module__.split(".")[0]
        for target in cm.targets()
    }
    core_alone()

    for name, package in owners.items():
        if package in ("coopmat", "coopmat_c_plugin"):
            assert what_to_install(name) is None
        else:
            assert what_to_install(name).endswith(f"plugins/{package.removeprefix('coopmat_')}")


@pytest.mark.parametrize(
    ("wanted", "folder"),
    [
        ("cpu", "cpu_llvm"),
        ("cuda:1", "cuda_ptx"),
        ("emu:sm_80", "cuda_ptx"),
        (2, "cuda_ptx"),
        ("hip", "amdgpu_llvm"),
        (10, "amdgpu_llvm"),
        ("webgpu:0", "wgsl_spirv"),
    ],
)
def test_a_device_leads_to_its_plugin_unless_that_is_installed(core_alone, wanted, folder):
    assert what_to_install(wanted) is None
    core_alone()

    assert what_to_install(wanted).endswith(f"pip install . ./plugins/{folder}")


def test_the_command_points_to_where_core_came_from(core_alone, tmp_path):
    tree = tmp_path / "my tree"
    core_alone({"url": tree.as_uri(), "dir_info": {"editable": True}})
    assert "In a checkout" in what_to_install("cpu")  # as that folder has gone

    (tree / "plugins/cpu_llvm").mkdir(parents=True)
    assert what_to_install("cpu").endswith(f"-e '{tree}' -e '{tree}/plugins/cpu_llvm'")

    core_alone({"url": "file:///r", "vcs_info": {"vcs": "git", "commit_id": "abc"}})
    assert what_to_install("cpu").endswith(
        "git+file:///r@abc 'git+file:///r@abc#subdirectory=plugins/cpu_llvm'"
    )
