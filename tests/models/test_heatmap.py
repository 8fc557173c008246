import pytest
import torch

from fastdet import models
from fastdet.errors import FastdetError
from tests.models import small


@pytest.mark.parametrize(("name", "count"), [("ssd300", 12), ("hr-cascade-rcnn-w18", 13)])
def test_heat_lies_on_the_only_thing_in_the_image(name, count):
    image = torch.full((3, 100, 130), 115, dtype=torch.uint8)  # the cascade pads this shape
    image[:, 20:40, 100:120] = 255
    maps = models.heat_maps(small.shared(name), image)
    assert len(maps) == count
    assert all(heat.shape == (100, 130) and heat.min() >= 0 and heat.max() <= 1 for heat in maps.values())
    y, x = (maps["stage1"] > 0.7).nonzero().float().mean(0)
    assert abs(y - 30) < 5 and abs(x - 110) < 5


def test_an_unknown_map_lists_the_known_ones():
    with pytest.raises(FastdetError, match=r"no map 'conv9'.*stage1.*branch1.*level5"):
        models.heat_maps(small.shared("hr-cascade-rcnn-w18"), torch.zeros(3, 8, 8, dtype=torch.uint8), ["conv9"])


def test_hot_is_drawn_red_and_cool_blue():
    drawn = models.draw_heat_map(torch.zeros(3, 1, 2, dtype=torch.uint8), torch.tensor([[0.1, 0.9]]))
    assert drawn.dtype == torch.uint8 and drawn[:, 0].argmax(0).tolist() == [2, 0]


def test_a_level_of_unit_length_shows_the_length_that_it_had():
    image = torch.full((3, 100, 130), 115, dtype=torch.uint8)
    image[:, 20:40, 100:120] = 255
    maps = models.heat_maps(small.shared("ssd300"), image, ["stage4", "level1"])
    torch.testing.assert_close(maps["level1"], maps["stage4"], atol=1e-3, rtol=0)
