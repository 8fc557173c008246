"""The way from Python to a torch op: what the dispatcher does not do for an op from outside torch."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from fastdet.ops import _onnx, private_torch

OUT_OF_MEMORY = ": out of memory on "  # as csrc/common/binding.cpp words it


class Op:
    """Calls `torch.ops.fastdet.<name>`, also under `torch.func`, and raises torch's own error when memory runs out."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.overload = getattr(torch.ops.fastdet, name).default
        self.backward: Callable[..., Any] | None = None
        self.setup_context: Callable[..., None] | None = None
        if private_torch.register_builtin:  # TorchScript then compiles a call of this object as the op
            private_torch.register_builtin(self, f"fastdet::{name}")

    def __call__(self, *arguments: Any) -> Any:
        if torch.compiler.is_compiling():
            _onnx.explain_missing_forms()
            return self.overload(*arguments)
        try:
            # A registered gradient fails under torch.func, and in forward mode passes for zero.
            if self.backward and private_torch.is_transformed(arguments):
                form = _Form(self, arguments)
                result = _Transformed.apply(form, *form.flatten(arguments))
                return list(result) if form.returns_list else result
            return self.overload(*arguments)
        except RuntimeError as error:
            if OUT_OF_MEMORY in str(error):  # torch's stable interface carries no type of error
                raise torch.OutOfMemoryError(str(error)) from None
            raise

    def register_gradient(self, backward: Callable[..., Any], setup_context: Callable[..., None] | None = None) -> None:
        self.backward, self.setup_context = backward, setup_context
        torch.library.register_autograd(self.overload, backward, setup_context=setup_context)

    def refuse_gradient(self, function: str) -> None:
        """For the backward op of `function`, which then has no second derivative."""

        def refuse(ctx: Any, *grads: Tensor) -> NoReturn:
            raise RuntimeError(f"{function} has no second derivative; its twin in fastdet.ops.reference has")

        self.register_gradient(refuse)


class _Form:
    """Where a call has lists of tensors, which an `autograd.Function` must get one by one."""

    def __init__(self, op: Op, arguments: Sequence[Any]) -> None:
        self.op = op
        self.returns_list = False  # known once the op has run
        self.lengths = [len(value) if _is_tensor_list(value) else None for value in arguments]

    def flatten(self, values: Iterable[Any]) -> list[Any]:
        pairs = zip(values, self.lengths, strict=True)
        return [item for value, length in pairs for item in ([value] if length is None else value)]

    def unflatten(self, items: Iterable[Any]) -> tuple[Any, ...]:
        rest = iter(items)
        return tuple(next(rest) if n is None else [next(rest) for _ in range(n)] for n in self.lengths)


def _is_tensor_list(value: Any) -> bool:
    return isinstance(value, list | tuple) and any(isinstance(item, Tensor) for item in value)


class _Transformed(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(form: _Form, *items: Any) -> Any:
        result = form.op.overload(*form.unflatten(items))
        form.returns_list = isinstance(result, list)
        return tuple(result) if form.returns_list else result

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.form, *items = inputs
        if ctx.form.op.setup_context:
            ctx.form.op.setup_context(ctx, ctx.form.unflatten(items), output)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Any, ...]:
        form = ctx.form
        grads = form.op.backward(_Context(ctx), *([list(grads)] if form.returns_list else grads))
        return None, *form.flatten(grads)

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor) -> NoReturn:
        name = ctx.form.op.name
        raise NotImplementedError(f"{name} has no forward-mode derivative; the twins in fastdet.ops.reference have")


class _Context:
    """A `_Transformed` context, as the op's own backward expects it."""

    def __init__(self, ctx: Any) -> None:
        self._ctx = ctx
        self.needs_input_grad = ctx.form.unflatten(ctx.needs_input_grad[1:])

    def __getattr__(self, name: str) -> Any:
        return getattr(self._ctx, name)
