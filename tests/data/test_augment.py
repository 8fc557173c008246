import pytest
import torch

from fastdet.data import Augmentation

NAMES = ["ssd", "medium", "light", "flip"]


def scene(height=60, width=90):
    """A white box on black, and a speck in the corner that crops often lose."""
    image = torch.zeros(3, height, width, dtype=torch.uint8)
    image[:, 10:40, 20:50] = 255
    boxes = torch.tensor([[86.0, 56, 90, 60], [20, 10, 50, 40]])
    return image, {"boxes": boxes, "labels": torch.tensor([0, 1]), "iscrowd": torch.tensor([True, False])}


@pytest.mark.parametrize("name", NAMES)
def test_boxes_follow_their_pixels_and_keep_their_columns(name):
    augment, outcomes = Augmentation(name), set()
    for seed in range(25):
        torch.manual_seed(seed)
        image, target = augment(*scene())
        assert (type(image), image.dtype) == (torch.Tensor, torch.uint8)
        assert target["iscrowd"].tolist() == [label == 0 for label in target["labels"].tolist()]
        for box in target["boxes"][target["labels"] == 1].tolist():
            rows, columns = (image[0] == image[0].max()).nonzero().T
            if image[0].max() > 124:  # otherwise the padding is brighter than the dimmed box
                assert box == [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]
                outcomes.add(tuple(box))
    assert len(outcomes) > 1


@pytest.mark.parametrize("name", NAMES)
def test_torchs_seed_fixes_the_result_and_the_input_is_untouched(name):
    sample, results = scene(), []
    for _ in range(2):
        torch.manual_seed(3)
        results.append(Augmentation(name)(*sample))
    torch.testing.assert_close(results[0], results[1])
    torch.testing.assert_close(sample, scene())


@pytest.mark.parametrize("name", NAMES)
def test_an_image_without_objects(name):
    image, target = scene()
    torch.manual_seed(0)
    _, result = Augmentation(name)(image, {key: column[:0] for key, column in target.items()})
    assert result["boxes"].shape == (0, 4)


def test_a_large_photograph_shrinks_first():
    torch.manual_seed(0)
    image, target = Augmentation("flip")(*scene(60, 4096))
    assert image.shape == (3, 30, 2048)
    assert (target["boxes"][1, 2:] - target["boxes"][1, :2]).tolist() == [15, 15]
