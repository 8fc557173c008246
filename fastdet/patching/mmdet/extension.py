"""What depends on whether mmcv is compiled."""

import sys
from typing import Any

import torch

from fastdet.patching.coverage import FLOATS, require
from fastdet.patching.mmdet import stand_in


@torch.compiler.assume_constant_result
def is_lite() -> bool:
    return getattr(sys.modules.get("mmcv.ops.nms"), "ext_module", stand_in) is stand_in


def taken(*dtypes: torch.dtype) -> tuple[torch.dtype, ...]:
    """The `dtypes` that a kernel of mmcv's takes. With mmcv-lite there is no kernel to refuse the other floats."""
    return FLOATS if is_lite() else dtypes


def require_if_compiled(condition: Any, reason: str) -> None:
    """For a limit that mmcv's kernel has and fastdet's does not."""
    require(is_lite() or condition, reason)
