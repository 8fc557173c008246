import pytest
import torch


@pytest.fixture(autouse=True)
def _full_precision():
    """On a GPU the last convolution would round to TF32, which the tolerances do not allow for."""
    before, torch.backends.cudnn.allow_tf32 = torch.backends.cudnn.allow_tf32, False
    yield
    torch.backends.cudnn.allow_tf32 = before
