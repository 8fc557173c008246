import pytest
import torch
from torch.testing import assert_close
from torchvision.models.detection._utils import BoxCoder

from fastdet import ops
from fastdet.ops import reference

STDS = 0.1, 0.2


def boxes(*shape):
    corners = torch.rand(*shape, 2) * 100
    return torch.cat([corners, corners + 4 + torch.rand(*shape, 2) * 60], -1)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.float16])
@pytest.mark.parametrize(("shape", "prior_shape"), [((0,), (0,)), ((17,), (17,)), ((2, 257), (257,)), ((3, 5), (3, 5))])
def test_it_equals_the_reference_and_decoding_undoes_it(backend, shape, prior_shape, dtype):
    truth, priors = boxes(*shape).to(backend.device, dtype), boxes(*prior_shape).to(backend.device, dtype)
    deltas = ops.encode_boxes(truth, priors, stds=STDS)
    assert_close(deltas, reference.encode_boxes(truth, priors, stds=STDS))
    assert_close(ops.decode_boxes(deltas, priors, stds=STDS), truth.to(deltas.dtype), rtol=0, atol=1e-3)


def test_it_equals_torchvisions_also_for_bad_boxes(backend):
    truth, priors = boxes(20), boxes(20)
    truth[0], truth[1, 0], truth[2, 2], priors[3] = 0, torch.nan, -9, 5
    found = ops.encode_boxes(truth.to(backend.device), priors.to(backend.device), stds=STDS).cpu()
    assert_close(found, BoxCoder((10, 10, 5, 5)).encode_single(truth, priors), rtol=1e-4, atol=1e-4, equal_nan=True)


def test_first_and_second_derivatives():
    arguments = boxes(2, 3).double().requires_grad_(), boxes(3).double().requires_grad_()
    for check in (torch.autograd.gradcheck, torch.autograd.gradgradcheck):
        assert check(lambda *both: ops.encode_boxes(*both, stds=STDS), arguments)


def test_a_wrong_argument_is_named():
    for name, value in {"boxes": torch.rand(3, 5), "priors": boxes(4), "stds": (0, 1)}.items():
        with pytest.raises(RuntimeError, match=f"encode_boxes: {name}"):
            ops.encode_boxes(**{"boxes": boxes(3), "priors": boxes(3), name: value})
