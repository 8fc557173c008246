"""Keeps what a model trains in a few long tensors, so that a step's bookkeeping costs the same however deep it is."""

from collections.abc import Callable, Sequence
from itertools import accumulate, groupby
from typing import Any, cast

import torch
from torch import Tensor, nn

from fastdet.errors import FastdetError
from fastdet.models import Detector
from fastdet.nn import Constant, Conv, DilatedConvChain
from fastdet.nn.conv import takes_cpu_path
from fastdet.ops.dilated_chain.function import PACKED_ORDER
from fastdet.ops.private_torch import copy_all_

_ALIGNMENT = 16  # elements, so that each tensor starts on 32 bytes even in half precision
_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.SyncBatchNorm)
_AUTOCAST_LAYERS = (Conv, nn.Conv1d, nn.Conv2d, nn.ConvTranspose2d, nn.Linear)


class FlatModel:
    """Makes a model's trained parameters and batch statistics views of `values`, and its batch counters of `counters`.

    `values` holds the `weights`, sorted by `group_of(name, parameter)`, and then the `statistics`. Convolutions'
    weights get the maps' `layout`, and a dilated chain's the order that it packs, so that no step converts them.
    """

    def __init__(self, model: Detector, group_of: Callable[[str, Tensor], Any], layout: torch.memory_format) -> None:
        trained = [(name, p) for name, p in model.named_parameters() if p.requires_grad]
        self.parameters = dict(sorted(trained, key=lambda item: group_of(*item)))
        norms = [layer for layer in model.modules() if isinstance(layer, _NORMS) and layer.training]
        buffers = [buffer for norm in norms for buffer in norm.buffers(recurse=False)]
        self._tensors = [*self.parameters.values(), *(buffer for buffer in buffers if buffer.is_floating_point())]
        self._counters = [buffer for buffer in buffers if not buffer.is_floating_point()]
        if len(dtypes := {tensor.dtype for tensor in self._tensors}) != 1:
            raise FastdetError(
                f"a model must have weights to train, all of one dtype, but this one has {dtypes or 'none'}"
            )
        others = [
            (prefix, x) for prefix, x in model.named_modules() if x.training and not isinstance(x, (*_NORMS, Constant))
        ]
        self.other_buffers = [name for prefix, x in others for name, _ in x.named_buffers(prefix, recurse=False)]
        chains = (layer for layer in model.modules() if isinstance(layer, DilatedConvChain))
        orders = {layer.conv2.weight: PACKED_ORDER for chain in chains for layer in cast(Any, chain.layers)}
        usual = (0, 2, 3, 1) if layout == torch.channels_last else (0, 1, 2, 3)
        self._orders = [orders.get(x, usual) if x.ndim == 4 else tuple(range(x.ndim)) for x in self._tensors]
        self._frozen = [p for p in model.parameters() if p.ndim == 4 and not p.requires_grad]
        for parameter in self._frozen:
            parameter.data = parameter.detach().contiguous(memory_format=layout)
        self._starts = list(accumulate((x.numel() + -x.numel() % _ALIGNMENT for x in self._tensors), initial=0))
        self.values = self._tensors[0].detach().new_zeros(self._starts[-1])
        self.weights, self.statistics = self.values.tensor_split([self._starts[len(self.parameters)]])
        self.counters = self.values.new_zeros(len(self._counters), dtype=torch.int64)
        places = [*self.views(self.values), *self.counters]
        for tensor, place in zip([*self._tensors, *self._counters], places, strict=True):
            tensor.data = place.copy_(tensor.detach())
        self.groups: dict[Any, slice] = {}
        for group, members in groupby(enumerate(self.parameters.items()), lambda item: group_of(*item[1])):
            indices = [index for index, _ in members]
            self.groups[group] = slice(self._starts[indices[0]], self._starts[indices[-1] + 1])

    def views(self, flat: Tensor) -> list[Tensor]:
        """The parts of a tensor like `weights` or `values`, each in the shape and layout of its own tensor."""
        return [
            flat[start : start + x.numel()].view([x.shape[dim] for dim in order]).movedim(tuple(range(x.ndim)), order)
            for x, start, order in zip(self._tensors, self._starts, self._orders, strict=False)
            if start < len(flat)
        ]

    def rows(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """A tensor for each parameter, flattened in the order of that parameter's memory."""
        return [x.permute(order).reshape(-1) for x, order in zip(tensors, self._orders, strict=False)]

    def release(self) -> None:
        """Gives each tensor contiguous memory of its own again."""
        for tensor in (*self._tensors, *self._counters, *self._frozen):
            tensor.data = tensor.detach().clone(memory_format=torch.contiguous_format)


class Gradients:
    """Runs a model on copies of its weights that one launch casts to `dtype`, and gathers the gradients in `values`."""

    def __init__(self, model: Detector, flat: FlatModel, dtype: torch.dtype) -> None:
        self._model, self._flat = model, flat
        self.values = torch.zeros_like(flat.weights)
        self._places = flat.rows(flat.views(self.values))
        casts = _cast_by_autocast(model) if dtype.itemsize < flat.weights.dtype.itemsize == 4 else {}
        self._cast = torch.empty_like(flat.weights, dtype=dtype) if casts else None
        frozen = {name: parameter.detach() for name, parameter in casts.items() if not parameter.requires_grad}
        self._stand_ins = {name: torch.empty_like(parameter, dtype=dtype) for name, parameter in frozen.items()}
        self._frozen = list(self._stand_ins.values()), list(frozen.values())
        if self._cast is not None:
            views = zip(flat.parameters, flat.views(self._cast), strict=True)
            self._stand_ins |= {name: view.detach().requires_grad_() for name, view in views if name in casts}
        self._leaves = [self._stand_ins.get(name, parameter) for name, parameter in flat.parameters.items()]

    def forward(self, *arguments: Any, **options: Any) -> Any:
        if self._cast is None:
            return self._model(*arguments, **options)
        self._cast.copy_(self._flat.weights)
        copy_all_(*self._frozen)  # in every step, so that loading weights never leaves them stale
        return torch.func.functional_call(self._model, self._stand_ins, arguments, options, tie_weights=False)

    def backward(self, terms: Sequence[Tensor], scale: Tensor) -> None:
        """Overwrites `values` with the gradient of the sum of `terms`, times `scale`. An unused parameter's is zero."""
        terms = [term for term in terms if term.requires_grad]
        found = torch.autograd.grad(terms, self._leaves, [scale] * len(terms), materialize_grads=True)
        rows = self._flat.rows(found)
        for dtype in {row.dtype for row in rows}:  # torch copies a list at once only if it has one dtype
            pairs = [pair for pair in zip(self._places, rows, strict=True) if pair[1].dtype == dtype]
            copy_all_([place for place, _ in pairs], [row for _, row in pairs])


def _cast_by_autocast(model: Detector) -> dict[str, Tensor]:
    """The parameters that autocast would cast one by one.

    Another package's family is left to autocast, since it may turn that off around some of its layers.
    """
    if takes_cpu_path(model.mean.value) or not type(model).__module__.startswith("fastdet."):
        return {}
    chains = (layer for layer in model.modules() if isinstance(layer, DilatedConvChain))
    fused = {layer for chain in chains for layer in chain.layers.modules()}  # whose kernels read fp32
    return {
        f"{prefix}.{name}": parameter
        for prefix, layer in model.named_modules()
        if type(layer) in _AUTOCAST_LAYERS and layer not in fused
        for name, parameter in layer.named_parameters(recurse=False)
        if (type(layer), name) != (Conv, "bias")  # the epilogue adds it in fp32
    }
