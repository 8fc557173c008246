from typing import Literal

import pytest

from fastdet.errors import FastdetError
from fastdet.fields import convert_all, parse_assignments
from fastdet.training import Settings


def test_the_cosine_schedule_warms_up_and_then_falls_towards_zero():
    settings = Settings(110, 4, 1.0, schedule="cosine", warmup_steps=10)
    assert [settings.lr_at(step) for step in (0, 9, 10, 60)] == pytest.approx([0.1, 1, 1, 0.5])
    assert 0 < settings.lr_at(109) < 1e-3


@pytest.mark.parametrize(("validations", "steps"), [(0, []), (1, [7]), (2, [4, 7]), (50, [1, 2, 3, 4, 5, 6, 7])])
def test_validations_are_spread_out_and_end_with_the_last_step(validations, steps):
    settings = Settings(7, 4, 1.0, validations=validations)
    assert [step for step in range(8) if settings.validates_after(step)] == steps


@pytest.mark.parametrize("bad", [{"steps": 0}, {"lr": 0}, {"lr": float("nan")}, {"fog": 1.5}, {"seed": -1}])
def test_a_setting_out_of_range_is_named(bad):
    with pytest.raises(FastdetError, match=next(iter(bad))):
        Settings(**{"steps": 1, "batch_size": 1, "lr": 1.0, **bad})


@pytest.mark.parametrize(
    ("given", "kind", "value"),
    [
        ("False", bool, False),
        ("no", bool, False),
        (".5", float, 0.5),
        ("8.0", int, 8),
        ("4", int | None, 4),
        (" 1e-3", float, 0.001),
        ("512", Literal[300, 512], 512),
        ("None", Literal["dense", "none"], "none"),
        ("[30, 60.5]", tuple[float, ...], (30.0, 60.5)),
        ("8", tuple[int, ...], (8,)),
        ("", tuple[int, ...], ()),
        ([1, 2], tuple[int, int], (1, 2)),
    ],
)
def test_text_and_json_become_typed_values(given, kind, value):
    assert repr(convert_all({"x": given}, {"x": kind})["x"]) == repr(value)


@pytest.mark.parametrize(
    ("given", "kind", "wanted"),
    [
        ("2.5", int, "a whole number"),
        ("inf", float, "a finite number"),
        ("maybe", bool, "true or false"),
        ("wide", Literal["sum", "concat"], "one of sum, concat"),
        ("1,2", tuple[float, float, float], "3 values"),
    ],
)
def test_a_value_of_the_wrong_type_says_what_is_wanted(given, kind, wanted):
    with pytest.raises(FastdetError, match=f"x must be {wanted}"):
        convert_all({"x": given}, {"x": kind})


def test_assignments_take_dashes_and_need_an_equals_sign():
    assert parse_assignments(["weight-decay=0"]) == {"weight_decay": "0"}
    with pytest.raises(FastdetError, match="NAME=VALUE"):
        parse_assignments(["weight_decay"])
