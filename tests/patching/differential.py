"""Holds a route's outcome to the original's on drawn arguments: values, dtypes, strides, gradients and errors.

`draws/<library>.py` has a function for each route, which draws a call that the original takes. Half of those calls are
then altered at random, so that many fall outside what the route covers, and many are errors.
"""

import contextlib
import importlib
import inspect
import random
import sys
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from unittest import mock

import numpy as np
import torch
from torch import Tensor

import fastdet
from fastdet.patching import fingerprints
from fastdet.patching.coverage import HALF, tensors_in
from fastdet.patching.libraries import changes_of
from fastdet.patching.routes import Route

# Functions that an original calls and that do nothing to its result.
BOOKKEEPING = {"_log_api_usage_once", "_assert_has_ops", "_has_ops", "_is_tracing"}
PACKAGES = ("mmcv.", "mmdet.", "torchvision.", "transformers.", "ultralytics.")
KERNELS = "torchvision._"  # where its compiled ops have their autograd and autocast, which were once in C++ too


class Draw(random.Random):
    """Values are exact in bf16, and scores are distinct, so that no dtype makes ties."""

    def size(self, most):
        return self.choice([0, 1, *[self.randint(2, most)] * 8])

    def boxes(self, *shape):
        corners = torch.randint(1, 24, (*shape, 2))
        return torch.cat([corners, corners + torch.randint(4, 24, (*shape, 2))], -1).float()

    def rotated_boxes(self, count):
        """No two have the same angle, where the libraries' clipping may go wrong."""
        angles = (torch.randperm(90)[:count, None] + 1) / 64 * self.choice([1, -1])
        return torch.cat([torch.randint(8, 24, (count, 2)), torch.randint(4, 24, (count, 2)), angles], -1)

    def scores(self, *shape):
        count = torch.Size(shape).numel()
        return (torch.randperm(255)[:count] + 1).view(shape) / 256

    def values(self, *shape):
        return torch.randn(shape).bfloat16().float()

    def rois(self, images):
        count = self.size(12)
        return torch.cat([torch.randint(images, (count, 1)), self.boxes(count)], 1)

    def optional(self, **choices):
        """Some of the arguments, each with one of its `choices`."""
        return {name: self.choice(own) for name, own in choices.items() if self.random() < 0.6}

    def attention(self, one_axis=False):
        """A value, its levels' shapes, and locations and weights for them. No location is at a pixel's centre."""
        batch, queries, heads, points = self.randint(1, 2), self.size(5), self.randint(1, 2), self.randint(1, 3)
        shapes = [(self.choice([1, 2, 4]), self.choice([2, 4])) for _ in range(self.randint(1, 3))]
        samples = (batch, queries, heads, *([len(shapes) * points] if one_axis else [len(shapes), points]))
        value = self.values(batch, sum(height * width for height, width in shapes), heads, self.choice([1, 8]))
        return value, shapes, (torch.randint(-4, 20, (*samples, 2)) * 2 + 1) / 32, self.values(*samples)


@dataclass
class Call:
    """`arguments` are by name. `fixed` names those that must not be altered, as where a kernel would crash."""

    function: Callable
    arguments: dict
    gradients: tuple = ()
    fixed: tuple = ()
    signature: Callable | None = None  # where `function` has none, the `forward` whose parameters it takes
    without: tuple = ()  # alterations that the original gets wrong
    context: Callable = contextlib.nullcontext
    state: dict = field(default_factory=dict)


class Marked(Tensor):
    pass


def _each_tensor(value, change):
    if isinstance(value, dict):
        return {key: _each_tensor(item, change) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_each_tensor(item, change) for item in value)
    return change(value) if isinstance(value, Tensor) else value


def _restrided(draw, tensor):
    if tensor.dim() == 0:
        return tensor
    if draw.random() < 0.4:
        return torch.cat([tensor, tensor], -1)[..., : tensor.shape[-1]]
    order = (
        [0, 2, 3, 1] if tensor.dim() == 4 and draw.random() < 0.7 else draw.sample(range(tensor.dim()), tensor.dim())
    )
    return tensor.permute(order).contiguous().permute(np.argsort(order).tolist())


