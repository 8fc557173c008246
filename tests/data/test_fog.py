import math
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from fastdet.data import Fog, add_fog, open_dataset
from fastdet.errors import FastdetError
from tests.data.samples import voc_folder

BLACK = torch.zeros(3, 4, 8, dtype=torch.uint8)


def veil(metres, beta=0.01):
    """What black becomes under white fog."""
    return round(255 * (1 - math.exp(-beta * metres)))


def test_the_scattering_model():
    foggy = add_fog(torch.full((2, 3, 1, 2), 0.2), math.log(2), 0.8, torch.tensor([[1.0, 2.0]]))
    torch.testing.assert_close(foggy, torch.tensor([0.5, 0.65]).expand(2, 3, 1, 2))


def test_the_stand_in_depth_falls_from_top_to_bottom():
    assert add_fog(BLACK, 0.01, 1.0)[0, :, 0].tolist() == [veil(metres) for metres in (150, 110, 70, 30)]


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("a.npy", np.full((2, 4), 50.0)),
        ("a_depth.png", np.full((4, 8), 50 * 256, np.uint16)),
        ("city/a_disparity.png", np.full((4, 8), round(0.209313 * 2262.52 / 50 * 256 + 1), np.uint16)),
    ],
)
def test_a_depth_map_is_used_where_there_is_one_and_its_holes_are_filled(tmp_path, name, values):
    (tmp_path / "city").mkdir()
    values[0, [0, 2]] = 0
    np.save(tmp_path / name, values) if name.endswith("npy") else Image.fromarray(values).save(tmp_path / name)
    fog = Fog(0.01, airlight=1.0, depth=tmp_path)
    assert fog(BLACK, Path("a_leftImg8bit.png")).unique().tolist() == [veil(50)]
    assert torch.equal(fog(BLACK, Path("b.jpg")), add_fog(BLACK, 0.01, 1.0))
    with pytest.raises(FastdetError, match="no depth map is named like"):
        fog.count_depth_maps([Path("b.jpg")])


@pytest.mark.parametrize(("values", "cause"), [(np.ones((4, 8), np.uint8), "16-bit"), (np.ones((8, 4)), "is 4×8")])
def test_an_unusable_depth_map_is_named(tmp_path, values, cause):
    np.save(tmp_path / "a.npy", values)
    with pytest.raises(FastdetError, match=rf"a\.npy.*{cause}"):
        Fog(depth=tmp_path)(BLACK, Path("a.jpg"))


def test_seeded_fog_depends_on_the_image_and_the_seed_alone(tmp_path):
    clear = open_dataset(voc_folder(tmp_path, "ab"))
    foggy = clear.with_effect(Fog(seed=1))
    second, first = foggy[1][0], foggy[0][0]
    assert torch.equal(first, clear.with_effect(Fog(seed=1))[0][0])
    assert not any(torch.equal(first, other) for other in (second, clear[0][0], clear.with_effect(Fog(seed=2))[0][0]))


def test_as_an_augmentation_it_follows_torchs_seed_and_its_probability():
    def levels():
        torch.manual_seed(0)
        return [int(Fog(probability=0.25)(BLACK, Path("a.jpg")).max()) for _ in range(200)]

    assert levels() == levels()
    assert 130 < levels().count(0) < 170


@pytest.mark.parametrize("arguments", [{"beta": -1}, {"beta": math.nan}, {"airlight": 200}, {"probability": 2}])
def test_impossible_fog_is_refused(arguments):
    with pytest.raises(FastdetError, match=next(iter(arguments))):
        Fog(**arguments)
