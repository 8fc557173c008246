"""Calls torch ops from Python, with a fast path for eager calls, and adds what the dispatcher does not provide."""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from fastdet.ops import private_torch

OUT_OF_MEMORY = ": out of memory on "  # as csrc/common/binding.cpp words it


class Op:
    """Calls the op `torch.ops.fastdet.<name>` of a `schema`, and raises torch's own error when memory runs out.

    Its gradient is defined once and reached in three ways. Tracers and compilers find it registered with the op. That
    costs more than the kernel on small tensors, so eager calls go through an `autograd.Function`. That one fails under
    `torch.func` and silently gives zero in forward mode, so those calls go through a second `autograd.Function`.
    """

    def __init__(self, schema: str) -> None:
        signature, _, results = schema.partition(") -> ")
        self.name, _, arguments = signature.partition("(")
        self.overload = getattr(torch.ops.fastdet, self.name).default
        self._gradient: _Gradient | None = None
        kinds = [argument.split()[0] for argument in arguments.split(",")]
        self._lists = len(kinds), kinds.index("Tensor[]") if "Tensor[]" in kinds else None, results == "Tensor[]"
        if private_torch.register_builtin:  # TorchScript then compiles a call of this object as the op
            private_torch.register_builtin(self, f"fastdet::{self.name}")

    def __call__(self, *arguments: Any) -> Any:
        if torch.compiler.is_compiling():
            private_torch.explain_missing_onnx_translations()
            return self.overload(*arguments)
        try:
            if (gradient := self._gradient) is None:
                return self.overload(*arguments)
            if private_torch.is_transformed(arguments):
                return gradient.apply(gradient.transformed, arguments)
            if not private_torch.is_plainly_eager():
                return self.overload(*arguments)
            if torch.is_grad_enabled() and private_torch.any_requires_grad(*arguments):
                return gradient.apply(gradient.eager, arguments)
            with private_torch.below_autograd():
                return self.overload(*arguments)
        except RuntimeError as error:
            if OUT_OF_MEMORY in str(error):  # torch's stable interface carries no type of error
                raise torch.OutOfMemoryError(str(error)) from None
            raise

    def register_gradient(self, backward: Callable[..., Any], setup_context: Callable[..., None] | None = None) -> None:
        self._gradient = _Gradient(self, backward, setup_context or (lambda *_: None), *self._lists)
        torch.library.register_autograd(self.overload, backward, setup_context=setup_context)

    def refuse_gradient(self, function: str) -> None:
        """For the backward op of `function`, which then has no second derivative."""

        def refuse(ctx: Any, *grads: Tensor) -> NoReturn:
            raise RuntimeError(
                f"{function} has no second derivative; its reference implementation in fastdet.ops.reference has"
            )

        self.register_gradient(refuse)


class _Gradient:
    """An op's `autograd.Function`s. They see no tensor inside a list, so those follow the op's `count` arguments.

    `listed` is the place of the op's list of tensors, if it takes one.
    """

    def __init__(
        self,
        op: Op,
        backward: Callable[..., Any],
        setup_context: Callable[..., None],
        count: int,
        listed: int | None,
        returns_list: bool,
    ) -> None:
        self._listed, self._returns_list = listed, returns_list

        def nested(items: Sequence[Any]) -> Sequence[Any]:
            return items if listed is None else (*items[:listed], list(items[count:]), *items[listed + 1 : count])

        def run(*items: Any) -> Any:
            result = op.overload(*nested(items))
            return tuple(result) if returns_list else result

        def run_and_save(ctx: Any, *items: Any) -> Any:
            arguments = nested(items)
            with private_torch.below_autograd():
                result = op.overload(*arguments)
            setup_context(ctx, arguments, result)
            return tuple(result) if returns_list else result

        def run_backward(ctx: Any, *grads: Any) -> Any:
            grads = (list(grads),) if returns_list else grads
            if listed is None:
                return backward(ctx, *grads)
            needed = ctx.needs_input_grad
            ctx.needs_input_grad = nested(needed)
            try:
                return self._flat(backward(ctx, *grads))
            finally:
                ctx.needs_input_grad = needed

        def refuse_jvp(ctx: Any, *tangents: Tensor) -> NoReturn:
            raise NotImplementedError(
                f"{op.name} has no forward-mode derivative; the reference implementations in fastdet.ops.reference have"
            )

        def function(**members: Any) -> Any:
            methods = {name: staticmethod(x) if callable(x) else x for name, x in members.items()}
            return type(op.name, (torch.autograd.Function,), {"backward": staticmethod(run_backward), **methods})

        self.eager = function(forward=run_and_save)
        self.transformed = function(
            forward=run,
            setup_context=lambda ctx, inputs, output: setup_context(ctx, nested(inputs), output),
            jvp=refuse_jvp,
            generate_vmap_rule=True,
        )

    def apply(self, function: Any, arguments: Sequence[Any]) -> Any:
        result = function.apply(*(arguments if self._listed is None else self._flat(arguments)))
        return list(result) if self._returns_list else result

    def _flat(self, values: Sequence[Any]) -> tuple[Any, ...]:
        listed: Any = self._listed
        return (*values[:listed], None, *values[listed + 1 :], *values[listed])
