"""Keeps the attention layers on their route where transformers would give them its Hub kernel unasked.

`from_pretrained` turns Hub kernels on by default, and `train` and `eval` load them again. A kernel becomes the layer's
own `forward`, which hides the routed one. The `kernels` package first asks a layer's `kernel_condition`, which is where
the choice is made here. A program that asks for Hub kernels gets them.
"""

import contextlib
import functools
import sys
import weakref
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

import torch
from torch import nn

from fastdet.ops import _native
from fastdet.patching.changes import Repair
from fastdet.patching.routes import Route, Watch
from fastdet.patching.transformers.attention import LAYERS

# Why transformers is loading kernels: "default" or "mode". Otherwise the program has asked for them.
_cause: ContextVar[str | None] = ContextVar("cause", default=None)
_unasked: weakref.WeakSet[nn.Module] = weakref.WeakSet()


@contextlib.contextmanager
def _because(cause: str | None) -> Iterator[None]:
    token = _cause.set(cause)
    try:
        yield
    finally:
        _cause.reset(token)


def _loading(*args: Any, use_kernels: Any = None, kernel_config: Any = None, **kwargs: Any) -> Any:
    return _because("default" if use_kernels is None and kernel_config is None else None)


def _may_take_hub_kernel(route: Route, layer: nn.Module) -> bool:
    if _cause.get() == "default":
        _unasked.add(layer)
    elif _cause.get() is None:
        _unasked.discard(layer)
    if layer in _unasked and (_native.cuda is not None or not torch.cuda.is_available()):
        return False
    route.note("the program chose transformers' Hub kernel, which ran every call of those layers that is not counted")
    return True


def _layer_class(route: Route) -> Any:
    return sys.modules[route.module].MultiScaleDeformableAttention


def _is_needed(route: Route) -> bool:
    return route.session is not None and "kernel_condition" in vars(_layer_class(route))


@contextlib.contextmanager
def _condition(route: Route) -> Iterator[None]:
    layer_class = _layer_class(route)
    theirs, holds = vars(layer_class)["kernel_condition"], layer_class.kernel_condition
    layer_class.kernel_condition = staticmethod(lambda layer: holds(layer) and _may_take_hub_kernel(route, layer))
    try:
        yield
    finally:
        layer_class.kernel_condition = theirs


CHANGES = [
    Watch("transformers.modeling_utils:PreTrainedModel.from_pretrained", _loading),
    Watch("transformers.modeling_utils:PreTrainedModel.train", lambda *args, **kwargs: _because("mode")),
    *(
        Repair(
            route.name.replace(".forward", ".kernel_condition"),
            route.module,
            functools.partial(_condition, route),
            functools.partial(_is_needed, route),
        )
        for route in LAYERS
    ),
]