def _alter(draw, call):
    """Applies one alteration, and returns its name."""
    free = [name for name in call.arguments if name not in call.fixed]
    tensors = [name for name in free if tensors_in(call.arguments[name])]
    numbers = [name for name in free if type(call.arguments[name]) in (int, float)]
    kinds = ["all dtypes", "one dtype", "strides", "strides", "shape", "subclass"] * bool(tensors) + [
        "number"
    ] * 2 * bool(numbers)
    kind = draw.choice([each for each in kinds if each not in call.without] or [None])
    dtype = draw.choice([torch.float64, *HALF])
    if kind == "number":
        name = draw.choice(numbers)
        value = call.arguments[name]
        learned = torch.tensor(float(value), requires_grad=True)
        call.arguments[name] = draw.choice([torch.tensor(value), learned, np.array(value)[()], None, -value, value * 0])
    elif kind:
        axis = draw.randrange(6)
        change = {
            "all dtypes": lambda x: x.to(dtype) if x.is_floating_point() else x,
            "one dtype": lambda x: x.to(draw.choice([dtype, torch.int32]) if x.is_floating_point() else torch.int32),
            "strides": lambda x: _restrided(draw, x),
            "shape": lambda x: x[None] if axis >= x.dim() else x.narrow(axis, 0, min(1, x.shape[axis])).contiguous(),
            "subclass": lambda x: x.as_subclass(Marked),
        }[kind]
        for name in tensors if kind == "all dtypes" else [draw.choice(tensors)]:
            call.arguments[name] = _each_tensor(call.arguments[name], change)
    return kind


def _split(draw, call):
    """The first few arguments go by position, and the rest by keyword."""
    names = list(inspect.signature(call.signature or call.function).parameters)[bool(call.signature) :]
    given = next((index for index, name in enumerate(names) if name not in call.arguments), len(names))
    count = given if draw.random() < (0.9 if call.signature else 0.5) else draw.randint(0, given)
    return [call.arguments[name] for name in names[:count]], {
        name: value for name, value in call.arguments.items() if name not in names[:count]
    }


@dataclass
class Outcome:
    story: str
    tolerance: float
    result: object = None
    gradients: object = None
    error: str | None = None
    called: set = field(default_factory=set)  # the code of the libraries' functions that ran


def outcome(drawer, route, seed):
    draw = Draw(seed)
    torch.manual_seed(seed)
    call = drawer(draw, route)
    alterations = [_alter(draw, call) for _ in range(draw.choice([0, 0, 1, 1, 2]))]
    autocast = draw.random() < 0.25
    if draw.random() < 0.8:
        for name in call.gradients:
            call.arguments[name] = _each_tensor(
                call.arguments[name], lambda x: x.detach().requires_grad_(x.is_floating_point())
            )
    tensors = tensors_in(call.arguments)
    leaves = [each for each in tensors if each.requires_grad] + list(call.state.values())
    args, kwargs = _split(draw, call)
    is_coarse = autocast or any(each.dtype in HALF for each in tensors)
    shown = _each_tensor(call.arguments, lambda x: f"{x.dtype}{list(x.shape)}{x.stride()}")
    found = Outcome(f"{route.name}, seed {seed}, {alterations}, {autocast=}: {shown}", 0.06 if is_coarse else 2e-4)

    def record(frame, event, _):
        module = frame.f_globals.get("__name__", "")
        if event == "call" and module.startswith(PACKAGES) and not module.startswith(KERNELS):
            found.called.add(fingerprints.replaced_code.get(id(frame.f_code), frame.f_code))

    try:
        sys.setprofile(record)
        with call.context(), torch.autocast("cpu", enabled=autocast):
            found.result = call.function(*args, **kwargs)
        outputs = [each for each in tensors_in(found.result) if each.requires_grad]
        if outputs and call.gradients:
            torch.manual_seed(seed)
            weights = [torch.randn(each.shape).to(each.dtype) for each in outputs]
            found.gradients = torch.autograd.grad(outputs, leaves, weights, allow_unused=True, materialize_grads=True)
    except Exception as error:
        found.error = f"{type(error).__name__}: {error}"
    finally:
        sys.setprofile(None)
    return found


