"""Inputs and comparisons that the tests of RoIAlign and upsample-concat share."""

import torch
from hypothesis import strategies as st
from torch.utils._pytree import tree_map_only

from tests.ops import boxes

# Relative to the largest value. Half precision is one rounding of an fp32 sum.
TOLERANCE = {torch.float64: 1e-12, torch.float32: 2e-5, torch.float16: 1e-3, torch.bfloat16: 8e-3}
STRIDES = (4, 8, 16, 32)


def nchw(tensor):
    return tensor.contiguous()


def channels_last(tensor):
    return tensor.contiguous(memory_format=torch.channels_last)


def _inside_channels_last(channel_padding):
    def view(tensor):
        batch, channels, height, width = tensor.shape
        whole = tensor.new_full((batch, height + 1, width + 2, channels + 2 * channel_padding), boxes.NAN)
        return whole.permute(0, 3, 1, 2)[:, channel_padding : channel_padding + channels, 1:, 1:-1].copy_(tensor)

    return view


LAYOUTS = [nchw, channels_last]
views = st.sampled_from([channels_last, _inside_channels_last(8), _inside_channels_last(1), *boxes.VIEWS])


def random_rois(count, batch, height, width):
    """RoIs of every size, some over the edge, in no order of image."""
    extent = torch.tensor([width, height])
    centre, size = torch.rand(count, 2) * extent, torch.rand(count, 1) * torch.rand(count, 2).sqrt() * 1.3 * extent
    return torch.cat([torch.randint(batch, (count, 1)), centre - size / 2, centre + size / 2], dim=1)


def pyramid(batch, channels, height, width):
    return [torch.randn(batch, channels, -(-height // stride), -(-width // stride)) for stride in STRIDES]


def forward_and_backward(function, maps, grad=None, device="cpu", view=nchw, grad_view=None):
    """`function(maps)`, then the gradient of each map, on the CPU. With no `grad`, a seeded one is used."""
    leaves = [view(x.to(device)).detach().requires_grad_() for x in maps]
    output = function(leaves)
    if grad is None:  # eighths, which every dtype holds
        grad = torch.randint(-16, 17, output.shape, generator=torch.Generator().manual_seed(1)) / 8
    grads = torch.autograd.grad(output, leaves, (grad_view or view)(grad.to(output)))
    return [result.detach().cpu() for result in (output, *grads)]


def assert_near(results, expected, dtype):
    for result, wanted in zip(results, expected, strict=True):
        assert result.dtype == dtype
        largest = wanted.nan_to_num(0, 0, 0).abs().max().item() if wanted.numel() else 0
        tolerance = TOLERANCE[dtype] * max(largest, 1)
        torch.testing.assert_close(result.double(), wanted.double(), rtol=0, atol=tolerance, equal_nan=True)


def check(backend, ours, oracle, maps, *, oracle_dtype=torch.float64, grad=None, **placing):
    """Asserts that two functions of `maps` agree both ways, and returns our output and gradients."""
    results = forward_and_backward(ours, maps, grad, backend.device, **placing)
    assert_near(results, forward_and_backward(oracle, [x.to(oracle_dtype) for x in maps], grad), maps[0].dtype)
    return results


def call_on(backend, op, arguments):
    return op(**tree_map_only(torch.Tensor, lambda x: _moved(x, backend.device), arguments))


def _moved(tensor, device):
    """Unlike `.to`, this keeps an expanded tensor small."""
    values = tensor.as_strided([tensor.untyped_storage().nbytes() // tensor.element_size()], [1], 0)
    return values.to(device).as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
