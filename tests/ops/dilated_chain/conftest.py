import pytest
import torch


@pytest.fixture(autouse=True)
def _full_precision():
    """On a GPU the last convolution would round to TF32, which the tolerances do not allow for."""
    convolutions = torch.backends.cudnn.conv
    before, convolutions.fp32_precision = convolutions.fp32_precision, "ieee"
    yield
    convolutions.fp32_precision = before
