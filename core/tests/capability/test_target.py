import pytest

import coopmat as cm

GENERIC = cm.target("generic")


def test_find_mma_gives_the_usual_accumulator_unless_asked():
    assert GENERIC.find_mma(a=cm.f16).acc is cm.f32
    assert GENERIC.find_mma(a=cm.f16, acc=cm.f16).acc is cm.f16


def test_a_refusal_offers_the_nearest_row():
    with pytest.raises(
        cm.UnsupportedError, match=r"(?s)shape=8x8x8.*Nearest on generic: 16x16x16 f16"
    ):
        GENERIC.find_mma(a=cm.f16, shape=cm.Shape(8, 8, 8))


def test_nothing_is_emulated_at_a_loss():
    with pytest.raises(cm.UnsupportedError):
        GENERIC.find_mma(a=cm.f32, acc=cm.i32)


@pytest.mark.parametrize(
    ("a", "b", "used"),
    [(cm.f32, cm.f32, cm.f32), (cm.e4m3, cm.i8, cm.f16), (cm.f16, cm.bf16, cm.tf32)],
)
def test_operands_are_widened_for_a_row_but_never_narrowed(a, b, used):
    assert GENERIC.choose_mma(a, b, cm.f32, cm.Shape(16, 16, 16)).a is used


def test_an_unknown_target_lists_the_known_ones():
    with pytest.raises(cm.UnsupportedError, match="Did you mean generic"):
        cm.target("generik")
