import importlib.metadata
import sys
import types

import pytest

import coopmat as cm
from coopmat.plugin import manager
from coopmat.plugin.hookspecs import API_VERSION
from coopmat.sdk import hookimpl

GENERIC = cm.target("generic")
ROW = GENERIC.mma[0]


def table(**changes):
    fields = {name: getattr(GENERIC, name) for name in cm.Target.model_fields}
    return cm.Target(**fields | {"name": "mine"} | changes)


def backend_of(make_table, **more):
    hooks = {"coopmat_table": hookimpl(lambda self: make_table())}
    return type("Backend", (), hooks | more)()


def plugin(make_backend=lambda: backend_of(table), target="mine", **more):
    return {
        "COOPMAT_API": API_VERSION,
        "coopmat_targets": hookimpl(lambda: [target]),
        "coopmat_backend": hookimpl(lambda name: make_backend() if name == target else None),
    } | more


@pytest.fixture
def install(monkeypatch):
    """Makes modules of those members the only plugins. A name ending in _ drops it."""

    def installed(**modules):
        for name, members in modules.items():
            module = types.ModuleType(f"module_{name}")
            vars(module).update(members)
            monkeypatch.setitem(sys.modules, module.__name__, module)
        entries = [
            importlib.metadata.EntryPoint(name.rstrip("_"), f"module_{name}", "coopmat")
            for name in modules
        ]
        monkeypatch.setattr(importlib.metadata, "entry_points", lambda group: entries)
        found = manager.Plugins()
        monkeypatch.setattr(manager, "plugins", lambda: found)

    return installed


def refusal(name="mine"):
    with pytest.raises(cm.UnsupportedError) as caught:
        cm.target(name)
    assert cm.target("generic-8").lanes == 8  # the others go on
    return str(caught.value)


def test_a_sound_plugin_gives_its_target_once(install):
    install(acme=plugin())
    assert cm.target("mine") is cm.target("mine")
    assert [target.name for target in cm.targets()][-1] == "mine"


@pytest.mark.parametrize(
    ("members", "cause"),
    [
        ({"COOPMAT_API": API_VERSION + 1}, f"coopmat has {API_VERSION}; upgrade coopmat"),
        ({"COOPMAT_API": 0}, f"plugin API 0, and this coopmat has {API_VERSION}; upgrade it"),
        ({"COOPMAT_API": None}, f"the line `COOPMAT_API = {API_VERSION}`"),
        (
            {"coopmat_devises": hookimpl(lambda: ["x"])},
            "no hook coopmat_devises; the nearest is coopmat_devices",
        ),
        ({"coopmat_devices": lambda: ["x"]}, "coopmat_devices lacks @hookimpl"),
        ({"coopmat_emit": hookimpl(lambda: "")}, "coopmat_emit is a hook of the back end"),
        ({"coopmat_device": hookimpl(lambda nmae: None)}, "nmae"),
    ],
)
def test_a_broken_module_is_named_with_the_cause_and_set_aside(install, members, cause):
    install(acme=plugin(**members), other=plugin(lambda: backend_of(lambda: table(name="x")), "x"))
    message = refusal()
    assert "The plugin acme is broken" in message
    assert cause in message
    with pytest.warns(UserWarning, match="the plugin acme is broken"):
        assert [target.name for target in cm.targets()][-2:] == ["generic-64", "x"]


@pytest.mark.parametrize(
    ("hooks", "cause"),
    [
        ({"coopmat_excute": hookimpl(lambda self: None)}, "the nearest is coopmat_execute"),
        ({"coopmat_load": lambda self: None}, "coopmat_load lacks @hookimpl"),
        ({"coopmat_devices": hookimpl(lambda self: [])}, "a hook of the plugin's module"),
        ({"coopmat_fill": hookimpl(lambda self, builder: None)}, "builder"),
    ],
)
def test_a_wrong_hook_of_a_back_end_is_named(install, hooks, cause):
    install(acme=plugin(lambda: backend_of(table, **hooks)))
    message = refusal()
    assert message.startswith("the plugin acme is broken for 'mine'")
    assert cause in message


def test_a_hook_that_only_a_later_core_has_may_be_marked_optional(install):
    later = hookimpl(optionalhook=True)(lambda self: None)
    install(acme=plugin(lambda: backend_of(table, coopmat_of_the_future=later)))
    assert cm.target("mine").name == "mine"


def row(**changes):
    return (cm.MmaSpec(**dict(ROW) | changes),)


WRONG_SCALES = cm.Scales(dtype=cm.e8m0, count=2, layouts=ROW.layouts)


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: table(mma=(ROW, ROW)), f"has {ROW.instruction} 2 times"),
        (lambda: table(lanes=8), f"{ROW.instruction} is not laid out for 8 lanes"),
        (lambda: table(lanes=3), "Target lanes: Input should be"),
        (lambda: table(mma=row(shape=cm.Shape(16, 8, 16))), "needs a 16x8 layout for B"),
        (lambda: table(mma=row(acc=cm.i32)), "sums f16 and f16 in i32"),
        (lambda: table(mma=row(scales=WRONG_SCALES)), "the layouts of the scales"),
        (lambda: table(missing_types=(cm.f64,)), "uses f64, which is among the missing types"),
        (lambda: table(max_threads=16), "holds no warp"),
        (lambda: table(name="yours"), "its table is named 'yours'"),
        (lambda: cm.Layout(lane_bases=[(0, 1), (0, 1)], element_bases=[]), "do not reach each"),
        (lambda: None, "coopmat_table must give a cm.Target, not None"),
        (lambda: 1 / 0, "ZeroDivisionError"),
    ],
)
def test_an_inconsistent_table_is_named_in_one_line(install, make, cause):
    install(acme=plugin(lambda: backend_of(make)))
    message = refusal()
    assert message.startswith("the plugin acme is broken for 'mine'")
    assert cause in message
    assert "\n" not in message


def test_a_name_that_two_plugins_have_goes_to_neither(install):
    install(acme=plugin(), zenith=plugin(), thief=plugin(target="generic"))
    assert "the plugins acme and zenith each have a target named 'mine'" in refusal()
    assert "the plugins generic and thief" in refusal("generic")
    with pytest.warns(UserWarning, match="each have a target") as caught:
        assert not {"mine", "generic"} & {target.name for target in cm.targets()}
    assert len(caught) == 2


def test_two_entry_points_of_one_name_both_work(install):
    install(acme=plugin(), acme_=plugin(lambda: backend_of(lambda: table(name="x")), "x"))
    assert [target.name for target in cm.targets()][-2:] == ["mine", "x"]


def test_a_plugin_that_fails_on_every_name_does_not_hide_the_targets_of_others(install):
    install(acme=plugin(coopmat_backend=hookimpl(lambda name: 1 / 0)))
    assert "the plugin acme is broken for 'mine': ZeroDivisionError" in refusal()


def test_a_target_that_is_listed_and_not_given_is_blamed_on_its_plugin(install):
    install(acme=plugin(lambda: None))
    assert "acme is broken for 'mine': it lists it" in refusal()


def test_a_refusal_that_a_plugin_means_keeps_its_hint(install):
    def refuse():
        raise cm.UnsupportedError("the SDK is missing", hint="Install it.")

    install(acme=plugin(refuse))
    assert refusal() == "the plugin acme: the SDK is missing\nInstall it."
