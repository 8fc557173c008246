"""The options that every detector has, and the checking of any detector's options against their annotations."""

import difflib
import math
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from itertools import pairwise
from numbers import Integral, Real
from typing import Annotated, Any, Literal, NamedTuple, TypeVar, get_args, get_origin, get_type_hints

from fastdet.errors import FastdetError


class Bounds(NamedTuple):
    low: float
    high: float


Count = Annotated[int, Bounds(1, 1_000_000)]
Fraction = Annotated[float, Bounds(0, 1)]
Positive = Annotated[float, Bounds(1e-6, 1e6)]
Suppression = Literal["hard", "linear", "gaussian"]

Config = TypeVar("Config", bound="DetectorConfig")


@dataclass(frozen=True, kw_only=True)
class DetectorConfig:
    """Everything needed to rebuild a detector. It survives JSON: lists become tuples again."""

    num_classes: Count = 20  # without the background
    mean: tuple[float, float, float] = (0.485, 0.456, 0.406)  # of RGB in 0 to 1
    std: tuple[Positive, Positive, Positive] = (0.229, 0.224, 0.225)
    pixel_range: Literal["used", "full"] = "used"  # how images of over 8 bits were read in training; see `read_image`
    frozen_stages: int = 0  # leading stages of the backbone that do not train
    score_threshold: Fraction = 0.01
    nms: Suppression = "hard"
    nms_iou: Fraction = 0.45
    nms_sigma: Positive = 0.5  # of gaussian Soft-NMS
    nms_min_score: Fraction = 1e-3  # Soft-NMS drops what decays below both this and score_threshold
    max_detections: Count = 200

    def __post_init__(self) -> None:
        hints = get_type_hints(type(self), include_extras=True)
        for field in fields(self):
            object.__setattr__(self, field.name, _checked(field.name, getattr(self, field.name), hints[field.name]))

    def input_size(self, height: int, width: int) -> tuple[int, int]:
        """The size that an image is resized to."""
        raise NotImplementedError

    def padded_size(self, height: int, width: int) -> tuple[int, int]:
        """The size that a resized image is padded to."""
        return height, width

    def updated(self: Config, options: Mapping[str, Any]) -> Config:
        """A copy with some options changed."""
        known = [field.name for field in fields(self)]
        for name in options:
            if name not in known:
                close = "".join(f" Did you mean {match!r}?" for match in difflib.get_close_matches(name, known, 1))
                raise FastdetError(f"unknown model option {name!r}.{close} This model has: {', '.join(known)}")
        return replace(self, **options)


def require_rising(name: str, sizes: tuple[float, ...], count: int) -> None:
    if len(sizes) != count or any(a >= b for a, b in pairwise(sizes)):
        raise FastdetError(f"{name} must be {count} rising sizes in pixels, got {sizes}")


def _checked(name: str, value: Any, hint: Any) -> Any:
    """`value` as the type that `hint` names, or an error that says what the option takes."""
    origin, args = get_origin(hint), get_args(hint)
    if origin is Annotated:
        value = _checked(name, value, args[0])
        if not args[1].low <= value <= args[1].high:
            raise FastdetError(f"{name} must be from {args[1].low:g} to {args[1].high:g}, got {value}")
        return value
    if origin is Literal:
        if isinstance(value, bool) or value not in args:
            raise FastdetError(f"{name} must be one of {', '.join(map(repr, args))}, got {value!r}")
        return args[args.index(value)]
    if origin is tuple:
        return _checked_tuple(name, value, args)
    kind, wanted = {bool: (bool, "true or false"), int: (Integral, "a whole number"), float: (Real, "a number")}[hint]
    fits = isinstance(value, kind) and isinstance(value, bool) == (hint is bool)
    if not (fits and abs(value) < math.inf):
        raise FastdetError(f"{name} must be {wanted}, got {value!r}")
    return hint(value)


def _checked_tuple(name: str, value: Any, hints: tuple[Any, ...]) -> tuple[Any, ...]:
    any_length = hints[-1] is ...
    if not isinstance(value, list | tuple) or not value or not (any_length or len(value) == len(hints)):
        raise FastdetError(
            f"{name} must be a list of {'one or more' if any_length else len(hints)} numbers, got {value!r}"
        )
    return tuple(_checked(f"each of {name}", item, hints[0]) for item in value)
