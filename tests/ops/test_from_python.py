"""What `Op` adds to every op: torch.func, forward mode, and running out of memory."""

import pytest
import torch
from torch.autograd import forward_ad
from torch.testing import assert_close

from fastdet import ops
from fastdet.diagnostics.cases import BOX_CASES, FEATURE_CASES, Inputs

CASES = {name: case for name, case in (BOX_CASES | FEATURE_CASES).items() if "batch statistics" not in name}
NO_GRADIENT = ("nms", "match_priors", "hard_negative_mask", "prepare_images", "sample_matches", "assign", "polygon")


class Scaled(Inputs):
    """Multiplies each leaf by its own element of `factors`, which makes a case a function of one tensor."""

    def __init__(self, factors):
        super().__init__(torch.device("cpu"), torch.float32, torch.float32, torch.contiguous_format)
        self.factors = iter(factors)

    def leaf(self, tensor):
        return tensor * next(self.factors)


def loss_of(name, namespace):
    return lambda factors: CASES[name](namespace, Scaled(factors)).square().mean()


@pytest.mark.parametrize("name", [name for name in CASES if not any(word in name for word in NO_GRADIENT)])
def test_torch_func_grad_is_right_and_other_derivatives_are_right_or_refused(name):
    factors, loss, exact = 1 + torch.rand(24) / 10, loss_of(name, ops), loss_of(name, ops.reference)

    def dual(function):
        with forward_ad.dual_level():
            return forward_ad.unpack_dual(function(forward_ad.make_dual(factors, factors))).tangent

    def second(function):
        leaf = factors.clone().requires_grad_()
        return torch.autograd.grad(torch.autograd.grad(function(leaf), leaf, create_graph=True)[0].sum(), leaf)

    assert_close(torch.func.grad(loss)(factors), torch.func.grad(exact)(factors), rtol=2e-3, atol=1e-4)
    for derivative in (dual, second, lambda function: torch.func.jvp(function, (factors,), (factors,))):
        try:
            found = derivative(loss)
        except RuntimeError as error:
            assert "has no forward-mode derivative" in str(error) or "has no second derivative" in str(error)
        else:
            assert_close(found, derivative(exact), rtol=2e-3, atol=1e-4)


@pytest.mark.parametrize(
    "call",
    [
        lambda x: ops.upsample_concat([x.expand(1, 1 << 12, 2, 2)], 1 << 22),
        lambda x: ops.conv_epilogue(x.expand(1, 1 << 20, 1 << 15, 1 << 15)),
        lambda x: ops.roi_align(x.expand(1 << 14, 1, 1 << 20, 1 << 20), x.new_zeros(0, 5), 7).sum().backward(),
    ],
    ids=["output", "copy", "backward"],
)
def test_running_out_of_memory_raises_torchs_error(backend, call):
    with pytest.raises(torch.OutOfMemoryError, match="out of memory"):
        call(torch.zeros(1, 1, 1, 1, device=backend.device, requires_grad=True))
