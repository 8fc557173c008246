"""Every private or undocumented name of torch's that fastdet uses. Any release may drop one, so each is optional.

Where public functions can do the same work more slowly, they take over. Otherwise only the name's own feature goes.
"""

import pkgutil
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad

NAMES = {
    "register_builtin": "torch.jit._builtins:_register_builtin",
    "transforms_active": "torch._C:_are_functorch_transforms_active",
    "dual_level": "torch.autograd.forward_ad:_current_level",
    "below_autograd": "torch._C:_AutoDispatchBelowAutograd",
    "any_requires_grad": "torch._C:_any_requires_grad",
    "is_tracing": "torch._C:_is_tracing",
    "function_mode_enabled": "torch._C:_is_torch_function_mode_enabled",
    "dispatch_mode": "torch.utils._python_dispatch:TorchDispatchMode",
    "sleep": "torch.cuda:_sleep",
    "foreach_copy": "torch:_foreach_copy_",
    "foreach_lerp": "torch:_foreach_lerp_",
    "assert_async": "torch:_assert_async",
    "global_hooks": "torch.nn.modules.module:_has_any_global_hook",
    "function_modes": "torch.overrides:_get_current_function_mode_stack",
    "default_device_mode": "torch.utils._device:DeviceContext",
    "dispatch_mode_count": "torch._C:_len_torch_dispatch_stack",
    "register_onnx_translation": "torch.onnx._internal.exporter._torchlib._torchlib_registry:onnx_impl",
}
# The default ONNX exporter imports this module just before it lists the ops that it knows.
ONNX_OPS_MODULE = "torch.onnx._internal.exporter._torchlib.ops"
HOOK_TABLES = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")


def find(key: str) -> Any:
    """The object that `NAMES` has under `key`, or None if this torch lacks it."""
    try:
        return pkgutil.resolve_name(NAMES[key])
    except (ImportError, AttributeError):
        return None


def missing(feature: str, key: str) -> str:
    """The message for a `feature` that needs the name under `key`."""
    name = NAMES[key].replace(":", ".")
    return f"{feature} needs {name}, which torch {torch.__version__} does not have. Use an older torch."


register_builtin = find("register_builtin")
_transforms_active = find("transforms_active")
_has_dual_level = find("dual_level") is not None
below_autograd, any_requires_grad = find("below_autograd"), find("any_requires_grad")
_is_tracing, _function_mode_enabled = find("is_tracing"), find("function_mode_enabled")
_has_short_way = all((below_autograd, any_requires_grad, _is_tracing, _function_mode_enabled))
DispatchMode = find("dispatch_mode")
_sleep = find("sleep")
_foreach_copy = find("foreach_copy")
_foreach_lerp = find("foreach_lerp")
_assert_async = find("assert_async")
_global_hooks = find("global_hooks")
_function_modes = find("function_modes")
_default_device_mode = find("default_device_mode")
_dispatch_mode_count = find("dispatch_mode_count")
_has_onnx_translations = False


def register_onnx_translation(overload: Any, translation: Callable[..., Any]) -> None:
    """Gives the default ONNX exporter the function that builds an op's graph, if this torch has a registry for it."""
    global _has_onnx_translations
    if onnx_impl := find("register_onnx_translation"):
        onnx_impl(overload, no_compile=True)(translation)
        _has_onnx_translations = True


def explain_missing_onnx_translations() -> None:
    """Names the cause if the default exporter is about to fail on an op, because it has no translation for it.

    The exporter would swallow an error here and try another way to capture the model, so the error is left to it.
    """
    if not _has_onnx_translations and torch.compiler.is_exporting() and torch.onnx.is_in_onnx_export():
        warnings.warn(missing("Exporting fastdet's ops to ONNX", "register_onnx_translation"), stacklevel=1)


def is_transformed(arguments: Iterable[Any]) -> bool:
    """Whether a call with these arguments runs under a `torch.func` transform or forward-mode differentiation."""
    if _transforms_active is not None and _has_dual_level:
        return _transforms_active() or forward_ad._current_level >= 0
    items = [item for value in arguments for item in (value if isinstance(value, list | tuple) else [value])]
    return any(
        torch.func.debug_unwrap(item) is not item or forward_ad.unpack_dual(item).tangent is not None
        for item in items
        if isinstance(item, Tensor)
    )


def is_plainly_eager() -> bool:
    """True only if `below_autograd` and `any_requires_grad` exist, and nothing records calls above autograd."""
    return _has_short_way and not _is_tracing() and not _function_mode_enabled()


def keep_gpu_busy(cycles: int) -> None:
    """Lets the host get ahead of the current stream. Without it, timings of short kernels include their launches."""
    if _sleep is not None:
        _sleep(cycles)


def copy_all_(tensors: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    """`Tensor.copy_` of each tensor, in as few launches as torch can."""
    if _foreach_copy is not None and tensors:
        _foreach_copy(tensors, sources)
        return
    for tensor, source in zip(tensors, sources, strict=True):
        tensor.copy_(source)


def lerp_all_(tensors: Sequence[Tensor], ends: Sequence[Tensor], weight: float | Sequence[float]) -> None:
    """`Tensor.lerp_` of each tensor, with one weight or a weight for each, in as few launches as torch can."""
    if _foreach_lerp is not None:
        _foreach_lerp(tensors, ends, weight)
        return
    weights = weight if isinstance(weight, Sequence) else [weight] * len(tensors)
    for tensor, end, own in zip(tensors, ends, weights, strict=True):
        tensor.lerp_(end, own)


def assert_on_device(condition: Tensor, message: str) -> None:
    """Fails unless `condition` is true. It does not wait for the device if torch can avoid that."""
    if _assert_async is not None:
        _assert_async(condition, message)
    elif not condition:
        raise RuntimeError(message)


def may_have_hooks(module: nn.Module) -> bool:
    """False only if calling `module` is known to run no hook."""
    return _global_hooks is None or bool(_global_hooks()) or any(getattr(module, name, True) for name in HOOK_TABLES)


def may_have_function_mode(tensors: Sequence[Tensor]) -> bool:
    """False only if no `TorchFunctionMode` is active, other than the one behind `torch.set_default_device`."""
    if _function_modes is None or _default_device_mode is None:
        return torch.overrides.has_torch_function(tensors)
    return not all(isinstance(mode, _default_device_mode) for mode in _function_modes())


def may_have_dispatch_mode() -> bool:
    """False only if it is known that no `TorchDispatchMode` is active."""
    return _dispatch_mode_count is None or _dispatch_mode_count() > 0
