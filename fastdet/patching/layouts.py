"""Inference on a CPU in channels_last, inside a model that takes and returns NCHW."""

from typing import Any

import torch
from torch import nn

from fastdet.ops import private_torch
from fastdet.patching.coverage import require, require_stock, require_tensor


def require_cpu_inference(input: Any) -> None:
    require(not torch.compiler.is_dynamo_compiling(), "the compiler chooses its own layouts and convolutions")
    require_tensor("the input", input, (None,) * 4, (torch.float32,))
    require(input.is_cpu and not torch.is_grad_enabled(), "it is not inference on a CPU")
    require(not torch.is_autocast_enabled("cpu"), "autocast is on")
    require(not private_torch.may_have_dispatch_mode(), "a TorchDispatchMode is active")


def require_hidden_layout(model: nn.Module, input: Any, packages: tuple[str, ...]) -> None:
    """The layout may change only if everything is NCHW, and none of the user's code could see the difference."""
    require_cpu_inference(input)
    is_nchw = input.is_contiguous() and not input.is_contiguous(memory_format=torch.channels_last)
    require(is_nchw and input.numel() > 0, "the input is empty or not NCHW")
    require_stock(model, packages)
    require(all(parameter.is_contiguous() for parameter in model.parameters()), "the weights are not NCHW")
