"""Takes the place of `mmcv._ext`, so that `mmcv.ops` imports. Only a call that fastdet does not cover gets this far."""

from collections.abc import Callable
from typing import NoReturn

absence = ""  # why the real one did not import


def get_compiler_version() -> str:
    return "n/a"


get_compiling_cuda_version = get_compiler_version


def __getattr__(op: str) -> Callable[..., NoReturn]:
    if op.startswith("__"):
        raise AttributeError(op)

    def refuse(*args: object, **kwargs: object) -> NoReturn:
        raise NotImplementedError(f"fastdet does not cover this call of {op}, so it needs compiled mmcv ({absence})")

    return refuse
