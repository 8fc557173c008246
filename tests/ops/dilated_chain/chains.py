"""Random chains, and their comparison with the float64 reference."""

import copy

import torch
from torch import nn

from fastdet.nn import DilatedConvChain

LAYOUTS = {"nchw": torch.contiguous_format, "channels_last": torch.channels_last}
TOLERANCE = {torch.float64: 1e-11, torch.float32: 2e-5, torch.float16: 3e-3, torch.bfloat16: 2e-2}


def norms_of(chain):
    return [module for module in chain.modules() if isinstance(module, nn.BatchNorm2d)]


@torch.no_grad()
def random_chain(channels=8, growth=4, bottleneck=8, dilations=(1, 2), *, training=False, device="cpu"):
    """No two norms agree, and some of their weights are negative."""
    chain = DilatedConvChain(channels, growth, bottleneck, dilations, implementation="native")
    for index, norm in enumerate(norms_of(chain)):
        norm.weight.normal_(0.7, 0.6)
        norm.bias.normal_(0.2, 0.5)
        norm.running_mean.normal_(0, 0.5)
        norm.running_var.uniform_(0.2, 2)
        norm.eps, norm.momentum = 1e-3 * (index + 1), 0.1 + 0.02 * index
    return chain.train(training).to(device)


def random_map(*shape, layout="nchw", dtype=torch.float32, device="cpu"):
    return torch.randn(shape).to(device, dtype, memory_format=LAYOUTS[layout])


def results(chain, input, grad=None):
    """The output, every gradient and every running statistic after one step of a copy of `chain`."""
    chain = copy.deepcopy(chain)
    input = input.detach().requires_grad_()
    output = chain(input)
    if grad is None:
        grad = upstream(output)
    names, parameters = zip(*chain.named_parameters(), strict=True)
    grads = torch.autograd.grad(output, (input, *parameters), grad.to(output))
    return {
        "output": output.detach(),
        **dict(zip(("input", *names), grads, strict=True)),
        **dict(chain.named_buffers()),
    }


def upstream(like):
    """A fixed gradient that every dtype holds exactly."""
    return torch.randint(-16, 17, like.shape, generator=torch.Generator().manual_seed(1)) / 8


def reference_of(chain):
    reference = copy.deepcopy(chain).to("cpu", torch.float64)
    reference.implementation = "reference"
    return reference


def expected_results(chain, input):
    return results(reference_of(chain), input.to("cpu", torch.float64).contiguous())


def assert_near(actual, expected, tolerance, name="output"):
    """Relative to the largest expected value, as sums that cancel have no relative accuracy of their own."""
    assert actual.shape == expected.shape, name
    error, bound = (actual.cpu().double() - expected).abs().max(), tolerance * expected.abs().max().clamp(min=1)
    assert error <= bound, f"{name} is off by {error:.3g}, over {bound:.3g}"


def assert_matches_reference(chain, input, tolerance=None):
    actual, expected = results(chain, input), expected_results(chain, input)
    for name in expected:
        assert_near(actual[name], expected[name], tolerance or TOLERANCE[input.dtype], name)
    return actual


def assert_identical(first, second):
    for name in first:
        assert torch.equal(first[name], second[name]), name
