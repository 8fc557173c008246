"""Convolutions with a fused epilogue: batch norm, residuals, ReLU and pooling cost one pass together."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeGuard

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastdet import ops
from fastdet.nn.boxes import at_least_float
from fastdet.ops.conv3x3 import kernel_pays, suits_kernel, winograd


def takes_cpu_path(tensor: Tensor) -> bool:
    """A CPU's convolutions add their bias at no cost. cuDNN's need another pass, so on a GPU the epilogue adds it."""
    return tensor.is_cpu


class Conv(nn.Conv2d):
    """An `nn.Conv2d` with the same state dict. On a CPU a 3×3 layer at stride 1 runs on `fastdet.ops.conv3x3`."""

    # `optimize()` sets these two, on weights that never change again.
    _packed: Tensor | None = None
    _chosen_kernels: Callable[..., Tensor] | None = None

    def reset_parameters(self) -> None:
        """Initialises the weights by He (Kaiming) initialisation for a ReLU, and zeroes the bias."""
        nn.init.kaiming_uniform_(self.weight, nonlinearity="relu")
        if self.bias is not None:
            nn.init.zeros_(self.bias)

    @property
    def suits_winograd(self) -> bool:
        """Whether the layer's settings and weights allow the CPU kernel of `fastdet.ops.conv3x3`."""
        keeps_size = self.kernel_size == (3, 3) and self.stride == (1, 1) and self.padding == self.dilation
        return keeps_size and self.groups == 1 and self.padding_mode == "zeros" and suits_kernel(self.weight)

    def forward(
        self,
        input: Tensor,
        norm: nn.Module | None = None,
        relu: bool = False,
        residuals: Sequence[Tensor] = (),
        pool: nn.MaxPool2d | None = None,
    ) -> Tensor:
        """Convolves, and then optionally normalises, adds the residuals, applies a ReLU and pools.

        Args:
            input: `[B, in_channels, H, W]`, float.
            norm: Any module. A `BatchNorm2d` in eval mode is fused where possible.
            relu: Applies a ReLU to the sum.
            residuals: As for `fastdet.ops.conv_epilogue`.
            pool: A 2×2 max-pool at stride 2.

        Returns:
            `[B, out_channels, h, w]`.
        """
        norm = None if isinstance(norm, nn.Identity) else norm
        on_cpu = takes_cpu_path(input)
        if norm is not None and not (_is_frozen(norm) and (on_cpu or self.bias is None)):
            return finish(norm(self.forward(input)), relu=relu, residuals=residuals, pool=pool)
        if on_cpu:
            weight, bias = (self.weight, self.bias) if norm is None else self.folded(norm)
            if not residuals and pool is None:
                return self._convolve_on_cpu(input, weight, bias, relu)
            output = self._convolve_on_cpu(input, weight, bias, False)
            if len(residuals) == 1 and residuals[0].shape == output.shape:
                # Two passes in place cost a CPU less than one into fresh memory.
                return finish(output.add_(residuals[0]), relu=relu, pool=pool)
            return finish(output, relu=relu, residuals=residuals, pool=pool)
        if self._chosen_kernels is not None and norm is None:
            return self._chosen_kernels(self, input, relu, residuals, pool)
        return self._convolve_and_finish(input, norm, relu, residuals, pool)

    def folded(self, norm: Any) -> tuple[Tensor, Tensor]:
        """The weight and bias that equal this convolution followed by `norm` with its running statistics."""
        scale = norm.weight * (at_least_float(norm.running_var) + norm.eps).rsqrt()
        mean = norm.running_mean if self.bias is None else norm.running_mean - self.bias
        dtype = self.weight.dtype
        return (self.weight * scale[:, None, None, None]).to(dtype), (norm.bias - mean * scale).to(dtype)

    def _convolve_on_cpu(self, input: Tensor, weight: Tensor, bias: Tensor | None, relu: bool) -> Tensor:
        if self.suits_winograd and not torch.compiler.is_exporting():
            dilated = self.dilation != (1, 1)
            grids = _split_grids(input, self.dilation) if dilated else input
            if kernel_pays(grids, weight, is_packed=self._packed is not None):
                packed = ops.pack_conv3x3(weight) if self._packed is None else self._packed
                output = winograd(grids, weight, packed, bias, relu, False)
                return _merge_grids(output, self.dilation, input) if dilated else output
        output = self._conv_forward(input, weight, bias)
        return output.relu_() if relu else output

    def _convolve_and_finish(
        self, input: Tensor, norm: nn.Module | None, relu: bool, residuals: Sequence[Tensor], pool: nn.MaxPool2d | None
    ) -> Tensor:
        return finish(self._conv_forward(input, self.weight, None), self.bias, norm, relu, residuals, pool)


