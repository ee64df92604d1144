import json
import re
from xml.etree import ElementTree

import pytest

import coopmat as cm
from coopmat.layout import Swizzle, picture


def texts(svg):
    return [x.text for x in ElementTree.fromstring(svg).iter("{http://www.w3.org/2000/svg}text")]


def test_each_cell_shows_its_lane_and_element(coopmat):
    done = coopmat("layout", "sm_80", "m16n8k16", "--role", "acc")

    assert done.out.splitlines()[-7].split() == [
        "9",
        *(f"{4 + c // 2}:{2 + c % 2}" for c in range(8)),
    ]
    assert "\x1b" not in done.out


def test_a_terminal_gets_colour_and_no_line_wider_than_itself(coopmat, monkeypatch):
    for name, value in {"FORCE_COLOR": "1", "TERM": "xterm-256color", "COLUMNS": "80"}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.delenv("NO_COLOR", raising=False)

    out = coopmat("layout", "gfx942", "32x32x8").out

    plain = re.sub(r"\x1b\[[\d;]*m", "", out)
    assert plain != out
    assert max(map(len, plain.splitlines())) <= 80
    assert len(re.findall(r"\d+:\d+", plain)) == 2 * 32 * 8 + 32 * 32


def test_the_svg_and_the_json_have_every_cell(coopmat, tmp_path):
    spec = cm.target("sm_80").find_mma(a=cm.f16)

    data = json.loads(coopmat("layout", "sm_80", "--svg", tmp_path / "a.svg", "--json").out)

    assert data["cells"]["ACC"][5][2] == [9, 2]
    for svg in ((tmp_path / "a.svg").read_text(), spec._repr_svg_()):
        assert sum(bool(re.fullmatch(r"\d+:\d+", x)) for x in texts(svg)) == 256 + 128 + 128


@pytest.mark.parametrize("target", ["generic-1", "gfx1100+wave64", "sm_70", "sm_120a", "host"])
def test_every_known_layout_leaves_no_cell_blank(target):
    for layout in {x for spec in cm.target(target).mma for x in spec.layouts.values()}:
        if layout.opaque:
            assert layout._repr_svg_() is None
        else:
            assert all(label for row in picture.of_layout(layout).cells for label, _ in row)


def test_swizzles_are_those_of_matmul(coopmat):
    assert "1 1 0 3 2 5 4 7 6" in " ".join(coopmat("layout", "sm_80", "--swizzles").out.split())
    assert "7" in texts(Swizzle.for_rows(64, 2)._repr_svg_())


def test_a_name_stays_text():
    assert texts(picture.svg([], "<b>&")) == ["<b>&"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["sm_80", "m99"], "no instruction"),
        (["sm_80", "wmma"], "does not say which lane"),
        (["sm_80", "--svg", "."], "cannot write"),
    ],
)
def test_bad_input_is_refused(coopmat, arguments, message):
    done = coopmat("layout", *arguments)

    assert done.code == 1
    assert message in done.err
