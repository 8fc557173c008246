import pytest
import torch

from baselines.shipped import TorchvisionSsd
from fastdet.data import read_image
from fastdet.inference.batching import resize
from harness.inputs import generated_image


@pytest.fixture(scope="session")
def photograph(shared_data):
    """`photograph(index, size)`: a real one, RGB in 0 to 1."""
    paths = sorted((shared_data / "coco50" / "val2017").iterdir())
    return lambda index, size: resize(read_image(paths[index]), size) / 255


@pytest.fixture(scope="session")
def torchvision_ssd(tmp_path_factory):
    """torchvision's model with COCO's 90 ids, and its checkpoint."""
    torch.manual_seed(0)
    peer, path = TorchvisionSsd(generated_image(300, 300) / 255), tmp_path_factory.mktemp("ssd") / "ssd.pth"
    peer.save(path)
    return peer, path