def finish(
    output: Tensor,
    bias: Tensor | None = None,
    norm: Any = None,
    relu: bool = False,
    residuals: Sequence[Tensor] = (),
    pool: nn.MaxPool2d | None = None,
) -> Tensor:
    """`ops.conv_epilogue` with the settings of a frozen `norm` and a `pool`. It may overwrite `output`."""
    if bias is None and norm is None and not residuals and pool is None:
        return output.relu_() if relu else output
    if norm is not None:
        norm = ops.FrozenNorm(norm.running_mean, norm.running_var, norm.weight, norm.bias, norm.eps)
    ceil_mode = pool is not None and pool.ceil_mode
    return ops.conv_epilogue(
        output, bias, norm=norm, residuals=residuals, relu=relu, pool=pool is not None, ceil_mode=ceil_mode
    )


def can_fold(norm: nn.Module | None) -> TypeGuard[nn.BatchNorm2d]:
    return isinstance(norm, nn.BatchNorm2d) and norm.affine and norm.running_mean is not None


def _is_frozen(norm: nn.Module) -> bool:
    return can_fold(norm) and not norm.training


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
    """An `nn.Sequential` that fuses each `Conv` with the batch norm, the ReLU and the 2×2 pool that follow it."""

    def forward(self, input: Tensor) -> Tensor:
        """Runs the layers over `input`, `[B, C, H, W]`, and returns the last one's output."""
        return run_fused(self, input)


def run_fused(sequence: Iterable[nn.Module], input: Tensor) -> Tensor:
    layers: list[Any] = list(sequence)
    while layers:
        layer = layers.pop(0)
        if isinstance(layer, Conv):
            norm = layers.pop(0) if layers and isinstance(layers[0], (nn.BatchNorm2d, nn.Identity)) else None
            relu = layers.pop(0) if layers and isinstance(layers[0], nn.ReLU) else None
            pool = layers.pop(0) if layers and _halves(layers[0]) else None
            input = layer(input, norm, relu=relu is not None, pool=pool)
        else:
            input = finish(input, pool=layer) if _halves(layer) else layer(input)
    return input


def _halves(layer: nn.Module) -> bool:
    is_pool = isinstance(layer, nn.MaxPool2d)
    return is_pool and (layer.kernel_size, layer.stride, layer.padding, layer.dilation) == (2, 2, 0, 1)


def conv_block(
    inputs: int, outputs: int, kernel: int, *, dilation: int = 1, norm: bool = False, relu: bool = True
) -> ConvSequence:
    """A convolution that keeps the map's size, then batch norm and ReLU as asked.

    Args:
        inputs: The number of input channels.
        outputs: The number of output channels.
        kernel: The kernel size, which must be odd.
        dilation: The kernel's dilation.
        norm: Adds a `BatchNorm2d`, in place of the bias.
        relu: Adds a ReLU.
    """
    block = ConvSequence(Conv(inputs, outputs, kernel, 1, dilation * (kernel // 2), dilation, bias=not norm))
    if norm:
        block.append(nn.BatchNorm2d(outputs))
    if relu:
        block.append(nn.ReLU())
    return block