def assert_alike(found, expected, tolerance, strides=True):
    assert type(found) is type(expected), f"a {type(found)} for a {type(expected)}"
    if isinstance(expected, dict):
        assert list(found) == list(expected)
        found, expected = list(found.values()), list(expected.values())
    if isinstance(expected, list | tuple):
        for pair in zip(found, expected, strict=True):
            assert_alike(*pair, tolerance, strides)
    elif isinstance(expected, np.ndarray):
        assert_alike(torch.from_numpy(found), torch.from_numpy(expected), tolerance, strides)
    elif isinstance(expected, Tensor):
        finite = expected.detach().double().nan_to_num(0, 0, 0).abs()
        scale = max(float(finite.max()) if finite.numel() else 0, 1)
        atol = tolerance * scale if expected.is_floating_point() else 0
        torch.testing.assert_close(found, expected, rtol=0, atol=atol, equal_nan=True)
        assert found.requires_grad == expected.requires_grad, "requires_grad differs"
        steps = [[step for step, size in zip(x.stride(), x.shape, strict=True) if size > 1] for x in (found, expected)]
        assert not strides or not expected.numel() or steps[0] == steps[1], f"the strides are {steps}"
    else:
        assert found == expected


def routes_of(library):
    return [change for change in changes_of(library) if isinstance(change, Route)]


def draws_of(library):
    return importlib.import_module(f"tests.patching.draws.{library}")


def _drawer(library, route):
    """A drawer serves the routes whose names end with its key. An autograd function's serves both of its passes."""
    draws = draws_of(library).DRAWS
    (key,) = (key for key in draws if route.name.removesuffix(".forward").removesuffix(".backward").endswith(f".{key}"))
    return draws[key]


def _helper_code(route):
    found = set()
    for helper in route.helpers:
        module, path = helper.split(":")
        value = sys.modules.get(module)
        for name in path.split("."):
            value = getattr(value, name, None)
        found |= {getattr(each, "__code__", None) for each in fingerprints.unwrapped(value)}
    return found


@contextlib.contextmanager
def replaced(route, **parts):
    """Puts a variant of one of torchvision's routes in its place, to show that the comparison can fail."""
    changes = changes_of("torchvision")
    index, parts = changes.index(route), {"covers": route.covers, "run": route.run, "helpers": route.helpers} | parts
    with mock.patch.dict("fastdet.patching.routes._ROUTES"):
        changes[index] = Route(route.target, **parts)
        try:
            yield changes[index]
        finally:
            changes[index] = route


def compare(library, route, count, must_run=True):
    """Raises if the route's outcome ever differs from the original's, or if it took over work that it does not list."""
    drawer, draws = _drawer(library, route), draws_of(library)
    patched = getattr(draws, "patched", lambda route: fastdet.patch(library))
    with warnings.catch_warnings(), getattr(draws, "setting", contextlib.nullcontext)(route):
        warnings.simplefilter("ignore")
        originals = [outcome(drawer, route, seed) for seed in range(count)]
        listed, served = _helper_code(route), 0
        with patched(route) as patch:
            for seed, expected in enumerate(originals):
                found = outcome(drawer, route, seed)
                try:
                    assert found.error == expected.error, f"{found.error} for {expected.error}"
                    assert_alike(found.result, expected.result, expected.tolerance)
                    assert_alike(found.gradients, expected.gradients, expected.tolerance, strides=False)
                except (AssertionError, ValueError) as error:
                    raise AssertionError(f"{found.story}\n{error}") from None
                before = served
                served = sum(row.calls for row in patch.usage if (row.name, row.kind) == (route.name, "fastdet"))
                skipped = {code.co_name for code in expected.called - found.called - listed} - BOOKKEEPING
                unlisted = sorted(name for name in skipped if not name.startswith("<"))
                assert served == before or not unlisted, (
                    f"{route.name} takes over {unlisted}, which are not its helpers"
                )
    assert served >= count // 10 * must_run, (
        f"only {served} of {count} calls of {route.name} ran on fastdet:\n{patch.report()}"
    )
