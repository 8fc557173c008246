"""Convolutions that take their batch norm and ReLU along, so that the three cost one pass over the output."""

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastdet import ops
from fastdet.nn.boxes import at_least_float


class Conv(nn.Conv2d):
    """An `nn.Conv2d`, with the same state dict, whose 3×3 form at stride 1 runs on `fastdet.ops.conv3x3`."""

    packed: Tensor | None = None

    def reset_parameters(self) -> None:
        nn.init.kaiming_uniform_(self.weight, nonlinearity="relu")
        if self.bias is not None:
            nn.init.zeros_(self.bias)

    @property
    def keeps_size_3x3(self) -> bool:
        return self.kernel_size == (3, 3) and self.stride == (1, 1) and self.padding == self.dilation

    def forward(self, input: Tensor, norm: nn.Module | None = None, relu: bool = False) -> Tensor:
        if norm is None or isinstance(norm, nn.Identity):
            return self._convolve(input, self.weight, self.bias, relu)
        # Folding on every call saves a CPU two passes over the output, but costs a GPU more launches than it saves.
        if isinstance(norm, nn.BatchNorm2d) and not norm.training and input.device.type == "cpu":
            return self._convolve(input, *self.folded(norm), relu)
        output = norm(self._convolve(input, self.weight, self.bias, relu=False))
        return output.relu_() if relu else output

    def folded(self, norm: nn.BatchNorm2d) -> tuple[Tensor, Tensor]:
        """The weight and bias that equal this convolution followed by `norm` with its running statistics."""
        assert norm.running_mean is not None and norm.running_var is not None
        scale = norm.weight * (at_least_float(norm.running_var) + norm.eps).rsqrt()
        mean = norm.running_mean if self.bias is None else norm.running_mean - self.bias
        dtype = self.weight.dtype
        return (self.weight * scale[:, None, None, None]).to(dtype), (norm.bias - mean * scale).to(dtype)

    def _convolve(self, input: Tensor, weight: Tensor, bias: Tensor | None, relu: bool) -> Tensor:
        if self.keeps_size_3x3 and self.dilation == (1, 1):
            return ops.conv3x3(input, weight, bias, relu=relu, packed=self.packed)
        if self.keeps_size_3x3 and _suits_cpu_kernel(weight) and not torch.compiler.is_exporting():
            grids = ops.conv3x3(_split_grids(input, self.dilation), weight, bias, relu=relu, packed=self.packed)
            return _merge_grids(grids, self.dilation, input)
        output = F.conv2d(input, weight, bias, self.stride, self.padding, self.dilation)
        return output.relu_() if relu else output


def _suits_cpu_kernel(weight: Tensor) -> bool:
    return weight.device.type == "cpu" and weight.dtype == torch.float32


def _split_grids(x: Tensor, dilation: tuple[int, ...]) -> Tensor:
    """The interleaved grids of a map, as a batch. A dilated convolution is a plain one on each."""
    dy, dx = dilation
    rows = F.pad(x.permute(0, 2, 3, 1), (0, 0, 0, -x.shape[3] % dx, 0, -x.shape[2] % dy))
    rows = rows.unflatten(2, (rows.shape[2] // dx, dx)).unflatten(1, (rows.shape[1] // dy, dy))
    return rows.permute(0, 2, 4, 1, 3, 5).flatten(0, 2).permute(0, 3, 1, 2)


def _merge_grids(grids: Tensor, dilation: tuple[int, ...], like: Tensor) -> Tensor:
    rows = grids.permute(0, 2, 3, 1).unflatten(0, (like.shape[0], *dilation))
    rows = rows.permute(0, 3, 1, 4, 2, 5).flatten(3, 4).flatten(1, 2)
    return rows[:, : like.shape[2], : like.shape[3]].contiguous().permute(0, 3, 1, 2)


class ConvSequence(nn.Sequential):
    """An `nn.Sequential` that hands each `Conv` the batch norm and the ReLU that follow it."""

    def forward(self, input: Tensor) -> Tensor:
        layers = list(self)
        while layers:
            layer = layers.pop(0)
            if isinstance(layer, Conv):
                norm = _pop_if(layers, (nn.BatchNorm2d, nn.Identity))
                input = layer(input, norm, relu=_pop_if(layers, (nn.ReLU,)) is not None)
            else:
                input = layer(input)
        return input


def _pop_if(layers: list[nn.Module], kinds: tuple[type, ...]) -> nn.Module | None:
    return layers.pop(0) if layers and isinstance(layers[0], kinds) else None


def conv_block(
    inputs: int, outputs: int, kernel: int, *, dilation: int = 1, norm: bool = False, relu: bool = True
) -> ConvSequence:
    """A convolution that keeps the map's size, then batch norm and ReLU as asked."""
    block = ConvSequence(Conv(inputs, outputs, kernel, 1, dilation * (kernel // 2), dilation, bias=not norm))
    if norm:
        block.append(nn.BatchNorm2d(outputs))
    if relu:
        block.append(nn.ReLU())
    return block


@torch.no_grad()
def fold_batch_norms(model: nn.Module) -> None:
    """Replaces, in place, every `Conv` and the batch norm registered right after it by one convolution."""
    for parent in list(model.modules()):
        for (_, conv), (name, norm) in pairwise(list(parent.named_children())):
            if isinstance(conv, Conv) and isinstance(norm, nn.BatchNorm2d):
                conv.weight, conv.bias = (nn.Parameter(tensor, requires_grad=False) for tensor in conv.folded(norm))
                setattr(parent, name, nn.Identity())


@torch.no_grad()
def pack_weights(model: nn.Module) -> None:
    """Lays every `Conv`'s weight out for its kernel. The weights must never change or move afterwards."""
    for conv in model.modules():
        if isinstance(conv, Conv):
            conv.weight.data = conv.weight.contiguous(memory_format=torch.channels_last)
            if conv.keeps_size_3x3 and _suits_cpu_kernel(conv.weight):
                conv.packed = ops.pack_conv3x3(conv.weight)
